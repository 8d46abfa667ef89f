"""The named activations of `ck.gemm`."""

from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm import cost, shapes
from cute_kernels.runtime.device import Device
from cute_kernels.runtime.plans import fresh_view
from cute_kernels.testing import Guarded, Layout, activated_reference, assert_close, matmul_reference
from tests.gemm.support import ARCHS, BF16, FP32, epilogue_paths, layer


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_each_name(backend, name):
    a, b, bias = layer(20, 24, 64, backend.device)
    result = ck.gemm(a, b, bias=bias, activation=name, out_dtype=FP32)
    assert_close(result, activated_reference(matmul_reference(a, b).plus(bias), name))


@pytest.mark.backends(*ARCHS)
def test_every_path_activates_the_whole_sum(backend):
    for k, config in epilogue_paths(backend):
        a, b, bias = layer(20, 35, k, backend.device)
        out = Guarded(Layout.dense((20, 35)), BF16, device=backend.device)
        ck.gemm(a, b, bias=bias, activation="silu", out=out.tensor, config=config)
        assert_close(out.tensor, activated_reference(matmul_reference(a, b).plus(bias), "silu"))
        out.check()


def test_a_heavy_activation_gets_the_pingpong_schedule():
    (problem,) = shapes.problems(*(fresh_view(s, BF16) for s in [(12000, 1280), (1280, 5120), (12000, 5120)]), None)
    assert cost.choose(replace(problem, activation="gelu"), Device("sm_90a", 132)).tiling.schedule == "pingpong"


@pytest.mark.parametrize("activation", ["tanh", 3, ["relu"]])
def test_another_activation_is_refused(activation):
    a = torch.zeros(8, 8, dtype=BF16)
    with ck.simulate("sm_90a"), pytest.raises(ValueError, match=r"activation is .*gelu_tanh"):
        ck.gemm(a, a, activation=activation)
