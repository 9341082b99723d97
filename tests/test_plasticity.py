"""Shrink and perturb, continual backprop, and the measurements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import Reference, batches, pair
from scipy import stats
from support import assert_close, config, flat, play, simulate

import jaxcl
from jaxcl.engine.plasticity import effective_rank


@pytest.mark.parametrize(("every", "shrunk_at"), [(None, [3]), (2, [2, 4])])
def test_shrinking_comes_after_a_boundary_or_every_so_many_steps(every, shrunk_at):
    stepper, twin = pair(jaxcl.ShrinkPerturb(shrink=0.5, noise=0.0, every=every))
    for step, (x, y) in enumerate(batches(*[[0, 1]] * 5)):
        stepper.step(x, y)
        if step == 2:
            stepper.end_task()
        twin.descend((1, twin.gradient(x, y)))
        twin.theta = [leaf / (1 + (step in shrunk_at)) for leaf in twin.theta]
        assert_close(stepper.state.params, twin.theta)


def test_the_perturbation_is_a_new_draw_of_the_initial_weights_and_spares_frozen_ones():
    train = jaxcl.Train(learning_rate=0.0, freeze="layers/1")
    stepper = jaxcl.Stepper(
        jaxcl.ShrinkPerturb(shrink=0.0, noise=0.1, every=1),
        [3],
        2,
        model=jaxcl.MLP(hidden=[999]),
        train=train,
    )
    start = stepper.state.params["layers"]
    for x, y in batches([0, 1], [0, 1]):
        stepper.step(x, y)
    drawn, bound = flat(stepper.state.params["layers"][0]["kernel"]), 0.1 * (6 / 1002) ** 0.5
    assert stats.kstest(drawn, stats.uniform(-bound, 2 * bound).cdf).pvalue > 0.001
    assert abs(np.corrcoef(drawn, flat(start[0]["kernel"]))[0, 1]) < 0.1
    assert np.array_equal(flat(stepper.state.params["layers"][1]), flat(start[1]))


def test_continual_backprop_replaces_the_least_useful_mature_units_and_their_moments():
    method = jaxcl.ContinualBackprop(replacement_rate=0.125, maturity=2, utility_decay=0.7)
    stepper, twin = pair(method, momentum=0.5)
    utility, age, owed, replaced = np.zeros(10), np.zeros(10), 0, 0
    velocity = [np.zeros_like(leaf) for leaf in twin.theta]
    for x, y in batches(*[[0, 1, 2, 3]] * 12):
        activity = twin.hidden(x).mean(0)
        velocity = [0.5 * old + new for old, new in zip(velocity, twin.gradient(x, y), strict=True)]
        twin.descend((1, velocity))
        utility, age = 0.7 * utility + 0.3 * activity * abs(twin.theta[3]).sum(0), age + 1
        count, owed = divmod(owed + 0.125 * (age > 2).sum(), 1)
        worst = np.argsort(np.where(age > 2, utility / (1 - 0.7**age), np.inf), stable=True)[: int(count)]
        stepper.step(x, y)
        new = Reference(stepper.state.params).theta
        assert (abs(new[1][worst] - twin.theta[1][worst]).max(1) > 0.01).all()
        twin.theta[0][worst], twin.theta[1][worst], twin.theta[3][:, worst] = new[0][worst], new[1][worst], 0
        velocity[0][worst] = velocity[1][worst] = velocity[3][:, worst] = utility[worst] = age[worst] = 0
        assert_close((stepper.state.params, stepper.state.optimizer), (twin.theta, velocity))
        replaced += len(worst)
    assert replaced > 6


@pytest.mark.parametrize(
    ("values", "rank"), [([2, 2, 2, 0], 3), ([5, 0], 1), ([2, 1, 1], 8**0.5), ([0, 0], 0)]
)
def test_effective_rank(values, rank):
    assert float(effective_rank(jnp.diag(jnp.float32(values)))) == pytest.approx(rank, abs=1e-5)


def test_the_measurements_are_taken_on_the_stream_s_latest_rows_and_alter_nothing():
    model = {"hidden": [8], "weights": {"layers/0/bias": np.repeat([-99.0, 1.0], [2, 6])}}
    settings = config(model=model, seeds=2, evaluation={"plasticity": 4})
    for run, plain in zip(simulate(settings), simulate(settings | {"evaluation": {}}), strict=True):
        hidden = Reference(run.state.params).hidden(play(run.trace.plan).x)
        values = np.linalg.svd(hidden, compute_uv=False)
        expected = [0.25, np.linalg.norm(flat(run.state.params)), np.exp(stats.entropy(values))]
        assert_close([run.run[name] for name in ("dead_units", "weight_norm", "feature_rank")], expected)
        assert np.isfinite(run.curve["dead_units"]).sum() == 4
        assert_close((run.state, run.tests["loss"]), (plain.state, plain.tests["loss"]))
    assert (
        jax.tree.leaves(
            simulate(config(method="nearest_mean", evaluation={"plasticity": 2}))[0].trace.measures
        )
        == []
    )
