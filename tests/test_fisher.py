from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import assert_close, flat

import jaxcl
from jaxcl import randomness
from jaxcl.models import Network, UserModel


def view_of(network, params, regression=False):
    problem = SimpleNamespace(regression=regression)
    classifier, key = jaxcl.Classifier(network, params, {}), randomness.root_key(0)
    return jaxcl.View(problem, None, classifier, *[None] * 6, lambda rows: rows.outputs, key)


def past_of(x, y, block, task=None, outputs=None):
    """Blocks of the given size, the last one padded."""

    def fold(visit, carried, rows=None):
        for first in range(0, len(x), block):
            at = np.arange(first, first + block)
            columns = jax.tree.map(
                lambda column, at=at: jnp.asarray(column)[at % len(x)], (x, task, outputs, y)
            )
            carried = visit(carried, jaxcl.Batch(*columns, jnp.float32(at < len(x)), at < 0, None))
        return carried

    return SimpleNamespace(fold=fold)


def linear(bias, outputs=2):
    network = Network(jaxcl.MLP(hidden=[]), (1,), outputs)
    return network, {"layers": {0: {"bias": jnp.float32(bias), "kernel": jnp.zeros((outputs, 1))}}}


@pytest.mark.parametrize("block", [1, 2, 5])
@pytest.mark.parametrize("kind", ["exact", "sampled", "empirical"])
def test_opposite_gradients_do_not_cancel(block, kind):
    past = past_of(np.ones((2, 1), np.float32), np.array([0, 1]), block)
    np.testing.assert_allclose(
        flat(jaxcl.diagonal_fisher(view_of(*linear([0, 0])), past, kind)), 0.25, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("kind", "expected", "slack"),
    [("exact", 0.16, 1e-5), ("empirical", 0.04, 1e-5), ("weighted", 0.032, 1e-5), ("sampled", 0.16, 0.012)],
)
def test_exact_and_empirical_differ(kind, expected, slack):
    past = past_of(np.ones((4000, 1), np.float32), np.zeros(4000, int), 4000)
    ewc, view = jaxcl.EWC(fisher=kind), view_of(*linear(np.log([0.8, 0.2])))
    fisher = ewc.end_task(ewc.init(view), view, past).importance
    np.testing.assert_allclose(flat(fisher), expected, atol=slack)


@pytest.mark.parametrize(
    ("kind", "scale", "slack"), [("exact", 1, 1e-4), ("empirical", 9, 1e-4), ("sampled", 1, 0.08)]
)
def test_regression_is_a_unit_gaussian(kind, scale, slack):
    past = past_of(np.full((4000, 1), 2, np.float32), np.full(4000, 3, np.float32), 4000)
    fisher = jaxcl.diagonal_fisher(view_of(*linear([0], 1), regression=True), past, kind)
    np.testing.assert_allclose(flat(fisher), [scale, 4 * scale], rtol=slack)


class Awkward(nnx.Module):
    """Only `plain` and `out` have gradients that are one outer product."""

    def __init__(self, shape, outputs, rngs):
        self.by_position, self.twice, self.tied, self.plain = (
            nnx.Linear(n, n, rngs=rngs) for n in (2, 4, 4, 4)
        )
        self.norm, self.out = nnx.LayerNorm(4, rngs=rngs), nnx.Linear(4, outputs, rngs=rngs)

    def __call__(self, x):
        x = self.by_position(x.reshape(-1, 2, 2)).reshape(-1, 4)
        x = self.twice(jnp.tanh(self.twice(x)))
        x = jnp.tanh(self.tied(x)) @ self.tied.kernel[...].T
        return self.out(self.norm(self.plain(x)))


MODELS = {
    "mlp": (jaxcl.MLP(hidden=[5, 4]), 1, 3),
    "heads": (jaxcl.MLP(hidden=[5]), 2, 2),
    "awkward": (UserModel.of(Awkward), 1, 2),
    "linen": (UserModel.of(linen.Sequential([linen.Dense(4), jnp.tanh, linen.Dense(3)])), 1, 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_fast_form_equals_the_definition(name):
    model, heads, dense_layers = MODELS[name]
    network, rng = Network(model, (4,), 3, heads), np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: leaf + np.float32(0.3 * rng.standard_normal(leaf.shape)),
        network.init(jax.random.key(0))[0],
    )
    x, task = rng.standard_normal((7, 4), np.float32), np.arange(7) % heads
    active = np.ones((7, 3), bool)
    active[::2, 2] = False

    def one_example(x, task, active):
        def log_p(params):
            return jax.nn.log_softmax(
                jnp.where(active, network(params, {}, x[None], task[None]).logits[0], -1e30)
            )

        p = jnp.exp(log_p(params))
        return jax.tree.map(lambda rows: jnp.tensordot(p, rows**2, 1), jax.jacrev(log_p)(params))

    expected = jax.tree.map(lambda each: each.mean(0), jax.jit(jax.vmap(one_example))(x, task, active))
    past = past_of(x, np.zeros(7, int), 4, task, active)
    assert len(network.dense) == dense_layers
    assert_close(
        jax.jit(lambda params: jaxcl.diagonal_fisher(view_of(network, params), past))(params), expected
    )


def test_penalty_and_its_gradient():
    anchor, ewc = jaxcl.Anchor(jnp.array([1.0, 2.0]), jnp.zeros(2)), jaxcl.EWC(strength=2)
    value, gradient = jax.value_and_grad(lambda params: ewc.penalty(anchor, params))(jnp.array([1.0, 3.0]))
    assert (value, gradient.tolist()) == (19, [2, 12])


def test_online_ewc_decays_once(monkeypatch):
    ewc, view = jaxcl.EWC(strength=2, online=True, decay=0.5), SimpleNamespace(params=jnp.zeros(1))
    monkeypatch.setattr("jaxcl.methods.ewc.diagonal_fisher", lambda view, past, kind: jnp.array([past]))
    state = ewc.end_task(ewc.end_task(ewc.init(view), view, 4.0), view, 2.0)
    assert (state.importance, ewc.penalty(state, jnp.ones(1))) == (4, 4)


def test_one_anchor_pulls_like_the_sum_of_many():
    rng = np.random.default_rng(0)
    tasks = [jaxcl.Anchor(rng.random(5) * [0, 1, 1, 1, at], rng.standard_normal(5)) for at in range(4)]
    merged, params = jaxcl.Anchor.loose(jnp.ones(5)), jnp.asarray(rng.standard_normal(5))
    for task in tasks:
        merged = merged.plus(task)
    assert_close(
        jax.grad(merged.penalty)(params), sum(task.importance * (params - task.centre) for task in tasks)
    )
