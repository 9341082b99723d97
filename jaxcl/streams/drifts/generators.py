"""Streams that need no data: uniform inputs, labelled by a linear teacher that drifts."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from jaxcl.streams.drifts.base import Draft, Drift, Stages
from jaxcl.streams.material import Catalog, Cut, Fixed, Material, stretches
from jaxcl.streams.reader import Source

Features = Annotated[int, Field(ge=2, le=100_000)]
Share = Annotated[float, Field(ge=0, le=0.5)]


class Generator(Drift):
    """Examples are made on the device from their number, so the batch size does not change them."""

    input_range: ClassVar[tuple[float, float]]
    classes: ClassVar[tuple[int, ...] | None] = (0, 1)

    rows: Annotated[PositiveInt, Field(le=10**9)] = 2500
    """Examples in each visit, unless a number of steps is set. Every visit has new ones."""
    test_rows: Annotated[NonNegativeInt, Field(le=10**7)] = 1000
    """Examples that each context is tested on."""
    label_noise: float = 0.0

    def width(self) -> int:
        raise NotImplementedError

    def teachers(self, stages: Stages, rng: np.random.Generator) -> np.ndarray:
        """[stage, features + 1]: weights and bias. The label is whether the output is 0 or more."""
        raise NotImplementedError

    def material(self, catalog: Catalog | None, tasks: int | None) -> Material:
        each = np.ones(tasks or 1, np.int64)
        counts = np.ones((len(each), len(self.classes or [0])))
        # Test examples have negative numbers, which training never reaches.
        pools = (
            stretches(0 * each, self.rows * each),
            stretches(-self.test_rows * each, self.test_rows * each),
        )
        return Fixed(
            "generated",
            Source(),
            (self.width(),),
            self.classes,
            Cut(*pools, counts, counts > 0),
            self.input_range,
        )

    def apply(self, draft: Draft, stages: Stages, rng: np.random.Generator) -> None:
        draft.change("teacher", self.teachers(stages, rng)[stages.of])
        draft.label_noise = self.label_noise


class SEA(Generator):
    """Three features in [0, 10]; the label is whether x₁ + x₂ ≤ a threshold (Street and Kim 2001)."""

    input_range: ClassVar[tuple[float, float]] = (0.0, 10.0)

    thresholds: Annotated[tuple[float, ...], Field(min_length=1)] = (8.0, 9.0, 7.0, 9.5)
    """Taken in turn."""
    label_noise: Share = 0.1
    """The share of labels that are flipped."""

    def own_stages(self, catalog: Catalog | None) -> int:
        return len(self.thresholds)

    def width(self) -> int:
        return 3

    def teachers(self, stages: Stages, rng: np.random.Generator) -> np.ndarray:
        return np.array([[-1.0, -1.0, 0.0, bound] for bound in stages.in_turn("thresholds", self.thresholds)])


class TurningTeacher(Generator):
    """A teacher through the centre of the inputs, which turns in a plane that the seed picks."""

    features: Features = 10
    turn: float = 30.0
    """Degrees from one task to the next."""

    def width(self) -> int:
        return self.features

    def teachers(self, stages: Stages, rng: np.random.Generator) -> np.ndarray:
        plane = np.linalg.qr(rng.standard_normal((self.features, 2)))[0].T
        angles = np.deg2rad(self.turn) * np.arange(stages.count)
        weights = np.column_stack([np.cos(angles), np.sin(angles)]) @ plane
        return np.column_stack([weights, -weights.sum(1) * np.mean(self.input_range)])


class Hyperplane(TurningTeacher):
    """Features in [0, 1]; the label is the side of a rotating hyperplane (Hulten et al. 2001)."""

    input_range: ClassVar[tuple[float, float]] = (0.0, 1.0)

    label_noise: Share = 0.05
    """The share of labels that are flipped."""


class RegressionTeacher(TurningTeacher):
    """Features of variance 1; the target is their product with a rotating unit vector."""

    input_range: ClassVar[tuple[float, float]] = (-(3**0.5), 3**0.5)
    classes: ClassVar[None] = None

    label_noise: NonNegativeFloat = 0.1
    """The standard deviation of the noise on the targets."""
