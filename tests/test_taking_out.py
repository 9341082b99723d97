"""A run's final learner, outside the engine."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from support import PathIntegral, assert_close, blobs, config, flat

import jaxcl

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]


def loss(logits, labels, y):
    return -log_softmax(logits, 1)[np.arange(len(y)), [labels.index(each) for each in y]].mean()


def without_class(data, label):
    keep = {part: data[f"y_{part}"] != label for part in ("train", "test")}
    return {name: values[keep[name[2:]]] for name, values in data.items()}


@pytest.mark.parametrize("kind", ["replay", ["der_pp", "ewc"], "icarl", "gdumb", "streaming_lda"], ids=str)
def test_a_loaded_model_predicts_as_its_run_was_scored_and_learns_one_more_class(kind, tmp_path):
    data = blobs(labels=NAMES)
    train = {"optimizer": {"kind": "adam", "b2": 0.9}, "learning_rate": 0.02, "epochs": 5}
    old = without_class(data, "cat")
    jaxcl.run(
        config({"tasks": 2}, {"kind": kind}, train, data=old, seeds=[3], model={"hidden": [16]}), out=tmp_path
    )
    results = jaxcl.load(tmp_path)
    model = results.model(method="m", seed=3)
    assert (model.predict(old["x_test"]) == old["y_test"]).mean() == pytest.approx(
        results.runs["pooled_accuracy"][0]
    )
    expected = np.average(results.matrix(score="loss")[0, -1], weights=results.contexts["test_examples"])
    assert loss(model.logits(old["x_test"]), model.layout.labels, old["y_test"]) == pytest.approx(
        expected, rel=1e-3, abs=1e-5
    )

    new = data["y_train"] == "cat"
    model.learn(data["x_train"][new], data["y_train"][new], epochs=20)
    hits = pd.Series(model.predict(data["x_test"]) == data["y_test"]).groupby(data["y_test"]).mean()
    assert model.layout.labels[-1] == "cat" and hits["cat"] > 0.8 and hits[["ant", "dog", "fox"]].min() > 0.8


@pytest.mark.parametrize("kind", ["multi_head", "packnet", "separate_networks"])
@pytest.mark.parametrize("scenario", ["class_incremental", "relabelled"])
def test_a_new_task_with_old_and_new_labels_gets_a_head_and_leaves_the_old_ones(kind, scenario):
    data = blobs()
    train = {"freeze": "layers/0"} if kind == "multi_head" else {}
    settings = config({"kind": scenario, "annotation": "train_and_test"}, kind, train, model={"hidden": [16]})
    model = jaxcl.run(settings).model(0)
    before = [model.logits(data["x_test"], task) for task in range(3)]
    model.learn(data["x_train"], np.where(data["y_train"] < 3, 0, 9), epochs=8)
    assert_close([model.logits(data["x_test"], task)[:, :6] for task in range(3)], before)
    assert (model.predict(data["x_test"], 3) == np.where(data["y_test"] < 3, 0, 9)).mean() > 0.8


def test_a_context_s_transform_is_applied_on_request_and_memory_keeps_the_rows_as_they_were_shown():
    data = blobs(shape=(4, 4))
    results = jaxcl.run(
        config({"kind": ["permuted", "rotated"]}, {"kind": "replay", "capacity": 9}, data=data)
    )
    model = results.model(0)
    losses = [
        loss(model.logits(data["x_test"], context=each), model.layout.labels, data["y_test"])
        for each in range(3)
    ]
    assert_close(losses, results.matrix(score="loss")[0, -1])
    shown = np.concatenate([model._inputs(data["x_train"], None, each).x for each in range(3)])
    assert all(np.abs(shown - row).max((1, 2)).min() < 1e-5 for row in model.state.memory.handles.x)
    with pytest.raises(jaxcl.InputError, match="context="):
        model.predict(data["x_test"])


def test_a_table_s_model_takes_raw_rows_in_any_column_order(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": rng.normal(50, 9, 200),
            "clock": 1.7e9 + np.arange(200.0),
            "site": rng.choice(["n", "s", "01"], 200),
        }
    )
    frame["state"] = np.where((frame["size"] > 50) ^ (frame["site"] == "n"), "up", "down")
    frame.loc[::9, "size"] = np.nan
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = {"source": tmp_path / "t.csv", "label": "state"}
    jaxcl.run(config({"kind": "new_instances", "tasks": 1}, data=data), out=tmp_path / "out")
    results, test = jaxcl.load(tmp_path / "out"), frame[jaxcl.Data(**data).load().is_test]
    model = results.model(0)
    raw = test[["site", "state", "clock", "size"]].rename(columns=str.upper)
    assert loss(model.logits(raw), model.layout.labels, test["state"]) == pytest.approx(
        results.runs["final_loss"][0], rel=1e-4
    )
    assert_close(model.logits(raw[:1]), model.logits(raw)[:1])
    model.learn(raw, test["state"])
    for wrong, message in (
        (raw.assign(SITE="w"), "never had"),
        (raw.drop(columns="SIZE"), "'size'"),
        (raw.assign(SIZE="big"), "numbers"),
        (np.ones((1, 6)), "as a DataFrame"),
    ):
        with pytest.raises(jaxcl.InputError, match=message):
            model.predict(wrong)


def test_a_regression_s_model_gives_values_and_keeps_its_criterion():
    data = blobs()
    data |= {f"y_{part}": data[f"x_{part}"].sum(1) for part in ("train", "test")}
    scenario = {"kind": "criterion", "losses": ["squared", "absolute", "huber"]}
    results = jaxcl.run(
        config(scenario, "replay", {"learning_rate": 0.01}, data={"source": data, "regression": True})
    )
    model = results.model(0)
    assert np.abs(model.predict(data["x_test"]) - data["y_test"]).mean() == pytest.approx(
        results.runs["final_mae"][0], rel=1e-4
    )
    model.learn(data["x_train"], data["y_train"])
    assert model.criterion.mix.tolist() == [0, 0, 1] and np.isfinite(flat(model.state.params)).all()


def test_a_user_s_code_is_asked_for_and_never_imported(tmp_path):
    live = jaxcl.run(config({}, PathIntegral(strength=2.0)), out=tmp_path).model(0)
    with pytest.raises(jaxcl.InputError, match=r"your own .*PathIntegral"):
        jaxcl.load(tmp_path).model(0)
    for given in (PathIntegral, PathIntegral(strength=2.0)):
        model = jaxcl.load(tmp_path).model(0, own={"method": given})
        assert_close(model.state, live.state, 0)
        assert model.method.parts[0].strength == 2 and model.labels == tuple(range(6))
    with pytest.raises(jaxcl.InputError, match=r"strength was 2.0 and is now 0.5"):
        jaxcl.load(tmp_path).model(0, own={"method": PathIntegral(strength=0.5)})


def test_a_schedule_that_has_run_out_starts_again_and_pixels_must_keep_their_scale(tmp_path):
    data = blobs()
    data |= {name: np.uint8(np.clip(128 + 30 * data[name], 0, 255)) for name in ("x_train", "x_test")}
    jaxcl.run(config(train={"schedule": {"kind": "cosine_decay", "decay_steps": 5}}, data=data), out=tmp_path)
    model = jaxcl.load(tmp_path).model(0)
    before = model.logits(data["x_test"])
    assert_close(model.logits(data["x_test"] / 255), before)
    with pytest.raises(jaxcl.InputError, match="as uint8"):
        model.predict(data["x_test"].tolist())
    model.learn(data["x_train"], data["y_train"])
    assert np.abs(model.logits(data["x_test"]) - before).max() > 0.01


def test_mistakes_are_named_and_change_nothing(tmp_path):
    settings = config(train={"learning_rate": {"sweep": [0.1, 1e9]}})
    results, x = jaxcl.run(settings, out=tmp_path / "kept"), blobs()["x_test"][:2]
    model = results.model(0)
    for call, message in (
        (results.model, "matches 2 runs"),
        (lambda: results.model(1), "diverged"),
        (lambda: model.learn(x, ["3", "7"]), "looks like the known 3"),
        (lambda: model.learn(x, [0.5, 7]), "not a whole number"),
        (lambda: model.learn(x[:, :3], [7, 7]), "shape"),
        (lambda: model.predict(np.uint8(x > 0)), "as floats"),
        (
            lambda: jaxcl.run(settings, out=tmp_path / "bare", storage={"keep_models": False}).model(0),
            "keep_models",
        ),
    ):
        with pytest.raises(jaxcl.InputError, match=message):
            call()
    assert model.layout.labels == tuple(range(6))
    (file,) = tmp_path.glob("kept/models/*")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(jaxcl.InputError, match="damaged"):
        results.model(0)
