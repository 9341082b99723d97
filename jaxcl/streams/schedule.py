"""From a pattern and an amount of training to the table of visits."""

from typing import NamedTuple

import numpy as np

from jaxcl.errors import InputError
from jaxcl.randomness import host_generator
from jaxcl.streams.contexts import Contexts
from jaxcl.streams.intensities import Gradual
from jaxcl.streams.patterns import Once
from jaxcl.streams.scenario import Scenario
from jaxcl.streams.stream import Origin, Schedule, Visits

MAX_ROWS = 2_000_000_000
MAX_BLENDED_ROWS = 100_000_000


class Pace(NamedTuple):
    batch_size: int
    epochs: int | None = None
    steps: int | None = None
    visits: int | None = None
    """Ends the stream after so many."""


def make_schedule(
    scenario: Scenario, contexts: Contexts, origin: Origin, pace: Pace, blend: Gradual | None, seed: int
) -> Schedule:
    context, steps = scenario.pattern.visits(len(contexts.labels), host_generator(seed, "pattern"))
    context, steps = context[: pace.visits], None if steps is None else steps[: pace.visits]
    if steps is not None and scenario.steps:
        raise InputError("This pattern sets the length of each visit itself. Remove steps, and set length.")
    if steps is None and (fixed := scenario.steps or pace.steps):
        steps = np.full(len(context), min(fixed, MAX_ROWS + 1))
    batch, size = pace.batch_size, contexts.train.sizes[context].astype(np.int64)
    by_epochs = steps is None
    if steps is None:
        lap = -(-size // batch) * batch
        steps = lap // batch * min(pace.epochs or 1, MAX_ROWS + 1)
    elif origin == "recorded":
        raise InputError(
            "A recorded stream plays every row, so it takes epochs, not steps or a random pattern."
        )
    else:
        lap = size = steps * batch if origin == "generated" else size
    limit = MAX_BLENDED_ROWS if blend else MAX_ROWS
    if steps.sum(dtype=float) * batch + lap.max() > limit:
        raise InputError(
            f"The stream is past the limit of {limit:,} rows for one run. Lower epochs, steps or tasks."
        )

    slots, stop = steps * batch, np.cumsum(steps)
    start = stop - steps
    laps_before, resume_at = np.divmod(_earlier_total(slots, context), lap)
    if origin == "generated":
        laps_before, resume_at = np.cumsum(size) - size, 0 * size
    novel = slots if blend else np.minimum(slots, lap + -resume_at % lap)
    signal = _signals(scenario, contexts, context)
    columns = (context, start, stop, size, lap, laps_before, slots - (lap - size), start * batch + novel)
    visits = Visits(
        *(column.astype(np.int32) for column in columns), signal, np.cumsum(signal, dtype=np.int32) - signal
    )  # type: ignore[call-arg]
    may_resume = not by_epochs and origin == "sampled" and not isinstance(scenario.pattern, Once)
    return Schedule(
        visits,
        np.int32(len(context)),
        resume_at.astype(np.int32) if may_resume else None,
        _blended_slots(visits, batch, blend, seed) if blend else None,
    )


def _earlier_total(amounts: np.ndarray, context: np.ndarray) -> np.ndarray:
    """For each visit, the sum of `amounts` over the earlier visits to its context."""
    order = np.argsort(context, kind="stable")
    before = np.cumsum(amounts[order]) - amounts[order]
    totals = np.empty_like(amounts)
    totals[order] = before - before[np.searchsorted(context[order], context[order])]
    return totals


def _signals(scenario: Scenario, contexts: Contexts, context: np.ndarray) -> np.ndarray:
    """Every boundary if they are annotated. A change of criterion is announced in any case."""
    signal = np.full(len(context), scenario.annotation != "none")
    for table in contexts.changes.criterion or ():
        signal[:-1] |= (table[context[1:]] != table[context[:-1]]).any(1)
    return signal


def _blended_slots(visits: Visits, batch: int, blend: Gradual, seed: int) -> np.ndarray:
    """Only real rows change places, so the padding stays at the ends of laps."""
    visit = np.repeat(np.arange(len(visits.context)), (visits.stop - visits.start) * batch)
    slot = np.arange(len(visit), dtype=np.int32)
    real = np.flatnonzero((slot - visits.start[visit] * batch) % visits.lap[visit] < visits.size[visit])
    slot[real] = real[blend.reorder(np.bincount(visit[real]), host_generator(seed, "blend"))]
    return slot
