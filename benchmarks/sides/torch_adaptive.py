"""Stacked MLPs with the gradient written out: ε-greedy, meta-training of the start, and Continual-MAML."""

import itertools

import torch
from job import Job
from torch import Tensor, nn
from torch_common import compiled, xavier

TRIAL_SHARE = 0.1
# jaxcl's defaults.
EPSILON, META_RATE, THRESHOLD, SLOW_RATE, BUFFER = 0.1, 0.003, 1.0, 0.01, 100

Params = list[Tensor]


def forward(params: Params, x: Tensor) -> list[Tensor]:
    """Each layer's input, and the logits. The weights come first in `params`, then the biases."""
    fed, depth = [x], len(params) // 2
    for at in range(depth):
        hidden = torch.baddbmm(params[depth + at], fed[-1], params[at])
        fed.append(hidden.relu() if at < depth - 1 else hidden)
    return fed


def descended(
    params: Params, fed: list[Tensor], slope: Tensor, rate: float, in_place: bool = False
) -> Params:
    """One step from the loss's slope in the logits. Each weight's update is part of its matmul."""
    depth, new, add = len(params) // 2, list(params), Tensor.baddbmm_ if in_place else torch.baddbmm
    for at in reversed(range(depth)):
        earlier = (slope @ params[at].mT) * (fed[at] > 0) if at else None
        new[at] = add(params[at], fed[at].mT, slope, alpha=-rate)
        new[depth + at] = (Tensor.sub_ if in_place else torch.sub)(
            params[depth + at], slope.sum(1, True), alpha=rate
        )
        slope = earlier
    return new


def losses(logits: Tensor, target: Tensor) -> Tensor:
    return -(logits.log_softmax(-1) * target).sum(-1).mean(-1)


