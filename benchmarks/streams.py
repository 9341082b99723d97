"""What drift costs: the time of a step under each transform, and 1,000 tasks against 10."""

import argparse
import resource
import statistics
import sys
import time
from typing import Any

import jax

import jaxcl

STEPS = 10_000
TARGETS = {
    ("permuted, 10 tasks", "plain"): 1.3,
    ("rotated, 10 tasks", "plain"): 2.0,
    ("permuted, 1,000 tasks", "permuted, 10 tasks"): 1.2,
}
# The plain stream has the others' examples and steps, and only maps their labels.
SCENARIOS = {
    "plain": {"kind": "relabelled", "tasks": 10},
    "permuted, 10 tasks": {"kind": "permuted", "tasks": 10},
    "permuted, 1,000 tasks": {"kind": "permuted", "tasks": 1000},
    "rotated, 10 tasks": {"kind": "rotated", "tasks": 10},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist")
    parser.add_argument("--method", default="replay")
    parser.add_argument("--hidden", type=int, nargs="*", default=[100, 100])
    parser.add_argument("--batch", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    dataset = jaxcl.Data(source=arguments.data).load()
    compiled: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))

    def microseconds_per_step(scenario: dict[str, Any]) -> float:
        start = time.perf_counter()
        jaxcl.run(
            data=dataset,
            scenarios={"s": scenario | {"steps": STEPS // scenario["tasks"]}},
            methods={"m": {"kind": arguments.method}},
            model={"hidden": arguments.hidden},
            train={"batch_size": arguments.batch},
            evaluation={"rows": 0},
            seeds=arguments.seeds,
            progress=False,
        )
        return 1e6 * (time.perf_counter() - start) / (STEPS * arguments.seeds)

    compilations, peak_gb = {}, {}
    for name, scenario in SCENARIOS.items():
        compiled.clear()
        microseconds_per_step(scenario)
        compilations[name] = sum(event.endswith("backend_compile_duration") for event in compiled)
        peak_gb[name] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # The scenarios take turns, so that all meet the same noise.
    turns = [
        {name: microseconds_per_step(each) for name, each in SCENARIOS.items()}
        for _ in range(arguments.repeats)
    ]
    cost = {name: statistics.median(turn[name] for turn in turns) for name in SCENARIOS}

    print("| Stream | µs per step and run | × plain | Compilations | Peak GB so far |\n|---|--:|--:|--:|--:|")
    for name in SCENARIOS:
        ratio = cost[name] / cost["plain"]
        print(f"| {name} | {cost[name]:.1f} | {ratio:.2f} | {compilations[name]} | {peak_gb[name]:.2f} |")
    misses = [
        f"{name} costs over {most}× {base}"
        for (name, base), most in TARGETS.items()
        if cost[name] > most * cost[base]
    ]
    if compilations["permuted, 1,000 tasks"] > compilations["permuted, 10 tasks"]:
        misses.append("1,000 tasks compile more than 10")
    if peak_gb["permuted, 1,000 tasks"] - peak_gb["permuted, 10 tasks"] > 10 * dataset.x.nbytes / 1e9:
        misses.append("990 more tasks take the memory of ten copies of the data")
    if misses:
        sys.exit("Targets missed: " + "; ".join(misses))


if __name__ == "__main__":
    main()
