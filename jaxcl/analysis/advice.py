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
    "er_ace": {"kind": "er_ace", "capacity": CAPACITY},
    "ewc": {"kind": "ewc", "strength": {"tune": [0.1, 1.0, 10.0]}, "detector": "adwin"},
    "replay_dropped": {
        "kind": "replay",
        "capacity": CAPACITY,
        "detector": "adwin",
        "on_alarm": "drop_memory",
    },
}
# The leaders under either protocol in experiments/drift_study.py.
SUITED = {
    VIRTUAL: ("replay", "der_pp", "er_ace"),
    DOMAIN: ("replay", "der_pp", "ewc"),
    REAL: ("replay", "replay_dropped"),
}


def methods_for(kinds: Iterable[str], *, regression: bool) -> dict[str, dict[str, Any]]:
    """None of them needs an annotation. Without any drift there is only replay to set beside fine-tuning."""
    wanted = {"finetune", "replay", *(name for kind in kinds for name in SUITED[kind])}
    methods = {name: table | {"train": RATES} for name, table in METHODS.items() if name in wanted}
    if regression:
        methods.pop("er_ace", None)
        for table in methods.values():
            table |= {"watch": "loss"} if "detector" in table else {}
    return methods
