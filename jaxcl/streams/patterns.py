"""The order in which contexts come (sections 5.1 and 5.2 of the paper)."""

import math
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from jaxcl.errors import InputError
from jaxcl.options import Options

MAX_VISITS = 10_000_000


class Pattern(Options):
    random: ClassVar[bool] = False
    """Whether the times of the switches are left to chance."""

    def own_tasks(self) -> int | None:
        """The number of contexts that the options imply."""
        return None

    def visits(self, tasks: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        """Each visit's context and, if the pattern decides that, its number of steps."""
        raise NotImplementedError


class Once(Pattern):
    """Non-backtracking: each context comes once, in order."""

    def visits(self, tasks: int, rng: np.random.Generator) -> tuple[np.ndarray, None]:
        return np.arange(tasks), None


class Cyclic(Pattern):
    """All contexts in order, again and again."""

    cycles: PositiveInt = 2

    def visits(self, tasks: int, rng: np.random.Generator) -> tuple[np.ndarray, None]:
        if self.cycles * tasks > MAX_VISITS:
            raise InputError(f"cycles × tasks is past the limit of {MAX_VISITS:,} visits. Lower cycles.")
        return np.tile(np.arange(tasks), self.cycles), None


class Sequence(Pattern):
    """The contexts in a listed order."""

    contexts: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    """Each visit's context, counted from 0."""

    def own_tasks(self) -> int:
        return max(self.contexts) + 1

    def visits(self, tasks: int, rng: np.random.Generator) -> tuple[np.ndarray, None]:
        if max(self.contexts) >= tasks:
            raise InputError(
                f"contexts names {max(self.contexts)}, but the {tasks} tasks are 0 to {tasks - 1}."
            )
        return np.array(self.contexts), None


class Markov(Pattern):
    """A closed world: stay with probability α, or go to any other context. Each seed has its own path."""

    random: ClassVar[bool] = True

    stay: Annotated[float, Field(ge=0, le=1)] = 0.98
    """α"""
    length: PositiveInt = 1000
    """The steps in the whole stream. It takes the place of epochs and steps."""
    period: PositiveInt = 1
    """The steps between chances to switch."""

    def check(self) -> None:
        if self.length // self.period > MAX_VISITS:
            raise InputError(f"length / period is past the limit of {MAX_VISITS:,}. Raise period.")

    def visits(self, tasks: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        if tasks < 2:
            raise InputError("A Markov chain needs at least 2 tasks.")
        chances = np.arange(self.period, self.length, self.period)
        switches = chances[rng.random(len(chances)) >= self.stay]
        return self._walk(len(switches), tasks, rng), np.diff([0, *switches, self.length])

    def _walk(self, switches: int, tasks: int, rng: np.random.Generator) -> np.ndarray:
        return np.cumsum([0, *rng.integers(1, tasks, switches)]) % tasks


class OpenEnded(Markov):
    """An open world: a Markov chain whose switches lead to contexts that were never seen."""

    novelty: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The probability that a switch leads to a new context and not back to a known one."""

    def own_tasks(self) -> int:
        chances = (self.length - 1) // self.period
        expected = chances * (1 - self.stay) * self.novelty
        # By Bernstein's inequality fewer than one seed in 10^9 needs more.
        return max(2, min(chances + 1, math.ceil(expected + 6.5 * math.sqrt(expected) + 16)))

    def _walk(self, switches: int, tasks: int, rng: np.random.Generator) -> np.ndarray:
        if tasks < self.own_tasks():
            raise InputError(
                f"This open-ended stream may need {self.own_tasks()} contexts, but there are {tasks} tasks. "
                "Leave tasks out, raise stay or period, or lower length."
            )
        path, known = [0], 1
        for chance, pick in rng.random((switches, 2)):
            if known == 1 or (chance < self.novelty and known < tasks):
                path.append(known)
                known += 1
            else:
                path.append((path[-1] + 1 + int(pick * (known - 1))) % known)
        return np.array(path)


PATTERNS: dict[str, type[Pattern]] = {
    "once": Once,
    "cyclic": Cyclic,
    "sequence": Sequence,
    "markov": Markov,
    "open_ended": OpenEnded,
}
