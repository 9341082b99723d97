"""From handles to batches: the dataset's rows as their contexts show them."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl import randomness
from jaxcl.batch import Batch, Inputs
from jaxcl.losses import Criterion
from jaxcl.streams.contexts import Changes, Table
from jaxcl.streams.scaler import Scaler
from jaxcl.streams.stream import Handles, Stream
from jaxcl.streams.transforms import transform


class Source(NamedTuple):
    """The dataset, which lies on a device once for all runs. A generator has none."""

    x: Table = None
    """[examples, features]: flat rows are gathered twice as fast as images."""
    y: Table = None
    order: Table = None
    standardize: Table = None

    def rows(self, index: Array) -> Table:
        return None if self.x is None else self.x.at[index].get(mode="clip")


@dataclass(frozen=True)
class Reader:
    source: Source
    stream: Stream
    scaler: Scaler | None
    fetched: Array | None = None
    """The dataset's rows for the handles that this reader will be given, if they are at hand already."""

    def batch(self, handles: Handles, real: Array, *, replayed: bool = False) -> Batch:
        """Rows as training sees them. Padding is blank, so it gives nothing away."""
        inputs = self.inputs(
            handles, real, labelled=self.stream.form.annotation in ("train", "train_and_test")
        )
        y = jnp.where(real, self.labels(handles), 0)
        flags = jnp.full(real.shape, replayed)
        criterion = self.criterion(handles, y)
        return Batch(inputs.x, inputs.task, inputs.outputs, y, real.astype(jnp.float32), flags, criterion)

    def test_inputs(self, handles: Handles, real: Array) -> Inputs:
        return self.inputs(handles, real, labelled=self.stream.form.annotation == "train_and_test")

    def inputs(self, handles: Handles, real: Array, *, labelled: bool) -> Inputs:
        x = self.raw(handles.example)
        if self.scaler is not None:
            x = jnp.where(self.source.standardize, self.scaler(x), x)
        keys = randomness.derive(self.stream.key, "noise", handles.example, handles.context)
        # A test block has one context, whose coordinates are then worked out once for all its rows.
        shape, axis = self.stream.form.problem.input_shape, 0 if handles.context.ndim else None
        x = jax.vmap(functools.partial(transform, shape), (0, axis, 0))(x, self._changes(handles), keys)
        x = jnp.where(real[:, None], x, 0).reshape(-1, *shape)
        if not (labelled or self.stream.form.bandit):
            return Inputs(x, None, None)
        task = jnp.broadcast_to(handles.context, real.shape)
        return Inputs(x, task if labelled else None, self.stream.contexts.outputs[task])

    def raw(self, index: Array) -> Array:
        """[rows, features] in float32, before any scaling or change."""
        form = self.stream.form
        if form.input_range is not None:
            low, high = form.input_range
            keys = randomness.derive(self.stream.key, "inputs", index)[:, None]
            return low + (high - low) * randomness.uniform(
                keys, jnp.arange(math.prod(form.problem.input_shape))
            )
        x = self.source.rows(index) if self.fetched is None else self.fetched
        return x * jnp.float32(1 / 255) if x.dtype == jnp.uint8 else x

    def labels(self, handles: Handles) -> Array:
        form = self.stream.form
        y = self._taught(handles) if form.origin == "generated" else self.source.y[handles.example]
        return y if form.problem.regression else self.stream.contexts.labels[handles.context, y]

    def criterion(self, handles: Handles, y: Array) -> Criterion | None:
        table = self.stream.contexts.changes.criterion
        if table is None:
            return None
        label = jnp.zeros(y.shape, jnp.int32) if self.stream.form.problem.regression else y
        scale = self._sliding(handles, lambda context: table.scale[context, label])
        mix = self._sliding(handles, lambda context: table.mix[context])
        return Criterion(scale, jnp.broadcast_to(mix, (len(y), mix.shape[-1])))

    def _taught(self, handles: Handles) -> Array:
        teacher = self._changes(handles).teacher
        assert teacher is not None
        value = (self.raw(handles.example) * teacher[..., :-1]).sum(-1) + teacher[..., -1]
        key, noise = randomness.derive(self.stream.key, "label noise"), self.stream.label_noise
        if self.stream.form.problem.regression:
            return value + noise * randomness.normal(key, handles.example)
        return ((value >= 0) ^ (randomness.uniform(key, handles.example) < noise)).astype(jnp.int32)

    def _changes(self, handles: Handles) -> Changes:
        tables = self.stream.contexts.changes
        dials = tables._replace(permutation=None, criterion=None)
        changes = self._sliding(handles, lambda context: jax.tree.map(lambda table: table[context], dials))
        return changes._replace(
            permutation=None if tables.permutation is None else tables.permutation[handles.context]
        )

    def _sliding(self, handles: Handles, look_up: Any) -> Any:
        """A context's values or, under continuous drift, those between two visits' contexts."""
        if handles.moment is None:
            return look_up(handles.context)
        schedule = self.stream.schedule
        visit = handles.moment.astype(jnp.int32)
        share = handles.moment - visit

        def between(left: Array, right: Array) -> Array:
            return left + share.reshape(share.shape + (1,) * (left.ndim - share.ndim)) * (right - left)

        ends = (schedule.visits.context[jnp.minimum(at, schedule.length - 1)] for at in (visit, visit + 1))
        return jax.tree.map(between, *map(look_up, ends))
