import pytest
import torch

from cute_kernels.testing import Reference, assert_close, assert_equal, matmul_reference, random_values


def operands(dtype, depth):
    return random_values((24, depth), dtype, seed=1), random_values((depth, 16), dtype, seed=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("out", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("depth", [1, 64, 4096])
def test_a_float32_sum_passes_and_a_missing_instruction_fails(dtype, out, depth):
    a, b = operands(dtype, depth)
    reference = matmul_reference(a, b)
    assert_close((a.float() @ b.float()).to(out), reference)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_close((a[:, 8:].float() @ b[8:].float()).to(out), reference)


def test_tf32_inputs_pass_only_when_asked_for():
    a, b = operands(torch.float32, 64)
    product = torch.matmul(*((x.view(torch.int32) & -8192).view(torch.float32) for x in (a, b)))
    assert_close(product, matmul_reference(a, b, tf32=True))
    with pytest.raises(AssertionError):
        assert_close(product, matmul_reference(a, b))


def test_the_bound_follows_an_epilogue():
    a, b = operands(torch.bfloat16, 256)
    bias = random_values((16,), torch.bfloat16)
    reference = matmul_reference(a, b).times(0.3).plus(bias).apply(torch.relu)
    assert_close(torch.relu(a.float() @ b.float() * 0.3 + bias), reference)
    with pytest.raises(AssertionError):
        assert_close(torch.relu(a.float() @ b.float() * 0.3), reference)


def test_zeros_fail_however_wide_the_bound():
    with pytest.raises(AssertionError, match="all zeros"):
        assert_close(torch.zeros(4), Reference(torch.ones(4).double(), 10.0))


@pytest.mark.parametrize("compare", [assert_close, assert_equal])
def test_nan_infinity_and_shape_must_match(compare):
    special = torch.tensor([1.0, torch.nan, torch.inf])
    compare(special, special)
    for wrong in ([torch.nan, torch.nan, torch.inf], [1.0, 1.0, torch.inf], [1.0, torch.nan, 1.0], [1.0]):
        with pytest.raises(AssertionError):
            compare(torch.tensor(wrong), special)


def test_equality_sees_the_last_bit_of_an_int64():
    with pytest.raises(AssertionError, match=r"at \(1,\)"):
        assert_equal(torch.tensor([0, 2**62]), torch.tensor([0, 2**62 + 1]))
