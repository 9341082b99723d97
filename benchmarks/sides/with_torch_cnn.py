"""Tuned PyTorch for a CNN whose channels are `job.hidden`: channels last, and a process for each core."""

import itertools
from threading import Barrier

import numpy as np
import torch
from job import Job, now, peak_bytes
from torch import Tensor, nn
from with_torch import main


def build(channels: list[int], side: int, classes: int) -> nn.Module:
    # Pooling first gives the same numbers, and leaves the ReLU a quarter of the work.
    layers = [
        layer
        for n, m in itertools.pairwise(channels)
        for layer in (nn.Conv2d(n, m, 3, padding=1), nn.MaxPool2d(2), nn.ReLU())
    ]
    head = nn.Linear((side >> len(channels) - 1) ** 2 * channels[-1], classes)
    return nn.Sequential(*layers, FlattenInPlace(), head).to(memory_format=torch.channels_last)


class FlattenInPlace(nn.Module):
    """`nn.Flatten` would copy activations that have their channels last."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def work(job: Job, rank: int, ready: Barrier) -> tuple[float, float, float, int, float]:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    arrays = np.load(job.data)
    x, y = torch.from_numpy(arrays["x_train"]) / 255, torch.from_numpy(arrays["y_train"]).long()
    model = build([x.shape[-1], *job.hidden], x.shape[1], int(y.max()) + 1)
    params = list(model.parameters())

    def forward(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(images.permute(0, 3, 1, 2))
        return nn.functional.cross_entropy(logits, labels), logits.detach()

    forward = torch.compile(forward, dynamic=False) if job.compiled else forward

    def update(rows: Tensor) -> Tensor:
        loss, logits = forward(x.index_select(0, rows), y[rows])
        gradients = torch.autograd.grad(loss, params)
        with torch.no_grad():
            torch._foreach_add_(params, gradients, alpha=-job.learning_rate)
        return logits

    def run() -> float:
        for each in params:
            (nn.init.xavier_uniform_ if each.ndim > 1 else nn.init.zeros_)(each)
        order = torch.randperm(len(x))
        logits = torch.cat([update(rows) for rows in order.split(job.batch)])
        return (logits.argmax(-1) == y[order]).float().mean().item()

    warming = now()
    for _ in range(3):
        update(torch.arange(job.batch))
    compile_seconds = now() - warming
    ready.wait()
    start = now()
    accuracies = [run() for _ in range(job.seeds // job.processes)]
    return start, now(), compile_seconds, peak_bytes(), float(np.mean(accuracies))


if __name__ == "__main__":
    main(work)
