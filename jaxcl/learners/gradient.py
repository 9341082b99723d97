"""The learner that trains a network by gradient descent, as its strategies say."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.batch import Batch, Inputs, concatenate
from jaxcl.errors import InputError
from jaxcl.learners.learner import Arrival, Learner, Need, Past, State, World, declared_needs, overrides
from jaxcl.learners.memory import Memory
from jaxcl.learners.strategy import Changed, Strategy, View
from jaxcl.learners.train import Train
from jaxcl.losses import masked_mean, restrict
from jaxcl.models.network import Network, Params
from jaxcl.randomness import derive, jax_key


class GradientState(NamedTuple):
    params: Params
    optimizer: Any
    memory: Any
    strategies: tuple[State, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GatedNetwork:
    """The predictor. It holds only the strategies that gate, so most methods share one evaluator."""

    network: Network = field(metadata={"static": True})
    params: Params
    gates: list[tuple[Strategy, State]]

    def __call__(self, inputs: Inputs) -> Array:
        return restrict(self.network(self.params, inputs.x, inputs.task), self.active(inputs))

    def active(self, inputs: Inputs) -> Array | None:
        return _product(strategy.gate(state, inputs) for strategy, state in self.gates)


class GradientLearner(Learner):
    """One step: rehearse, take the gradient of the summed terms, project, update, remember."""

    strategies: tuple[Strategy, ...] = ()

    def check(self) -> None:
        memories = {strategy.memory() for strategy in self.strategies} - {None}
        if len(memories) > 1:
            raise InputError(
                "The strategies of one method share one memory. Give them the same settings for it."
            )
        for strategy in self.strategies:
            if "memory" in strategy.needs and not memories:
                raise InputError(f"{type(strategy).__name__} needs a memory. Combine it with replay.")

    def requirements(self, train: Train) -> dict[Need, str]:
        needs: dict[Need, str] = {}
        if train.reset_optimizer:
            needs["boundaries"] = "reset_optimizer"
        if train.outputs == "task":
            needs["task_in_training"] = 'outputs = "task"'
        for strategy in self.strategies:
            needs |= declared_needs(strategy, Strategy)
            if strategy.head_per_task:
                needs["task_at_test"] = type(strategy).__name__
        return needs

    def init(self, world: World) -> GradientState:
        params = self._network(world).init(jax_key(derive(world.key, "weights")))
        memory = self._memory()
        stored = memory.init(world.handle, world.problem) if memory else None
        state = GradientState(params, world.train.transformation().init(params), stored, ())
        pairs = zip(self.strategies, self._views(state, world, "init"), strict=True)
        return state._replace(strategies=tuple(strategy.init(view) for strategy, view in pairs))

    def step(self, state: GradientState, arrival: Arrival, world: World) -> tuple[GradientState, Array]:
        stream = arrival.batch

        def hooks(name: str, at: GradientState = state) -> Iterable[tuple[Strategy, State, View]]:
            return zip(self.strategies, at.strategies, self._views(at, world, name, stream), strict=True)

        rehearsed = [strategy.rehearse(own, view) for strategy, own, view in hooks("rehearse")]
        batch = concatenate([stream, *(rows for rows in rehearsed if rows is not None)])
        weight = _product([batch.weight, *(s.weigh(own, view, batch) for s, own, view in hooks("weigh"))])
        active = self._active(state, world, stream, batch)

        def objective(params: Params) -> tuple[Array, Array]:
            logits = self._network(world)(params, batch.x, batch.task)
            terms: list[Array | None] = [masked_mean(batch.losses(restrict(logits, active)), weight)]
            for strategy, own, view in hooks("loss", state._replace(params=params)):
                terms += [strategy.loss(own, view, batch, logits), strategy.penalty(own, params)]
            return sum(term for term in terms if term is not None), logits  # type: ignore[return-value]

        gradients, logits = jax.grad(objective, has_aux=True)(state.params)
        for strategy, own, view in hooks("project"):
            gradients = strategy.project(own, view, gradients)
        update, optimizer = world.train.transformation().update(gradients, state.optimizer, state.params)
        for strategy, own, view in hooks("freeze"):
            if (movable := strategy.freeze(own, view, batch)) is not None:
                update = jax.tree.map(lambda mask, change: jnp.where(mask, change, 0), movable, update)

        stored = self._remember(state.memory, arrival, world, gradients)
        after = GradientState(optax.apply_updates(state.params, update), optimizer, stored, state.strategies)
        predicted = restrict(logits[: len(stream.x)], self.predictor(state, world).active(arrival.as_at_test))
        return self._in_order(after, world, "after_step", stream, gradients, update), predicted

    def end_task(self, state: GradientState, past: Past, world: World) -> GradientState:
        state = self._in_order(state, world, "end_task", None, past)
        if world.train.reset_optimizer:
            return state._replace(optimizer=world.train.transformation().init(state.params))
        return state

    def predictor(self, state: GradientState, world: World) -> GatedNetwork:
        # While the strategies' states are being made there are none yet.
        pairs = zip(self.strategies, state.strategies, strict=False)
        gates = [(strategy, own) for strategy, own in pairs if overrides(strategy, Strategy, "gate")]
        return GatedNetwork(self._network(world), state.params, gates)

    def _network(self, world: World) -> Network:
        problem = world.problem
        split = problem.tasks_share_labels and any(strategy.head_per_task for strategy in self.strategies)
        return Network(world.model, problem.input_shape, problem.outputs, (split and problem.tasks) or 1)

    def _memory(self) -> Memory | None:
        return next(filter(None, (strategy.memory() for strategy in self.strategies)), None)

    def _remember(self, stored: Any, arrival: Arrival, world: World, gradients: Params) -> Any:
        memory = self._memory()
        if memory is None:
            return None
        # Depending on a gradient puts the write after this step's reads. XLA would otherwise copy the
        # whole memory at every step to keep them apart.
        sound = ~jnp.isnan(min(jax.tree.leaves(gradients), key=jnp.size).ravel()[0])
        return memory.offer(stored, replace(arrival, fresh=arrival.fresh & sound), derive(world.key, "offer"))

    def _active(self, state: GradientState, world: World, stream: Batch | None, rows: Inputs) -> Array | None:
        """The outputs that the training loss runs over."""
        allowed = rows.outputs if world.train.outputs == "task" else None
        if world.train.outputs == "seen":
            seen = world.seen
            if stream is not None:
                seen |= ((stream.y[:, None] == jnp.arange(len(seen))) & (stream.weight > 0)[:, None]).any(0)
            allowed = jnp.broadcast_to(seen, (len(rows.x), len(seen)))
        return _product([allowed, self.predictor(state, world).active(rows)])

    def _views(
        self, state: GradientState, world: World, hook: str, stream: Batch | None = None
    ) -> list[View]:
        def recall(key: Array, count: int) -> Batch:
            memory = self._memory()
            if memory is None:
                raise InputError("A strategy recalls rows, but there is no memory. Combine it with replay.")
            return world.fetch(*memory.draw(state.memory, count, derive(key, "recall")))

        # Keys go by name, so adding a strategy does not change the draws of the others.
        names = [type(strategy).__name__ for strategy in self.strategies]
        keys = [derive(world.key, f"{hook} {name} {names[:at].count(name)}") for at, name in enumerate(names)]
        shared = (world.problem, self._network(world), state.params, state.optimizer)
        clock = (world.step, world.boundaries, world.seen)
        active = functools.partial(self._active, state, world, stream)
        return [View(*shared, *clock, stream, functools.partial(recall, key), active, key) for key in keys]

    def _in_order(
        self, state: GradientState, world: World, hook: str, stream: Batch | None, *arguments: Any
    ) -> GradientState:
        """Runs a hook that returns state, letting each strategy see what the earlier ones changed."""
        for at, strategy in enumerate(self.strategies):
            view = self._views(state, world, hook, stream)[at]
            result = getattr(strategy, hook)(state.strategies[at], view, *arguments)
            own, params, optimizer = result if isinstance(result, Changed) else Changed(result)
            state = GradientState(
                state.params if params is None else params,
                state.optimizer if optimizer is None else optimizer,
                state.memory,
                (*state.strategies[:at], own, *state.strategies[at + 1 :]),
            )
        return state


def _product(factors: Iterable[Array | None]) -> Any:
    present = [factor for factor in factors if factor is not None]
    return functools.reduce(jnp.multiply, present) if present else None
