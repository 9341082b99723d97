import json

import filelock
import numpy as np
import pandas as pd
import pytest
from support import ROOT, PathIntegral, blobs, compilations, config

import jaxcl

METHODS = {"=1+1": {"kind": "finetune"}, "NA": {"kind": "replay", "capacity": {"sweep": [5, 10]}}}
SETTINGS = config(methods=METHODS, seeds=2)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != ".lock"}


@pytest.fixture
def stored(tmp_path):
    return jaxcl.run(SETTINGS, out=tmp_path)


def test_what_is_loaded_is_what_was_returned(stored, tmp_path):
    loaded = jaxcl.load(tmp_path)
    for table in ("runs", "tests", "curves", "contexts"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(stored, table))
    assert loaded.info == stored.info
    assert loaded.info["config"]["methods"]["NA"]["train"]["reset_optimizer"] is False
    assert loaded.info["cards"][0]["type"] == "incremental" and "jax" in loaded.info["versions"]


def test_the_matrix_follows_the_order_of_the_runs(stored):
    assert stored.runs[["method", "seed"]].to_numpy().tolist() == [
        [name, seed] for name in ("=1+1", "NA", "NA") for seed in (0, 1)
    ]
    np.testing.assert_allclose(stored.matrix(scenario="s")[:, -1].mean(1), stored.runs["final_accuracy"])
    assert np.array_equal(stored.matrix(scenario="s", method="NA", capacity=10), stored.matrix()[4:])
    with pytest.raises(jaxcl.InputError, match="Did you mean 'NA'"):
        stored.matrix(method="na")


def test_the_csv_has_empty_cells_where_there_is_no_meaning_and_no_formulas(stored, tmp_path):
    table = pd.read_csv(tmp_path / "runs.csv", dtype=str, keep_default_na=False)
    assert list(table.columns[:6]) == ["scenario", "method", "seed", "capacity", "status", "final_accuracy"]
    assert table["method"][0] == "'=1+1" and table["capacity"].tolist() == ["", "", "5", "5", "10", "10"]
    assert set(table["latest_truth_accuracy"]) == {""}
    assert table["backward_transfer"].astype(float).tolist() == stored.runs["backward_transfer"].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": SETTINGS["train"] | {"learning_rate": 0.2}}, "learning_rate was 0.1 and is now 0.2"),
        ({"seeds": 3}, "seeds was"),
        ({"data": blobs(test=13)}, "data"),
        ({"methods": {"own": PathIntegral()}}, "own code"),
    ],
)
def test_a_different_experiment_never_overwrites(stored, tmp_path, change, message):
    before = contents(tmp_path)
    with compilations() as compiled, pytest.raises(jaxcl.InputError, match=message):
        jaxcl.run(SETTINGS | change, out=tmp_path)
    assert contents(tmp_path) == before and not compiled


def test_the_same_experiment_is_read_back_without_running(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcl.conduct.run_groups", None)
    dataset = jaxcl.Data(source=SETTINGS["data"]).load()
    pd.testing.assert_frame_equal(jaxcl.run(SETTINGS, data=dataset, out=tmp_path).runs, stored.runs)


def test_other_people_s_files_and_a_second_writer_are_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(jaxcl.InputError, match="Another run"):
        jaxcl.run(SETTINGS, out=tmp_path)
    (tmp_path / "runs.csv").write_text("mine")
    with pytest.raises(jaxcl.InputError, match=r"runs\.csv"):
        jaxcl.run(SETTINGS, out=tmp_path)
    with pytest.raises(jaxcl.InputError, match="Cannot write"):
        jaxcl.run(SETTINGS, out=tmp_path / "runs.csv")
    assert contents(tmp_path) == {"runs.csv": b"mine"}


def test_damaged_missing_and_newer_results_are_named(stored, tmp_path):
    (tmp_path / "tests.parquet").write_bytes(b"cut")
    with pytest.raises(jaxcl.InputError, match="damaged"):
        jaxcl.load(tmp_path)
    (tmp_path / "experiment.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(jaxcl.InputError, match="Upgrade"):
        jaxcl.load(tmp_path)
    with pytest.raises(jaxcl.InputError, match="no jaxcl results"):
        jaxcl.load(tmp_path / "nowhere")


def test_format_1_still_opens():
    results = jaxcl.load(ROOT / "tests" / "stored" / "format_1")
    expected = pd.read_csv(ROOT / "tests" / "stored" / "format_1" / "runs.csv")
    np.testing.assert_allclose(results.matrix()[:, -1].mean(1), expected["final_accuracy"])
    np.testing.assert_allclose(
        results.curves.groupby("run")["cumulative_loss"].last(), expected["cumulative_loss"]
    )
    assert results.summary()["runs"].tolist() == [2, 2] and len(results.contexts) == 12
