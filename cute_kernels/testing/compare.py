"""Float64 references that carry their own error bound, and comparisons with them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Reference:
    """An exact result in float64, and how far a correct kernel may be from each element before its last rounding."""

    value: torch.Tensor
    error: torch.Tensor | float = 0.0

    def plus(self, addend: torch.Tensor | None) -> "Reference":
        """The reference after a float32 addition, as of a bias. None adds nothing."""
        if addend is None:
            return self
        return Reference(self.value + addend.double(), self.error + 2**-23 * (self.value.abs() + addend.double().abs()))

    def times(self, factor: torch.Tensor | float) -> "Reference":
        """The reference after a float32 multiplication, as by a scale."""
        scale = torch.as_tensor(factor, dtype=torch.float64, device=self.value.device)
        return Reference(self.value * scale, (self.error + 2**-23 * self.value.abs()) * scale.abs())

    def apply(
        self, function: Callable[[torch.Tensor], torch.Tensor], *, slope: float = 1.0, accuracy: float = 2**-20
    ) -> "Reference":
        """The reference after an elementwise function no steeper than `slope`.

        The kernel may compute the function with an error of `accuracy` times the larger of its input and output.
        """
        result = function(self.value)
        return Reference(result, slope * self.error + accuracy * torch.maximum(self.value.abs(), result.abs()))


@contextlib.contextmanager
def float32_precision(level: str) -> Iterator[None]:
    """`torch.set_float32_matmul_precision`, for the length of a `with` block."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def matmul_reference(a: torch.Tensor, b: torch.Tensor, *, tf32: bool = False, fp8_run: int = 128) -> Reference:
    """`a @ b`, with the error that tensor cores may make: a multiple of `|a| @ |b|` that follows from the type and K.

    Integer products are exact. Float sums lose up to 2**-24 a term. With `tf32`, each float32 input is cut to 10
    bits of fraction. fp8 products are summed with 13 bits of fraction, `fp8_run` of them before a float32 addition.
    """
    left, right, depth = a.double(), b.double(), a.shape[-1]
    if not a.dtype.is_floating_point:
        return Reference(left @ right)
    relative = (depth + 8) * 2**-24
    if tf32 and a.dtype == torch.float32:
        relative += 2 * 2**-10
    if a.dtype.itemsize == 1:
        relative += _fp8_error(depth, fp8_run)
    return Reference(left @ right, relative * (left.abs() @ right.abs()))


def scaled_reference(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, *, fp8_run: int = 128
) -> Reference:
    """The product of two 8-bit matrices, each times its scales as `ck.scaled_gemm` takes them."""
    left, right = a.double() * _spread(scale_a, a.shape), b.double() * _spread(scale_b, b.shape)
    cut = _fp8_error(a.shape[-1], fp8_run) if a.dtype.is_floating_point else 0
    product = matmul_reference(left, right)
    return Reference(product.value, product.error + cut * (left.abs() @ right.abs()))


def _spread(scale: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    scale = scale.double().reshape(scale.shape if scale.ndim == 2 else (1, 1))
    for dim, size in enumerate(shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(128, dim).narrow(dim, 0, size)
    return scale


def _fp8_error(depth: int, run: int) -> float:
    """Each term is cut to the sum's 13 bits, and in a long run the cuts all go one way."""
    terms = min(depth, run)
    return max(math.sqrt(terms) * 2**-13, (terms - 128) * 2**-14)


_ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: torch.clone,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}
_GATED: dict[str | None, str] = {"swiglu": "silu", "geglu": "gelu"}


def activated_reference(sums: Reference, activation: str | None) -> Reference:
    """The reference after one of the named activations."""
    if activation not in _GATED:
        return sums.apply(_ACTIVATIONS[activation], slope=1.13)
    error = torch.as_tensor(sums.error, device=sums.value.device).expand_as(sums.value)
    gates, values = map(Reference, sums.value.tensor_split(2, -1), error.tensor_split(2, -1))
    gates = activated_reference(gates, _GATED[activation])
    product = gates.times(values.value)
    return Reference(product.value, product.error + (gates.value.abs() + gates.error) * values.error)


def chained_reference(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, activation: str | None = None) -> Reference:
    """`activation(a @ b) @ c`, whose error includes rounding the intermediate to the type of `a`."""
    hidden, limits = activated_reference(matmul_reference(a, b), activation), torch.finfo(a.dtype)
    error = hidden.error + limits.eps / 2 * (hidden.value.abs() + hidden.error + limits.smallest_normal)
    result = matmul_reference(hidden.value, c)
    return Reference(result.value, result.error + error @ c.double().abs())


def assert_close(actual: torch.Tensor, expected: Reference | torch.Tensor) -> None:
    """Require each element within the reference's error plus one rounding to `actual`'s type.

    NaN and infinities must be where the reference has them. An all-zero result fails unless the reference rounds to
    zero too, however wide the bound.
    """
    reference = expected if isinstance(expected, Reference) else Reference(expected.double())
    _check_shape(actual, reference.value)
    exact = reference.value.to(actual.device)
    bound = torch.as_tensor(reference.error, dtype=torch.float64, device=actual.device)
    if actual.dtype.is_floating_point:
        limits = torch.finfo(actual.dtype)
        # torch reports half of e5m2's true spacing in some versions.
        spacing = 0.25 if actual.dtype == torch.float8_e5m2 else limits.eps
        bound = bound + spacing / 2 * (exact.abs() + bound + limits.smallest_normal)
    got, rounded = actual.double(), exact.to(actual.dtype).double()
    within = ((got - exact).abs() <= bound) & exact.isfinite()
    _report(~(within | _same(got, rounded)), got, exact, bound)
    if rounded.any() and not got.any():
        raise AssertionError("the result is all zeros and the reference is not")


def assert_equal(actual: torch.Tensor, expected: Reference | torch.Tensor) -> None:
    """Require `actual` to equal `expected` rounded to its type, with NaN equal to NaN: for copies and exact sums."""
    exact = expected.value if isinstance(expected, Reference) else expected
    _check_shape(actual, exact)
    wide = torch.float64 if actual.dtype.is_floating_point else torch.int64
    got, rounded = actual.to(wide), exact.to(actual.device).to(actual.dtype).to(wide)
    _report(~_same(got, rounded), got, rounded, torch.zeros(()))


def _same(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left == right) | (left.isnan() & right.isnan())


def _check_shape(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"the result has shape {tuple(actual.shape)} and the reference {tuple(expected.shape)}")


def _report(wrong: torch.Tensor, got: torch.Tensor, expected: torch.Tensor, bound: torch.Tensor) -> None:
    if not wrong.any():
        return
    places = wrong.nonzero()
    first, low, high = (tuple(index.tolist()) for index in (places[0], places.amin(0), places.amax(0)))
    raise AssertionError(
        f"{len(places)} of {wrong.numel()} elements are wrong, between {low} and {high}; at {first} the result is "
        f"{got[first].item()} and the reference {expected[first].item()} ± {bound.expand_as(wrong)[first].item():.3g}"
    )
