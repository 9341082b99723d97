"""The `Past` of a learner whose task cannot be drawn again from a stream, and the sample behind it."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.batch import Batch
from jaxcl.control import Carried, blocks_for
from jaxcl.learners.learner import Arrival, Learner, Need, State, World
from jaxcl.learners.memory import Reservoir, Stored
from jaxcl.randomness import derive, shuffled


@dataclass(frozen=True)
class HeldRows:
    """The rows behind the first `count` of `handles`."""

    handles: Any
    fresh: Array
    count: Array
    fetch: Callable[[Any, Array], Batch]

    def fold(self, visit: Callable[[Carried, Batch], Carried], start: Carried, rows: int = 256) -> Carried:
        def block(number: Array, carried: Carried) -> Carried:
            place = number * rows + jnp.arange(rows, dtype=jnp.int32)
            batch = self.fetch(self._at(place)[0], place < self.count)
            return visit(carried, replace(batch, replayed=jnp.zeros(rows, bool)))

        return lax.fori_loop(0, blocks_for(self.count, len(self.fresh), rows), block, start)

    def sample(self, rows: int, key: Array) -> tuple[Any, Array]:
        place = jnp.arange(min(rows, len(self.fresh)), dtype=jnp.int32)
        real = place < self.count
        handles, fresh = self._at(shuffled(key, jnp.where(real, place, 0), jnp.maximum(self.count, 1)))
        return handles, real & fresh

    def _at(self, place: Array) -> tuple[Any, Array]:
        return jax.tree.map(lambda leaf: leaf.at[place].get(mode="clip"), (self.handles, self.fresh))


@dataclass(frozen=True)
class RecentRows:
    """A uniform sample of the rows since the last boundary, in a state's fields `sample` and `has_fresh`."""

    size: int

    def init(self, learner: Learner, state: State, world: World, needs: Container[Need]) -> Stored | None:
        """None unless the learner reads its task. Only then is a sample kept, and counted as memory."""
        if "boundaries" in needs:
            try:
                learner.end_task(state, _Unread(), replace(world, boundaries=jnp.int32(1)))
            except _ReadError:
                return self._reservoir.init((world.handle, jnp.bool(False)), world.problem)
        return None

    def offer(self, state: State, arrival: Arrival, world: World) -> State:
        if state.sample is None:
            return state
        # Repeats stand in for a task that brings no fresh row, such as one that returns.
        has_fresh = state.has_fresh | arrival.fresh.any()
        wanted = jnp.where(has_fresh, arrival.fresh, arrival.batch.weight > 0)
        offered = replace(arrival, handles=(arrival.handles, arrival.fresh), fresh=wanted)
        sample = self._reservoir.offer(state.sample, offered, derive(world.key, "sample"))
        # Slots count as stored until they are written over.
        sample = sample._replace(filled=jnp.maximum(sample.filled, state.sample.filled))
        return state._replace(sample=sample, has_fresh=has_fresh)

    def take(self, state: State, world: World) -> tuple[State, Any]:
        """The state with its sample begun anew, and the `Past` that the sample held."""
        if (sample := state.sample) is None:
            return state, _Unread()
        handles, fresh = sample.handles
        past = HeldRows(handles, fresh, jnp.minimum(sample.ledger[0], sample.filled), world.fetch)
        sample = sample._replace(ledger=self._reservoir.empty_ledger(world.problem))
        return state._replace(sample=sample, has_fresh=jnp.bool(False)), past

    @property
    def _reservoir(self) -> Reservoir:
        return Reservoir(capacity=self.size)


class _ReadError(Exception):
    pass


class _Unread:
    def fold(self, *_: Any, **__: Any) -> Any:
        raise _ReadError

    sample = fold
