"""Picks each tuned method's values from its trials on validation data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from jaxcl.cells import Cell, swept_columns
from jaxcl.errors import InputError
from jaxcl.results.results import Results

# The first of these that the trials have is the score, with its sign.
SCORES = {
    "final": {"final_reward": 1, "final_accuracy": 1, "final_rmse": -1},
    # Tests are greedy, and would leave out what exploring costs.
    "cumulative": {"regret": -1, "anytime_current_loss": -1, "online_loss": -1},
}

_Entry = tuple[Cell, pd.DataFrame]
"""A candidate and its trials."""


class _Outcome(NamedTuple):
    best: list[Cell]
    """The winner, and those that tie with it."""
    score: str
    validation: float
    candidates: int
    diverged: int


def winners(
    cells: Sequence[Cell], trial_cells: Sequence[Cell], trials: Results, by: str
) -> tuple[list[Cell], list[dict[str, Any]]]:
    """The cells without the candidates that lost, and an account of each choice."""
    seeds, contests = len(trials.runs) // len(trial_cells), dict[str, list[_Entry]]()
    for number, cell in enumerate(trial_cells):
        contests.setdefault(cell.contest, []).append((cell, trials.runs.iloc[number * seeds :][:seeds]))
    outcomes = {contest: _decided(entries, by) for contest, entries in contests.items()}
    kept = [cell for cell in cells if not cell.tuned or cell.chosen == outcomes[cell.contest].best[0].chosen]
    columns = swept_columns(kept)
    return kept, [_account(outcome, columns) for outcome in outcomes.values()]


def _decided(entries: list[_Entry], by: str) -> _Outcome:
    sound = [(cell, runs) for cell, runs in entries if (runs["status"] == "ok").all()]
    if not sound:
        names = f"methods.{entries[0][0].method} on scenarios.{entries[0][0].scenario}"
        raise InputError(
            f"Every candidate of {names} diverged on some seed. Try lower learning rates or strengths."
        )
    score = next(name for name in SCORES[by] if name in sound[0][1] and sound[0][1][name].notna().all())
    # Accuracies on a small validation set are often equal, and then the loss decides.
    merits = [
        (SCORES[by][score] * runs[score].mean(), -runs["final_loss"].mean() if by == "final" else 0)
        for _, runs in sound
    ]
    most = max(merits)
    best = [cell for (cell, _), merit in zip(sound, merits, strict=True) if merit == most]
    return _Outcome(best, score, float(SCORES[by][score] * most[0]), len(entries), len(entries) - len(sound))


def _account(outcome: _Outcome, columns: dict[tuple[str, ...], str]) -> dict[str, Any]:
    (cell, *tied), facts = outcome.best, outcome._asdict()
    del facts["best"]
    settled = [
        path for path in cell.tuned if all(each.chosen.get(path) == cell.chosen[path] for each in tied)
    ]
    edges = {columns[path]: cell.tuned[path].edge(cell.chosen[path]) for path in settled}
    return {
        "scenario": cell.scenario,
        "method": cell.method,
        "swept": {columns[path]: value for path, value in cell.chosen.items() if path not in cell.tuned},
        "winner": {columns[path]: cell.chosen[path] for path in cell.tuned},
        **facts,
        "tied": [columns[path] for path in cell.tuned if path not in settled],
        "at_edge": {name: edge for name, edge in edges.items() if edge},
    }


def in_words(account: dict[str, Any]) -> str:
    names = " ".join([account["method"], *(f"{name}={value}" for name, value in account["swept"].items())])
    winner = ", ".join(f"{name}={value}" for name, value in account["winner"].items())
    edges = "".join(
        f" {name} is at the {edge} end of its range: widen it." for name, edge in account["at_edge"].items()
    )
    edges += "".join(
        f" Several values of {name} tie, so the trials do not settle it." for name in account["tied"]
    )
    diverged = f" {account['diverged']} diverged." * bool(account["diverged"])
    return (
        f"Tuned {names} on {account['scenario']}: {winner} is the best of {account['candidates']} "
        f"candidates, with {account['score']} {account['validation']:.4g} in validation.{diverged}{edges}"
    )
