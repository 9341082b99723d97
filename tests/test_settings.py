"""Configs, sweeps, and the errors that mistakes in them get."""

from typing import ClassVar

import numpy as np
import optax
import pytest
from flax import linen, nnx
from support import ROOT, blobs, compilations, config

import jaxcl
from jaxcl.build import build_experiment
from jaxcl.cells import swept_columns
from jaxcl.config import read_config


class NeedsMemory(jaxcl.Strategy):
    needs: ClassVar = {"memory"}


class Forgetful(jaxcl.Strategy):
    def rehearse(self, state, view):
        return view.recall(3)


NAN = blobs()
NAN["x_train"][3, 2] = np.nan
UNTESTED = blobs(test=[3, 3, 3, 3, 0, 0])
AT_TEST = {"annotation": "train_and_test"}
MISTAKES = [
    (config(sedes=3), "section 'sedes'. Did you mean 'seeds'"),
    (config(seeds=0), "seeds: Give a count"),
    (config(seeds=[1, 1]), "distinct"),
    (config(seeds="3"), "seeds: Give a count"),
    (config(seeds=10**9), "limit"),
    (config(train={"lerning_rate": 1}), "train: Unknown option 'lerning_rate'. Did you mean 'learning_rate'"),
    (config(train={"learning_rate": "fast"}), "learning_rate cannot be 'fast'"),
    (config(train={"learning_rate": -1}), "greater than or equal to 0"),
    (config(train={"learning_rate": float("nan")}), "finite"),
    (config(train={"batch_size": 2.5}), "integer"),
    (config(train={"batch_size": True}), "integer"),
    (config(train={"optimizer": "Adam"}), "Did you mean 'adam'"),
    (config(train={"optimizer": optax.sgd(0.1)}), "its own learning rate"),
    (config(train={"optimizer": "adam", "momentum": 0.9}), "momentum belongs"),
    (config(train={"epochs": 2, "steps": 2}), "not both"),
    (config(train={"epochs": 10**12}), "limit"),
    (config(train={"learning_rate": {"sweep": [0.1, -1]}}), "cannot be -1"),
    (config(train={"learning_rate": {"sweep": []}}), "at least one"),
    (config(train={"learning_rate": {"sweep": [1, 1.0]}}), "twice"),
    (config(train={"learning_rate": [0.1, 0.2]}), "sweep"),
    (
        config(train={"learning_rate": jaxcl.Sweep(range(2000)), "batch_size": jaxcl.Sweep(range(1, 2000))}),
        "limit",
    ),
    (config(method="EWC"), "methods.m: Unknown kind 'EWC'. Did you mean 'ewc'"),
    (config(method={"capacity": 3}), "kind is missing"),
    (config(method={"kind": "replay", "capcity": 3}), "Did you mean 'capacity'"),
    (config(method={"kind": "replay", "learning_rate": 3}), "train.learning_rate"),
    (config(method={"kind": "ewc", "decay": 0.5}), "online = true"),
    (config(method={"kind": ["ewc", "joint"]}), "joint training has none"),
    (config(method="missing.py:Mine"), "Cannot import missing.py"),
    (config(method=NeedsMemory()), "Combine it with replay"),
    (config(method=jaxcl.Replay), r"jaxcl.Replay\(\)"),
    (config(method=[jaxcl.Replay(capacity=5), jaxcl.Replay(capacity=6)]), "one memory"),
    (config(method="multi_head"), 'MultiHead needs task labels at test. Set annotation = "train_and_test"'),
    (config({"annotation": "none"}, "ewc"), "EWC needs task boundaries"),
    (config({"annotation": "none"}, train={"reset_optimizer": True}), "reset_optimizer needs"),
    (config({"annotation": "boundaries"}, train={"outputs": "task"}), "task labels in training"),
    (config({"test_outputs": "task"}), "needs task labels at test"),
    (config(methods={}), "no method"),
    (config(scenarios={"kind": "permuted"}), "a name"),
    (config({"tasks": 7}), r"more tasks \(7\) than classes \(6\)"),
    (config({"tasks": 10**6}), "less than or equal to 100000"),
    (config({"sizes": [4, 2]}), "sizes has 2 entries, but there are 3 tasks"),
    (config({"sizes": [1, 1, 1]}), "add up to 3"),
    (config({"class_order": [0, 1, 9]}), "Unknown label in class_order 9"),
    (config({"class_order": "random"}), "Unknown class_order 'random'"),
    (config({"stay": 0.9}), 'option of pattern = "markov"'),
    (config({"kind": ["class_prior", "relabelled"], "intensity": "continuous"}), "could not jump"),
    (config({"kind": "noise", "tasks": 1, "intensity": "continuous"}), "2 or more tasks"),
    (
        config({"kind": "criterion", "losses": ["hinge"], "stages": 1, "annotation": "none"}, "ewc"),
        "needs task boundaries",
    ),
    (config({"steps": 2}, train={"epochs": {"sweep": [1, 2]}}), "sets its own length"),
    (config({"kind": "hyperplane"}), "Remove the data"),
    (config({"kind": "sea"}, data=None), "thresholds has 4 entries"),
    (config({"kind": ["hyperplane", "recorded"]}, data=None), "no generator"),
    (config({"pattern": "open_ended", "tasks": None}), "a higher stay"),
    (config(train={"optimizer": optax.lbfgs}), "only gradients and weights"),
    (
        config(model=lambda shape, outputs, rngs: nnx.Linear(5, outputs, rngs=rngs)),
        r"inputs of shape \[1, 6\]",
    ),
    (config(method=Forgetful()), "there is no memory"),
    (config({"intensity": "continuous"}), "No drift here"),
    (config({"pattern": "open_ended"}), "may need"),
    (config({"pattern": "sequence", "contexts": [0, 3]}), "0 to 2"),
    (config({"kind": "rotated"}), "needs images"),
    (config({"kind": ["permuted", "relabelled"], "fraction": 0.5}), "permuted.fraction"),
    (config({"kind": ["recorded", "class_incremental"]}), "chooses examples"),
    (config({"kind": "recorded"}, train={"steps": 3}), "plays every row"),
    (config({"kind": "recorded"}, "joint"), "test_block"),
    (config({"kind": "domains"}), "no domain column"),
    (config({"kind": ["regression_teacher", "relabelled"]}, data=None), "needs classes"),
    (
        config({"kind": "regression_teacher"}, {"kind": "replay", "policy": "class_balanced"}, data=None),
        "needs classes",
    ),
    (config({"kind": "permuted", "tasks": 20_000}), "evaluation.rows"),
    (config(data=None), "needs data"),
    (config(data=NAN), "NaN"),
    (config(data=UNTESTED, seeds=50), "no test example"),
    (config(model={"hidden": [0]}), "greater than 0"),
    (config(model={"hidden": [10**6, 10**6]}), "memory"),
    (config(model="mlp"), "A model is"),
    (config(model=linen.Dense(5)), r"needs \(6,\)"),
    (config(model={"hidden": [], "dropout": 0.5}), "there are none"),
    (config(model={"kind": "resnet18"}), "needs images"),
    (config(model={"kind": "resnet18", "norm": "group", "groups": 3}), "must divide"),
    (config(model={"kind": "resnet18", "groups": 2}), 'belongs to norm = "group"'),
    (config(model={"kind": "nowhere.py:Net"}), "Cannot import nowhere.py"),
    (config(model=linen.Dense), "Give an instance"),
    (config(model={"weights": "nowhere.npz"}), "Cannot read the weights"),
    (config(model={"weights": str(ROOT / "Makefile")}), "no .npz file"),
    (config(model={"weights": {"layers/0/kernal": np.zeros(1)}}), "Did you mean 'layers/0/kernel'"),
    (config(model={"weights": {"layers/0/kernel": np.zeros((6, 100))}}), r"the model's is \[100, 6\]"),
    (config(model={"weights": {"layers/0/bias": np.full(100, np.nan)}}), "finite"),
    (config(train={"freeze": ["layer/0"]}), "no parameter matches 'layer/0'. The model has layers/0/bias"),
    (config(train={"freeze": "*"}), "Freeze less"),
    (config(train={"crop": 2}), "need images"),
    (config(train={"crop": 3}, data=blobs(shape=(3, 3))), "out of view"),
    (config(train={"optimizer": {"kind": "adam", "b3": 0.1}}), "Unknown option 'b3'"),
    (config(train={"optimizer": {"kind": "adam", "b1": "high"}}), "This one failed"),
    (config(train={"schedule": "cosine"}), "Did you mean 'cosine_decay'"),
    (config(train={"schedule": "cosine_decay"}), "'decay_steps' is required"),
    (config(train={"schedule": {"kind": "cosine_decay", "decay_steps": 0}}), "schedule must map"),
    (config(train={"schedule": 0.5}), "schedule must map"),
    (config(method={"kind": "replay", "per_task": 5}), "per_task belongs"),
    (config({"annotation": "none"}, "agem"), "The memory of AGEM needs task boundaries"),
    (config({"annotation": "none"}, {"kind": "replay", "balance": "tasks"}), "needs task boundaries"),
    (config({"annotation": "boundaries"}, "gem"), "task labels in training"),
    (config(method={"kind": "gem", "capacity": 2}), "at least one example for each of 3"),
    (config(method={"kind": "mir", "candidates": 8}), "Raise candidates"),
    (config(method={"kind": ["er_ace", "generative_replay"]}), "each bring their own criterion"),
    (config(method={"kind": ["nearest_mean", "ewc"]}), "a learner of its own"),
    (config(AT_TEST, "xdg", model={"hidden": []}), "XdG needs hidden units"),
    (config(method="continual_backprop", model={"hidden": []}), "needs hidden units"),
    (config({"kind": "regression_teacher"}, "icarl", data=None), "ICaRL needs classes"),
    (config(data={"source": blobs(), "embed": np.sum}), "one row of features"),
    (config(data={"source": blobs(), "embed": lambda x: x * np.nan}), "embed gave NaN"),
    (config(AT_TEST, "multi_head", model=linen.Dense(6)), "Pass a function"),
]


