"""A pytest plugin that runs one test on the GPU and in the simulator.

Load it with `pytest_plugins = ["cute_kernels.testing.fixtures"]` in `conftest.py`. A test that takes `backend` gets one
case on the GPU (marked `gpu`) and one simulated case (marked `simulated`) for each target in its `backends` mark.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import hypothesis
import pytest
import torch

from cute_kernels.testing.backend import Backend

_MARKS = (
    "backends(*archs, gpu=True, simulated=True, **options): where a test that takes `backend` runs",
    "gpu: runs on a real GPU",
    "simulated: runs in the simulator",
)


def fuzz(*, simulated: int = 5, gpu: int = 50, **strategies: Any) -> Callable[[Callable[..., None]], Any]:
    """`hypothesis.given(**strategies)` for a test that takes `backend`, with a number of examples for each kind.

    The examples are the same in every run, and have no deadline since the first one compiles. Only the smallest
    failure is reported.
    """

    def decorate(test: Callable[..., None]) -> Any:
        def run(**arguments: Any) -> None:
            settings = hypothesis.settings(
                max_examples=simulated if arguments["backend"].simulated else gpu,
                deadline=None,
                derandomize=True,
                phases=set(hypothesis.Phase) - {hypothesis.Phase.explain},
                report_multiple_bugs=False,
                suppress_health_check=[hypothesis.HealthCheck.too_slow],
            )
            settings(hypothesis.given(**strategies)(test))(**arguments)

        kept = [p for p in inspect.signature(test).parameters.values() if p.name not in strategies]
        vars(run).update(vars(test), __signature__=inspect.Signature(kept))
        run.__name__, run.__doc__, run.__module__ = test.__name__, test.__doc__, test.__module__
        return run

    return decorate


def pytest_configure(config: pytest.Config) -> None:
    for mark in _MARKS:
        config.addinivalue_line("markers", mark)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "backend" not in metafunc.fixturenames:
        return
    archs, options = _request(metafunc.definition)
    cases = [pytest.param(Backend(arch, True), id=f"sim-{arch}", marks=pytest.mark.simulated) for arch in archs]
    on_gpu = [_gpu_case(archs)] if options.get("gpu", True) else []
    metafunc.parametrize("backend", on_gpu + (cases if options.get("simulated", True) else []))


def _request(node: Any) -> tuple[Sequence[str], dict[str, Any]]:
    mark = node.get_closest_marker("backends") or pytest.mark.backends.mark
    return mark.args or ("sm_90a",), dict(mark.kwargs)


def _gpu_case(archs: Sequence[str]) -> Any:
    backend, marks = Backend.of(*archs), [pytest.mark.gpu]
    if not torch.cuda.is_available():
        marks.append(pytest.mark.skip(reason="no CUDA GPU"))
    elif backend.simulated:
        marks.append(
            pytest.mark.skip(reason=f"needs {' or '.join(archs)} and the GPU is {torch.cuda.get_device_name()}")
        )
    return pytest.param(backend, id="gpu", marks=marks)


@pytest.fixture(autouse=True)
def _simulation(request: pytest.FixtureRequest) -> Iterator[None]:
    """Keeps the simulator active during a simulated case. Hypothesis allows autouse fixtures across examples."""
    backend = getattr(getattr(request.node, "callspec", None), "params", {}).get("backend")
    if not isinstance(backend, Backend) or not backend.simulated:
        yield
        return
    options = {name: value for name, value in _request(request.node)[1].items() if name not in ("gpu", "simulated")}
    with backend.active(**options):
        yield
