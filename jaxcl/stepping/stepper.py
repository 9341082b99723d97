"""Steps one learner by hand."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.batch import Batch, Inputs, Problem
from jaxcl.errors import InputError
from jaxcl.learners.learner import Arrival, Learner, State, World
from jaxcl.learners.method import Method
from jaxcl.learners.train import Train
from jaxcl.losses import Criterion
from jaxcl.models import MLP, Model, UserModel
from jaxcl.options import count_variants
from jaxcl.randomness import derive, root_key
from jaxcl.stepping.held_rows import HeldRows, fetch
from jaxcl.stepping.layout import Layout, padded
from jaxcl.streams.scaler import Scaler

PREDICTED_ROWS = 1024


class Clock(NamedTuple):
    key: Any
    step: Any
    boundaries: Any
    last_boundary: Any
    seen: Any


class Stepper:
    """One learner, fed by hand. `state` is its pytree; memory holds the rows themselves.

    `labels` is a count, a list, or None for regression. `tasks` lists each task's labels, for methods
    that use task labels. `method`, `model` and `train` are the objects that `jaxcl.run` takes.
    """

    scaler: tuple[Scaler, np.ndarray] | None = None
    """The moments by which the marked features are standardised."""
    criterion: Criterion | None = None

    def __init__(
        self,
        method: Any,
        input_shape: Sequence[int],
        labels: int | Iterable[Any] | None,
        *,
        tasks: Iterable[Iterable[Any]] | None = None,
        model: Any = None,
        train: Train | None = None,
        seed: int = 0,
    ) -> None:
        method = Method.of(method)
        self.train = (train or Train()).overridden_by(method.train)
        self.model = MLP() if model is None else model if isinstance(model, Model) else UserModel.of(model)
        if count_variants((method, self.train, self.model)) > 1:
            raise InputError("A Stepper holds one run, so it takes no sweep. Choose one value.")
        self.learner = method.learner()
        names = None if labels is None else range(labels) if isinstance(labels, int) else labels
        own_labels = tuple(map(_plain, tasks or ())) or None
        self.layout = Layout(tuple(input_shape), None if names is None else _plain(names), own_labels)
        self.problem = self.layout.problem(self.train.batch_size)
        self._needs = self.learner.requirements(self.train)
        for need, part in self._needs.items():
            if need.startswith("task") and not tasks:
                raise InputError(
                    f"{part} needs task labels. List each task's labels, as in tasks=[[0, 1], [2, 3]]."
                )
            if need == "classes" and labels is None:
                raise InputError(f"{part} needs classes, and labels=None is a regression.")
        zero = np.int32(0)
        self.clock = Clock(root_key(seed), zero, zero, zero, np.zeros(self.problem.outputs, bool))
        self._presented: list[Batch] = []
        self.state = self._call(_init)

    def step(self, x: Any, y: Any, task: Any = None, *, fresh: bool = True) -> np.ndarray:
        """One update on at most a batch of rows. Gives their logits from before it.

        Pass `fresh=False` for rows that were presented before, which memory and `end_task` then skip.
        """
        batch = self.layout.batch(self._inputs(x, task), y, self.criterion)
        if not 0 < len(batch.x) <= self.problem.batch_size:
            raise InputError(
                f"A step takes 1 to train.batch_size = {self.problem.batch_size} rows; got {len(batch.x)}."
            )
        self.state, self.clock, logits = self._call(
            _step, self.state, padded(batch, self.problem.batch_size), fresh
        )
        if fresh and "boundaries" in self._needs:
            self._presented.append(batch)
        return np.asarray(logits)[: len(batch.x)]

    def end_task(self) -> None:
        """Signals a boundary. The learner may read the fresh rows since the previous one."""
        self.clock = self.clock._replace(boundaries=self.clock.boundaries + 1)
        if self._presented:
            rows = jax.tree.map(lambda *parts: np.concatenate(parts), *self._presented)
            held = padded(rows, 1 << (len(rows.x) - 1).bit_length())
            self.state, self._presented = self._call(_end_task, self.state, held, np.int32(len(rows.x))), []
        self.clock = self.clock._replace(last_boundary=self.clock.step)

    def logits(self, x: Any, task: Any = None) -> np.ndarray:
        """[rows, outputs] for raw inputs. uint8 is divided by 255, as in training."""
        if task is None and (part := self._needs.get("task_at_test")):
            raise InputError(f"{part} predicts by the task label. Give it with task=.")
        inputs, blocks = self._inputs(x, task), [np.zeros((0, self.problem.outputs), np.float32)]
        size = min(1 << (len(inputs.x) - 1).bit_length(), PREDICTED_ROWS)
        for first in range(0, len(inputs.x), size):
            block = jax.tree.map(lambda leaf: leaf[first : first + size], inputs)  # noqa: B023
            blocks.append(np.asarray(self._call(_predict, self.state, padded(block, size)))[: len(block.x)])
        return np.concatenate(blocks)

    def predict(self, x: Any, task: Any = None) -> np.ndarray:
        """The likeliest label of each row, among its task's if that is given; for regression, the value."""
        logits = self.logits(x, task)
        if self.layout.labels is None:
            return logits[:, 0]
        if (own := self.layout.inputs(x, task).outputs) is not None:
            logits = np.where(own, logits, -np.inf)
        return np.array(self.layout.labels, None if len(set(map(type, self.layout.labels))) == 1 else object)[
            logits.argmax(1)
        ]

    def _inputs(self, x: Any, task: Any) -> Inputs:
        inputs = self.layout.inputs(x, task)
        if self.scaler is not None:
            flat = inputs.x.reshape(len(inputs.x), -1)
            scaled: Any = np.where(self.scaler[1], self.scaler[0](flat), flat)
            inputs = replace(inputs, x=scaled.reshape(inputs.x.shape))
        if not np.isfinite(inputs.x).all():
            raise InputError("x holds NaN or infinity. Remove or fill those values.")
        return inputs

    def _call(self, function: Any, *arguments: Any) -> Any:
        layout, task = self.layout, 0 if self.layout.tasks else None
        label = 0.0 if layout.labels is None else (layout.tasks or [layout.labels])[0][0]
        row = layout.batch(layout.inputs(np.zeros((1, *layout.input_shape)), task), [label], self.criterion)
        handle = jax.tree.map(lambda leaf: leaf[0], row)
        return function(self.problem, self.model, self.learner, self.train, self.clock, handle, *arguments)