@pytest.mark.parametrize(("settings", "message"), MISTAKES, ids=[message[:30] for _, message in MISTAKES])
def test_a_mistake_is_named_before_anything_compiles(settings, message):
    with compilations() as compiled, pytest.raises(jaxcl.InputError, match=message):
        jaxcl.run(settings)
    assert not compiled


def swept(**sections):
    cells = build_experiment(config(**sections)).cells
    columns = swept_columns(cells)
    return cells, [{columns[path]: value for path, value in cell.chosen.items()} for cell in cells]


def test_sweeps_multiply_and_a_method_s_own_value_ends_one():
    methods = {
        "a": {"kind": "ewc", "strength": {"sweep": [1, 2]}},
        "b": {"kind": "joint", "train": {"learning_rate": 3}},
    }
    cells, chosen = swept(train={"learning_rate": {"sweep": [0.1, 0.2]}}, methods=methods)
    assert chosen == [
        {"strength": strength, "learning_rate": rate} for strength in (1, 2) for rate in (0.1, 0.2)
    ] + [{}]
    assert [cell.setup.train.learning_rate for cell in cells] == [0.1, 0.2, 0.1, 0.2, 3]
    assert [cell.setup.learner.strategies[0].strength for cell in cells[:4]] == [1, 1, 2, 2]


