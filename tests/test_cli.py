import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import ROOT, blobs, real_data

import jaxcl
from jaxcl.cli import main
from jaxcl.methods import METHODS
from jaxcl.streams.drifts import DRIFTS

CONFIG = """
seeds = 2
[data]
source = "blobs.npz"
[scenarios."[bold]split\\u001b"]
kind = "class_incremental"
tasks = 3
annotation = "train_and_test"
[model]
hidden = [8]
[methods.all]
kind = ["replay", "ewc", "multi_head"]
strength = { sweep = [1.0, 1e15] }
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    (tmp_path / "in").mkdir()
    np.savez(tmp_path / "in" / "blobs.npz", **blobs())
    (tmp_path / "in" / "c.toml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxcl", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return call


def test_run_prints_a_table_and_stores_what_python_gives(cli):
    status, out, _ = cli("run", "in/c.toml")
    assert status == 0 and "[bold]split\\x1b" in out and "2 runs diverged" in out
    stored = jaxcl.load("results/c")
    pd.testing.assert_frame_equal(stored.runs, jaxcl.run("in/c.toml").runs)
    assert f"{100 * stored.runs['final_accuracy'].mean():.1f}±" in out

    assert "results/c-2" in cli("run", "in/c.toml", "--set", "train.learning_rate=0.02")[1]
    status, _, error = cli("run", "in/c.toml", "--set", "seeds=[5, 6]", "--out", "results/c")
    assert status == 2 and "different experiment" in error


def test_profile_prints_each_cost_beside_that_of_fine_tuning(cli):
    status, out, _ = cli("profile", "in/c.toml", "--set", 'methods.all.kind="ewc"')
    assert status == 0 and "[bold]split\\x1b" in out
    # 110 weights, and for EWC their importance and centre.
    assert re.search(r"finetune +440 B 1.00×", out) and re.search(r"all +1.32 kB 3.00×", out)
    status, _, error = cli("profile", "in/c.toml", "--trace", "in/c.toml")
    assert status == 2 and "Cannot write to" in error


def test_a_strategy_is_found_beside_its_config(cli):
    methods = ["--set", "methods.own.strength=0.3", "--set", "train.epochs=1", "--set", "seeds=1"]
    assert cli("run", ROOT / "experiments" / "own_strategy.toml", "--out", "own", *methods)[0] == 0
    assert jaxcl.load("own").runs["final_accuracy"].min() > 0.3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nowhere.toml"], "no config file"),
        (["run", "in/blobs.npz"], "UTF-8"),
        (["run", ROOT / "Makefile"], "cannot be read as TOML"),
        (["run", "in/c.toml", "--set", "seeds"], "KEY=VALUE"),
        (["run", "in/c.toml", "--set", "seeds.count=2"], "not a table"),
        (["describe", "demo", "--set", "scenarios.split.tasks=11"], "more tasks (11) than classes (10)"),
    ],
)
def test_mistakes_exit_with_status_2_and_one_line(cli, arguments, message):
    status, _, error = cli(*arguments)
    assert status == 2 and message in error and error.count("\n") == 1


def test_python_m_is_the_same_program_and_shows_no_traceback():
    finished = subprocess.run(
        [sys.executable, "-m", "jaxcl", "run", "demo", "--set", "train.epoch=2"],
        capture_output=True,
        text=True,
    )
    assert (finished.returncode, finished.stderr) == (
        2,
        "Error: train: Unknown option 'epoch'. Did you mean 'epochs'?\n",
    )


def test_output_survives_a_narrow_encoding():
    command = [sys.executable, "-m", "jaxcl", "describe", "demo"]
    finished = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert finished.returncode == 0 and b"lifelong" in finished.stdout


def test_describe_prints_each_card(cli):
    status, out, _ = cli("describe", "demo")
    assert status == 0 and "split: incremental learning" in out and "permuted: lifelong learning" in out
    assert "virtual_concept: 1 total variation" in out and "task labels in training only" in out


def test_list_shows_every_kind_and_option(cli):
    words = set(re.findall(r"\w+", cli("list")[1]))
    kinds = DRIFTS | METHODS
    assert {
        "mnist",
        "demo",
        *kinds,
        *(option for kind in kinds.values() for option in kind.model_fields),
    } <= words


def test_split_mnist_lands_near_the_published_figures(tmp_path):
    real_data("mnist")
    command = [sys.executable, ROOT / "experiments" / "reproduce.py", "*split/der_pp_500", "--seeds", "4"]
    finished = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    assert "2 of 2 cells are reproduced" in finished.stdout, finished
    summary = jaxcl.load(tmp_path / "buzzega_split" / "der_pp_500").summary()
    np.testing.assert_allclose(
        100 * summary[["final_accuracy", "task_il_accuracy"]], [[91.00, 98.94]], atol=2
    )


def test_debug_mode_stores_nothing(cli, tmp_path):
    settings = ["--set", "seeds=1", "--set", "train.steps=1", "--set", 'methods.all={kind="finetune"}']
    status, out, _ = cli("run", "in/c.toml", "--debug", *settings, "--set", "evaluation.rows=0")
    assert status == 0 and "One seed" in out and not (tmp_path / "results").exists()
    assert "stores nothing" in cli("run", "in/c.toml", "--debug", "--out", "o")[2]
