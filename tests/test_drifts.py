"""Each kind of drift has its defining property on the rows that it yields."""

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage, stats
from support import assert_close, blobs, config, held_out, plan_of, play, simulate

import jaxcl
from jaxcl import losses

DATA = blobs()
IMAGES = blobs(shape=(7, 9))


def by_context(rows, column):
    """[context, example, ...] for streams in which every context has every example."""
    values = getattr(rows, column)[np.lexsort((rows.example, rows.context))]
    return values.reshape(rows.context.max() + 1, -1, *values.shape[1:])


def label_maps(scenario):
    """[context, class], after checking that P(x) is left alone and that a class has one label."""
    rows = play(plan_of(scenario))
    assert (by_context(rows, "x") == DATA["x_train"]).all()
    labels = by_context(rows, "y")
    maps = labels[:, np.unique(DATA["y_train"], return_index=True)[1]]
    assert np.array_equal(labels, maps[:, DATA["y_train"]])
    return maps


def test_classes_that_return_bring_examples_not_seen_before():
    rows = play(plan_of({"kind": "class_incremental", "tasks": 3, "class_order": "sorted", "returning": 1}))
    classes = [set(rows.y[rows.context == task]) for task in range(3)]
    assert [len(each) for each in classes] == [2, 3, 3] and classes[1] > {2, 3} and classes[2] > {4, 5}
    assert sorted(rows.example) == list(range(len(DATA["y_train"])))


def test_classes_can_be_spelt_out():
    plan = plan_of({"kind": "class_incremental", "classes": [[0, 1], [1, 4]]})
    rows = play(plan)
    assert plan.draft.names == (0, 1, 4) and set(rows.y) == {0, 1, 2}
    assert pd.crosstab(rows.context, rows.y).to_numpy().tolist() == [[23, 16, 0], [0, 15, 26]]


def test_priors_hold_in_training_and_at_test_and_no_example_is_used_twice():
    priors = [[0.6, 0.3, 0.1], [0.0, 0.5, 0.5]]
    plan = plan_of({"kind": "class_prior", "priors": priors}, blobs((900, 1200, 1000), test=500))
    rows = play(plan)
    assert len(set(rows.example)) == len(rows.example) == 3000
    for context, prior in enumerate(priors):
        for y in (rows.y[rows.context == context], held_out(plan, context).y):
            np.testing.assert_allclose(np.bincount(y, minlength=3) / len(y), prior, atol=0.003)


def test_a_long_tail_shifts_from_task_to_task():
    counts = plan_of({"kind": "class_prior", "imbalance": 16, "tasks": 4}, blobs([5000] * 3)).cut.class_counts
    np.testing.assert_allclose(np.sort(counts) / counts.min(1, keepdims=True), [[1, 4, 16]] * 4, rtol=0.02)
    assert np.diff(counts.argmax(1)).all()


def test_a_moving_prior_slides_between_tasks():
    scenario = {"kind": "class_prior", "priors": [[1, 0], [0, 1]], "intensity": "continuous"}
    y = play(plan_of(scenario, blobs((4000, 4000)))).y
    np.testing.assert_allclose(y.reshape(8, -1).mean(1), [0, 0, 0.125, 0.375, 0.625, 0.875, 1, 1], atol=0.05)


def test_train_and_test_of_a_task_share_a_permutation_and_tasks_differ():
    data = (np.tile(np.arange(20.0), (12, 1)), np.arange(12) % 2) * 2
    plan = plan_of({"kind": "permuted", "tasks": 3}, data)
    x = by_context(play(plan), "x")
    assert len(np.unique(x.reshape(-1, 20), axis=0)) == 3 and (np.sort(x) == np.arange(20)).all()
    assert all(np.array_equal(held_out(plan, task).x, x[task]) for task in range(3))
    partial = plan_of({"kind": "permuted", "tasks": 3, "fraction": 0.5, "keep_first": True}, data)
    moved = (by_context(play(partial), "x")[:, 0] != np.arange(20)).sum(1)
    assert moved[0] == 0 and all(5 <= count <= 10 for count in moved[1:])


@pytest.mark.parametrize("shape", [(7, 9), (6, 6, 3)])
def test_rotation_agrees_with_scipy(shape):
    angles, data = [0.0, 30.0, 90.0, -135.0], blobs(shape=shape)
    plan = plan_of({"kind": "rotated", "angles": angles}, data)
    for context, (angle, x) in enumerate(zip(angles, by_context(play(plan), "x"), strict=True)):
        test = held_out(plan, context)
        for found, images in ((x, data["x_train"]), (test.x, data["x_test"][test.example - len(x)])):
            assert_close(
                found,
                ndimage.rotate(images, angle, (1, 2), reshape=False, order=1, mode="grid-constant"),
                1e-4,
            )


def test_nearest_rotation_agrees_with_pillow():
    angles, data = [0.0, 31.0, 90.0, 137.5], blobs(shape=(8, 10))
    plan = plan_of({"kind": "rotated", "angles": angles, "interpolation": "nearest"}, data)
    for angle, x in zip(angles, by_context(play(plan), "x"), strict=True):
        assert_close(x, [np.array(Image.fromarray(each).rotate(angle)) for each in data["x_train"]])