def test_kinds_patterns_lists_and_data_can_be_swept():
    scenario = {
        "kind": {"sweep": ["permuted", "noise"]},
        "pattern": {"sweep": ["once", "cyclic"]},
        "cycles": 4,
    }
    data = {"source": "digits", "test_fraction": {"sweep": [0.1, 0.5]}}
    cells, chosen = swept(scenario=scenario, model={"hidden": {"sweep": [[], [4, 4]]}}, data=data)
    assert len(cells) == 16
    assert chosen[-1] == {
        "test_fraction": 0.5,
        "scenario_kind": "noise",
        "pattern": "cyclic",
        "hidden": "[4, 4]",
    }
    assert len(cells[-1].setup.sample.stream.schedule.visits.stop) == 12


def test_two_swept_options_of_one_name_get_their_own_columns():
    fractions = {"fraction": {"sweep": [0.5, 1.0]}}
    _, chosen = swept(
        scenario={"kind": ["permuted", "relabelled"], "permuted": fractions, "relabelled": fractions}
    )
    assert [tuple(each.values()) for each in chosen] == [(0.5, 0.5), (0.5, 1), (1, 0.5), (1, 1)]


def test_swept_objects_are_told_apart():
    _, chosen = swept(methods={"m": jaxcl.Sweep([jaxcl.Finetune(), jaxcl.Joint(), jaxcl.Replay(capacity=3)])})
    assert [each["method_kind"] for each in chosen] == ["Finetune()", "Joint()", "Replay(capacity=3)"]
    with pytest.raises(jaxcl.InputError, match="labels="):
        jaxcl.Sweep([optax.sgd(0.1), optax.adam(0.1)])


