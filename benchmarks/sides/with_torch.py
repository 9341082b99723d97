"""Tuned PyTorch: preloaded tensors, `stack` seeds in batched matmuls, in one process or one per core."""

import contextlib
import itertools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier

import numpy as np
import torch
from job import Job, Timing, now, peak_bytes
from torch import Tensor, nn


class Stack:
    """`job.stack` independent MLPs. A single one uses plain matmuls."""

    def __init__(self, job: Job, x: Tensor, y: Tensor) -> None:
        self.job, self.x, self.y = job, x, y
        self.lead = (job.stack,) if job.stack > 1 else ()
        self.affine = torch.baddbmm if self.lead else torch.addmm
        shapes = list(itertools.pairwise([x.shape[1], *job.hidden, int(y.max()) + 1]))
        self.weights = [torch.empty(*self.lead, n, m) for n, m in shapes]
        self.biases = [torch.empty(*self.lead, 1, m) for _, m in shapes]
        self.params = [*self.weights, *self.biases]
        self.update: Callable[[Tensor], None] = self.eager_update
        if job.compiled:
            for tensor in (*self.params, x, y):
                torch._dynamo.mark_static_address(tensor)
            mode = "reduce-overhead" if job.device == "cuda" else None
            self.update = torch.compile(self.functional_update, dynamic=False, mode=mode)

    def reset(self) -> None:
        for weight, bias in zip(self.weights, self.biases, strict=True):
            bound = (6 / sum(weight.shape[-2:])) ** 0.5
            weight.detach().uniform_(-bound, bound)
            bias.detach().zero_()

    def logits(self, params: list[Tensor], hidden: Tensor) -> Tensor:
        layers = len(self.weights)
        for depth in range(layers):
            hidden = self.affine(params[layers + depth], hidden.relu() if depth else hidden, params[depth])
        return hidden

    def loss(self, params: list[Tensor], rows: Tensor) -> Tensor:
        flat = rows.flatten()
        logits = self.logits(params, self.x.index_select(0, flat).view(*rows.shape, -1))
        return (
            nn.functional.cross_entropy(logits.flatten(0, -2), self.y[flat], reduction="sum") / rows.shape[-1]
        )

    def eager_update(self, rows: Tensor) -> None:
        gradients = torch.autograd.grad(
            self.loss([each.requires_grad_() for each in self.params], rows), self.params
        )
        with torch.no_grad():
            torch._foreach_add_(self.params, gradients, alpha=-self.job.learning_rate)

    def functional_update(self, rows: Tensor) -> None:
        torch._foreach_add_(
            self.params, torch.func.grad(self.loss)(self.params, rows), alpha=-self.job.learning_rate
        )

    @torch.no_grad()
    def accuracy(self, x: Tensor, y: Tensor) -> float:
        blocks = x.split(1000 if self.job.device == "cpu" else len(x))
        guesses = [self.logits(self.params, block.expand(*self.lead, -1, -1)).argmax(-1) for block in blocks]
        return (torch.cat(guesses, -1) == y).float().mean().item()

    def run(self, x_test: Tensor, y_test: Tensor) -> float:
        """One full run of every stacked seed. A task's random numbers are drawn before its first step."""
        job, offered, accuracy = self.job, 0, 0.0
        self.reset()
        # Examples that the reservoir turns down go to one spare slot.
        memory = torch.zeros(*self.lead, job.capacity + 1, dtype=torch.long)
        for classes in torch.arange(self.biases[-1].shape[-1]).chunk(job.tasks):
            pool = torch.isin(self.y, classes).nonzero().ravel()
            count = len(pool) // job.batch * job.batch
            stream = pool[torch.rand(*self.lead, len(pool)).argsort(-1)[..., :count]]
            number = offered + torch.arange(count)
            slots = (torch.rand(stream.shape) * (number + 1)).long().clamp(max=job.capacity)
            slots = torch.where(number < job.capacity, number, slots)
            filled = (number // job.batch * job.batch).clamp(max=job.capacity)
            picks = (torch.rand(stream.shape) * filled).long()
            for rows, slot, pick in zip(
                *(each.split(job.batch, -1) for each in (stream, slots, picks)), strict=True
            ):
                self.update(torch.cat([rows, memory.gather(-1, pick) if offered else rows], -1))
                memory.scatter_(-1, slot, rows)
                offered += job.batch
            accuracy = self.accuracy(x_test, y_test)
        return accuracy


def work(job: Job, rank: int, ready: Barrier) -> tuple[float, float, float, int, float]:
    if job.processes > 1:
        torch.set_num_threads(1)
    # The precision that JAX uses by default on each kind of device.
    torch.set_float32_matmul_precision("high" if job.device == "cuda" else "highest")
    arrays = {name: torch.from_numpy(array).to(job.device) for name, array in np.load(job.data).items()}
    x, x_test = (arrays[name].flatten(1) / 255 for name in ("x_train", "x_test"))
    with torch.device(job.device) if job.device != "cpu" else contextlib.nullcontext():
        torch.manual_seed(rank)
        stack, warming = Stack(job, x, arrays["y_train"].long()), now()
        stack.reset()
        for _ in range(3):
            stack.update(torch.zeros(*stack.lead, 2 * job.batch, dtype=torch.long))
        compile_seconds = now() - warming
        ready.wait()
        start = now()
        accuracies = [
            stack.run(x_test, arrays["y_test"]) for _ in range(job.seeds // job.stack // job.processes)
        ]
    return start, now(), compile_seconds, peak_bytes(), float(np.mean(accuracies))


def main(work: Callable[[Job, int, Barrier], tuple[float, float, float, int, float]]) -> None:
    job, context = Job.from_arguments(), multiprocessing.get_context("fork")
    with context.Manager() as manager, ProcessPoolExecutor(job.processes, context) as pool:
        ready = manager.Barrier(job.processes)
        futures = [pool.submit(work, job, rank, ready) for rank in range(job.processes)]
        starts, ends, compiles, peaks, accuracies = zip(*(future.result() for future in futures), strict=True)
    runs = job.seeds // job.stack // job.processes * job.stack * job.processes
    Timing(
        (max(ends) - min(starts)) / runs, max(compiles), max(ends), sum(peaks), float(np.mean(accuracies))
    ).report()


if __name__ == "__main__":
    main(work)