class Stack:
    def __init__(self, job: Job, arrays: dict[str, Tensor]) -> None:
        self.job, self.x, self.y = job, arrays["x_train"].flatten(1) / 255, arrays["y_train"].long()
        self.batch, self.rate, self.classes = (
            job.train["batch_size"],
            job.train["learning_rate"],
            int(self.y.max()) + 1,
        )
        shapes = list(itertools.pairwise([self.x.shape[1], *job.model["hidden"], self.classes]))
        self.params = [torch.zeros(job.stack, *each) for each in [*shapes, *((1, m) for _, m in shapes)]]

    def restart(self) -> None:
        torch._foreach_zero_(self.params)
        for weight in self.params[: len(self.params) // 2]:
            xavier(weight)

    def inputs(self, rows: Tensor) -> Tensor:
        return self.x.index_select(0, rows.flatten()).view(*rows.shape, -1)

    def shortened(self, count: int) -> int:
        return int(count * TRIAL_SHARE) if self.job.trial else count


class BanditStack(Stack):
    """One pass both chooses the action and learns from it."""

    def __init__(self, job: Job, arrays: dict[str, Tensor]) -> None:
        super().__init__(job, arrays)
        self.update = compiled(job, self.step, [*self.params, self.x, self.y])

    def warm_up(self) -> None:
        self.update(*(torch.zeros(self.job.stack, self.batch, dtype=torch.long) for _ in range(2)))

    def step(self, rows: Tensor, explored: Tensor) -> Tensor:
        *fed, values = forward(self.params, self.inputs(rows))
        action = torch.where(explored < 0, values.argmax(-1), explored)
        reward = (action == self.y[rows]).float()
        taken = action[..., None] == torch.arange(self.classes)
        descended(self.params, fed, taken * (values - reward[..., None]) * (2 / self.batch), self.rate, True)
        return reward

    def run(self, settings: list[tuple[float, float]]) -> float:
        self.restart()
        steps = self.shortened(len(self.y) // self.batch)
        rows = torch.rand(self.job.stack, len(self.y)).argsort(-1)[:, : steps * self.batch]
        rows = rows.unflatten(1, (steps, -1)).transpose(0, 1).contiguous()
        explored = torch.where(torch.rand(rows.shape) < EPSILON, torch.randint(self.classes, rows.shape), -1)
        return (
            torch.stack([self.update(a.clone(), b.clone()) for a, b in zip(rows, explored, strict=True)])
            .mean()
            .item()
        )


class RelabelledStack(Stack):
    """Fine-tuning on a Markov chain of relabellings, from a start that may be meta-trained."""

    def __init__(self, job: Job, arrays: dict[str, Tensor]) -> None:
        super().__init__(job, arrays)
        self.meta = job.method.get("meta")
        self.update = compiled(job, self.step, [*self.params, self.x])
        self.episode_loss = compiled(job, self.unrolled, [self.x])

    def stream(self, lanes: int, steps: int, contexts: int) -> tuple[Tensor, Tensor]:
        """Rows [step, lane, row] and their one-hot labels."""
        rows = torch.randint(len(self.y), (steps, lanes, self.batch))
        jumps = torch.randint(1, contexts, (steps, lanes)) * (
            torch.rand(steps, lanes) > self.job.scenario["stay"]
        )
        path = (jumps.cumsum(0) + torch.randint(contexts, (lanes,))) % contexts
        labels = torch.rand(contexts, self.classes).argsort(-1)[path[..., None], self.y[rows]]
        return rows, nn.functional.one_hot(labels, self.classes).float()

    def adapted(
        self, params: Params, x: Tensor, target: Tensor, in_place: bool = False
    ) -> tuple[Params, Tensor]:
        *fed, logits = forward(params, x)
        return descended(params, fed, (logits.softmax(-1) - target) / self.batch, self.rate, in_place), logits

    def step(self, rows: Tensor, target: Tensor) -> Tensor:
        return self.adapted(self.params, self.inputs(rows), target, True)[1]

    def unrolled(self, start: Params, rows: Tensor, targets: Tensor) -> Tensor:
        params, total = [each.repeat_interleave(self.meta["episodes"], 0) for each in start], 0
        for own, target in zip(rows[:-1], targets, strict=False):
            params, logits = self.adapted(params, self.inputs(own), target)
            total = total + losses(logits, target).sum()
        total = total + losses(forward(params, self.inputs(rows[-1]))[-1], targets[-1]).sum()
        return total / (len(rows) * self.meta["episodes"])

    def meta_train(self, updates: int) -> None:
        start = [each.clone().requires_grad_() for each in self.params]
        optimizer, lanes = (
            torch.optim.Adam(start, META_RATE, fused=True),
            self.job.stack * self.meta["episodes"],
        )
        for _ in range(updates):
            episodes = self.stream(lanes, self.meta["horizon"], self.job.scenario["support"])
            slopes = torch.autograd.grad(self.episode_loss(start, *episodes), start)
            norm = sum(each.square().sum((1, 2), keepdim=True) for each in slopes).sqrt().clamp(min=1)
            for param, slope in zip(start, slopes, strict=True):
                param.grad = slope / norm
            optimizer.step()
        torch._foreach_copy_(self.params, [each.detach() for each in start])

    def warm_up(self) -> None:
        self.update(*(each[0].clone() for each in self.stream(self.job.stack, 1, 2)))
        if self.meta:
            self.meta_train(1)

    def play(self, rows: Tensor, targets: Tensor) -> list[Tensor]:
        return [
            self.update(own.clone(), target.clone()).argmax(-1)
            for own, target in zip(rows, targets, strict=True)
        ]

    def run(self, settings: list[tuple[float, float]]) -> float:
        self.restart()
        if self.meta:
            self.meta_train(self.shortened(self.meta["updates"]))
        scenario = self.job.scenario
        rows, targets = self.stream(self.job.stack, self.shortened(scenario["length"]), scenario["tasks"])
        return (torch.stack(self.play(rows, targets)) == targets.argmax(-1)).float().mean().item()


class ContinualMAMLStack(RelabelledStack):
    def __init__(self, job: Job, arrays: dict[str, Tensor]) -> None:
        super().__init__(job, arrays)
        self.slow = [each.clone() for each in self.params]

    def step(self, rows: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        x = self.inputs(rows)
        logits, trial = self.adapted(self.params, x, target, True)[1], self.adapted(self.slow, x, target)[0]
        return logits, losses(logits, target) - losses(forward(trial, x)[-1], target) > THRESHOLD

    def switch(self, lane: int, rows: Tensor, targets: Tensor) -> None:
        """The last of the steps is the first of a new context."""
        old_rows, old_targets = rows[:-1].flatten(), targets[:-1].flatten(0, 1)
        halves = torch.randperm(len(old_rows))[:BUFFER][: 2 * self.batch].view(2, 1, -1)
        (train, test), (train_target, test_target) = self.inputs(old_rows[halves]), old_targets[halves]
        slow = [each[lane, None].clone().requires_grad_() for each in self.slow]
        loss = losses(forward(self.adapted(slow, train, train_target)[0], test)[-1], test_target).sum()
        rate = SLOW_RATE * -torch.expm1(-loss).item()
        slow = torch._foreach_add(
            [each.detach() for each in slow], torch.autograd.grad(loss, slow), alpha=-rate
        )
        fast = self.adapted(slow, self.inputs(rows[-1:]), targets[-1:])[0]
        torch._foreach_copy_([each[lane, None] for each in (*self.slow, *self.params)], [*slow, *fast])

    def play(self, rows: Tensor, targets: Tensor) -> list[Tensor]:
        torch._foreach_copy_(self.slow, self.params)
        guesses, since = [], [0] * self.job.stack
        for step, (own, target) in enumerate(zip(rows, targets, strict=True)):
            logits, switched = self.update(own.clone(), target.clone())
            guesses.append(logits.argmax(-1))
            for lane in itertools.compress(range(self.job.stack), switched.tolist()) if step else ():
                self.switch(lane, rows[since[lane] : step + 1, lane], targets[since[lane] : step + 1, lane])
                since[lane] = step
        return guesses
