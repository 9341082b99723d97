"""Standardisation, missing values, regression and recorded streams, end to end."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import ROOT, assert_close, config, real_data, simulate

import jaxcl
from jaxcl.config import read_config
from jaxcl.streams.scaler import Scaler

RECORDED = {"kind": "recorded", "tasks": 1}


def table(rows=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"big": 1e4 * rng.standard_normal(rows) + 5e4, "tiny": 1e-3 * rng.standard_normal(rows)}
    )
    frame["colour"] = rng.choice(["red", "blue"], rows)
    frame["y"] = (frame["big"] - 5e4) / 1e4 + 1e3 * frame["tiny"] + (frame["colour"] == "red")
    return frame


def test_the_scaler_equals_numpy_on_what_it_has_seen():
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((60, 3)) * [1, 10, 0] + [0, 1e4, 0.1])
    x[rng.random(x.shape) < 0.2] = np.nan
    counted, scaler = rng.random(60) < 0.8, Scaler.empty(3)
    for rows in np.split(np.arange(60), 6):
        scaler = scaler.updated(x[rows], counted[rows])
    known = np.float64(x[counted, :2])
    expected = np.nan_to_num((x[:, :2] - np.nanmean(known, 0)) / np.nanstd(known, 0))
    assert_close(scaler(jnp.asarray(x))[:, :2], expected, 1e-3)
    assert not scaler(jnp.asarray(x + 1))[:, 2].any(), "a feature that has not varied says nothing"


@pytest.mark.parametrize(
    "scenario", [RECORDED, {"kind": "class_incremental", "tasks": 2, "class_order": "sorted"}]
)
def test_standardisation_never_looks_ahead(scenario):
    frame = table().assign(y=np.arange(400) // 100)
    changed = frame.assign(big=frame["big"].where(frame["y"] < 2, 1e9))
    plain, other = (
        simulate(config(scenario, data=jaxcl.Data(source=each, label="y")))[0].curve
        for each in (frame, changed)
    )
    early = plain["online_examples"] <= plain["online_examples"][-1] / 2
    assert np.array_equal(np.isclose(plain["cumulative_loss"], other["cumulative_loss"]), early)


def test_regression_on_a_table_with_gaps_has_its_own_metrics():
    frame = table(3000)
    frame.loc[::200, "tiny"] = np.nan
    data = jaxcl.Data(source=frame, label="y", regression=True)
    settings = config(
        {"kind": "recorded", "tasks": 2, "test_block": 0.1},
        [jaxcl.Replay(), jaxcl.EWC()],
        {"learning_rate": 0.05},
    )
    results = jaxcl.run(settings, data=data, model={"hidden": []}, evaluation={"every": 50})
    run, matrix = results.runs.iloc[0], results.matrix()[0]
    assert run["final_mae"] < run["final_rmse"] == pytest.approx(matrix[-1].mean())
    assert (
        run["final_rmse"] < 0.2
        and run["online_rmse"] < run["mean_value_rmse"] / 2
        and run["anytime_rmse"] > 0
    )
    assert run["online_rmse"] ** 2 == pytest.approx(run["cumulative_loss"] / 2700)
    assert run["forgetting"] == pytest.approx(matrix[1, 0] - matrix[0, 0])
    assert run[["final_accuracy", "online_accuracy"]].isna().all()


def test_a_drifting_regression_teacher_is_forgotten_and_scored_against_the_latest_truth():
    scenario = {"kind": "regression_teacher", "tasks": 2, "turn": 90, "rows": 1000}
    run = jaxcl.run(config(scenario, model={"hidden": []}, data=None)).runs.iloc[0]
    assert run["latest_truth_rmse"] == pytest.approx(0.1, abs=0.03)
    assert run["forgetting"] == pytest.approx(2**0.5 - 0.1, abs=0.1)


@pytest.mark.parametrize(
    ("name", "baselines"),
    [("electricity", {"last_label": 85.33}), ("weather", {"last_label": 68.03, "majority": 68.62})],
)
def test_real_streams_match_their_published_baselines(name, baselines):
    overrides = [f"data.source={real_data(f'streams/{name}.csv')}", "seeds=1"]
    run = jaxcl.run(read_config(ROOT / "experiments" / f"{name}.toml", overrides)).runs.iloc[0]
    assert {key: round(100 * run[f"{key}_accuracy"], 2) for key in baselines} == baselines
    assert run["online_accuracy"] > 0.75 and run["online_examples"] == run["updates"]
    assert np.isnan(run["final_accuracy"])


def test_the_untrained_row_is_taken_on_standardised_inputs():
    data = jaxcl.Data(source=table().assign(y=np.arange(400) % 2)[["big", "tiny", "y"]], label="y")
    losses = jaxcl.run(config({"tasks": 2}, data=data, seeds=2)).untrained(score="loss")
    assert len(np.unique(losses)) == 4 and losses.max() < 2
