"""Replay of generated examples, with nothing stored."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from pydantic import PositiveFloat, PositiveInt

from jaxcl.batch import Batch
from jaxcl.learners.autoencoder import Autoencoder
from jaxcl.learners.learner import Past
from jaxcl.learners.rehearsal import new_share, two_means
from jaxcl.learners.strategy import Strategy
from jaxcl.learners.teacher import Teacher, distillation
from jaxcl.learners.view import View
from jaxcl.losses import restrict
from jaxcl.models.weights import Params


class Generators(NamedTuple):
    teacher: Teacher
    old: Autoencoder
    learning: Autoencoder
    optimizer: Any
    bounds: Array
    """[2, features]: the lowest and highest input so far, to which samples are clipped."""


class GenerativeReplay(Strategy):
    """Replays samples of the last task's VAE, labelled by the last task's model.

    In task t, L = 1/t × the stream's loss + (1 − 1/t) × the distillation loss on the samples; the VAE learns
    from both with the same weights. Shin et al. 2017, with the soft targets of van de Ven and Tolias 2018.
    """

    replay_batch: PositiveInt | None = None
    """Rows generated at each step; by default the batch size."""
    generator_hidden: tuple[PositiveInt, ...] = (256,)
    latent: PositiveInt = 20
    generator_rate: PositiveFloat = 1e-3
    """The learning rate of the VAE's Adam."""
    temperature: PositiveFloat = 2.0

    def init(self, view: View) -> Generators:
        features = math.prod(view.problem.input_shape)
        generator = Autoencoder(features, self.generator_hidden, self.latent, nnx.Rngs(view.key))
        optimizer = optax.adam(self.generator_rate).init(generator)
        return Generators(
            Teacher.untaught(view), generator, generator, optimizer, jnp.zeros((2, features), jnp.float32)
        )

    def rehearse(self, state: Generators, view: View) -> Batch:
        rows, stream, taught = self.replay_batch or view.problem.batch_size, view.stream, state.teacher.taught
        assert stream is not None
        for_inputs, for_tasks = jax.random.split(view.key)
        x = jnp.clip(state.old.sample(rows, for_inputs), *state.bounds).reshape(rows, *stream.x.shape[1:])
        chances = jnp.where(taught.any(1), 0, -1e9)
        task = jax.random.categorical(for_tasks, chances, shape=(rows,)).astype(jnp.int32)
        # Under reward feedback every row has valid actions.
        valid = None if stream.outputs is None else taught[task]
        hints: tuple[Any, Any] = (None, valid) if stream.task is None else (task, taught[task])
        blank = jax.tree.map(lambda leaf: jnp.zeros((rows, *leaf.shape[1:]), leaf.dtype), stream)
        return Batch(x, *hints, blank.y, blank.weight + taught.any(), ~blank.replayed, blank.criterion)

    def weigh(self, state: Generators, view: View, batch: Batch) -> Array:
        return two_means(batch.replayed, batch.weight, new_share(view), 1 - new_share(view))

    def criterion(self, state: Generators, view: View, batch: Batch, logits: Array) -> Array:
        own = jax.tree.map(lambda leaf: leaf[view.own], batch)
        taught, active = state.teacher.taught[own.task if view.by_task else 0], view.active(own)
        targets = restrict(state.teacher.logits(view, own), taught | ~state.teacher.taught.any())
        return (
            batch.losses(logits)
            .at[view.own]
            .set(distillation(logits[view.own], targets, active, self.temperature))
        )

    def after_step(self, state: Generators, view: View, gradients: Params, update: Params) -> Generators:
        assert view.stream is not None and view.rehearsed is not None
        new, old = (each.x.reshape(len(each.x), -1) for each in (view.stream, view.rehearsed))
        weight = jnp.concatenate([view.stream.weight, view.rehearsed.weight])
        weight *= two_means(jnp.arange(len(weight)) >= len(new), weight, new_share(view), 1 - new_share(view))
        slope = jax.grad(Autoencoder.loss)(state.learning, jnp.concatenate([new, old]), weight, view.key)
        change, optimizer = optax.adam(self.generator_rate).update(slope, state.optimizer)
        return state._replace(learning=optax.apply_updates(state.learning, change), optimizer=optimizer)

    def end_task(self, state: Generators, view: View, past: Past) -> Generators:
        def widen(bounds: Array, batch: Batch) -> Array:
            x, real = batch.x.reshape(len(batch.x), -1), (batch.weight > 0)[:, None]
            return jnp.stack(
                [
                    jnp.where(real, x, bounds[0]).min(0).clip(max=bounds[0]),
                    jnp.where(real, x, bounds[1]).max(0).clip(min=bounds[1]),
                ]
            )

        bounds = jnp.where(state.teacher.taught.any(), state.bounds, jnp.float32([[jnp.inf], [-jnp.inf]]))
        return state._replace(
            teacher=state.teacher.renewed(view, past), old=state.learning, bounds=past.fold(widen, bounds)
        )