def test_angles_are_even_or_drawn_by_the_seed():
    assert plan_of({"kind": "rotated", "tasks": 3, "max_angle": 90}, IMAGES).draft.changes.angle.tolist() == [
        0,
        30,
        60,
    ]
    angles = plan_of({"kind": "rotated", "tasks": 500, "angles": "random"}, IMAGES).draft.changes.angle
    assert stats.kstest(angles / 180, "uniform").pvalue > 1e-3


def test_noise_grows_and_an_example_keeps_its_own():
    rows = play(plan_of({"kind": "noise", "tasks": 3, "max_deviation": 2.0}, IMAGES, epochs=2))
    x = by_context(rows, "x")
    noise = x[:, ::2] - IMAGES["x_train"]
    assert np.array_equal(x[:, ::2], x[:, 1::2])
    np.testing.assert_allclose(noise.std(axis=(1, 2, 3)), [0, 1, 2], atol=0.04)
    assert abs(np.corrcoef(noise[1].ravel(), noise[2].ravel())[0, 1]) < 0.04


def test_a_single_stage_has_the_full_size():
    assert plan_of({"kind": "noise", "tasks": 2, "stages": 1}).draft.changes.noise.tolist() == [0.5, 0.5]


def test_continuous_contrast_moves_at_every_row_from_the_first_value_to_the_last():
    scenario = {"kind": "contrast", "tasks": 3, "final_contrast": 0.4, "intensity": "continuous"}
    rows = play(plan_of(scenario))
    original = DATA["x_train"][rows.example]
    assert_close(rows.x.mean(1), original.mean(1))
    assert_close(rows.x.std(1) / original.std(1), 1 - 0.6 * np.arange(len(original)) / len(original))


def test_new_instances_share_out_each_class():
    first, second = (play(plan_of({"kind": "new_instances", "tasks": 3}, seed=seed)) for seed in (0, 1))
    assert sorted(first.example) == list(range(len(DATA["y_train"])))
    assert (np.ptp(pd.crosstab(first.context, first.y).to_numpy(), axis=0) <= 1).all()
    assert set(first.example[first.context == 0]) != set(second.example[second.context == 0])


@pytest.mark.parametrize(("kind", "column"), [("domains", "domain"), ("given_tasks", "task")])
def test_contexts_from_a_column(kind, column):
    place = np.array(["rain", "snow", "sun"])[np.arange(90) % 3]
    table = pd.DataFrame({"x": np.arange(90.0), "y": np.arange(90) % 2, "place": place})
    plan = plan_of(
        {"kind": kind, "order": ["sun", "rain"]}, jaxcl.Data(source=table, label="y", **{column: "place"})
    )
    rows = play(plan)
    assert np.array_equal(place[rows.example], np.array(["sun", "rain"])[rows.context])
    assert sorted([*rows.example[rows.context == 1], *held_out(plan, 1).example]) == list(range(0, 90, 3))


@pytest.mark.parametrize(("fraction", "changed"), [(1.0, 6), (0.5, 3)])
def test_relabelling_permutes_the_labels_and_leaves_the_inputs(fraction, changed):
    maps = label_maps({"kind": "relabelled", "tasks": 4, "fraction": fraction})
    assert maps[0].tolist() == list(range(6)) and (np.sort(maps) == np.arange(6)).all()
    assert (np.diff(maps, axis=0) != 0).sum(1).tolist() == [changed] * 3


def test_a_flip_swaps_pairs_and_stages_place_it():
    maps = label_maps({"kind": "relabelled", "how": "flip", "tasks": 4, "stages": 2})
    assert (maps[:2] == np.arange(6)).all() and (maps[2:] != np.arange(6)).all()
    assert maps[2][maps[3]].tolist() == list(range(6))
    listed = label_maps({"kind": "relabelled", "how": "flip", "stages": [0, 1, 2, 1]})
    assert (listed == np.arange(6)).all(1).tolist() == [True, False, True, False]


def test_labels_merge_refine_and_leave_the_background():
    groups = {"groups": [[0, 2, 4], [5, 1]], "tasks": 3}
    merged = [[0, 1, 2, 3, 4, 5], [0, 1, 0, 3, 0, 5], [0, 5, 0, 3, 0, 5]]
    assert label_maps({"kind": "merged"} | groups).tolist() == merged
    assert label_maps({"kind": "refined"} | groups).tolist() == merged[::-1]
    background = label_maps({"kind": "background", "tasks": 2, "naming_order": [3, 0, 1]})
    assert background.tolist() == [[0, 6, 6, 3, 6, 6], [0, 1, 6, 3, 6, 6]]


def test_real_concept_drift_is_scored_both_ways():
    results = jaxcl.run(config({"kind": "relabelled", "tasks": 2}, train={"epochs": 5}))
    own, latest = results.matrix()[0], results.matrix(score="latest_truth_accuracy")[0]
    assert own[1, 0] < 0.1 and own[1, 1] > 0.85
    assert np.array_equal(latest, own.diagonal()[:, None].repeat(2, 1))
    assert (results.runs["final_accuracy"][0], results.runs["latest_truth_accuracy"][0]) == (
        own[1].mean(),
        own[1, 1],
    )


