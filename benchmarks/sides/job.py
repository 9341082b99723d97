"""What every side is asked to do, and how it answers. Both environments import this file."""

import json
import resource
import sys
import time
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Job:
    """Replay on a split of 10 sorted classes: one epoch of SGD, a reservoir, and a test after each task."""

    data: str
    """An .npz with uint8 images."""
    hidden: list[int]
    batch: int
    seeds: int
    device: str
    tasks: int = 5
    capacity: int = 500
    learning_rate: float = 0.03
    processes: int = 1
    stack: int = 1
    compiled: bool = False

    @classmethod
    def from_arguments(cls) -> "Job":
        return cls(**json.loads(sys.argv[1]))


@dataclass(frozen=True)
class Timing:
    seconds_per_run: float
    compile_seconds: float
    finished_at: float
    """The clock when the first full set of runs was done."""
    peak_bytes: int
    accuracy: float

    def report(self) -> None:
        print(json.dumps(asdict(self)))


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def now() -> float:
    """A clock that all processes share."""
    return time.time()
