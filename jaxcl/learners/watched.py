"""A learner that takes its boundaries from a detector."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.control import only_if
from jaxcl.errors import InputError
from jaxcl.learners.detectors import Detector
from jaxcl.learners.held import HeldRows
from jaxcl.learners.learner import Arrival, Learner, Need, Predictor, State, World
from jaxcl.learners.memory import Reservoir, Stored
from jaxcl.learners.train import Train
from jaxcl.randomness import derive


class WatchedState(NamedTuple):
    learner: State
    detector: State
    sample: Stored | None
    """Of the rows since the last alarm, each with whether it was fresh."""
    has_fresh: Array
    boundaries: Array
    alarm: Array
    """Whether the latest step raised one."""


class Watched(Learner):
    """After each update the detector sees that step's online predictions. Annotated boundaries go unheard."""

    learner: Learner
    detector: Detector

    def requirements(self, train: Train) -> dict[Need, str]:
        needs = self.learner.requirements(train)
        if needs.pop("boundaries", None):
            for need in needs.keys() & {"task_in_training", "task_at_test"}:
                raise InputError(
                    f"{needs[need]} needs task labels, which give the boundaries away. Remove the detector."
                )
        return needs | self.detector.requirements()

    def init(self, world: World) -> WatchedState:
        none, no = jnp.int32(0), jnp.bool(False)
        world = replace(world, boundaries=none)
        learner, sample = self.learner.init(world), None
        if self.detector.on_alarm == "drop_memory" and not any(map(_is_memory, _parts(learner))):
            raise InputError('on_alarm = "drop_memory" needs a memory. Combine it with replay.')
        if self._hears_boundaries(world) and self._reads_its_task(learner, world):
            sample = self._reservoir.init((world.handle, no), world.problem)
        return WatchedState(learner, self.detector.init(), sample, no, none, no)

    def step(self, state: WatchedState, arrival: Arrival, world: World) -> tuple[WatchedState, Array]:
        world = replace(world, boundaries=state.boundaries)
        learner, logits = self.learner.step(state.learner, arrival, world)
        if logits is None:
            logits = self.learner.predictor(state.learner, world)(arrival.as_at_test)
        with jax.named_scope("detector"):
            detector, alarm = self.detector.observe(state.detector, arrival.batch, logits, world.step)
            state = self._sampled(state, arrival, world)
        seen = world.seen if world.problem.regression else world.seen | arrival.batch.present(len(world.seen))
        after = replace(world, step=world.step + 1, seen=seen, key=derive(world.key, "boundary"))
        state = state._replace(learner=learner, detector=detector, alarm=alarm)
        return only_if(alarm, lambda state: self._respond(state, after), state), logits

    def predictor(self, state: WatchedState, world: World) -> Predictor:
        return self.learner.predictor(state.learner, replace(world, boundaries=state.boundaries))

    def alarmed(self, state: WatchedState) -> Array:
        return state.alarm

    @property
    def _reservoir(self) -> Reservoir:
        return Reservoir(capacity=self.detector.sample)

    def _hears_boundaries(self, world: World) -> bool:
        return self.detector.on_alarm != "reset" and "boundaries" in self.learner.requirements(world.train)

    def _reads_its_task(self, learner: State, world: World) -> bool:
        """Only then is a sample kept, and counted as memory."""
        try:
            self.learner.end_task(learner, _Unread(), replace(world, boundaries=jnp.int32(1)))
        except _ReadError:
            return True
        return False

    def _sampled(self, state: WatchedState, arrival: Arrival, world: World) -> WatchedState:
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

    @jax.named_scope("alarm")
    def _respond(self, state: WatchedState, world: World) -> WatchedState:
        action, learner, sample = self.detector.on_alarm, state.learner, state.sample
        boundaries = (state.boundaries + 1) * (action != "reset")
        world = replace(world, boundaries=boundaries)
        if self._hears_boundaries(world):
            past: Any = _Unread()
            if sample is not None:
                handles, fresh = sample.handles
                past = HeldRows(handles, fresh, jnp.minimum(sample.ledger[0], sample.filled), world.fetch)
                sample = sample._replace(ledger=self._reservoir.empty_ledger(world.problem))
            learner = self.learner.end_task(learner, past, world)
        if action != "boundary":
            learner = jax.tree.map(
                lambda old, new: new if action == "reset" or _is_memory(old) else old,
                learner,
                self.learner.init(world),
                is_leaf=_is_memory,
            )
        return state._replace(
            learner=learner, sample=sample, has_fresh=jnp.bool(False), boundaries=boundaries
        )


class _ReadError(Exception):
    pass


class _Unread:
    def fold(self, *_: Any, **__: Any) -> Any:
        raise _ReadError

    sample = fold


def _is_memory(part: Any) -> bool:
    return isinstance(part, Stored)


def _parts(state: State) -> list[Any]:
    return jax.tree.leaves(state, is_leaf=_is_memory)