def test_each_loss_has_its_value():
    logits, y = np.log(np.float32([[0.5, 0.25, 0.25]])), np.array([1])
    found = [loss(logits, y)[0] for loss in losses.CLASSIFICATION_LOSSES.values()]
    assert found == pytest.approx([np.log(4), 0.25 + 0.5625 + 0.0625, 1 + np.log(2)])
    assert [loss(np.float32([[4]]), np.float32([1]))[0] for loss in losses.REGRESSION_LOSSES.values()] == [
        9,
        3,
        2.5,
    ]


def test_criterion_drift_changes_the_loss_and_not_the_data_and_is_never_hidden():
    weights = [[1, 1, 1, 1, 1, 1], [3, 0, 0, 0, 0, 2]]
    scenario = {
        "kind": "criterion",
        "label_weights": weights,
        "losses": ["cross_entropy", "hinge"],
        "annotation": "none",
    }
    assert (label_maps(scenario) == np.arange(6)).all()
    rows = play(plan_of(scenario))
    assert rows.task is None and np.array_equal(rows.criterion.scale, np.array(weights)[rows.context, rows.y])
    assert np.array_equal(rows.criterion.mix, np.eye(3)[2 * rows.context])

    (run,) = simulate(config(scenario | {"tasks": 2}, "ewc", {"learning_rate": 0.0}, model={"hidden": []}))
    logits = DATA["x_test"] @ run.state.params["layers"][0]["kernel"].T
    y = DATA["y_test"]
    expected = [
        losses.cross_entropy(logits, y).mean(),
        (np.array(weights[1])[y] * losses.hinge(logits, y)).mean(),
    ]
    assert_close(run.tests["loss"][:2], expected)
    assert jax.tree.leaves(run.state.strategies[0].importance)[0].min() > 0, "the boundary was signalled"


def test_training_follows_the_criterion():
    results = jaxcl.run(
        config({"kind": "criterion", "tasks": 1, "label_weights": [[0, 0, 0, 0, 0, 1]]}, train={"epochs": 20})
    )
    assert results.runs["final_accuracy"][0] < 0.35 and results.runs["final_loss"][0] < 0.01


def test_emphasis_stresses_each_task_s_own_labels():
    scale = plan_of({"kind": "criterion", "tasks": 3, "emphasis": 4.0}).draft.changes.criterion.scale
    assert np.sort(scale).tolist() == [[0.5] * 4 + [2] * 2] * 3 and (scale.sum(0) == 3).all()


@pytest.mark.parametrize(
    "scenario",
    [
        {"kind": "sea", "thresholds": [8, 9]},
        {"kind": "hyperplane", "intensity": "continuous"},
        {"kind": "regression_teacher"},
    ],
)
def test_a_generator_yields_the_same_examples_at_any_batch_size(scenario):
    first, *others = (
        play(plan_of(scenario | {"tasks": 2, "rows": 500}, batch_size=size)) for size in (1, 7, 1000)
    )
    assert len(np.unique(first.x, axis=0)) == 1000
    for other in others:
        assert_close((first.x, first.y), (other.x, other.y))


def test_sea_s_drift_at_500_first_affects_index_500():
    plan = plan_of({"kind": "sea", "thresholds": [-1, 21], "rows": 500, "label_noise": 0.0}, batch_size=7)
    assert play(plan).y.tolist() == [0] * 500 + [1] * 500


def test_sea_has_its_concepts_and_noise_and_new_examples_in_every_visit():
    plan = plan_of({"kind": "sea", "pattern": "cyclic", "label_noise": 0.2, "test_rows": 300})
    rows, test = play(plan), held_out(plan, 2)
    clean = rows.x[:, :2].sum(1) <= np.array([8, 9, 7, 9.5])[rows.context]
    assert np.mean(rows.y != clean) == pytest.approx(0.2, abs=0.01)
    assert stats.kstest(rows.x.ravel() / 10, "uniform").pvalue > 1e-3
    assert len(np.unique(np.concatenate([rows.x, test.x]), axis=0)) == 20_000 + 300


def test_teachers_turn_by_their_angle():
    options = {"tasks": 3, "features": 4, "turn": 60.0, "rows": 5000, "label_noise": 0.0}
    plane = play(plan_of({"kind": "hyperplane"} | options))
    assert plane.y.mean() == pytest.approx(0.5, abs=0.02)
    rows = play(plan_of({"kind": "regression_teacher"} | options | {"label_noise": 0.3}))
    fits = [np.linalg.lstsq(rows.x[rows.context == task], rows.y[rows.context == task]) for task in range(3)]
    weights = np.stack([fit[0] for fit in fits])
    np.testing.assert_allclose((weights @ weights.T)[0], [1, 0.5, -0.5], atol=0.03)
    assert np.sqrt(fits[0][1][0] / 5000) == pytest.approx(0.3, abs=0.01)
