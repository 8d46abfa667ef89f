"""Train a gated MLP and a mixture-of-experts layer, each with cute_kernels and with torch, and compare the losses.

Both learn to imitate a random linear map, with float32 weights under bfloat16 autocast. Run it on a Hopper GPU.
"""

import statistics
import time
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import cute_kernels as ck

TOLERANCE = 0.02


@dataclass(frozen=True)
class Sizes:
    tokens: int = 16384
    width: int = 1024
    hidden: int = 4096
    experts: int = 16
    expert_hidden: int = 1024
    chosen: int = 2


def swiglu(sums: Tensor) -> Tensor:
    gates, values = sums.chunk(2, -1)
    return functional.silu(gates) * values


def mlp_ours(sizes: Sizes, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return ck.gemm(ck.gemm(x, up.T, activation="swiglu"), down.T)


def mlp_torch(sizes: Sizes, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return swiglu(x @ up.T) @ down.T


def route(sizes: Sizes, x: Tensor, router: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens in the order of their experts, the weight of each, and the end of each expert's run."""
    scores, experts = (x @ router.T).topk(sizes.chosen)
    experts, order = experts.flatten().int().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(sizes.experts, device=x.device), right=True, out_int32=True)
    return order // sizes.chosen, scores.float().softmax(-1).flatten().gather(0, order), offsets


def experts_ours(sizes: Sizes, x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    tokens, weights, offsets = route(sizes, x, router)
    hidden = ck.grouped_gemm(x, up.mT, offsets, index=tokens, activation="swiglu")
    return ck.scatter_add_rows(torch.zeros_like(x), tokens, ck.grouped_gemm(hidden, down.mT, offsets), weights=weights)


def experts_torch(sizes: Sizes, x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    tokens, weights, offsets = route(sizes, x, router)
    hidden = swiglu(torch._grouped_mm(x.index_select(0, tokens), up.bfloat16().mT, offsets))
    results = torch._grouped_mm(hidden, down.bfloat16().mT, offsets) * weights[:, None].bfloat16()
    return torch.zeros_like(x).index_add_(0, tokens, results)


def train(model, shapes: list[tuple[int, ...]], sizes: Sizes, steps: int, device: str) -> tuple[list[float], float]:
    """The loss at each step, and the median milliseconds of a step. Every call sees the same weights and data."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    weights = [(draw(*shape) / shape[-1] ** 0.5).requires_grad_() for shape in shapes]
    teacher = (draw(sizes.width, sizes.width) / sizes.width**0.5).bfloat16()
    optimiser, losses, times = torch.optim.AdamW(weights, lr=1e-3, fused=True), [], []
    for _ in range(steps):
        # The input has a gradient too, as it would inside a network.
        x = draw(sizes.tokens, sizes.width).bfloat16()
        x, target = x.clone().requires_grad_(), x @ teacher
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16):
            loss = functional.mse_loss(model(sizes, x, *weights), target)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    return losses, 1000 * statistics.median(times)


def main(sizes: Sizes, steps: int = 100, device: str = "cuda") -> None:
    width, hidden, experts, narrow = sizes.width, sizes.hidden, sizes.experts, sizes.expert_hidden
    mlp_shapes = [(2 * hidden, width), (width, hidden)]
    expert_shapes = [(experts, width), (experts, 2 * narrow, width), (experts, width, narrow)]
    for name, models, shapes in (
        ("gated MLP", (mlp_ours, mlp_torch), mlp_shapes),
        ("mixture of experts", (experts_ours, experts_torch), expert_shapes),
    ):
        (ours, our_time), (theirs, their_time) = (train(model, shapes, sizes, steps, device) for model in models)
        print(f"{name}: a step takes {our_time:.2f} ms, and {their_time:.2f} ms with torch")
        for step in sorted({0, *range(19, steps, 20), steps - 1}):
            print(f"  step {step + 1:3}: loss {ours[step]:.4f}, and {theirs[step]:.4f} with torch")
        gap = max(abs(mine / other - 1) for mine, other in zip(ours, theirs, strict=True))
        print(f"  the losses differ by at most {gap:.3%}", flush=True)
        if not gap < TOLERANCE:
            raise SystemExit(f"the losses of the {name} differ by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main(Sizes())
