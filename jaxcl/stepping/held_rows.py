"""With no dataset to index, a row is its own handle."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.batch import Batch
from jaxcl.control import Carried
from jaxcl.randomness import shuffled


def fetch(rows: Batch, real: Array, *, replayed: bool = True) -> Batch:
    x = jnp.where(real.reshape(-1, *[1] * (rows.x.ndim - 1)), rows.x, 0)
    flags = jnp.full(real.shape, replayed)
    return replace(rows, x=x, y=jnp.where(real, rows.y, 0), weight=real.astype(jnp.float32), replayed=flags)


@dataclass(frozen=True)
class HeldRows:
    """The `Past` of a learner that is fed by hand: the first `count` of `rows`."""

    rows: Batch
    count: Array

    def fold(self, visit: Callable[[Carried, Batch], Carried], start: Carried, rows: int = 256) -> Carried:
        def block(number: Array, carried: Carried) -> Carried:
            place = number * rows + jnp.arange(rows, dtype=jnp.int32)
            return visit(carried, fetch(self._at(place), place < self.count, replayed=False))

        return lax.fori_loop(0, -(-self.count // rows), block, start)

    def sample(self, rows: int, key: Array) -> tuple[Batch, Array]:
        place = jnp.arange(min(rows, len(self.rows.x)), dtype=jnp.int32)
        return self._at(
            shuffled(key, jnp.where(place < self.count, place, 0), self.count)
        ), place < self.count

    def _at(self, place: Array) -> Batch:
        return jax.tree.map(lambda leaf: leaf.at[place].get(mode="clip"), self.rows)