def test_a_method_with_another_optimiser_does_not_inherit_momentum():
    cells, _ = swept(train={"momentum": 0.9}, method={"kind": "finetune", "train": {"optimizer": "adam"}})
    assert (cells[0].setup.train.momentum, cells[0].setup.train.learning_rate) == (None, 0.1)


def test_an_invented_hook_and_an_if_on_a_traced_value_are_named():
    with pytest.raises(jaxcl.InputError, match=r"after_task is no hook.* end_task"):

        class Invented(jaxcl.Strategy):
            def after_task(self, state, view, past): ...

    class Branching(jaxcl.Strategy):
        strength: float = 1.0

        def penalty(self, state, params):
            return 0.0 if self.strength > 0 else 1.0

    with pytest.raises(jaxcl.InputError, match=r"test_settings.py, line \d+: `return 0.0 if.*jnp.where"):
        jaxcl.run(config({}, Branching()))


def test_mistakes_in_python_objects_are_named():
    with pytest.raises(jaxcl.InputError, match="by name: capacity"):
        jaxcl.Replay(200)
    with pytest.raises(jaxcl.InputError, match="belongs to the scenario"):
        jaxcl.Permuted(tasks=3)
    with pytest.raises(jaxcl.InputError, match="Name it penalty"):

        class Misspelt(jaxcl.Strategy):
            def penality(self, state, params): ...


def test_numpy_values_are_options_too():
    assert jaxcl.Replay(capacity=np.int64(5)) == jaxcl.Replay(capacity=5)
    assert jaxcl.EWC(strength=jaxcl.Sweep(np.logspace(0, 1, 2))).strength.values == (1, 10)


def test_a_config_saved_on_windows_reads_the_same_and_its_paths_are_its_own(tmp_path):
    text = '[data]\nsource = "sub/d.npz"\n[train]\nepochs = 2\n'
    (tmp_path / "c.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    table = read_config(tmp_path / "c.toml", ["train.steps=5", "train.optimizer=adam", "model.hidden = [3]"])
    expected = {"data": {"source": str(tmp_path / "sub/d.npz")}, "train": {"steps": 5, "optimizer": "adam"}}
    assert table == expected | {"model": {"hidden": [3]}}


@pytest.mark.parametrize("file", sorted((ROOT / "experiments").rglob("*.toml")), ids=lambda file: file.stem)
def test_the_experiments_are_valid(file):
    table = read_config(file)
    table |= {"data": "digits" if "data" in table else None, "seeds": 1}
    assert {cell.method for cell in build_experiment(table).cells} == set(table["methods"])
