"""MLPs stacked into batched matmuls, with replay, DER++, EWC or SI on split, permuted or rotated images."""

import itertools
import math

import torch
from job import Job
from torch import Tensor, nn
from torch_common import compiled, random_rotations, rotated, xavier

FISHER_ROWS = 512


class MLPStack:
    """`job.stack` independent runs. A single one uses plain matmuls."""

    def __init__(self, job: Job, arrays: dict[str, Tensor]) -> None:
        self.job, self.method, self.drift = job, job.method["kind"], job.scenario["kind"]
        self.x, self.x_test = (arrays[name].flatten(1) / 255 for name in ("x_train", "x_test"))
        self.y, self.y_test = arrays["y_train"].long(), arrays["y_test"].long()
        self.batch, self.classes = job.train["batch_size"], int(self.y.max()) + 1
        self.draws = {"replay": 1, "der_pp": 2}.get(self.method, 0)
        self.lead = (job.stack,) if job.stack > 1 else ()
        self.affine = torch.baddbmm if self.lead else torch.addmm
        shapes = list(itertools.pairwise([self.x.shape[1], *job.model["hidden"], self.classes]))
        self.weights = [torch.zeros(*self.lead, n, m) for n, m in shapes]
        self.params = [*self.weights, *(torch.zeros(*self.lead, 1, m) for _, m in shapes)]
        names = {"ewc": ["importance", "centre"], "si": ["importance", "centre", "credit"]}.get(
            self.method, []
        )
        names += ["mean", "square"] * (job.train.get("optimizer") == "adam")
        self.kept = {name: [torch.zeros_like(each) for each in self.params] for name in names}
        self.rate, self.pull = torch.zeros(*self.lead, 1, 1), torch.zeros(*self.lead, 1, 1)
        self.count, self.grid = torch.zeros(()), random_rotations(job.stack, math.isqrt(self.x.shape[1]))
        self.state = [*self.params, *itertools.chain(*self.kept.values()), self.count]
        self.update = compiled(job, self.step, [*self.state, self.rate, self.pull, self.grid, self.x, self.y])

    def warm_up(self) -> None:
        rows = torch.zeros(*self.lead, (1 + self.draws) * self.batch, dtype=torch.long)
        self.update(
            rows, torch.zeros(*self.lead, self.batch, self.classes) if self.method == "der_pp" else None
        )

    def layers(self, params: list[Tensor], x: Tensor) -> list[Tensor]:
        """Each layer's input, and the logits."""
        fed, depth = [x], len(self.weights)
        for at in range(depth):
            hidden = self.affine(params[depth + at], fed[-1], params[at])
            fed.append(hidden.relu() if at < depth - 1 else hidden)
        return fed

    def inputs(self, rows: Tensor) -> Tensor:
        x = self.x.index_select(0, rows.flatten()).view(*rows.shape, -1)
        return rotated(x, self.grid) if self.drift == "rotated" else x

    def loss(self, params: list[Tensor], rows: Tensor, stored: Tensor | None) -> tuple[Tensor, Tensor | None]:
        logits = self.layers(params, self.inputs(rows))[-1]
        flat, y = logits.flatten(0, -2), self.y[rows.flatten()]
        if stored is None:
            return nn.functional.cross_entropy(flat, y, reduction="sum") / rows.shape[-1], None
        new, _, again = (
            nn.functional.cross_entropy(flat, y, reduction="none").view(-1, 3, self.batch).sum((0, 2))
        )
        own, matched, _ = logits.split(self.batch, -2)
        miss = (matched - stored).square().sum() / self.classes
        return (
            new + self.job.method["alpha"] * miss + self.job.method["beta"] * again
        ) / self.batch, own.detach()

    def step(self, rows: Tensor, stored: Tensor | None) -> Tensor | None:
        if self.job.compiled:
            gradients, logits = (
                torch.func.grad(self.loss, has_aux=True)(self.params, rows, stored)
                if stored is not None
                else (torch.func.grad(lambda params: self.loss(params, rows, None)[0])(self.params), None)
            )
        else:
            loss, logits = self.loss([each.requires_grad_() for each in self.params], rows, stored)
            gradients = torch.autograd.grad(loss, self.params)
        with torch.no_grad():
            if self.kept:
                self.regularised_update(gradients)
            else:
                torch._foreach_add_(self.params, gradients, alpha=-self.job.train["learning_rate"])
        return logits

    def regularised_update(self, gradients: list[Tensor]) -> None:
        self.count += 1
        for at, (param, gradient) in enumerate(zip(self.params, gradients, strict=True)):
            own = {name: tensors[at] for name, tensors in self.kept.items()}
            total = (param - own["centre"]).mul_(own["importance"]).mul_(self.pull).add_(gradient)
            rate = self.rate
            if "mean" in own:
                mean, square = own["mean"].lerp_(total, 0.1), own["square"].lerp_(total.square(), 0.001)
                total = mean / (square.sqrt() * (1 - 0.999**self.count).rsqrt() + 1e-8)
                rate = rate / (1 - 0.9**self.count)
            param.sub_(update := total.mul_(rate))
            if "credit" in own:
                own["credit"].addcmul_(gradient, update)

    def fisher(self, pool: Tensor) -> list[Tensor]:
        """Exact, with one matmul for each layer and block, and all the labels in one backward pass."""
        totals, depth = [torch.zeros_like(each) for each in self.params], len(self.weights)
        for rows in pool.split(FISHER_ROWS):
            x = self.x.index_select(0, rows)
            *fed, logits = self.layers(self.params, x.expand(*self.lead, -1, -1))
            p = logits.softmax(-1)
            slopes = (torch.eye(self.classes) - p[..., None, :]) * p.sqrt()[..., None]
            for at in reversed(range(depth)):
                squares = slopes.square().sum(-2)
                totals[at] += (fed[at] if at else x).square().mT @ squares
                totals[depth + at] += squares.sum(-2, keepdim=True)
                if at:
                    back = (slopes.flatten(-3, -2) @ self.weights[at].mT).unflatten(-2, (len(rows), -1))
                    slopes = back.mul_((fed[at] > 0)[..., None, :])
        return [total / len(pool) for total in totals]

    def end_task(self, pool: Tensor) -> None:
        importance, centre = self.kept["importance"], self.kept["centre"]
        if self.method == "ewc":
            for total, middle, new, param in zip(
                importance, centre, self.fisher(pool), self.params, strict=True
            ):
                middle.lerp_(param, new / total.add_(new).clamp(min=1e-30))
            return
        for total, middle, credit, param in zip(
            importance, centre, self.kept["credit"], self.params, strict=True
        ):
            total.add_(credit / ((param - middle).square() + self.job.method["damping"])).relu_()
            middle.copy_(param)
            credit.zero_()

    def accuracy(self, first_layer: Tensor) -> Tensor:
        blocks = self.x_test.split(1000 if self.job.device == "cpu" else len(self.x_test))
        params = [first_layer, *self.params[1:]]
        logits = torch.cat([self.layers(params, each.expand(*self.lead, -1, -1))[-1] for each in blocks], -2)
        if self.job.score == "task_il_accuracy":
            size = self.classes // self.job.scenario["tasks"]
            logits.masked_fill_(torch.arange(self.classes) // size != self.y_test[:, None] // size, -math.inf)
        return (logits.argmax(-1) == self.y_test).float().mean()

    def on_raw_inputs(self, change: Tensor | None) -> Tensor:
        """The first layer with a task's permutation or rotation folded in, which spares changing images."""
        weight = self.weights[0]
        if self.drift == "permuted":
            return weight.take_along_dim(change.argsort(-2), -2)
        if self.drift == "rotated":
            blank = torch.zeros_like(weight.mT, requires_grad=True)
            with torch.enable_grad():
                return torch.autograd.grad(rotated(blank, change), blank, weight.mT)[0].mT.contiguous()
        return weight

    def changes(self) -> list[Tensor | None]:
        tasks = range(self.job.scenario["tasks"])
        if self.drift == "permuted":
            return [torch.rand(*self.lead, self.x.shape[1], 1).argsort(-2) for _ in tasks]
        return [random_rotations(*self.grid.shape[:2]) for _ in tasks] if self.drift == "rotated" else [None]

    def train_on(self, pool: Tensor, offered: int, memory: Tensor, logits: Tensor) -> int:
        """One task. Its random numbers are drawn before its first step."""
        batch, capacity, count = self.batch, memory.shape[-1] - 1, len(pool) // self.batch * self.batch
        stream = pool[torch.rand(*self.lead, len(pool)).argsort(-1)[..., :count]]
        if not self.draws:
            for rows in stream.unflatten(-1, (-1, batch)).movedim(-2, 0).contiguous():
                self.update(rows.clone(), None)
            return offered + count
        number = offered + torch.arange(count)
        # Examples that the reservoir turns down go to one spare slot.
        slots = (torch.rand(stream.shape) * (number + 1)).long().clamp(max=capacity)
        slots = torch.where(number < capacity, number, slots)
        filled = (number // batch * batch).clamp(max=capacity).repeat_interleave(self.draws)
        picks = (torch.rand(*self.lead, len(filled)) * filled).long().split(self.draws * batch, -1)
        for rows, slot, pick in zip(stream.split(batch, -1), slots.split(batch, -1), picks, strict=True):
            stored = logits.take_along_dim(pick[..., :batch, None], -2) if self.draws == 2 else None
            old = [memory.gather(-1, pick)] if offered else [rows] * self.draws
            own = self.update(torch.cat([rows, *old], -1), stored)
            memory.scatter_(-1, slot, rows)
            if own is not None:
                logits.scatter_(-2, slot[..., None].expand_as(own), own)
            offered += batch
        return offered

    def run(self, settings: list[tuple[float, float]]) -> float:
        """One full run in every lane, with a row of the matrix after each task."""
        tasks, changes, offered = self.job.scenario["tasks"], self.changes(), 0
        with torch.no_grad():
            torch._foreach_zero_(self.state)
            for weight in self.weights:
                xavier(weight)
            if self.kept:
                torch._foreach_copy_(self.kept["centre"], self.params)
            rates, strengths = torch.tensor(settings).T.reshape(2, *self.rate.shape)
            self.rate.copy_(rates)
            self.pull.copy_(strengths * (2 if self.method == "si" else 1))
        memory = torch.zeros(*self.lead, self.job.method.get("capacity", 0) + 1, dtype=torch.long)
        logits, first = torch.zeros(*memory.shape, self.classes), self.weights[0].detach()
        for task in range(1 if self.job.trial else tasks):
            if self.drift == "class_incremental":
                pool = torch.isin(self.y, torch.arange(self.classes).chunk(tasks)[task]).nonzero().ravel()
            else:
                pool = torch.arange(len(self.y))
            if self.drift == "rotated":
                self.grid.copy_(changes[task])
            if self.drift == "permuted":
                first.copy_(self.on_raw_inputs(changes[task]).detach())
            offered = self.train_on(pool, offered, memory, logits)
            with torch.no_grad():
                if self.drift == "permuted":
                    first.copy_(first.take_along_dim(changes[task], -2))
                if self.kept and task < tasks - 1:
                    self.end_task(pool)
                row = torch.stack([self.accuracy(self.on_raw_inputs(change)) for change in changes])
        return row.mean().item()
