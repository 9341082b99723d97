"""Drift detectors with a state of fixed size, which run inside the compiled loop."""

from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from jaxcl.batch import Batch
from jaxcl.errors import InputError
from jaxcl.learners.learner import Need, State
from jaxcl.learners.memory import MAX_CAPACITY
from jaxcl.options import Options

# After 2^20 rows without an alarm a detector starts afresh, before its float32 sums lose their precision.
LEVELS = 20


class Detector(Options):
    """What tells a method of a drift in place of the scenario's annotation."""

    on_alarm: Literal["boundary", "drop_memory", "reset"] = "boundary"
    """An alarm is a boundary; or also empties the memory; or the learner starts anew."""
    sample: Annotated[int, Field(gt=0, le=MAX_CAPACITY)] = 500
    """How many rows since the last alarm are kept, for a method that reads its task at a boundary."""

    def requirements(self) -> dict[Need, str]:
        return {}

    def init(self) -> State:
        return None

    def observe(self, state: State, batch: Batch, logits: Array, step: Array) -> tuple[State, Array]:
        """The new state, and whether this step raises an alarm. `logits` are from before the update."""
        raise NotImplementedError


class Periodic(Detector):
    """An alarm at a fixed period, whatever the stream does."""

    period: PositiveInt
    """Updates from one alarm to the next."""

    def observe(self, state: State, batch: Batch, logits: Array, step: Array) -> tuple[State, Array]:
        return state, (step + 1) % self.period == 0


class Window(NamedTuple):
    """The values since the detector last started afresh."""

    size: Array
    mean: Array
    squares: Array
    """The sum of squared deviations from the mean."""
    own: Any


class RowByRow(Detector):
    """Takes one value for each row of the stream, and starts afresh after any change."""

    watch: Literal["error", "loss"] = "error"
    """Whether the prediction was wrong, or its loss."""

    def start(self) -> Any:
        """The detector's own part of the state."""
        raise NotImplementedError

    def update(self, window: Window, value: Array) -> tuple[Any, Array, Array]:
        """Its own part, whether it finds a change, and whether that is an alarm. `window` has the value."""
        raise NotImplementedError

    def requirements(self) -> dict[Need, str]:
        return {"classes": 'watch = "error"'} if self.watch == "error" else {}

    def init(self) -> Window:
        return Window(jnp.int32(0), jnp.float32(0), jnp.float32(0), self.start())

    def observe(self, state: Window, batch: Batch, logits: Array, step: Array) -> tuple[Window, Array]:
        values = batch.errors(logits) if self.watch == "error" else batch.losses(logits)
        state, alarms = lax.scan(self._take, state, (values.astype(jnp.float32), batch.weight > 0))
        return state, alarms.any()

    def alarms(self, values: Any) -> np.ndarray:
        """The places in a sequence of numbers at which it raises an alarm."""
        values = np.asarray(values, np.float32)
        if values.ndim != 1 or not np.isfinite(values).all():
            raise InputError("A detector takes a flat sequence of finite numbers.")
        rows = jnp.asarray(values), jnp.ones(len(values), bool)
        return np.flatnonzero(lax.scan(self._take, self.init(), rows)[1])

    def _take(self, old: Window, row: tuple[Array, Array]) -> tuple[Window, Array]:
        value, real = row
        mean = old.mean + (value - old.mean) / (old.size + 1)
        new = Window(old.size + 1, mean, old.squares + (value - old.mean) * (value - mean), old.own)
        own, changed, alarm = self.update(new, value)
        afresh = changed | (new.size == 2**LEVELS)

        def chosen(blank: Array, new: Array, old: Array) -> Array:
            return jnp.where(real, jnp.where(afresh, blank, new), old)

        return jax.tree.map(chosen, self.init(), new._replace(own=own), old), real & alarm