def _plain(labels: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(label.item() if isinstance(label, np.generic | Array) else label for label in labels)


def _in_world(function: Any) -> Any:
    """Compiles a function of (learner, world, clock, ...), making the world from plain arguments."""

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def compiled(
        problem: Problem,
        model: Model,
        learner: Learner,
        train: Train,
        clock: Clock,
        handle: Batch,
        *arguments: Any,
    ) -> Any:
        clock, arguments = jax.tree.map(jnp.asarray, (clock, arguments))
        world = World(
            problem, model, train, clock.step, clock.boundaries, clock.seen, clock.key, handle, fetch
        )
        return function(learner, world, clock, *arguments)

    return compiled


@_in_world
def _init(learner: Learner, world: World, clock: Clock) -> State:
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), learner.init(world))


@_in_world
def _step(
    learner: Learner, world: World, clock: Clock, state: State, batch: Batch, fresh: Array
) -> tuple[State, Clock, Array]:
    world = replace(world, key=derive(clock.key, "step", clock.boundaries, clock.step - clock.last_boundary))
    arrival = Arrival(batch, Inputs(batch.x, batch.task, batch.outputs), batch, (batch.weight > 0) & fresh)
    after, logits = learner.step(state, arrival, world)
    logits = learner.predictor(state, world)(arrival.as_at_test) if logits is None else logits
    seen = clock.seen if world.problem.regression else clock.seen | batch.present(len(clock.seen))
    return after, clock._replace(step=clock.step + 1, seen=seen), logits


@_in_world
def _end_task(learner: Learner, world: World, clock: Clock, state: State, rows: Batch, count: Array) -> State:
    key = derive(clock.key, "step", clock.boundaries - 1, clock.step - 1 - clock.last_boundary, "boundary")
    return learner.end_task(state, HeldRows(rows, count), replace(world, key=key))


@_in_world
def _predict(learner: Learner, world: World, clock: Clock, state: State, inputs: Inputs) -> Array:
    return learner.predictor(state, world)(inputs)
