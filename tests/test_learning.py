"""The gradient learner: its hooks, optimisers, heads, masks and users' own models."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from support import assert_close, blobs, config, flat, simulate

import jaxcl
from jaxcl.losses import masked_mean

LINEAR = {"hidden": []}


def bias(run):
    return run.state.params["layers"][0]["bias"]


class GradientOfOne(jaxcl.Strategy):
    def project(self, state, view, gradients):
        return jax.tree.map(jnp.ones_like, gradients)


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ({"momentum": 0.9}, -0.29),
        ({"momentum": 0.9, "reset_optimizer": True}, -0.20),
        ({"weight_decay": 0.5}, -0.195),
        ({"optimizer": "adam"}, -0.2),
        ({"optimizer": "adamw", "weight_decay": 0.5}, -0.195),
        ({"optimizer": "rmsprop"}, -0.1 / 0.1**0.5 - 0.1 / 0.19**0.5),
        ({"optimizer": "adagrad"}, -0.1 / 1.1**0.5 - 0.1 / 2.1**0.5),
        ({"optimizer": lambda rate: optax.sgd(3 * rate)}, -0.6),
    ],
)
def test_two_steps_of_each_optimiser(train, expected):
    settings = config(
        {"tasks": 2}, GradientOfOne(), {"steps": 1} | train, model=LINEAR, evaluation={"rows": 0}
    )
    np.testing.assert_allclose(bias(simulate(settings)[0]), expected, rtol=1e-4)


def test_a_method_overrides_the_train_table_with_a_ready_optimiser():
    method = jaxcl.Method(GradientOfOne(), train=jaxcl.Train(optimizer=optax.sgd(0.5), steps=2))
    np.testing.assert_allclose(bias(simulate(config({}, method, {"epochs": 3}, model=LINEAR))[0]), -3.0)


def test_replay_s_policy_decides_what_is_kept():
    method = {"kind": "replay", "capacity": 12, "policy": jaxcl.Sweep(["reservoir", "class_balanced"])}
    data = blobs((200, 10, 10, 10, 10, 10))
    uniform, balanced = (
        data["y_train"][run.state.memory.handles.example] for run in simulate(config({}, method, data=data))
    )
    assert np.bincount(balanced).tolist() == [2] * 6 and np.bincount(uniform)[0] > 6


def test_masked_rows_count_for_nothing_even_when_nan():
    assert masked_mean(jnp.array([1, 3, jnp.nan]), jnp.array([1.0, 1.0, 0.0])) == 2


def test_weigh_loss_freeze_and_changed_combine_as_documented():
    class Silence(jaxcl.Strategy):
        def weigh(self, state, view, batch):
            return jnp.zeros(len(batch.x))

    class Push(jaxcl.Strategy):
        force: float

        def loss(self, state, view, batch, logits):
            return self.force * batch.mean(logits.sum(1))

        def freeze(self, state, view, batch):
            return jax.tree.map(
                lambda leaf: jnp.arange(6) != self.force if leaf.ndim == 1 else False, view.params
            )

    class Shift(jaxcl.Strategy):
        def init(self, view):
            return 0

        def end_task(self, state, view, past):
            return jaxcl.Changed(state + view.boundaries, jax.tree.map(lambda leaf: leaf + 10, view.params))

    (run,) = simulate(
        config({}, [Silence(), Push(force=1), Push(force=2), Shift()], {"steps": 2}, model=LINEAR)
    )
    assert_close(bias(run), 30 - 6 * 0.1 * 3 * np.array([1, 0, 0, 1, 1, 1]))
    assert run.state.strategies[3] == 1 + 2 + 3


def test_recall_and_view_loss_let_a_strategy_differentiate_on_memory():
    class OwnReplay(jaxcl.Strategy):
        needs: ClassVar = {"memory"}

        def memory(self):
            return jaxcl.Reservoir(capacity=30)

        def project(self, state, view, gradients):
            return jax.tree.map(jnp.add, gradients, jax.grad(view.loss)(view.params, view.recall(8)))

    own, plain = (simulate(config({}, method, {"epochs": 10}))[0].run for method in (OwnReplay(), "finetune"))
    assert own["final_accuracy"] > plain["final_accuracy"] + 0.2


@pytest.mark.parametrize("annotation", ["train_and_test", "train", "boundaries", "none"])
def test_what_the_scenario_hides_is_absent(annotation):
    seen = set()

    class Nosy(jaxcl.Strategy):
        def gate(self, state, inputs):
            phase = "train" if isinstance(inputs, jaxcl.Batch) else "test"
            seen.update(phase for hint in (inputs.task, inputs.outputs) if hint is not None)

        def rehearse(self, state, view):
            hints = {"boundaries": view.boundaries, "train": view.problem.tasks}
            seen.update(name for name, hint in hints.items() if hint is not None)

    simulate(config({"annotation": annotation}, Nosy()))
    levels = ["none", "boundaries", "train", "train_and_test"]
    assert seen == set(["boundaries", "train", "test"][: levels.index(annotation)])


@pytest.mark.parametrize("kind", ["class_incremental", "permuted"])
def test_idle_heads_do_not_move_under_adam_and_weight_decay(kind):
    class Snapshots(jaxcl.Strategy):
        def init(self, view):
            return [view.params["layers"][1]] * 4

        def end_task(self, state, view, past):
            return [*state[1:], view.params["layers"][1]]

    scenario = {"kind": kind, "annotation": "train_and_test"} | (
        {"class_order": "sorted"} if "class" in kind else {}
    )
    (run,) = simulate(
        config(scenario, [jaxcl.MultiHead(), Snapshots()], {"optimizer": "adamw", "weight_decay": 0.1})
    )
    heads = np.stack(
        [np.column_stack([each["kernel"], each["bias"]]).reshape(3, -1) for each in run.state.strategies[1]]
    )
    assert np.array_equal((np.diff(heads, axis=0) != 0).any(2), np.eye(3, dtype=bool))


def test_multi_head_means_something_where_tasks_share_labels():
    scenario = {"kind": "relabelled", "annotation": "train_and_test"}
    single, multi = (
        simulate(config(scenario, method, {"epochs": 2}))[0] for method in ("finetune", "multi_head")
    )
    assert multi.run["final_accuracy"] > single.run["final_accuracy"] + 0.3
    # Every head starts as the single one does, so the first task goes alike.
    assert_close(multi.tests["loss"][:4], single.tests["loss"][:4])


class Fixed(nnx.Module):
    """Logits that read the class from the input, beside a huge one for output 0."""

    def __init__(self, shape, outputs, rngs):
        self.bias = nnx.Param(jnp.zeros(outputs).at[0].set(1e6))

    def __call__(self, x):
        return x + self.bias[...]


@pytest.mark.parametrize(("outputs", "final", "online"), [("all", 1 / 4, 1 / 4), ("task", 3 / 4, 3 / 4)])
def test_a_huge_logit_outside_the_head_changes_no_task_il_prediction(outputs, final, online):
    y = np.arange(40) % 4
    data = (np.eye(4)[y], y) * 2
    scenario = {"tasks": 2, "class_order": "sorted", "annotation": "train_and_test", "test_outputs": outputs}
    run = simulate(config(scenario, train={"learning_rate": 0.0}, data=data, model=Fixed))[0].run
    assert (run["task_il_accuracy"], run["final_accuracy"], run["online_accuracy"]) == (3 / 4, final, online)


def test_seen_outputs_at_test_give_no_hint_of_the_current_batch():
    y = np.arange(40) % 4
    scenario = {"tasks": 4, "class_order": [1, 2, 3, 0], "test_outputs": "seen"}
    settings = config(
        scenario, train={"learning_rate": 0.0, "batch_size": 5}, data=(np.eye(4)[y], y) * 2, model=Fixed
    )
    (run,) = simulate(settings)
    # Each class's first batch is wrong and its second right.
    assert run.run["online_accuracy"] == 0.5
    assert run.tests["accuracy"].reshape(5, 4).tolist() == [
        [0, 0, 0, 1],
        [1, 0, 0, 0],
        [1, 1, 0, 0],
        [1, 1, 1, 0],
        [0, 0, 0, 1],
    ]


@pytest.mark.parametrize(("outputs", "moved"), [("all", [1, 1, 1]), ("seen", [1, 1, 0]), ("task", [0, 1, 0])])
def test_the_training_mask_decides_which_outputs_learn(outputs, moved):
    class SecondTaskOnly(jaxcl.Strategy):
        def weigh(self, state, view, batch):
            return batch.task == 1

    (run,) = simulate(config({"class_order": "sorted"}, SecondTaskOnly(), {"outputs": outputs}, model=LINEAR))
    assert (bias(run) != 0).tolist() == np.repeat(moved, 2).astype(bool).tolist()


def test_the_training_mask_gives_no_hint_to_the_online_score():
    masked, plain = (
        simulate(config(train={"learning_rate": 0.0, "outputs": each}))[0].run for each in ("task", "all")
    )
    assert masked["cumulative_loss"] == pytest.approx(plain["cumulative_loss"])


class TwoLayers(nnx.Module):
    def __init__(self, shape, outputs, rngs):
        self.first, self.last = nnx.Linear(shape[0], 16, rngs=rngs), nnx.Linear(16, outputs, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.relu(self.first(x)))


@pytest.mark.parametrize("form", ["function", "nnx", "linen"])
def test_a_user_s_model_trains_with_replay_and_ewc(form):
    module = TwoLayers((6,), 6, nnx.Rngs(0))
    before = flat(nnx.state(module))
    model = {
        "function": TwoLayers,
        "nnx": module,
        "linen": linen.Sequential([linen.Dense(16), nnx.relu, linen.Dense(6)]),
    }
    results = jaxcl.run(
        config({"class_order": "sorted"}, [jaxcl.Replay(), jaxcl.EWC()], {"epochs": 5}),
        model=model[form],
        seeds=2,
    )
    assert results.runs["final_accuracy"].min() > 0.8
    assert np.array_equal(*results.untrained(score="loss")) == (form == "nnx"), (
        "a ready NNX module brings its weights"
    )
    assert np.array_equal(flat(nnx.state(module)), before)


def test_a_user_s_code_that_changes_between_calls_is_not_run_stale():
    force = [1.0]

    class Pull(jaxcl.Strategy):
        def project(self, state, view, gradients):
            return jax.tree.map(lambda leaf: 0 * leaf + force[0], gradients)

    settings = config({}, Pull(), {"steps": 1}, model=LINEAR, evaluation={"rows": 0})
    first, force[0] = bias(simulate(settings)[0]), 2.0
    assert_close(bias(simulate(settings)[0]), 2 * first)


def nearest_mean(sums, counts, inputs):
    return -jnp.square(inputs.x[:, None] - sums / jnp.maximum(counts, 1)[:, None]).sum(-1)


def test_a_learner_of_its_own_needs_no_gradients():
    class NearestMean(jaxcl.Learner):
        def init(self, world):
            return jnp.zeros((6, 6)), jnp.zeros(6)

        def step(self, state, arrival, world):
            rows = jax.nn.one_hot(arrival.batch.y, 6) * arrival.fresh[:, None]
            return (state[0] + rows.T @ arrival.batch.x, state[1] + rows.sum(0)), None

        def predictor(self, state, world):
            return jax.tree_util.Partial(nearest_mean, *state)

    data = blobs()
    means = np.stack([data["x_train"][data["y_train"] == label].mean(0) for label in range(6)])
    expected = np.mean(np.square(data["x_test"][:, None] - means).sum(-1).argmin(1) == data["y_test"])
    runs = jaxcl.run(config({}, NearestMean(), {"epochs": 2}, seeds=4)).runs
    np.testing.assert_allclose(runs["pooled_accuracy"], expected)
    assert runs["online_accuracy"].between(0.5, 0.95).all()
