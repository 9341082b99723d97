"""Normalisation, dropout, given and frozen weights, augmentation, schedules and users' modules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from reference import batches
from scipy import stats
from support import assert_close, blobs, config, flat, simulate

import jaxcl
from jaxcl import randomness
from jaxcl.config import read_config
from jaxcl.learners.augment import augmented
from jaxcl.models import Network, UserModel
from jaxcl.models.batch_norm import BatchNorm
from jaxcl.models.network import Training


class OwnNorm(nnx.BatchNorm):
    def __call__(self, x):
        return super().__call__(x, use_running_average=False)


class NnxNet(nnx.Module):
    def __init__(self, shape, outputs, rngs):
        self.norm, self.drop = OwnNorm(shape[0], momentum=0.5, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.first, self.last = nnx.Linear(shape[0], 32, rngs=rngs), nnx.Linear(32, outputs, rngs=rngs)

    def __call__(self, x):
        return self.last(self.drop(nnx.relu(self.first(self.norm(x)))))


class LinenNet(linen.Module):
    outputs: int

    @linen.compact
    def __call__(self, x, train: bool):
        x = linen.BatchNorm(momentum=0.5, name="norm")(x, use_running_average=not train)
        x = linen.Dropout(0.2, deterministic=not train)(linen.relu(linen.Dense(32, name="first")(x)))
        return linen.Dense(self.outputs, name="last")(x)


each_kind = pytest.mark.parametrize(
    "model", [NnxNet, lambda shape, outputs, rngs: LinenNet(outputs)], ids=["nnx", "linen"]
)


@each_kind
def test_batch_norm_learns_from_real_training_rows_alone(model):
    method = [jaxcl.EWC(), jaxcl.LwF(), jaxcl.AGEM(capacity=9)]
    stepper = jaxcl.Stepper(method, [3], 4, model=model, train=jaxcl.Train(batch_size=8))
    mean, variance = np.zeros(3), np.ones(3)
    for x, y in batches([0, 1], [2, 3], [1, 2]):
        at_test = np.concatenate([stepper.logits(row) for row in x[:, None]])
        assert_close(stepper.step(x, y), at_test), "the online prediction uses neither the batch nor dropout"
        stepper.end_task()
        mean, variance = (mean + x.mean(0)) / 2, (variance + x.var(0)) / 2
        assert_close(stepper.state.statistics, (mean, variance))


@each_kind
def test_testing_at_every_step_or_never_gives_the_same_weights_and_statistics(model):
    often, never = (
        simulate(config({}, "replay", {"epochs": 3}, model=model, seeds=2, evaluation=each))
        for each in ({"every": 1}, {"rows": 0})
    )
    assert_close([run.state for run in often], [run.state for run in never])
    assert min(run.run["final_accuracy"] for run in often) > 0.7


@each_kind
def test_a_frozen_layer_keeps_its_weights_and_statistics_under_weight_decay(model):
    train = jaxcl.Train(optimizer="adamw", weight_decay=0.5, freeze=["norm", "*/bias"])
    stepper = jaxcl.Stepper(jaxcl.Finetune(), [3], 4, model=model, train=train)
    before = stepper.state
    stepper.step(*next(batches([0, 1])))
    moved = jax.tree.map(lambda old, new: bool((old != new).any()), before.params, stepper.state.params)
    kernel_only = {"bias": False, "kernel": True}
    assert moved == {"first": kernel_only, "last": kernel_only, "norm": {"bias": False, "scale": False}}
    assert np.array_equal(flat(before.statistics), flat(stepper.state.statistics))


def test_dropout_drops_its_share_afresh_in_training_and_nothing_at_test():
    network, x = Network(jaxcl.MLP(hidden=[500], dropout=0.3), (3,), 2), np.ones((8, 3), np.float32)
    params, statistics = network.init(jax.random.key(0))

    def hidden(key):
        training = key and Training(jax.random.key(key), jnp.ones(8, bool))
        return np.asarray(network(params, statistics, x, None, training).fed["layers", 1, "kernel"])

    plain, first, second = hidden(None), hidden(1), hidden(2)
    assert (first[plain > 0] == 0).mean() == pytest.approx(0.3, abs=0.04) and not np.array_equal(
        first, second
    )
    assert_close(first[first > 0], plain[first > 0] / 0.7)
    assert network.has_modes and not Network(jaxcl.MLP(layer_norm=True), (3,), 2).has_modes


def test_layer_norm_comes_before_the_relu():
    network, x = Network(jaxcl.MLP(hidden=[7], layer_norm=True), (3,), 2), next(batches([0, 1]))[0]
    params, _ = network.init(jax.random.key(0))
    first, last = (params["layers"][depth]["kernel"] for depth in (0, 1))
    assert_close(network(params, {}, x).logits, np.maximum(stats.zscore(x @ first.T, 1), 0) @ last.T, 1e-4)


@pytest.mark.parametrize(
    ("init", "bound", "bias"), [("xavier", (6 / 500) ** 0.5, 0), ("he", 0.06**0.5, 0), ("fan_in", 0.1, 0.1)]
)
def test_initial_weights(init, bound, bias):
    layer = Network(jaxcl.MLP(hidden=[], init=init), (100,), 400).init(jax.random.key(0))[0]["layers"][0]
    assert [abs(layer["kernel"]).max(), abs(layer["bias"]).max()] == pytest.approx([bound, bias], rel=0.02)


def test_the_reduced_resnet_has_the_size_that_papers_give():
    params, _ = jax.eval_shape(Network(jaxcl.ResNet18(), (32, 32, 3), 10).init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 1_094_750


@pytest.mark.parametrize("norm", [{}, {"norm": "group", "groups": 2}], ids=["batch", "group"])
def test_the_resnet_s_rows_are_independent_at_test_and_its_padding_counts_for_nothing(norm):
    network, x = Network(jaxcl.ResNet18(width=2, **norm), (9, 9), 3), blobs((3, 3), (9, 9))["x_train"]
    shapes = jax.eval_shape(network.init, jax.random.key(0))
    rng = np.random.default_rng(0)
    params, statistics = jax.tree.map(lambda leaf: jnp.float32(0.2 + 0.3 * rng.random(leaf.shape)), shapes)
    training = Training(jax.random.key(0), jnp.arange(6) < 4)
    both = jax.jit(
        lambda x: (network(params, statistics, x).logits[:4], network(params, statistics, x, None, training))
    )
    (tested, trained), (again, retrained) = both(x), both(np.concatenate([x[:4], 9 * x[4:]]))
    assert_close(
        (tested, trained.logits[:4], trained.statistics), (again, retrained.logits[:4], retrained.statistics)
    )
    assert np.allclose(tested, trained.logits[:4]) == bool(norm)


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_user_s_convolution_takes_the_fast_form_with_the_same_values(kind):
    def model(shape, outputs, rngs):
        flatten = lambda x: x.reshape(len(x), -1)  # noqa: E731
        if kind == "linen":
            return linen.Sequential([linen.Conv(4, (3, 3)), flatten, linen.Dense(outputs)])
        return nnx.Sequential(nnx.Conv(2, 4, (3, 3), rngs=rngs), flatten, nnx.Linear(100, outputs, rngs=rngs))

    network, x = Network(UserModel.of(model), (5, 5, 2), 3), blobs((2, 2), (5, 5, 2))["x_train"]
    params, _ = network.init(jax.random.key(0))
    module = model((5, 5, 2), 3, nnx.Rngs(jax.random.key(0)))
    assert_close(
        network(params, {}, x).logits, module.apply({"params": params}, x) if kind == "linen" else module(x)
    )
    assert "platform_index" in str(jax.make_jaxpr(lambda x: network(params, {}, x).logits)(x))
    assert [(layer.inputs, layer.fed_by_layers) for layer in network.dense] == [(100, True)]


def test_given_weights_replace_their_part_for_every_seed_and_head(tmp_path):
    kernel, bias = np.random.default_rng(0).random((8, 6)), np.arange(6.0)
    np.savez(tmp_path / "w.npz", **{"layers.0.kernel": kernel, "layers/1/bias": bias})
    scenario = {"kind": "permuted", "annotation": "train_and_test"}
    settings = config(
        scenario,
        "multi_head",
        {"learning_rate": 0.0},
        model={"hidden": [8], "weights": tmp_path / "w.npz"},
        seeds=2,
    )
    first, second = (run.state.params["layers"] for run in simulate(settings))
    assert_close(
        [first[0]["kernel"], second[0]["kernel"], first[1]["bias"]], [kernel, kernel, np.tile(bias, 3)]
    )
    assert not np.allclose(first[1]["kernel"], second[1]["kernel"])
    assert jaxcl.MLP(weights={"a": bias}) != jaxcl.MLP(weights={"a": bias + 1})


@each_kind
def test_a_module_s_own_variables_can_be_given_as_weights(model):
    module, x = model((3,), 4, nnx.Rngs(5)), next(batches([0, 1]))[0]
    if isinstance(module, nnx.Module):
        module.norm.mean[...], weights = jnp.ones(3), module
        expected = module.last(nnx.relu(module.first((x - 1) / (1 + 1e-5) ** 0.5)))
    else:
        weights = jax.tree.map(lambda leaf: leaf + 0.5, module.init(jax.random.key(5), x, False))
        expected = module.apply(weights, x, False)
    assert_close(
        jaxcl.Stepper(jaxcl.Finetune(), [3], 4, model=UserModel.of(model, weights=weights)).logits(x),
        expected,
    )


def test_a_config_names_a_model_and_its_weights_beside_itself(tmp_path):
    (tmp_path / "net.py").write_text(
        "import jaxcl\nfrom flax import linen\nplain = linen.Dense(6)\n"
        "class Wide(jaxcl.Model):\n    units: int = 1\n"
        "    def build(self, shape, outputs, rngs):\n"
        "        return linen.Sequential([linen.Dense(self.units), linen.Dense(outputs)])"
    )
    np.savez(tmp_path / "w.npz", bias=np.arange(6))

    def params(lines):
        (tmp_path / "c.toml").write_text(f"[model]\n{lines}")
        return simulate(config(train={"learning_rate": 0.0}) | read_config(tmp_path / "c.toml"))[
            0
        ].state.params

    assert params('kind = "net.py:plain"\nweights = "w.npz"')["bias"].tolist() == list(range(6))
    assert params('kind = "net.py:Wide"\nunits = 9')["layers_0"]["kernel"].shape == (6, 9)


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 3)])
def test_crops_and_flips_are_drawn_evenly_for_each_row(shape):
    image = np.float32(np.arange(np.prod(shape)).reshape(shape) + 1)
    framed = np.pad(image, [(1, 1), (1, 1), *[(0, 0)] * (len(shape) - 2)])
    views = [
        framed[i : i + 4, j : j + 5][:, ::way].tobytes()
        for i in range(3)
        for j in range(3)
        for way in (1, -1)
    ]
    batch = jaxcl.Batch(jnp.asarray(np.stack([image] * 1800)), *[None] * 6)
    drawn = np.asarray(augmented(batch, jaxcl.Train(crop=1, flip=True), randomness.root_key(0)).x)
    assert (
        stats.chisquare(np.bincount([views.index(row.tobytes()) for row in drawn], minlength=18)).pvalue
        > 0.001
    )


def test_rows_are_stored_and_scored_plain_and_augmented_afresh_when_replayed():
    class Tap(jaxcl.Strategy):
        def init(self, view):
            return jnp.zeros((2, 3, 3))

        def weigh(self, state, view, batch):
            shown.append(batch.x)

        def after_step(self, state, view, gradients, update):
            return shown[-1]

    shown, x, replayed = [], np.float32(np.arange(9).reshape(1, 3, 3)), set()
    stepper = jaxcl.Stepper(
        [jaxcl.Replay(capacity=1), Tap()], [3, 3], 2, train=jaxcl.Train(batch_size=1, crop=1)
    )
    for step in range(8):
        expected = stepper.logits(x)
        assert_close(stepper.step(x, [0], fresh=not step), expected)
        replayed.add(np.asarray(stepper.state.strategies[1][1]).tobytes())
    assert np.array_equal(stepper.state.memory.handles.x, x) and len(replayed) > 3


class GradientOfTwo(jaxcl.Strategy):
    def project(self, state, view, gradients):
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, 2), gradients)


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ({"schedule": {"kind": "linear", "end_value": 0.0, "transition_steps": 4}}, -0.2 * (1 + 0.75 + 0.5)),
        ({"schedule": {"kind": "piecewise_constant", "boundaries_and_scales": {"2": 0.1}}}, -0.2 * 2.1),
        ({"schedule": {"kind": "warmup_constant", "warmup_steps": 2}}, -0.2 * 1.5),
        ({"schedule": optax.linear_schedule(1, 0, 2), "reset_optimizer": True}, -0.2 * 2.5),
        ({"learning_rate": optax.linear_schedule(0.5, 0, 2)}, -1.5),
        ({"optimizer": "lion"}, -0.3),
        ({"optimizer": {"kind": "adam", "eps": 2.0}}, -0.15),
        ({"optimizer": {"kind": "adamw", "weight_decay": 5.0}}, -0.175),
        ({"clip_value": 0.5}, -0.15),
        ({"clip_norm": 8**0.5}, -0.3),
    ],
)
def test_three_steps_of_schedules_optimisers_and_clipping(train, expected):
    settings = jaxcl.Train(**{"learning_rate": 0.1} | train)
    stepper = jaxcl.Stepper(GradientOfTwo(), [3], 2, model=jaxcl.MLP(hidden=[]), train=settings)
    for step, (x, y) in enumerate(batches(*[[0, 1]] * 3)):
        stepper.step(x, y)
        if step == 0:
            stepper.end_task()
    np.testing.assert_allclose(stepper.state.params["layers"][0]["bias"], expected, rtol=1e-4)


def test_an_optimiser_s_own_arguments_can_be_swept_and_are_recorded():
    train = {"optimizer": {"kind": "adam", "b2": {"sweep": [0.5, 0.99]}}}
    results = jaxcl.run(config(train=train, evaluation={"rows": 0}))
    assert results.runs["b2"].tolist() == [0.5, 0.99] and results.runs["cumulative_loss"].nunique() == 2
    assert results.info["config"]["methods"]["m"]["train"]["optimizer"]["b2"] == {"sweep": [0.5, 0.99]}


def test_a_user_s_model_whose_helper_changes_between_calls_is_not_run_stale():
    class Own(jaxcl.Model):
        def build(self, shape, outputs, rngs):
            return linen.Sequential([linen.Dense(outputs), last[0]])

    last, x = [jnp.tanh], np.ones((1, 6))
    for expected in (False, True):
        losses = jaxcl.run(config(evaluation={"rows": 0}), model=Own()).runs["online_loss"]
        logits = jaxcl.Stepper(jaxcl.Finetune(), [6], 6, model=Own()).logits(x)
        assert np.allclose(losses, np.log(6)) == np.allclose(logits, 0) == expected
        last[0] = jnp.zeros_like


@pytest.mark.parametrize(
    "model",
    [
        {"hidden": [8]},
        {"kind": "cnn", "channels": [4, 4]},
        lambda _, outputs, rngs: nnx.Sequential(lambda x: x[:, 0], nnx.Linear(8, outputs, rngs=rngs)),
        linen.Sequential([lambda x: x[:, 0], linen.Dense(6)]),
    ],
)
def test_bfloat16_rounds_the_products_inputs_and_keeps_the_weights_in_float32(model):
    settings = config({"steps": 3}, train={"precision": {"sweep": ["float32", "bfloat16"]}}, model=model)
    exact, rounded = (flat(each.state.params) for each in simulate(settings | {"data": blobs(shape=(8, 8))}))
    assert rounded.dtype == np.float32
    assert 2**-16 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 2**-4


def test_the_resnet_s_batch_norm_is_flax_s_in_values_statistics_and_gradients():
    x, weight = 1 + np.random.default_rng(0).standard_normal((2, 5, 3, 4, 6)).astype(np.float32)
    real = np.broadcast_to(np.array([1, 0, 1, 1, 0], bool)[:, None, None, None], x.shape)

    def outcome(layer):
        layer.scale[...], layer.bias[...] = jnp.linspace(0.5, 2, 6), jnp.linspace(-1, 1, 6)
        value, (slopes, by_input) = nnx.value_and_grad(
            lambda layer, x: (layer(x, mask=real) * weight * real).sum(), argnums=(0, 1)
        )(layer, x)
        layer.use_running_average = True
        return value, slopes["scale"][...], slopes["bias"][...], by_input, layer(x)

    assert_close(outcome(BatchNorm(6)), outcome(nnx.BatchNorm(6, momentum=0.9, rngs=nnx.Rngs(0))))
