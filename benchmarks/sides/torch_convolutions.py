"""The CNN and the reduced ResNet-18 with channels last. Stacked runs are the groups of each convolution."""

import itertools
from typing import Any

import torch
from job import Job
from torch import Tensor, nn
from torch_common import compiled, xavier

TRIAL_SHARE = 0.2


class Head(nn.Module):
    """From [rows, lanes × channels, height, width] to [lanes, rows, classes]."""

    def __init__(self, lanes: int, features: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(lanes, features, classes))
        self.bias = nn.Parameter(torch.zeros(lanes, 1, classes))

    def forward(self, x: Tensor) -> Tensor:
        # In the order in which the numbers lie, so that a single lane needs no copy.
        by_lane = x.unflatten(1, (len(self.weight), -1)).permute(1, 0, 3, 4, 2).flatten(2)
        return torch.baddbmm(self.bias, by_lane, self.weight)


def normalised(lanes: int, inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(
        lanes * inputs, lanes * outputs, size, stride, size // 2, groups=lanes, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(lanes * outputs))


class Block(nn.Module):
    def __init__(self, lanes: int, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            normalised(lanes, inputs, outputs, 3, stride),
            normalised(lanes, outputs, outputs, 3, 1),
        )
        self.shortcut = normalised(lanes, inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def build(model: dict[str, Any], shape: torch.Size, classes: int, lanes: int = 1) -> nn.Module:
    side, _, colours = shape
    if model["kind"] == "cnn":
        # Pooling first gives the same numbers, and leaves the ReLU a quarter of the work.
        layers = [
            layer
            for n, m in itertools.pairwise([colours, *model["channels"]])
            for layer in (
                nn.Conv2d(lanes * n, lanes * m, 3, padding=1, groups=lanes),
                nn.MaxPool2d(2),
                nn.ReLU(),
            )
        ]
        features = (side >> len(model["channels"])) ** 2 * model["channels"][-1]
    else:
        widths = [model["width"], *(model["width"] << (block // 2) for block in range(8))]
        blocks = [Block(lanes, n, m) for n, m in itertools.pairwise(widths)]
        layers = [normalised(lanes, colours, widths[0], 3, 1), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1)]
        features = widths[-1]
    built = nn.Sequential(*layers, Head(lanes, features, classes))
    return initialised(built).to(memory_format=torch.channels_last)


@torch.no_grad()
def initialised(network: nn.Module) -> nn.Module:
    """With jaxcl's spreads: Xavier's where a convolution has a bias, and else LeCun's."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
        elif isinstance(layer, Head):
            xavier(layer.weight)
            layer.bias.zero_()
        elif isinstance(layer, nn.Conv2d) and layer.bias is None:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, nn.Conv2d):
            for own in layer.weight.chunk(layer.groups):
                nn.init.xavier_uniform_(own)
            layer.bias.zero_()
    return network


class ConvolutionalStack:
    """One shuffled pass of SGD, in which each batch is predicted before it is learned."""

    def __init__(self, job: Job, arrays: dict[str, Tensor]) -> None:
        self.job, self.x, self.y = job, arrays["x_train"] / 255, arrays["y_train"].long()
        self.network = build(job.model, self.x.shape[1:], int(self.y.max()) + 1, job.stack)
        self.params = list(self.network.parameters())
        self.forward = compiled(job, self.network, [*self.params, *self.network.buffers()])

    def warm_up(self) -> None:
        self.step(torch.zeros(self.job.stack, self.job.train["batch_size"], dtype=torch.long))

    def step(self, rows: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        images = self.x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        images, y, guesses = images.permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2), self.y[rows], None
        if self.job.model["kind"] != "cnn":
            # With BatchNorm, the training pass is no prediction.
            with torch.no_grad():
                self.network.eval()
                guesses = self.forward(images).argmax(-1)
                self.network.train()
        logits = self.forward(images)
        right = ((logits.argmax(-1) if guesses is None else guesses) == y).float().mean()
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten()) * len(rows)
        gradients = torch.autograd.grad(loss, self.params)
        with torch.no_grad():
            torch._foreach_add_(self.params, gradients, alpha=-self.job.train["learning_rate"])
        return right

    def run(self, settings: list[tuple[float, float]]) -> float:
        initialised(self.network)
        batches = torch.rand(self.job.stack, len(self.y)).argsort(-1).split(self.job.train["batch_size"], -1)
        batches = batches[: round(TRIAL_SHARE * len(batches))] if self.job.trial else batches
        return torch.stack([self.step(rows) for rows in batches]).mean().item()
