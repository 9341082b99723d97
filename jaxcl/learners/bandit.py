"""Reward feedback: a learner that acts, and is told only what its action earned."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field

from jaxcl import randomness
from jaxcl.batch import Batch
from jaxcl.errors import InputError
from jaxcl.learners.held import RecentRows
from jaxcl.learners.learner import Arrival, Learner, Need, Past, State, World, Wrapper
from jaxcl.learners.memory import MAX_CAPACITY, Stored
from jaxcl.learners.train import Train
from jaxcl.losses import Criterion, Feedback, at_label, restrict
from jaxcl.options import Options

# The baseline is the mean reward of about so many latest steps.
BASELINE_STEPS = 20


class Policy(Options):
    """How a learner's outputs become actions, and rewards become its loss."""

    sample: Annotated[int, Field(gt=0, le=MAX_CAPACITY)] = 500
    """How many rows since the last boundary are kept, for a method that reads its task there."""

    def exploration(self, logits: Array, valid: Array) -> Array:
        """[rows, actions]: each one's chance while the criterion is to explore. `logits` are masked."""
        raise NotImplementedError

    def feedback(self, reward: Array, baseline: Array, chance: Array, exploring: Array) -> Feedback:
        """The criterion of the rows that were just played."""
        raise NotImplementedError


class Play(NamedTuple):
    """The handle of a row that was played."""

    row: Any
    action: Array
    valid: Array
    feedback: Feedback


class BanditState(NamedTuple):
    learner: State
    sample: Stored | None
    has_fresh: Array
    tried: Array
    """[actions]: those that earlier steps took."""
    baseline: Array


class Bandit(Wrapper):
    """Stands between the labels and a learner, to which y is the action and the criterion its reward.

    The labels go into `_reward` and nowhere else: not into recalled rows, `seen` or a task's past.
    """

    policy: Policy

    def requirements(self, train: Train) -> dict[Need, str]:
        if train.outputs != "all":
            raise InputError(
                "Under reward feedback the loss runs over the valid actions. Remove train.outputs."
            )
        return self.learner.requirements(train) | {"rewards": type(self.policy).__name__}

    def inside(self, state: BanditState, world: World) -> tuple[Learner, World]:
        zero, valid = jnp.float32(0), jnp.ones(world.problem.outputs, bool)
        return self.learner, replace(
            world,
            seen=state.tried,
            handle=Play(world.handle, jnp.int32(0), valid, self.policy.feedback(zero, zero, zero, zero)),
            fetch=lambda plays, real: _as_played(world.fetch(plays.row, real), plays),
            train=world.train.model_copy(update={"outputs": "task"}),
        )

    def init(self, world: World) -> BanditState:
        state = BanditState(None, None, jnp.bool(False), jnp.zeros_like(world.seen), jnp.float32(0))
        needs, (learner, world) = self.requirements(world.train), self.inside(state, world)
        inner = learner.init(world)
        return state._replace(learner=inner, sample=self._recent.init(learner, inner, world, needs))

    def step(self, state: BanditState, arrival: Arrival, world: World) -> tuple[BanditState, Array]:
        """In place of a prediction it gives logits in which only the action taken is left."""
        (learner, world), rows = self.inside(state, world), arrival.batch
        valid = jnp.ones((len(rows.x), len(state.tried)), bool) if rows.outputs is None else rows.outputs
        exploring = rows.criterion.mix[:, 0] if isinstance(rows.criterion, Criterion) else rows.weight
        with jax.named_scope("act"):
            logits = restrict(learner.predictor(state.learner, world)(arrival.as_at_test), valid)
            action, chance = self._act(logits, valid, exploring, randomness.derive(world.key, "action"))
        reward = _reward(rows, action)
        feedback = self.policy.feedback(
            reward, jnp.broadcast_to(state.baseline, reward.shape), chance, exploring
        )
        plays = Play(arrival.handles, action, valid, feedback)
        arrival = replace(arrival, batch=_as_played(rows, plays), handles=plays)
        state = self._recent.offer(state, arrival, world)._replace(
            learner=learner.step(state.learner, arrival, world)[0],
            tried=world.seen_after(arrival.batch),
            baseline=state.baseline
            + (rows.mean(reward) - state.baseline) / jnp.minimum(world.step + 1, BASELINE_STEPS),
        )
        return state, restrict(logits, action[:, None] == jnp.arange(len(state.tried)))

    def end_task(self, state: BanditState, past: Past, world: World) -> BanditState:
        """The stream cannot draw the actions again, so the learner reads a sample that was kept."""
        state, played = self._recent.take(state, self.inside(state, world)[1])
        return super().end_task(state, played, world)

    def _act(self, logits: Array, valid: Array, exploring: Array, key: Array) -> tuple[Array, Array]:
        share = exploring[:, None]
        chances = share * self.policy.exploration(logits, valid) + (1 - share) * greedy(logits)
        totals = jnp.cumsum(chances, -1)
        drawn = randomness.uniform(key, jnp.arange(len(logits)))[:, None] * totals[:, -1:]
        action = jnp.argmax((totals >= drawn) & (chances > 0), -1).astype(jnp.int32)
        return action, at_label(chances, action).astype(jnp.float32)

    @property
    def _recent(self) -> RecentRows:
        return RecentRows(self.policy.sample)


def greedy(logits: Array) -> Array:
    return jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=jnp.float32)


def _reward(rows: Batch, action: Array) -> Array:
    """The label's weight for the right action, and nothing for any other."""
    worth = rows.criterion.scale if isinstance(rows.criterion, Criterion) else 1
    return jnp.where(action == rows.y, worth * rows.weight, 0)


def _as_played(rows: Batch, plays: Play) -> Batch:
    real = rows.weight > 0
    return replace(
        rows,
        y=jnp.where(real, plays.action, 0),
        outputs=plays.valid | ~real[:, None],
        criterion=plays.feedback,
    )
