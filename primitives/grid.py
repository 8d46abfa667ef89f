"""Dependent launch: a kernel that starts while the one before it in the stream is still running."""

from primitives._asm import asm
from primitives._define import SM75, SM90, primitive


@primitive(SM90)
def wait_for_previous() -> None:
    """`griddepcontrol.wait` (sm_90+): return once the previous kernel has finished and its writes are visible.

    In a kernel launched as a dependent, every thread that reads or writes global memory calls it first.
    """
    asm("griddepcontrol.wait;")


@primitive(SM90)
def launch_dependents() -> None:
    """`griddepcontrol.launch_dependents` (sm_90+): let the next kernel start once every block has called this.

    One thread of the block is enough. It says nothing about memory.
    """
    asm("griddepcontrol.launch_dependents;")


@primitive(SM75)
def follow_previous() -> None:
    """`wait_for_previous` and then `launch_dependents`. Before sm_90, where no launch is dependent, it is nothing."""
    if SM90.include_current():
        wait_for_previous()
        launch_dependents()
