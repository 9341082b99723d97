"""What PyTorch's stacks and Avalanche share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from job import Job
from torch import Tensor, nn


def compiled(job: Job, function: Callable[..., Any], static: Iterable[Tensor]) -> Callable[..., Any]:
    """If the job asks for it; on a GPU with CUDA graphs, which need to know what stays in place."""
    if not job.compiled:
        return function
    for tensor in static:
        torch._dynamo.mark_static_address(tensor)
    return torch.compile(function, dynamic=False, mode="reduce-overhead" if job.device == "cuda" else None)


def xavier(weight: Tensor) -> None:
    """For [..., inputs, outputs]."""
    bound = (6 / sum(weight.shape[-2:])) ** 0.5
    weight.detach().uniform_(-bound, bound)


def random_rotations(count: int, side: int) -> Tensor:
    """Sampling grids for angles from 0° to 180°."""
    angle = torch.pi * torch.rand(count)
    turn = torch.stack([angle.cos(), -angle.sin(), 0 * angle, angle.sin(), angle.cos(), 0 * angle], -1)
    return nn.functional.affine_grid(turn.view(-1, 2, 3), [count, 1, side, side], align_corners=False)


def rotated(x: Tensor, grids: Tensor) -> Tensor:
    """Flat images, each lane's by its grid. As channels of one image, they share their coordinates."""
    images = x.reshape(len(grids), -1, *grids.shape[1:3])
    return nn.functional.grid_sample(images, grids, align_corners=False).view(x.shape)
