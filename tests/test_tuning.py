"""Selection on validation data."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_same_tables, blobs, config, held_out, play, started_runs

import jaxcl
from jaxcl.build import build_experiment
from jaxcl.cells import swept_columns
from jaxcl.sweeps.tuning import winners
from jaxcl.variants import variants


def tuned(rates=(0.0, 0.3, 1e9), tuning=(), **sections):
    train = {"learning_rate": {"tune": list(rates)}, "epochs": 2}
    return (
        config({"kind": "permuted"}, "finetune", train, tuning={"seeds": 2, **dict(tuning)}, seeds=2)
        | sections
    )


def test_validation_holds_a_tenth_of_each_class_and_none_of_it_or_the_test_set_is_trained_on():
    y = np.repeat(np.arange(5), 100)
    data = (np.float32(np.arange(500)[:, None]), y, np.float32(-1 - np.arange(500)[:, None]), y)
    settings = config({"tasks": 5}, train={"learning_rate": {"tune": [0.1, 0.2]}}, data=data)
    plan = build_experiment(settings).trials.cells[0].setup.sample
    trained, held = play(plan).x.ravel(), [held_out(plan, task).x.ravel() for task in range(5)]
    assert (
        [np.bincount(np.int32(rows) // 100).max() for rows in held]
        == [len(rows) for rows in held]
        == [10] * 5
    )
    assert sorted([*trained, *np.concatenate(held)]) == list(range(500))


def test_the_winner_is_the_best_on_validation_and_is_rerun_on_other_seeds_with_all_the_data(tmp_path):
    results = jaxcl.run(tuned((0.0, 0.02, 0.3, 1e9)), out=tmp_path)
    trials = jaxcl.load(tmp_path / "trials")
    means = trials.runs.groupby("learning_rate")["final_accuracy"].mean()
    (account,) = results.info["tuned"]
    assert account["winner"] == {"learning_rate": means.idxmax()} and account["validation"] == means.max()
    assert (account["candidates"], account["diverged"], account["at_edge"]) == (4, 1, {})
    assert (
        not set(trials.runs["seed"]) & set(results.runs["seed"]) and trials.info["scored_on"] == "validation"
    )
    swept = {"learning_rate": {"sweep": [means.idxmax()]}, "epochs": 2}
    assert_same_tables(results, jaxcl.run(config({"kind": "permuted"}, "finetune", swept, seeds=2)))


def test_the_test_set_has_no_say(tmp_path):
    data = blobs()
    data["y_test"] = np.roll(data["y_test"], 1)
    assert jaxcl.run(tuned(data=data)).info["tuned"] == jaxcl.run(tuned()).info["tuned"]


def test_a_winner_at_the_edge_is_pointed_out_and_a_wider_grid_keeps_the_earlier_results(tmp_path, caplog):
    first = jaxcl.run(tuned((0.0, 0.001)), out=tmp_path, progress=False)
    assert "learning_rate is at the high end" in caplog.text
    with started_runs() as started:
        second = jaxcl.run(tuned((0.0, 0.001, 0.3)), out=tmp_path)
    assert len(started) == 2 + 2 and second.runs["learning_rate"].tolist() == [0.3] * 2
    assert_same_tables(jaxcl.load(tmp_path / "earlier" / "1"), first)
    third = jaxcl.run(tuned((0.0, 0.001, 0.3, 1e9)), out=tmp_path)
    assert third.info["tuned"][0]["candidates"] == 4 and not (tmp_path / "earlier" / "2").exists()
    for change, message in (
        ({"tuning": {"validation": 0.2}}, "tuning.validation was"),
        ({"model": {"hidden": [4]}}, "hidden"),
    ):
        with pytest.raises(jaxcl.InputError, match=message):
            jaxcl.run(tuned((0.0, 0.001, 0.3, 1e9), **change), out=tmp_path)


def test_a_fixed_value_can_become_one_of_several_candidates(tmp_path):
    fixed = jaxcl.run(
        config({"kind": "permuted"}, train={"learning_rate": 0.3, "epochs": 2}, seeds=2), out=tmp_path
    )
    assert jaxcl.run(tuned((0.0, 0.3)), out=tmp_path).runs["final_loss"].equals(fixed.runs["final_loss"])


def test_an_option_with_no_effect_on_the_trials_is_a_tie_and_no_edge(caplog):
    settings = config(
        method={"kind": "l2", "strength": {"tune": [0.1, 1.0]}}, tuning={"tasks": 1, "seeds": 1}
    )
    (account,) = jaxcl.run(settings, progress=False).info["tuned"]
    assert (account["tied"], account["at_edge"]) == (["strength"], {}) and "tie" in caplog.text


def test_each_swept_value_has_its_own_winner_and_untuned_methods_have_no_trials():
    methods = {
        "er": {
            "kind": "replay",
            "capacity": {"sweep": [5, 10]},
            "train": {"learning_rate": {"log_uniform": [0.01, 1]}},
        },
        "plain": {"kind": "finetune"},
    }
    with started_runs() as started:
        results = jaxcl.run(config(methods=methods, tuning={"samples": 4, "seeds": 1}))
    assert [each["swept"] for each in results.info["tuned"]] == [{"capacity": 5}, {"capacity": 10}]
    assert len(started) == 2 * 4 + 3 and results.runs["method"].tolist() == ["er", "er", "plain"]


def test_tuning_on_the_first_tasks_never_sees_the_later_ones():
    def account(data):
        return jaxcl.run(tuned(tuning={"tasks": 2}, scenarios={"s": scenario}, data=data)).info["tuned"]

    scenario, changed = {"kind": "class_incremental", "tasks": 3, "class_order": "sorted"}, blobs()
    changed["x_train"][changed["y_train"] >= 4] *= -3
    assert account(changed) == account(blobs())


def test_the_cumulative_score_is_the_validation_loss_of_the_context_at_hand(tmp_path):
    settings = tuned(
        (0.0, 0.1), {"by": "cumulative"}, train={"learning_rate": {"tune": [0.0, 0.1]}, "steps": 5}
    )
    (account,) = jaxcl.run(settings, out=tmp_path).info["tuned"]
    tests = jaxcl.load(tmp_path / "trials").tests.query("run >= 2 and step > 0 and context == step // 5")
    assert account["winner"] == {"learning_rate": 0.1} and account["validation"] == pytest.approx(
        tests["loss"].mean()
    )


def test_a_recorded_stream_is_tuned_on_its_first_windows(tmp_path):
    scenarios = {"s": {"kind": "recorded", "tasks": 4}}
    results = jaxcl.run(tuned(tuning={"by": "cumulative", "tasks": 1}, scenarios=scenarios), out=tmp_path)
    assert set(jaxcl.load(tmp_path / "trials").runs["online_examples"].dropna()) == {43}
    assert (
        set(results.runs["online_examples"]) == {172} and results.info["tuned"][0]["score"] == "online_loss"
    )


def test_random_values_follow_their_distributions_and_are_independent():
    method = jaxcl.DERPP(
        alpha=jaxcl.Tune.uniform(1, 3),
        beta=jaxcl.Tune.log_uniform(1e-3, 10),
        capacity=jaxcl.Tune.uniform(2, 4),
    )
    drawn = SimpleNamespace(**{name: [] for name in ("alpha", "beta", "capacity")})
    for sample in range(600):
        for name, values in vars(drawn).items():
            values.append(getattr(next(variants(method, sample=sample))[0], name))
    assert stats.kstest(drawn.alpha, stats.uniform(1, 2).cdf).pvalue > 0.001
    assert stats.kstest(drawn.beta, stats.loguniform(1e-3, 10).cdf).pvalue > 0.001
    assert stats.chisquare(np.bincount(drawn.capacity)[2:]).pvalue > 0.001 and set(drawn.capacity) == {
        2,
        3,
        4,
    }
    assert abs(stats.spearmanr(drawn.alpha, drawn.beta).statistic) < 0.15
    assert [method.beta.edge(value) for value in (0.002, 0.003, 3.0, 5.0)] == ["low", None, None, "high"]


def test_random_candidates_are_lanes_of_one_program():
    trials = build_experiment(config(train={"learning_rate": {"uniform": [0, 1]}})).trials
    assert [
        len(group.runs) for group in jaxcl.engine.groups.make_groups([cell.setup for cell in trials.cells])
    ] == [60]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (tuned((1e9, 1e10)), "Every candidate of methods.m on scenarios.s diverged"),
        (config(tuning={"seeds": 2}), "No value is to be tuned"),
        (config({"tasks": {"tune": [2, 3]}}), "tasks sets the problem"),
        (config(train={"learning_rate": {"log_uniform": [0, 1]}}), "both above 0"),
        (config(train={"learning_rate": {"uniform": [1, 0.5]}}), r"takes \[low, high\]"),
        (config(train={"learning_rate": {"Log-Uniform": [1, 2]}}), "Write { log_uniform"),
        (config(train={"momentum": {"uniform": [0.5, 1.5]}}), "less than 1"),
        (tuned(tuning={"by": {"sweep": ["final"]}}), "cannot be swept"),
        (tuned(seeds=[1_000_000]), "Tuning uses the seed"),
        (tuned(scenarios={"s": {"kind": "recorded", "test_block": 0.2}}), "first windows"),
        (tuned(tuning={"by": "cumulative"}, methods={"m": {"kind": "joint"}}), "joint has none"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(jaxcl.InputError, match=message):
        jaxcl.run(settings)


def test_a_winner_goes_by_its_column_in_the_results_even_if_the_trials_have_a_shorter_one():
    both = [jaxcl.L2(strength=jaxcl.Sweep([0.1])), jaxcl.SI(strength=jaxcl.Sweep([0.1]))]
    methods = {"tuned": jaxcl.L2(strength=jaxcl.Tune([0.1, 1.0])), "both": both}
    experiment = build_experiment(config(methods=methods, tuning={"seeds": 1}))
    trials = SimpleNamespace(
        runs=pd.DataFrame({"status": "ok", "final_accuracy": [0.2, 0.3], "final_loss": 1})
    )
    cells, (account,) = winners(experiment.cells, experiment.trials.tuned_cells, trials, "final")
    assert account["winner"] == {swept_columns(cells)["method", "parts", "0", "strength"]: 1.0}
