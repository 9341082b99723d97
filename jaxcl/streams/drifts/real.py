"""Real concept drift: P(y|x) changes and P(x) does not."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from jaxcl.data.dataset import Label
from jaxcl.errors import InputError
from jaxcl.streams.drifts.base import Draft, Drift, Stages, membership, ordered, places, share_out
from jaxcl.streams.drifts.virtual import ClassOrder

BACKGROUND = "(background)"


class Relabelled(Drift):
    """The same inputs get other labels. The first task has the data's own."""

    how: Literal["permute", "flip"] = "permute"
    """Permute the labels anew in each task, or swap pairs of them back and forth."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the labels that change at each drift."""

    def apply(self, draft: Draft, stages: Stages, rng: np.random.Generator) -> None:
        count = len(self._labelled(draft.names))
        changing = round(self.fraction * count)
        if changing < 2:
            raise InputError(f"Relabelling needs 2 labels to exchange, but has {changing}. Raise fraction.")
        pairs = rng.permutation(count)[: changing // 2 * 2]
        maps = [np.arange(count)]
        for _ in range(1, stages.count):
            step = np.arange(count)
            if self.how == "flip":
                step[pairs] = pairs[::-1]
            else:
                # One cycle through the chosen labels leaves none of them in place.
                cycle = rng.permutation(count)[:changing]
                step[cycle] = np.roll(cycle, 1)
            maps.append(step[maps[-1]])
        draft.relabel(np.stack(maps)[stages.of])


class Merged(Drift):
    """Fine labels become coarse, a few groups at a time. A merged group goes by its first label."""

    groups: tuple[Annotated[tuple[Label, ...], Field(min_length=2)], ...] | None = None
    """The labels of each coarse class; by default neighbouring pairs of the sorted labels."""

    def apply(self, draft: Draft, stages: Stages, rng: np.random.Generator) -> None:
        draft.relabel(self._fine_to_coarse(draft, stages)[stages.of])

    def _fine_to_coarse(self, draft: Draft, stages: Stages) -> np.ndarray:
        names = self._labelled(draft.names)
        groups = self.groups or tuple(zip(names[::2], names[1::2], strict=False))
        members = places("groups", [label for group in groups for label in group], names)
        by_group = np.split(members, np.cumsum([len(group) for group in groups])[:-1])
        if stages.count - 1 > len(groups):
            raise InputError(
                f"{len(groups)} groups give at most {len(groups) + 1} tasks. Lower tasks or stages."
            )
        maps = np.tile(np.arange(len(names)), (stages.count, 1))
        for stage, due in enumerate(np.array_split(np.arange(len(groups)), max(stages.count - 1, 1)), 1):
            for group in due:
                maps[stage:, by_group[group]] = by_group[group][0]
        return maps


class Refined(Merged):
    """Coarse labels become fine, a few groups at a time. An unsplit group goes by its first label."""

    def apply(self, draft: Draft, stages: Stages, rng: np.random.Generator) -> None:
        draft.relabel(self._fine_to_coarse(draft, stages)[::-1][stages.of])


class Background(Drift):
    """All classes are always there, but each is labelled as background until a task names it."""

    naming_order: ClassOrder = "shuffled"
    """Shuffled gives each seed its own order. Classes that a list leaves out stay background."""

    def apply(self, draft: Draft, stages: Stages, rng: np.random.Generator) -> None:
        names = self._labelled(draft.names)
        parts = share_out(ordered("naming_order", self.naming_order, names, rng), stages.count, "classes")
        named = membership(parts, len(names)).cumsum(0) > 0
        draft.relabel(np.where(named, np.arange(len(names)), len(names))[stages.of], (*names, BACKGROUND))
