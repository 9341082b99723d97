"""The `Past` of a learner whose task cannot be drawn again from a stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.batch import Batch
from jaxcl.control import Carried
from jaxcl.randomness import shuffled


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

        return lax.fori_loop(0, -(-self.count // rows), block, start)

    def sample(self, rows: int, key: Array) -> tuple[Any, Array]:
        place = jnp.arange(min(rows, len(self.fresh)), dtype=jnp.int32)
        real = place < self.count
        handles, fresh = self._at(shuffled(key, jnp.where(real, place, 0), jnp.maximum(self.count, 1)))
        return handles, real & fresh

    def _at(self, place: Array) -> tuple[Any, Array]:
        return jax.tree.map(lambda leaf: leaf.at[place].get(mode="clip"), (self.handles, self.fresh))
