"""torchvision's ResNet-50 with its convolutions swapped for `ck.conv2d`: the outputs and times of both, on a GPU."""

import copy

import torch
import torchvision
from torch import Tensor, nn

import cute_kernels as ck
from cute_kernels.bench import timing


class Conv2d(nn.Module):
    def __init__(self, original: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self.geometry = original.stride, original.padding, original.dilation, original.groups

    def forward(self, x: Tensor) -> Tensor:
        return ck.conv2d(x, self.weight, self.bias, *self.geometry)


def swapped(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d):
            model.set_submodule(name, Conv2d(module))
    return model


@torch.no_grad()
def main(batch: int = 128) -> None:
    torch.manual_seed(0)
    model = torchvision.models.resnet50().eval().to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    images = torch.randn(batch, 224, 224, 3, device="cuda", dtype=torch.bfloat16).movedim(-1, 1)
    models = {"torch": model, "ours": swapped(model)}

    # Both round every layer to bfloat16, so each is judged by its distance from the same model in float32.
    exact = copy.deepcopy(model).float()(images.float())
    outputs = {name: each(images).float() for name, each in models.items()}
    errors = {name: ((output - exact).norm() / exact.norm()).item() for name, output in outputs.items()}
    assert errors["ours"] < 1.5 * errors["torch"], errors
    print(f"the outputs differ by {(outputs['ours'] - outputs['torch']).norm() / exact.norm():.2%}")

    for name, time in timing.compare(models, [(images,)], floor=1000).items():
        print(f"{name}: {time / 1000:.2f} ms for {batch} images, {errors[name]:.2%} from float32")


if __name__ == "__main__":
    main()
