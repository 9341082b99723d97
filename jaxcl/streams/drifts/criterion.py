"""Criterion drift: the loss changes and the data does not."""

from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from jaxcl.errors import InputError, unknown
from jaxcl.losses import BANDIT_CRITERIA, CLASSIFICATION_LOSSES, REGRESSION_LOSSES, Criterion
from jaxcl.streams.contexts import plain_criterion
from jaxcl.streams.drifts.base import Draft, Drift, Stages, membership, share_out
from jaxcl.streams.material import Catalog


class CriterionDrift(Drift):
    """Each task has its own loss, or its own weights on the labels. The learner is always told."""

    emphasis: PositiveFloat | None = None
    """Each task weighs its own share of the labels this many times the rest; 10 if nothing else is set."""
    label_weights: tuple[tuple[NonNegativeFloat, ...], ...] | None = None
    """Instead, each task's weights for the sorted labels, used as given."""
    losses: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Taken in turn: cross_entropy, brier or hinge; for regression squared, absolute or huber; under reward
    feedback explore or exploit."""

    def check(self) -> None:
        if self.emphasis and self.label_weights is not None:
            raise InputError("Set emphasis or label_weights, not both.")

    def own_stages(self, catalog: Catalog | None) -> int | None:
        return len(self.label_weights or self.losses or ()) or None

    def apply(self, draft: Draft, stages: Stages, rng: np.random.Generator) -> None:
        scale, mix = plain_criterion(stages.count, len(draft.names or [0]))
        known = list(REGRESSION_LOSSES if draft.names is None else CLASSIFICATION_LOSSES)
        known = list(BANDIT_CRITERIA) if draft.bandit else known
        if losses := self.losses or (known[: stages.count] if draft.names is None else None):
            for name in set(losses) - set(known):
                raise unknown("loss", name, known)
            mix = np.eye(mix.shape[1])[stages.in_turn("losses", [known.index(name) for name in losses])]
        if self.emphasis or self.label_weights is not None or not losses:
            scale = self._weights(len(self._labelled(draft.names)), stages, rng)
        draft.change("criterion", Criterion(scale[stages.of], mix[stages.of]))

    def _weights(self, labels: int, stages: Stages, rng: np.random.Generator) -> np.ndarray:
        if self.label_weights is not None:
            if any(len(row) != labels for row in stages.given("label_weights", self.label_weights)):
                raise InputError(f"Each row of label_weights needs {labels} weights, one for each label.")
            return np.array(self.label_weights)
        stressed = membership(share_out(rng.permutation(labels), stages.count, "labels"), labels)
        weights = np.where(stressed, self.emphasis or 10.0, 1.0)
        return weights / weights.mean(1, keepdims=True)
