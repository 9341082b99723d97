"""A config that compares the methods which suit some kinds of drift."""

from collections.abc import Iterable
from typing import Any

from jaxcl.analysis.kinds import DOMAIN, REAL, VIRTUAL

RATES = {"learning_rate": {"tune": [0.003, 0.01, 0.03, 0.1]}}
CAPACITY = 500
METHODS: dict[str, dict[str, Any]] = {
    "finetune": {"kind": "finetune"},
    "replay": {"kind": "replay", "capacity": CAPACITY},
    "der_pp": {"kind": "der_pp", "capacity": CAPACITY, "alpha": {"tune": [0.03, 0.3]}},
    "si": {"kind": "si", "strength": {"tune": [0.01, 0.1, 1.0]}, "detector": "adwin"},
    "lwf": {"kind": "lwf", "strength": {"tune": [0.03, 0.3, 3.0]}, "detector": "adwin"},
    "replay_dropped": {
        "kind": "replay",
        "capacity": CAPACITY,
        "detector": "adwin",
        "on_alarm": "drop_memory",
    },
}
# The leaders under either protocol in experiments/drift_study.py, and for domain drift the best method that
# stores no example.
SUITED = {VIRTUAL: ("der_pp", "replay_dropped"), DOMAIN: ("der_pp", "si"), REAL: ("lwf", "replay_dropped")}


def methods_for(kinds: Iterable[str], *, regression: bool) -> dict[str, dict[str, Any]]:
    """None of them needs an annotation. Fine-tuning and replay are always there."""
    wanted = {"finetune", "replay", *(name for kind in kinds for name in SUITED[kind])}
    methods = {name: table | {"train": RATES} for name, table in METHODS.items() if name in wanted}
    if regression:
        for table in methods.values():
            table |= {"watch": "loss"} if "detector" in table else {}
    return methods
