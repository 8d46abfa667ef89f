"""Empty and odd calls, layouts of the result, the epilogue, and what is refused."""

import numpy
import pytest
import torch
from torch.nn import functional

import cute_kernels as ck
from cute_kernels.conv import checks
from cute_kernels.conv.api import conv1d, conv2d, conv3d
from cute_kernels.testing import Layout, Reference, assert_close, assert_equal
from tests.conv.support import BF16, check, filled, operands, torchs

pytestmark = pytest.mark.backends("sm_90a", sm_count=2)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(("images", "filters"), [(0, 8), (2, 0)])
def test_an_empty_result(backend, images, filters):
    result = conv2d(*operands((images, 8, 5, 5), filters, (3, 3), backend.device))
    assert result.shape == (images, filters, 3, 3)


@pytest.mark.parametrize("last", [False, True])
def test_no_channels_give_the_bias(backend, last):
    x, weight, bias = operands((2, 0, 5, 5), 8, (3, 3), backend.device, last=last)
    assert_equal(conv2d(x, weight, bias), bias.view(8, 1, 1).expand(2, 8, 3, 3))


def test_an_image_without_a_batch(backend):
    x, weight, bias = operands((1, 64, 5, 6), 8, (3, 3), backend.device)
    check(x[0], weight, bias, padding="valid")


@pytest.mark.parametrize(("taps", "padding"), [((1, 1), (0, 3)), ((3, 2), (1, 4)), ((1, 2), (7, 0))])
def test_strides_that_skip_pixels(backend, taps, padding):
    check(*operands((2, 64, 5, 8), 8, taps, backend.device), (14 if padding[0] == 7 else 2, 4), padding, 2)


def test_numpy_integers_are_sizes():
    result = checks.check(2, X, WEIGHT, None, numpy.int64(2), (numpy.int32(1), 0), 1, None, None)
    assert result.shape == (2, 4, 3, 2)
    assert all(type(number) is int for axis in result.axes for number in axis)


def test_views(backend):
    x = filled(Layout((2, 16, 5, 6), (0, 2, 200, 32), 1), backend.device)
    weight = filled(Layout((8, 16, 1, 3), (3, 24, 77, 1), 3), backend.device, seed=1)
    check(x, weight, filled(Layout((8,), (2,), 1), backend.device), 1, [0, 1])


@pytest.mark.parametrize("channels", [3, 72])
def test_a_nan_reaches_only_the_outputs_that_read_it(backend, channels):
    x, weight, bias = operands((1, channels, 6, 9), 8, (3, 3), backend.device)
    x[0, 0, 2, 4], weight[5, 0, 1, 1] = torch.nan, torch.inf
    assert check(x, weight, bias).isnan().sum() >= 9 * 8


def test_a_function_and_a_residual_in_float16(backend):
    x, weight, bias = operands((2, 64, 9), 16, (3,), backend.device, dtype=torch.float16)
    residual = filled(Layout.dense((2, 16, 7)), backend.device, torch.float32)
    result = conv1d(x, weight, bias, activation=lambda value: abs(value) / 4, residual=residual)
    assert_close(result, Reference(torchs(x, weight, bias).abs() / 4 + residual))


@pytest.mark.parametrize("weight_last", [False, True])
@pytest.mark.parametrize("x_last", [False, True])
@pytest.mark.parametrize(("convolve", "rank"), [(functional.conv2d, 2), (functional.conv3d, 3)])
def test_the_result_has_channels_last_if_an_operand_does(convolve, rank, x_last, weight_last):
    last = torch.channels_last if rank == 2 else torch.channels_last_3d
    x, weight = (
        zeros(*shape).contiguous(memory_format=last if wanted else torch.contiguous_format)
        for shape, wanted in (((2, 4, *[5] * rank), x_last), ((6, 4, *[2] * rank), weight_last))
    )
    expected = convolve(x, weight).clone(memory_format=last if x_last or weight_last else torch.contiguous_format)
    assert checks.check(rank, x, weight, None, 1, 0, 1, None, None)[1:] == (expected.shape, expected.stride())


def test_one_axis_follows_x():
    for x, strides in ((zeros(2, 4, 5), (18, 3, 1)), (zeros(2, 5, 4).mT, (18, 1, 6))):
        assert checks.check(1, x, zeros(6, 4, 3), None, 1, 0, 1, None, None).strides == strides


X, WEIGHT = zeros(2, 8, 5, 5), zeros(4, 8, 3, 3)
REFUSED = {
    "groups is 2, and grouped convolution is not supported": lambda: conv2d(X, WEIGHT[:, :4], groups=2),
    "since grouped convolution is not supported": lambda: conv2d(X, WEIGHT[:, :4]),
    "x is a list": lambda: conv2d([1], WEIGHT),
    "x has dtype torch.float32": lambda: conv2d(X.float(), WEIGHT),
    "weight has dtype torch.float16": lambda: conv2d(X, WEIGHT.half()),
    r"x has shape \(2, 8, 5, 5\)": lambda: conv1d(X, WEIGHT),
    r"x has shape \(2, 8, 0, 5\)": lambda: conv2d(X[:, :, :0], WEIGHT, padding=2),
    r"weight has shape \(4, 8, 3, 3\)": lambda: conv3d(X, WEIGHT),
    r"bias has shape \(8,\)": lambda: conv2d(X, WEIGHT, zeros(8)),
    "residual has shape": lambda: conv2d(X, WEIGHT, residual=X),
    "stride is 0": lambda: conv2d(X, WEIGHT, stride=0),
    "stride is 1.5": lambda: conv2d(X, WEIGHT, stride=1.5),
    r"padding is \(1, 1, 1\)": lambda: conv2d(X, WEIGHT, padding=(1, 1, 1)),
    "padding is -1": lambda: conv2d(X, WEIGHT, padding=-1),
    "padding is 'full'": lambda: conv2d(X, WEIGHT, padding="full"),
    "padding is 'same' and stride is 2": lambda: conv2d(X, WEIGHT, stride=2, padding="same"),
    "dilation 3, which reach past": lambda: conv2d(X, WEIGHT, dilation=3),
    "activation is 'swiglu'": lambda: conv2d(X, WEIGHT, activation="swiglu"),
    "within 2..30": lambda: conv2d(X, WEIGHT, stride=2**31),
    "split the batch": lambda: conv2d(X[:1].expand(2**28, -1, -1, -1), WEIGHT),
    "weight is on meta but x is on cpu": lambda: conv2d(X, WEIGHT.to("meta")),
    "weight requires a gradient, and ck.conv2d has no backward pass": lambda: conv2d(
        X, WEIGHT.clone().requires_grad_()
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    with ck.simulate("sm_90a") as simulation, pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        REFUSED[message]()
    assert not simulation.launches
