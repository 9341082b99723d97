"""Drift detectors against River's, and what their alarms do to a learner."""

import numpy as np
import pytest
from river import drift
from support import assert_close, assert_same_metrics, assert_same_tables, blobs, config, plan_of, simulate

import jaxcl
from jaxcl.results.metrics import alarm_delays

PAIRS = {
    "page_hinkley": (jaxcl.PageHinkley(threshold=15.0), drift.PageHinkley(threshold=15, alpha=1, mode="up")),
    "page_hinkley both": (
        jaxcl.PageHinkley(threshold=8.0, delta=0.05, direction="both", warm_up=200),
        drift.PageHinkley(200, 0.05, 8, alpha=1),
    ),
    "ddm": (jaxcl.DDM(), drift.binary.DDM()),
    "ddm early": (jaxcl.DDM(threshold=2.5, warm_up=70), drift.binary.DDM(70, drift_threshold=2.5)),
    "adwin": (jaxcl.ADWIN(direction="both"), drift.ADWIN()),
    "adwin always": (jaxcl.ADWIN(direction="both", delta=0.05, clock=1), drift.ADWIN(0.05, clock=1)),
}
RELABELLED = {"kind": "relabelled", "tasks": 3, "steps": 40, "annotation": "none"}
LARGER = blobs(sizes=[200] * 6)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("seed", range(4))
def test_alarms_fall_on_the_same_rows_as_river_s(name, seed):
    rng, (ours, theirs) = np.random.default_rng(seed), PAIRS[name]
    means = np.repeat(np.resize([0.2, 0.6, 0.3, 0.4], 8), rng.integers(300, 1500, 8))
    values = rng.binomial(1, means) if seed % 2 or "ddm" in name else rng.exponential(means)
    theirs, expected = theirs.clone(), []
    for place, value in enumerate(values.tolist()):
        theirs.update(value)
        expected += [place] * theirs.drift_detected
    assert len(expected) > 1 and ours.alarms(values).tolist() == expected


def test_by_default_only_a_rise_is_an_alarm():
    values = np.repeat([1, 0, 1], 640)
    assert jaxcl.ADWIN().alarms(values).tolist() == [1311]
    assert jaxcl.ADWIN(direction="both").alarms(values).tolist() == [671, 1311]


def test_an_alarm_counts_for_the_latest_drift_before_it_and_only_once():
    delays = alarm_delays(np.array([5, 10, 11, 15, 30, 33]), np.array([10, 20, 30]))
    np.testing.assert_array_equal(delays, [np.nan, np.nan, 1, np.nan, 10, 3])


def test_a_gradual_drift_begins_with_its_first_row_and_a_repeated_context_is_none():
    abrupt = {"kind": "permuted", "tasks": 3, "steps": 100}
    assert plan_of(abrupt).drift_onsets().tolist() == [100, 200]
    assert plan_of(abrupt | {"stages": [0, 0, 1]}).drift_onsets().tolist() == [200]
    onsets = plan_of(abrupt | {"intensity": "gradual", "window": 0.4, "mix": "blurry"}).drift_onsets()
    assert onsets.tolist() == [80, 180]


@pytest.mark.parametrize("kind", ["ewc", "si", "mas", "lwf"])
def test_a_period_that_meets_the_boundaries_equals_annotated_ones(kind):
    scenario, data = {"kind": "permuted", "steps": 10}, blobs(sizes=[20] * 4)
    (told,) = simulate(config(scenario, kind, data=data))
    method = {"kind": kind, "detector": "periodic", "period": 10, "sample": 80}
    (found,) = simulate(config(scenario | {"annotation": "none"}, method, data=data))
    assert_close(found.state.learner, told.state, 1e-4)
    assert found.run["stored_examples"] == (0 if kind == "si" else 80)
    assert found.alarms["step"].tolist() == [10, 20, 30]


def test_a_boundary_reads_no_more_than_the_sample_and_nothing_from_before_the_last():
    class Counting(jaxcl.Strategy):
        def init(self, view):
            return np.zeros((3, 6), np.float32)

        def end_task(self, state, view, past):
            counts = past.fold(lambda counts, batch: counts.at[batch.y].add(batch.weight), state[0] * 0)
            return state.at[view.boundaries - 1].set(counts)

    method = jaxcl.Method(Counting(), detector=jaxcl.Periodic(period=6, sample=11))
    (run,) = simulate(config({"steps": 6, "class_order": "sorted", "annotation": "none"}, method))
    np.testing.assert_array_equal(run.state.learner.strategies[0].reshape(3, 3, 2).sum(2), 11 * np.eye(3))