class PageHinkley(RowByRow):
    """Sums each value's excess over the running mean, and alarms when the sum has risen by `threshold`.

    g ← max(0, g + x − mean − delta). Page 1954, "Continuous inspection schemes".
    """

    threshold: PositiveFloat = 50.0
    delta: NonNegativeFloat = 0.005
    """The excess that is tolerated."""
    direction: Literal["up", "both"] = "up"
    """Whether a fall is an alarm too. A learner's error falls whenever it learns."""
    warm_up: PositiveInt = 30
    """The rows that it needs for an alarm."""

    def start(self) -> Array:
        return jnp.zeros(1 if self.direction == "up" else 2, jnp.float32)

    def update(self, window: Window, value: Array) -> tuple[Array, Array, Array]:
        signs = jnp.array([1, -1][: len(window.own)], jnp.float32)
        sums = jnp.maximum(window.own + signs * (value - window.mean) - self.delta, 0).astype(jnp.float32)
        alarm = (sums > self.threshold).any() & (window.size >= self.warm_up)
        return sums, alarm, alarm


class DDM(RowByRow):
    """Alarms when the error rate p and its deviation s pass their best: p + s > p* + threshold × s*.

    Gama et al. 2004, "Learning with drift detection".
    """

    watch: Literal["error"] = "error"
    threshold: Annotated[float, Field(ge=1)] = 3.0
    warm_up: PositiveInt = 30
    """The rows that it lets pass before it looks for the best."""

    def start(self) -> Array:
        return jnp.full(2, jnp.inf, jnp.float32)

    def update(self, window: Window, value: Array) -> tuple[Array, Array, Array]:
        now = jnp.stack([window.mean, jnp.sqrt(window.mean * (1 - window.mean) / window.size)])
        best = jnp.where((window.size > self.warm_up) & (now.sum() <= window.own.sum()), now, window.own)
        alarm = now.sum() > best[0] + self.threshold * best[1]
        return best, alarm, alarm


class ADWIN(RowByRow):
    """Alarms when the older and the newer part of its window differ in their means, for some cut.

    Cuts lie between the buckets of an exponential histogram. Bifet and Gavaldà 2007, "Learning from
    time-changing data with adaptive windowing".
    """

    delta: Annotated[float, Field(gt=0, lt=1)] = 0.002
    """The chance of a false alarm that each check allows."""
    direction: Literal["up", "both"] = "up"
    """Whether a fall is an alarm too. Either way it starts a new window."""
    clock: PositiveInt = 32
    """Rows from one check to the next."""

    def start(self) -> Array:
        return jnp.zeros(_RING.shape, jnp.float32)

    def update(self, window: Window, value: Array) -> tuple[Array, Array, Array]:
        # Which buckets exist follows from the window's size alone. So in place of merging buckets, each
        # level keeps a ring with the sum of all values since each of its latest multiples of 2^level.
        size = window.size
        number = (size >> _LEVEL) - ((size >> _LEVEL) - _RING & _RING.shape[1] - 1)
        older = number << _LEVEL
        since = jnp.where(older == size, 0, window.own + value)
        made, merged = (((size + _BUCKETS - 1) >> level) - _BUCKETS + 1 for level in (_LEVEL, _LEVEL + 1))
        newer = size - older
        is_cut = (number > 2 * merged) & (number <= made) & (jnp.minimum(older, newer) >= _SHORTEST)

        rise = (since / newer - window.mean) * size / older
        spread = jnp.log(2 * jnp.log(size) / self.delta) * sum(
            1 / (n - _SHORTEST + 1) for n in (older, newer)
        )
        bound = jnp.sqrt(2 * spread * window.squares / size) + 2 / 3 * spread
        differs = is_cut & (jnp.abs(rise) > bound) & (size % self.clock == 0) & (size > 2 * _SHORTEST)
        return since, differs.any(), (differs & ((rise > 0) | (self.direction == "both"))).any()


# The most buckets of one size, and the fewest values on either side of a cut.
_BUCKETS, _SHORTEST = 5, 5
_LEVEL, _RING = np.indices((LEVELS - 2, 16), np.int32)

DETECTORS: dict[str, type[Detector]] = {
    "page_hinkley": PageHinkley,
    "ddm": DDM,
    "adwin": ADWIN,
    "periodic": Periodic,
}
