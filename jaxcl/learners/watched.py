"""A learner that takes its boundaries from a detector."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl.control import only_if
from jaxcl.errors import InputError
from jaxcl.learners.detectors import Detector
from jaxcl.learners.held import RecentRows
from jaxcl.learners.learner import Arrival, Learner, Need, Past, State, World, Wrapper, predict_and_step
from jaxcl.learners.memory import Stored, is_memory, memories_in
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


class Watched(Wrapper):
    """After each update the detector sees that step's online predictions. Annotated boundaries go unheard."""

    detector: Detector

    def requirements(self, train: Train) -> dict[Need, str]:
        needs = self.learner.requirements(train)
        if needs.pop("boundaries", None):
            for need in needs.keys() & {"task_in_training", "task_at_test"}:
                raise InputError(
                    f"{needs[need]} needs task labels, which give the boundaries away. Remove the detector."
                )
        return needs | self.detector.requirements()

    def inside(self, state: WatchedState, world: World) -> tuple[Learner, World]:
        return self.learner, replace(world, boundaries=state.boundaries)

    def init(self, world: World) -> WatchedState:
        none, no = jnp.int32(0), jnp.bool(False)
        world = replace(world, boundaries=none)
        learner, action = self.learner.init(world), self.detector.on_alarm
        if action == "drop_memory" and not memories_in(learner):
            raise InputError('on_alarm = "drop_memory" needs a memory. Combine it with replay.')
        needs = self.learner.requirements(world.train)
        sample = None if action == "reset" else self._recent.init(self.learner, learner, world, needs)
        return WatchedState(learner, self.detector.init(), sample, no, none, no)

    def step(self, state: WatchedState, arrival: Arrival, world: World) -> tuple[WatchedState, Array]:
        _, world = self.inside(state, world)
        learner, logits = predict_and_step(self.learner, state.learner, arrival, world)
        with jax.named_scope("detector"):
            detector, alarm = self.detector.observe(state.detector, arrival.batch, logits, world.step)
            state = self._recent.offer(state, arrival, world)
        seen = world.seen_after(arrival.batch)
        after = replace(world, step=world.step + 1, seen=seen, key=derive(world.key, "boundary"))
        state = state._replace(learner=learner, detector=detector, alarm=alarm)
        return only_if(alarm, lambda state: self._respond(state, after), state), logits

    def end_task(self, state: WatchedState, past: Past, world: World) -> WatchedState:
        return state

    def alarmed(self, state: WatchedState) -> Array:
        return state.alarm

    @property
    def _recent(self) -> RecentRows:
        return RecentRows(self.detector.sample)

    @jax.named_scope("alarm")
    def _respond(self, state: WatchedState, world: World) -> WatchedState:
        action, learner = self.detector.on_alarm, state.learner
        world = replace(world, boundaries=(state.boundaries + 1) * (action != "reset"))
        state, past = self._recent.take(state, world)
        if action != "reset" and "boundaries" in self.learner.requirements(world.train):
            learner = self.learner.end_task(learner, past, world)
        if action != "boundary":
            learner = jax.tree.map(
                lambda old, new: new if action == "reset" or is_memory(old) else old,
                learner,
                self.learner.init(world),
                is_leaf=is_memory,
            )
        return state._replace(learner=learner, boundaries=world.boundaries)