def test_lanes_alarm_at_their_own_steps_as_they_would_alone():
    scenario = {"kind": "relabelled", "pattern": "markov", "stay": 0.97, "length": 150, "annotation": "none"}
    method = {"kind": "ewc", "detector": "page_hinkley", "threshold": 6.0, "watch": "loss"}
    settings = config(scenario, method, data=LARGER, seeds=3, evaluation={"rows": 1})
    together, alone = simulate(settings), simulate(settings, width=1)
    assert len({tuple(run.alarms["step"]) for run in together}) == 3
    for lane, single in zip(together, alone, strict=True):
        assert_same_metrics(lane.run, single.run)


def test_results_record_the_alarms_and_keep_the_model(tmp_path):
    methods = {
        "plain": {"kind": "finetune"},
        "m": {"kind": "ewc", "detector": "page_hinkley", "threshold": 9.0},
    }
    results = jaxcl.run(config(RELABELLED, data=LARGER, methods=methods), out=tmp_path)
    run = results.runs.iloc[1]
    assert run[["alarms", "false_alarms", "missed_drifts"]].tolist() == [2, 0, 0]
    assert (results.alarms["step"] - results.alarms["delay"]).tolist() == [40, 80]
    assert run["detection_delay"] == results.alarms["delay"].mean() <= 5 and np.isnan(
        results.runs["alarms"][0]
    )
    assert_same_tables(loaded := jaxcl.load(tmp_path), results)
    model = loaded.model(1)
    model.learn(LARGER["x_train"], LARGER["y_train"])
    assert model.state.boundaries == 3 and (model.predict(LARGER["x_test"]) == LARGER["y_test"]).mean() > 0.8


def test_a_recorded_stream_has_alarms_but_no_verdict_on_them():
    (run,) = simulate(
        config({"kind": "recorded"}, {"kind": "finetune", "detector": "periodic", "period": 10})
    )
    assert run.run["alarms"] == 2 and "false_alarms" not in run.run and np.isnan(run.alarms["delay"]).all()


def test_dropping_memory_leaves_only_rows_from_after_the_alarm_and_helps_after_relabelling():
    method = {"kind": "replay", "capacity": 50, "detector": "page_hinkley", "threshold": 9.0}
    kept, dropped = (
        simulate(config(RELABELLED, method | {"on_alarm": each}, data=LARGER))[0]
        for each in ("boundary", "drop_memory")
    )
    assert set(kept.state.learner.memory.handles.context) == {0, 1, 2}
    assert set(dropped.state.learner.memory.handles.context) == {2}
    assert dropped.run["latest_truth_accuracy"] > kept.run["latest_truth_accuracy"] + 0.1


def test_a_reset_forgets_all_that_was_learned():
    method = {"kind": ["replay", "si"], "detector": "periodic", "period": 10, "on_alarm": "reset"}
    (run,) = simulate(config({"steps": 10}, method, {"optimizer": "adam"}))
    (other,) = simulate(config({"steps": 10}, method, {"optimizer": "adam", "learning_rate": 0.5}))
    assert_close(run.state.learner, other.state.learner)
    assert run.state.learner.memory.filled == 0 and run.state.boundaries == 0


@pytest.mark.parametrize(
    ("method", "scenario", "message"),
    [
        ({"kind": "packnet", "detector": "ddm"}, {}, "give the boundaries away"),
        ({"kind": "joint", "detector": "ddm"}, {}, "takes no detector"),
        ({"kind": "ewc", "detector": "ddm", "on_alarm": "drop_memory"}, {}, "needs a memory"),
        ({"kind": "ewc", "detector": "adwn"}, {}, "Did you mean 'adwin'"),
        ({"kind": "ewc", "period": 5}, {}, 'option of detector = "periodic"'),
        ({"kind": "ewc"}, {"annotation": "none"}, "add a detector"),
    ],
)
def test_mistakes_are_named(method, scenario, message):
    with pytest.raises(jaxcl.InputError, match=message):
        jaxcl.run(config({"annotation": "train_and_test"} | scenario, method))


def test_a_regression_is_watched_by_its_loss():
    scenario = {"kind": "regression_teacher", "turn": 90.0, "tasks": 2, "rows": 800}
    method = {"kind": "finetune", "detector": "adwin"}
    with pytest.raises(jaxcl.InputError, match='watch = "error" needs classes'):
        jaxcl.run(config(scenario, method, data=None))
    (run,) = simulate(config(scenario, method | {"watch": "loss"}, {"learning_rate": 0.03}, data=None))
    assert (run.run["alarms"], run.run["missed_drifts"]) == (1, 0)
