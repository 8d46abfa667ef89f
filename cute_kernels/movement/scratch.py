"""One allocation for all the temporary arrays of a call."""

from cutlass import Numeric

from cute_kernels.indexing import round_up
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.launch import Placeholder
from primitives import View

_ALIGNMENT = 128


class Scratch:
    def __init__(self) -> None:
        self._buffer, self._nbytes = Placeholder(), 0

    def array(self, dtype: type[Numeric], length: int) -> View:
        view = View(self._nbytes, dtype, (length,), (1,), self._buffer)
        self._nbytes += round_up(max(length, 1) * view.itemsize, _ALIGNMENT)
        return view

    def buffers(self) -> dict[Placeholder, int]:
        """What a `LaunchSequence` must allocate."""
        return {self._buffer: self._nbytes} if self._nbytes else {}


def start(array: View) -> Address:
    """An array as a kernel argument."""
    return Address(array, 16)
