"""Stacked linear models on a recorded table, one row at a time, with the gradient written out."""

import torch
from job import Job, standardised
from torch import Tensor, nn
from torch_common import compiled, xavier

# Several steps in each compiled call spread its overhead.
STEPS_PER_CALL = 16
TRIAL_CALLS = 200


class OnlineStack:
    def __init__(self, job: Job, arrays: dict[str, Tensor]) -> None:
        self.job, self.raw, self.y = job, arrays["x_train"].cpu().numpy(), arrays["y_train"].long()
        self.classes = int(self.y.max()) + 1
        # The last feature is always 1, for the bias.
        self.weight = torch.zeros(job.stack, self.raw.shape[1] + 1, self.classes)
        self.update = compiled(job, self.steps, [self.weight])

    def warm_up(self) -> None:
        self.update(*(torch.zeros(STEPS_PER_CALL, size) for size in self.weight.shape[1:]))

    def steps(self, x: Tensor, targets: Tensor) -> Tensor:
        weight, logits, rate = self.weight, [], self.job.train["learning_rate"]
        for row, target in zip(x[:, :, None], targets, strict=True):
            logits.append((row * weight).sum(1, keepdim=True))
            weight = weight.addcmul(row, logits[-1].softmax(-1) - target, value=-rate)
        self.weight.copy_(weight)
        return torch.cat(logits, 1)

    def run(self, settings: list[tuple[float, float]]) -> float:
        self.weight.zero_()
        xavier(self.weight[:, :-1])
        x = nn.functional.pad(torch.tensor(standardised(self.raw)), (0, 1), value=1)
        parts = (each.split(STEPS_PER_CALL) for each in (x, nn.functional.one_hot(self.y).float()))
        calls = list(zip(*parts, strict=True))[: TRIAL_CALLS if self.job.trial else None]
        guesses = torch.cat(
            [self.update(rows.clone(), targets.clone()).argmax(-1) for rows, targets in calls], 1
        )
        return (guesses == self.y[: guesses.shape[1]]).float().mean().item()
