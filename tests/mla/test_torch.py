"""torch.compile, the registered operators, and the example in docs/mla.md."""

import re
from pathlib import Path

import pytest
import torch

from cute_kernels.mla import calls
from cute_kernels.testing import assert_close, attention
from tests.gemm.test_compile import compiled
from tests.mla.cases import Dense, Prefill, SparseDecode

pytestmark = pytest.mark.backends("sm_90a", sm_count=2)

KINDS = {
    "prefill": (Prefill(2, 3, 20, 30, sink=True), Prefill(4, 5, 9, 31, sink=True)),
    "dense": (Dense((40, 33), 3, 7, 16, causal=True), Dense((9, 5, 17), 2, 5, 16, causal=True)),
    "sparse_decode": (SparseDecode(2, 3, 4, 20, 5, 16), SparseDecode(3, 2, 5, 9, 4, 16)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_serves_every_size(backend, kind):
    run = KINDS[kind][0].run
    layer = compiled(lambda arguments: run(**arguments), backend)
    for i, case in enumerate(KINDS[kind]):
        arguments = {name: x.clone() if torch.is_tensor(x) else x for name, x in case.on(backend.device).items()}
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            for result, expected in zip(layer(arguments), case.reference(**arguments), strict=True):
                assert_close(result, expected)


def test_a_compiled_call_refuses_gradients(backend):
    case = KINDS["prefill"][0]
    arguments = case.on(backend.device)
    arguments["q"].requires_grad_()
    with pytest.raises(Exception, match="q requires a gradient"):
        compiled(lambda arguments: case.run(**arguments), backend)(arguments)


def test_the_operator_refuses_gradients(backend):
    q, *rest = (KINDS["prefill"][0].on(backend.device)[name] for name in calls.PREFILL.names)
    with pytest.raises(RuntimeError, match="q requires a gradient"):
        torch.ops.cute_kernels.mla_sparse_prefill(q.requires_grad_(), *rest, 0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_opcheck(backend, kind):
    operator, names = getattr(calls, kind), getattr(calls, kind.upper()).names
    arguments = {
        name: x.nan_to_num() if torch.is_tensor(x) else x for name, x in KINDS[kind][0].on(backend.device).items()
    }
    options = (0.1, True) if kind == "dense" else (0.1,)
    checks = {"test_utils": ("test_schema", "test_faketensor")} if backend.simulated else {}
    torch.library.opcheck(operator, (*[arguments[name] for name in names], *options), **checks)


def test_the_example_runs(backend):
    manual, names = (Path(__file__).parents[2] / "docs" / "mla.md").read_text(), {"device": backend.device}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    expected, _ = attention.dense_decode_reference(*(names[name] for name in ("q", "cache", "table", "lengths")))
    assert_close(names["out"], expected)
