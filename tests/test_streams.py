"""Which examples a stream presents, and when."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import blobs, config, held_out, plan_of, play

import jaxcl

SPLIT = {"kind": "class_incremental", "tasks": 3}
EXAMPLES = len(blobs()["y_train"])


def first_times(*columns):
    """Whether each row is the first with its values."""
    first = np.unique(np.stack(columns), axis=1, return_index=True)[1]
    return np.isin(np.arange(len(columns[0])), first)


def visit_of(plan, rows):
    return np.searchsorted(plan.stream.schedule.visits.stop, rows.step, side="right")


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_each_epoch_shows_every_example_once_in_a_new_order(batch_size):
    data = blobs()
    rows = play(plan_of(SPLIT, epochs=2, batch_size=batch_size))
    assert np.bincount(rows.example).tolist() == [2] * EXAMPLES
    assert np.array_equal(rows.x, data["x_train"][rows.example]) and np.array_equal(
        rows.y, data["y_train"][rows.example]
    )
    assert np.array_equal(rows.novel, first_times(rows.example)) and np.array_equal(rows.fresh, rows.novel)
    assert not np.array_equal(rows.example[rows.novel], rows.example[~rows.novel])
    assert np.array_equal(rows.example, play(plan_of(SPLIT, epochs=2, batch_size=8)).example)


def test_a_context_that_returns_goes_on_through_its_pool():
    plan = plan_of(SPLIT | {"pattern": "markov", "stay": 0.85, "length": 200})
    rows = play(plan)
    assert len(rows.step) == 200 * 8
    for context, size in enumerate(plan.cut.train.sizes):
        own = rows.example[rows.context == context]
        laps = own[: len(own) // size * size].reshape(-1, size)
        assert len(laps) > 2 and all(len(set(lap)) == size for lap in laps)
    assert np.array_equal(rows.fresh, first_times(rows.example))
    assert np.array_equal(rows.novel, first_times(rows.example, visit_of(plan, rows)))
    assert not rows.novel.all()


def test_joint_has_the_same_rows_and_steps_shuffled_together():
    ordered, joint = (plan_of(SPLIT, method=method) for method in ("finetune", "joint"))
    rows = play(joint)
    assert joint.steps == ordered.steps and sorted(rows.example) == list(range(EXAMPLES))
    assert set(rows.context[:20]) == set(rows.context[-20:]) == {0, 1, 2}


def test_labels_with_gaps_and_strings_are_reported_as_given():
    for labels, order in (([3, 7, 42, 100], [42, 3, 100, 7]), (["b", "a", "é", "d"], ["é", "b", "d", "a"])):
        data, scenario = blobs((9, 9, 9, 9), labels=labels), {"tasks": 2, "class_order": order}
        assert plan_of(SPLIT | scenario, data).stream.form.problem.outputs == 4
        contexts = jaxcl.run(config(scenario, data=data)).contexts
        assert contexts["classes"].map(json.loads).tolist() == [order[:2], order[2:]]


@pytest.mark.parametrize(("options", "sizes"), [({"tasks": 3}, [4, 3, 3]), ({"sizes": [6, 2, 2]}, [6, 2, 2])])
def test_unequal_tasks(options, sizes):
    assert (
        plan_of({"kind": "class_incremental"} | options, blobs([5] * 10)).cut.present.sum(1).tolist() == sizes
    )


def test_each_seed_has_its_own_class_order_unless_it_is_sorted():
    def orders(**options):
        return {tuple(plan_of(SPLIT | options, seed=seed).draft.class_order) for seed in range(5)}

    assert len(orders()) == 5 and orders(class_order="sorted") == {tuple(range(6))}


def test_the_domain_incremental_form_has_two_outputs():
    plan = plan_of(SPLIT | {"class_order": [5, 0, 1, 4, 3, 2], "shared_outputs": True})
    rows = play(plan)
    assert plan.stream.form.problem.outputs == 2
    assert np.array_equal(rows.y, np.isin(blobs()["y_train"][rows.example], [0, 4, 2]))


@pytest.mark.parametrize("stay", [0.0, 0.9, 0.98])
def test_a_markov_chain_stays_with_frequency_alpha_and_moves_anywhere_else(stay):
    scenario = SPLIT | {"pattern": "markov", "stay": stay, "length": 40_000}
    context = play(plan_of(scenario, batch_size=1)).context
    assert np.mean(np.diff(context) == 0) == pytest.approx(stay, abs=0.005)
    jumps = np.diff(context) % 3
    assert np.mean(jumps[jumps > 0] == 1) == pytest.approx(0.5, abs=0.06)


def test_a_markov_period_sets_where_switches_can_fall():
    stops = plan_of(
        SPLIT | {"pattern": "markov", "stay": 0.5, "length": 205, "period": 10}
    ).stream.schedule.visits.stop
    assert len(stops) > 5 and not (stops[:-1] % 10).any() and stops[-1] == 205


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, [0, 1, 2]),
        ({"pattern": "cyclic", "cycles": 3}, [0, 1, 2] * 3),
        ({"pattern": "sequence", "contexts": [2, 0, 2]}, [2, 0, 2]),
    ],
)
def test_fixed_patterns(options, path):
    assert play(plan_of(SPLIT | options | {"steps": 2})).context.tolist() == np.repeat(path, 16).tolist()


@pytest.mark.parametrize("novelty", [1.0, 0.3])
def test_an_open_world_keeps_bringing_new_contexts(novelty):
    scenario = {"kind": "permuted", "pattern": "open_ended", "stay": 0.8, "length": 5000, "novelty": novelty}
    path = plan_of(scenario).stream.schedule.visits.context
    assert np.diff(path).all() and len(path) == pytest.approx(1000, abs=100)
    assert first_times(path)[500:].mean() == pytest.approx(novelty, abs=0.06)


@pytest.mark.parametrize(("mix", "shares"), [("ramp", [0.125, 0.375, 0.625, 0.875]), ("blurry", [0.5] * 4)])
def test_gradual_drift_mixes_two_contexts_over_its_window_and_loses_nothing(mix, shares):
    scenario, data = {"kind": "class_incremental", "tasks": 2}, blobs((8003, 8003))
    abrupt = play(plan_of(scenario, data))
    rows = play(plan_of(scenario | {"intensity": "gradual", "window": 0.5, "mix": mix}, data))
    assert not rows.context[:6003].any() and rows.context[10003:].all()
    np.testing.assert_allclose(rows.context[6003:10003].reshape(4, -1).mean(1), shares, atol=0.04)
    assert np.array_equal(rows.example[np.argsort(rows.context, kind="stable")], abrupt.example)


def test_recorded_plays_every_row_in_order_and_holds_nothing_out():
    x, y = np.arange(103, dtype=np.float32), np.arange(103) % 3
    plan = plan_of({"kind": "recorded", "tasks": 4}, (x, y))
    rows = play(plan)
    assert np.array_equal(rows.x[:, 0], x) and np.array_equal(rows.y, y)
    assert np.bincount(rows.context).tolist() == [26, 26, 26, 25] and not plan.cut.test.sizes.any()


def test_recorded_test_blocks_end_each_window_and_never_reach_training():
    plan = plan_of(
        {"kind": "recorded", "tasks": 2, "test_block": 0.2}, (np.arange(100.0), np.arange(100) % 3)
    )
    assert play(plan).example.tolist() == [*range(40), *range(50, 90)]
    assert held_out(plan, 1).example.tolist() == list(range(90, 100))


def test_the_window_sets_how_many_rows_are_mixed():
    scenario = {
        "kind": "class_incremental",
        "tasks": 2,
        "intensity": "gradual",
        "mix": "blurry",
        "window": 0.1,
    }
    context = play(plan_of(scenario, blobs((1000, 1000)))).context
    assert (
        not context[:950].any()
        and context[950:960].any()
        and not context[1040:1050].all()
        and context[1050:].all()
    )


def test_a_recorded_window_does_not_announce_its_labels_but_a_task_does():
    data = {"x": np.arange(8.0), "y": np.arange(8) // 4}
    assert play(plan_of({"kind": "recorded", "tasks": 2}, data)).outputs.all()
    assert (play(plan_of({"kind": "recorded"}, data | {"task": data["y"]})).outputs.sum(1) == 1).all()


def test_recorded_is_cut_where_the_task_column_changes():
    data = {"x": np.arange(30.0), "y": np.arange(30) % 2, "task": np.repeat(["a", "b", "a"], [5, 15, 10])}
    assert plan_of({"kind": "recorded"}, data).cut.train.sizes.tolist() == [5, 15, 10]


DRIFTS = {
    "class_incremental": {"stages": 3},
    "class_prior": {"imbalance": 2.0},
    "new_instances": {},
    "permuted": {},
    "rotated": {},
    "noise": {},
    "contrast": {},
    "relabelled": {"stages": 2},
    "refined": {},
    "background": {},
    "criterion": {},
}
PATTERNS = [{}, {"pattern": "cyclic"}, {"pattern": "markov", "stay": 0.7, "length": 12}, {"steps": 4}]


@settings(max_examples=25)
@given(
    st.sets(st.sampled_from(list(DRIFTS)), min_size=1, max_size=4),
    st.sampled_from(PATTERNS),
    st.sampled_from(["abrupt", "gradual", "continuous"]),
    st.integers(0, 99),
)
def test_any_composition_keeps_the_stream_s_promises(kinds, pattern, intensity, seed):
    if intensity == "continuous" and "class_prior" in kinds:
        kinds -= {"class_incremental", "permuted", "relabelled", "refined", "background"}
    kinds = [kind for kind in DRIFTS if kind in kinds or (kind, intensity) == ("contrast", "continuous")]
    scenario = (
        {"kind": kinds, "tasks": 3, "intensity": intensity} | pattern | {kind: DRIFTS[kind] for kind in kinds}
    )
    data = blobs(shape=(4, 4))
    plan = plan_of(scenario, data, seed)
    rows, (card,) = play(plan), jaxcl.describe(data=data, scenarios={"s": scenario}, seeds=[seed])

    assert rows.example.max() < EXAMPLES, "no test example is trained on"
    assert np.array_equal(rows.fresh, first_times(rows.example, rows.context))
    assert rows.outputs[np.arange(len(rows.y)), rows.y].all()
    if "steps" not in pattern and "length" not in pattern:
        assert np.bincount(rows.context[rows.fresh]).tolist() == plan.cut.train.sizes.tolist()
        assert "class_prior" in kinds or len(set(rows.example)) == EXAMPLES

    inputs_change = bool({"permuted", "rotated", "noise", "contrast"} & set(kinds))
    labels_change = bool({"relabelled", "refined", "background"} & set(kinds))
    assert inputs_change or np.array_equal(rows.x, data["x_train"][rows.example])
    assert labels_change or np.array_equal(rows.y, data["y_train"][rows.example])
    assert (rows.criterion is not None) == ("criterion" in kinds)
    if card["visits"] > 1:
        assert "domain" in card["kinds"] or not inputs_change
        assert "real_concept" not in card["kinds"] or labels_change
        assert ("criterion" in card["kinds"]) == ("criterion" in kinds)
