"""Carries out an experiment: checks it, runs it with a progress bar, and stores the results."""

import hashlib
import importlib.metadata
import itertools
import json
from pathlib import Path
from typing import Any

import jax
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn, TimeRemainingColumn

from jaxcl.engine.groups import Group, make_groups
from jaxcl.engine.runner import run_groups
from jaxcl.errors import located
from jaxcl.experiment import Experiment, swept_columns
from jaxcl.options import as_json, holds_user_code
from jaxcl.results import store
from jaxcl.results.assemble import assemble
from jaxcl.results.record import make_record
from jaxcl.results.results import Results
from jaxcl.streams.card import make_card

PACKAGES = ("jaxcl", "jax", "jaxlib", "flax", "optax", "numpy")


def conduct(
    experiment: Experiment, out: Path | None, *, progress: bool, or_next: bool = False, debug: bool = False
) -> tuple[Results, Path | None]:
    """The results and their folder. With `or_next`, a taken folder gives way to OUT-2, OUT-3 and so on."""
    if debug:
        with jax.disable_jit():
            return conduct(experiment, out, progress=False, or_next=or_next)
    groups = make_groups([each.setup for each in experiment.cells])
    info = _info(experiment)
    if out is None:
        return _run(experiment, groups, info, progress), None
    folder, number = out, 1
    while True:
        try:
            with store.claim(folder, info["identity"]) as results:
                if results is None:
                    results = _run(experiment, groups, info, progress)
                    store.write(folder, results)
                elif progress:
                    Console(stderr=True).print(
                        "This experiment's results are stored already, so nothing was run."
                    )
                return results, folder
        except store.FolderTakenError:
            if not or_next:
                raise
        number += 1
        folder = out.with_name(f"{out.name}-{number}")


def cards(experiment: Experiment) -> list[dict[str, Any]]:
    """The card of each variant of each scenario, for the first seed and the first method's pace."""
    found = []
    for name, planner, chosen in experiment.planners:
        with located(f"scenarios.{name}"):
            plan = planner.plan(experiment.first_pace, False, experiment.seeds[0])
        swept = {path[-1]: value for path, value in chosen.items()}
        found.append({"scenario": name, "swept": swept, "seed": experiment.seeds[0]} | make_card(plan))
    return found


def _run(experiment: Experiment, groups: list[Group], info: dict[str, Any], progress: bool) -> Results:
    runs = list(itertools.product(experiment.cells, experiment.seeds))
    parts = (
        "{task.description}",
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        "left",
        TimeRemainingColumn(),
    )
    with Progress(
        *parts, console=Console(stderr=True), disable=not progress, transient=True, refresh_per_second=2
    ) as bar:
        task = bar.add_task(f"{len(runs):,} runs", total=len(runs))
        records = run_groups(groups, make_record, lambda share: bar.advance(task, share))
    columns = swept_columns(experiment.cells)
    names = [
        {"scenario": each.scenario, "method": each.method, "seed": seed}
        | {columns[path]: value for path, value in each.chosen.items()}
        for each, seed in runs
    ]
    return assemble(names, [records[each.setup, seed] for each, seed in runs], info)


def _info(experiment: Experiment) -> dict[str, Any]:
    methods = {
        name: method.replace(train=experiment.train_of(method)) for name, method in experiment.methods.items()
    }
    settings = {
        "seeds": experiment.seeds,
        "scenarios": experiment.scenarios,
        "methods": methods,
        "model": experiment.model,
        "evaluation": experiment.evaluation,
    }
    fingerprints = [catalog.dataset.fingerprint for catalog, _ in experiment.catalogs if catalog]
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    environment = {
        "versions": {package: importlib.metadata.version(package) for package in PACKAGES},
        "jaxcl_source": hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest(),
        "backend": jax.default_backend(),
        "matmul_precision": jax.default_matmul_precision.value,
    }
    # The data counts by its content, so that moving the file makes no new experiment.
    identity = as_json(settings) | {"data": fingerprints} | environment
    own_code = holds_user_code((*experiment.scenarios.values(), *methods.values(), experiment.model))
    info = {
        "format_version": store.FORMAT_VERSION,
        "config": as_json(settings | {"data": experiment.data}),
        "data_fingerprints": fingerprints,
        **environment,
        "cards": cards(experiment),
        "identity": None if own_code else identity,
    }
    return json.loads(json.dumps(info))
