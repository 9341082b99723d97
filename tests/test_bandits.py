"""Reward feedback: what a learner is told, how it acts, and what it learns from that."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import assert_close, blobs, config, flat, simulate

import jaxcl
from jaxcl.build import build_experiment
from jaxcl.engine.groups import make_groups
from jaxcl.losses import PolicyObjective

REWARD = {"feedback": "reward"}
LINEAR = jaxcl.MLP(hidden=[])


class Spy(jaxcl.Strategy):
    """Folds all that its hooks are shown into one number."""

    needs: ClassVar = {"memory"}

    def init(self, view):
        return jnp.float32(0)

    def after_step(self, state, view, gradients, update):
        return state + imprint((view.stream, view.recall(5), view.seen))

    def end_task(self, state, view, past):
        return past.fold(lambda total, batch: total + imprint(batch), state)


def imprint(tree):
    return sum(jnp.sin(leaf.ravel() * 1.0 + jnp.arange(leaf.size)).sum() for leaf in jax.tree.leaves(tree))


def test_a_learner_cannot_tell_one_wrong_answer_s_label_from_another():
    def played(y):
        method = [jaxcl.PolicyGradient(), jaxcl.Replay(capacity=200), jaxcl.EWC(fisher="empirical"), Spy()]
        scenario = {"kind": "recorded", "tasks": 3, "annotation": "boundaries"} | REWARD
        scenario |= {"kind": ["recorded", "criterion"], "label_weights": [[1, 2, 3, 4, 5, 6]] * 3}
        return simulate(config(scenario, method, data=(x, y)))[0].state

    x, y = (blobs()[name] for name in ("x_train", "y_train"))
    state = played(y)
    plays, action = state.learner.memory.handles, np.zeros_like(y)
    action[plays.row.example[: len(y)]] = plays.action[: len(y)]
    assert np.array_equal(np.sort(plays.row.example[: len(y)]), np.arange(len(y)))
    other = np.where(action == y, y, (y + 1 + ((y + 1) % 6 == action)) % 6)
    assert (other != y).mean() > 0.5 and np.array_equal(flat(played(other)), flat(state))
    assert played(action).learner.strategies[2] != state.learner.strategies[2]


def test_actions_are_valid_and_regret_is_the_reward_that_was_missed():
    scenario = {"kind": ["class_incremental", "criterion"], "sizes": [4, 2], "tasks": 2, "annotation": "none"}
    scenario |= {"class_order": "sorted", "label_weights": [[1, 1, 1, 3, 2, 2]] * 2} | REWARD
    method = [jaxcl.EpsilonGreedy(epsilon=1.0), jaxcl.Replay(capacity=1200, replay_batch=0)]
    data = blobs(sizes=[200] * 6)
    (run,) = simulate(config(scenario, method, {"batch_size": 50}, data=data))
    plays = run.state.learner.memory.handles
    label = data["y_train"][plays.row.example]
    for context, valid in enumerate(([0, 1, 2, 3], [4, 5])):
        actions, counts = np.unique(plays.action[plays.row.context == context], return_counts=True)
        assert actions.tolist() == valid and stats.chisquare(counts).pvalue > 0.001
    worth = np.array([1, 1, 1, 3, 2, 2])[label]
    assert np.array_equal(plays.feedback.reward, worth * (plays.action == label))
    assert run.run["cumulative_reward"] == plays.feedback.reward.sum()
    assert run.run["regret"] == run.run["cumulative_loss"] == worth.sum() - plays.feedback.reward.sum()
    # The matrix is the greedy policy's, however the learner acts.
    assert run.run["final_accuracy"] > 0.65 > 0.4 > run.run["online_accuracy"]


def test_exploiting_is_a_criterion_drift_under_which_the_policy_is_greedy():
    settings = config(
        {"kind": "criterion", "losses": ["explore", "exploit"], "tasks": 2, "annotation": "none"} | REWARD,
        [jaxcl.PolicyGradient(entropy=0.5), jaxcl.Replay(capacity=344)],
    )
    plays = simulate(settings)[0].state.learner.memory.handles
    exploits = plays.row.context == 1
    assert exploits.sum() == 172 and np.array_equal(plays.feedback.chance == 1, exploits)
    assert np.array_equal(plays.feedback.entropy, 0.5 * ~exploits)
    assert jaxcl.describe(settings)[0]["kinds"] == ["criterion"]


def test_epsilon_greedy_regresses_the_taken_action_s_value_and_ewc_rates_that_value():
    x, y = np.random.default_rng(0).standard_normal((2000, 2)), np.arange(2000) % 3
    train = jaxcl.Train(learning_rate=0.1, batch_size=2000)
    method = [jaxcl.EpsilonGreedy(epsilon=0.3, sample=2000), jaxcl.EWC()]
    stepper = jaxcl.Stepper(method, [2], 3, model=LINEAR, train=train)
    before, values = stepper.state.learner.params["layers"][0], stepper.logits(x)
    action = stepper.step(x, y).argmax(1)
    assert stats.binomtest((action != values.argmax(1)).sum(), 2000, 0.3 * 2 / 3).pvalue > 0.001
    taken = np.eye(3)[action]
    slope = 2 * taken * (values - (action == y)[:, None]) / 2000
    after = {"bias": before["bias"] - 0.1 * slope.sum(0), "kernel": before["kernel"] - 0.1 * slope.T @ x}
    assert_close(stepper.state.learner.params, after)
    stepper.end_task()
    fisher = {"bias": taken.mean(0), "kernel": taken.T @ x**2 / 2000}
    assert_close(stepper.state.learner.strategies[0].importance, fisher)


@pytest.mark.parametrize("baseline", [0.0, 0.7])
@pytest.mark.parametrize("acting", [None, [0.4, 0.3, 0.3]])
def test_the_policy_gradient_is_that_of_the_expected_reward_and_entropy(baseline, acting):
    logits, rewards = jnp.array([0.3, -1.0, 0.1, -1e30]), jnp.array([0.0, 2.0, 0.5])
    policy = jax.nn.softmax(logits)[:3]
    chances = policy if acting is None else jnp.array(acting)

    def expected_loss(logits):
        objective = PolicyObjective(rewards, baseline, chances, 0.2)
        return chances @ objective.losses(jnp.tile(logits, (3, 1)), jnp.arange(3))

    def gain(logits):
        p = jax.nn.softmax(logits[:3])
        # An action that has become likelier than it was counts only as often as it was taken.
        return (jnp.minimum(policy, chances) / policy * p) @ (rewards - baseline) - 0.2 * p @ jnp.log(p)

    assert_close(jax.grad(expected_loss)(logits), -jax.grad(gain)(logits))


def test_a_bandit_is_tuned_by_its_regret_stored_and_carried_on(tmp_path):
    method = {"kind": ["epsilon_greedy", "replay"], "epsilon": {"tune": [0.1, 1.0]}, "capacity": 20}
    method |= {"detector": "adwin", "on_alarm": "drop_memory"}
    scenario = {"kind": "new_instances", "tasks": 1} | REWARD
    data = blobs(sizes=[300] * 3)
    jaxcl.run(config(scenario, method, data=data, tuning={"by": "cumulative", "seeds": 1}), out=tmp_path)
    results = jaxcl.load(tmp_path)
    assert (results.info["tuned"][0]["score"], results.runs["epsilon"][0]) == ("regret", 0.1)
    model = results.model(0)
    assert (model.predict(data["x_test"]) == data["y_test"]).mean() == pytest.approx(
        results.runs["final_reward"][0]
    )
    model.learn(data["x_test"], data["y_test"])
    assert model.clock.step == results.runs["updates"][0] + 5


@pytest.mark.parametrize(
    ("scenario", "method", "message"),
    [
        (REWARD, "replay", "needs a policy"),
        ({}, "epsilon_greedy", 'EpsilonGreedy needs rewards. Set feedback = "reward"'),
        (REWARD, {"kind": ["epsilon_greedy", "policy_gradient"]}, "one policy"),
        (REWARD, {"kind": ["epsilon_greedy", "er_ace"]}, "ERACE needs the labels"),
        (REWARD, {"kind": ["epsilon_greedy", "nearest_mean"]}, "NearestMean needs the labels"),
        (REWARD, {"kind": "epsilon_greedy", "train": {"outputs": "seen"}}, "Remove train.outputs"),
        (REWARD, {"kind": "epsilon_greedy", "meta": {}}, "cannot be meta-trained"),
        (REWARD | {"test_outputs": "seen"}, "epsilon_greedy", "Remove test_outputs"),
        (REWARD | {"kind": "criterion", "losses": ["hinge"]}, "epsilon_greedy", "explore, exploit"),
        (REWARD | {"kind": "regression_teacher"}, "epsilon_greedy", "needs classes as its actions"),
    ],
)
def test_mistakes_are_named(scenario, method, message):
    data = {"data": None} if scenario.get("kind") == "regression_teacher" else {}
    with pytest.raises(jaxcl.InputError, match=message):
        jaxcl.run(config(scenario, method, **data))


def test_a_detector_gives_a_policy_s_strategy_its_boundaries():
    method = {"kind": ["epsilon_greedy", "ewc"], "detector": "adwin"}
    cells = build_experiment(config(REWARD | {"annotation": "none"}, method)).cells
    state = make_groups([cells[0].setup])[0].carry_shapes.state
    assert state.sample is None and state.learner.sample is not None
