"""Each route and each kind of configuration, forced, on ragged shapes."""

import pytest

from cute_kernels import GemmConfig, Tiling
from cute_kernels.conv import cost
from cute_kernels.conv.route import Route
from tests.conv.support import check, forced, operands

SMALL = GemmConfig(Tiling(64, 32, 128))
SHARED = GemmConfig(Tiling(64, 32, 128, swap=True), (2, 2), global_split=2, prefetch=1 << 16)
TMEM = GemmConfig(Tiling(128, 32, 64, "tmem"))
PAIR = GemmConfig(Tiling(128, 32, 64, "tmem_pair"), (2, 1))
RESIDENT = GemmConfig(Tiling(64, 64, 64, "pingpong", swap=True), prefetch=1 << 16)
STREAMED = GemmConfig(Tiling(128, 32), (2, 1))

# The shape of x, the filters, the taps, whether channels come last, and the options.
STRIDED = (2, 72, 7, 9), 24, (3, 3), True, {"stride": 2, "padding": 1}
VOLUME = (2, 20, 4, 5, 6), 24, (2, 3, 2), False, {"stride": (1, 2, 1), "padding": 1, "dilation": (1, 1, 2)}
FAR = (2, 20, 17, 19), 24, (3, 2), True, {"stride": (9, 40), "padding": (1, 130), "dilation": (1, 31)}
STEM = (2, 3, 13, 11), 20, (5, 3), False, {"stride": 2, "padding": 2}
SAME = (3, 64, 10, 11), 40, (3, 2), True, {"padding": "same"}
DEEP = (1, 72, 3, 18, 9), 40, (2, 2, 2), True, {"stride": (2, 1, 1), "padding": 1, "dilation": (1, 2, 1)}


def run(route, case, device):
    shape, filters, taps, last, options = case
    with forced(route):
        check(*operands(shape, filters, taps, device, last=last), **options)


HOPPER = {
    "im2col": (Route("im2col", config=SMALL), STRIDED),
    "im2col, shared and split": (Route("im2col", config=SHARED), VOLUME),
    "gather": (Route("gather", config=SMALL), FAR),
    "gather, folded and staged": (Route("gather", 1, True, SMALL), STEM),
    "patches, resident filters": (Route("patches", config=RESIDENT), SAME),
    "patches, streamed filters": (Route("patches", config=STREAMED), DEEP),
    "patches, one filter": (Route("patches", staged=True, config=RESIDENT), (SAME[0], 1, *SAME[2:])),
}
BLACKWELL = {
    "im2col in pairs": (Route("im2col", config=PAIR), STRIDED),
    "gather": (Route("gather", config=TMEM), FAR),
}


@pytest.mark.filterwarnings("ignore:Using padding=.same. with even")
@pytest.mark.parametrize(("route", "case"), HOPPER.values(), ids=HOPPER)
@pytest.mark.backends("sm_90a", sm_count=2)
def test_on_hopper(backend, route, case):
    run(route, case, backend.device)


@pytest.mark.parametrize(("route", "case"), BLACKWELL.values(), ids=BLACKWELL)
@pytest.mark.backends("sm_100a", sm_count=2)
def test_on_blackwell(backend, route, case):
    run(route, case, backend.device)


@pytest.mark.backends("sm_100a", "sm_80", sm_count=2)
def test_the_choice_on_other_gpus(backend):
    run(cost.choose, STRIDED, backend.device)
