"""Scores `jaxcl analyze` on generated streams, and prints Markdown tables."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace

import drift_streams as streams
import joblib
import numpy as np
import pandas as pd
from scipy import stats

import jaxcl

NEAR, WANTED, MOST_ALARMED = 0.02, 0.9, 0.05
SIZES = (0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2)
LADDER_ROWS, LADDER_SEEDS = 10_000, 10


def drifts_in(x: np.ndarray, y: np.ndarray) -> list[dict]:
    return jaxcl.analyze((x, y), progress=False).drifts


def scored(name: str, seed: int) -> list[dict]:
    """A row for each true drift, and for each one that was found in excess."""
    stream = streams.drifting(streams.world(name), seed)
    found, rows = drifts_in(stream.x, stream.y), []
    for true in stream.drifts:
        near = [each for each in found if abs(each["position"] - true["position"]) <= NEAR * len(stream.y)]
        row = {"true": " + ".join(true["kinds"]), "intensity": true["intensity"], "named": "missed"}
        if near:
            found.remove(match := min(near, key=lambda each: abs(each["position"] - true["position"])))
            row |= {"named": " + ".join(match["kinds"]), "named_intensity": match["intensity"]}
        rows.append(row)
    rows += [{"true": "none", "named": " + ".join(each["kinds"])} for each in found]
    return [row | {"world": name, "seed": seed} for row in rows]


def alarms(name: str, seed: int, autocorrelated: bool) -> bool:
    stream = streams.stationary(streams.world(name), seed, autocorrelated=autocorrelated)
    return bool(drifts_in(stream.x, stream.y))


def sees(kind: str, size: float, seed: int) -> bool:
    """One drift half way through a table, whose total variation is `size`."""
    table = streams.Table(np.random.default_rng(seed))
    first = streams.first_context(table)
    if kind == streams.VIRTUAL:
        change = np.where(np.arange(table.classes), -size / (table.classes - 1), size)
        second = replace(first, prior=first.prior + change)
    else:
        dials = table.still.copy()
        dials[0, 0] = 2 * stats.norm.ppf((1 + size) / 2) * (kind == streams.DOMAIN)
        second = replace(first, dials=dials)
    late = np.arange(LADDER_ROWS) >= LADDER_ROWS / 2
    x, y = streams.played(table, [first, second], late.astype(int))
    if kind == streams.REAL:
        # The rows that lie furthest along one column take the next label.
        y = (y + (late & (x[:, -1] > np.quantile(x[:, -1], 1 - size)))) % table.classes
    return any(abs(each["position"] / LADDER_ROWS - 0.5) <= NEAR for each in drifts_in(x, y))


def ladder(seeds: range, parallel: joblib.Parallel) -> Iterator[str]:
    for kind in (streams.VIRTUAL, streams.DOMAIN, streams.REAL):
        for size in SIZES:
            if np.mean(parallel(joblib.delayed(sees)(kind, size, seed) for seed in seeds)) >= WANTED:
                yield f"{kind}: {size}"
                break
        else:
            yield f"{kind}: above {size}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=100, help="with drifts, and as many without")
    parser.add_argument("--first-seed", type=int, default=2000, help="those below 2000 served in development")
    parser.add_argument("--parts", nargs="*", default=["drifts", "stationary", "smallest"])
    arguments, parallel, missed = parser.parse_args(), joblib.Parallel(-1), False
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.streams)
    cases = [("mnist" if seed % 5 < 2 else "table", seed) for seed in seeds]
    if "drifts" in arguments.parts:
        table = pd.DataFrame(
            [row for rows in parallel(joblib.delayed(scored)(*each) for each in cases) for row in rows]
        )
        print(table[table["true"] != table["named"]].to_string(), file=sys.stderr)
        confusion = pd.crosstab(table["true"], table["named"])
        print(f"| True \\ named | {' | '.join(confusion)} |\n|---|{'--:|' * confusion.shape[1]}")
        print(*(f"| {name} | {' | '.join(map(str, row))} |" for name, row in confusion.iterrows()), sep="\n")
        true = table[table["true"] != "none"]
        for name, part in [*true.groupby("world"), *true.groupby("intensity"), ("all", true)]:
            hits = part[part["named"] != "missed"]
            right, sharp = (
                (hits["named"] == hits["true"]).sum(),
                (hits["named_intensity"] == hits["intensity"]).sum(),
            )
            print(
                f"{name}: {len(hits)} of {len(part)} found; "
                f"of those {right} with their kinds, {sharp} with their intensity"
            )
        missed = len(hits) < WANTED * len(true) or right < WANTED * len(hits)
    if "stationary" in arguments.parts:
        raised = np.array(parallel(joblib.delayed(alarms)(name, seed, seed % 2 == 1) for name, seed in cases))
        print(f"{raised.sum()} of {len(raised)} stationary streams alarm: seeds {np.array(seeds)[raised]}")
        missed |= raised.mean() > MOST_ALARMED
    if "smallest" in arguments.parts:
        print(
            f"The smallest drift that is found for {WANTED:.0%} of the seeds:",
            *ladder(seeds[:LADDER_SEEDS], parallel),
            sep="\n",
        )
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
