"""Streams each run's metrics to a user's function while the sweep goes on."""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxcl import files
from jaxcl.engine.trace import Trace
from jaxcl.errors import InputError
from jaxcl.results.record import curve_of, test_means
from jaxcl.sweeps.identity import digest
from jaxcl.text import in_file_name


class Measured(NamedTuple):
    run: Mapping[str, Any]
    """Its scenario, method, seed and swept values."""
    step: int
    metrics: dict[str, float]
    """A row of `Results.curves`; or a test's means over the contexts begun so far, such as test_accuracy."""
    is_last: bool


Listener = Callable[[Measured], object]


class Broadcast:
    """Tells the listener of each point once, from one thread at a time. A resumed run tells all again."""

    def __init__(self, listener: Listener) -> None:
        self.listener, self._lock = listener, threading.Lock()
        self._told: dict[str, tuple[int, int]] = {}

    def tell(self, key: str, run: Mapping[str, Any], trace: Trace, done: int) -> None:
        told_points, told_tests = self._told.get(key, (0, 0))
        points, tests = int(trace.curve_steps.searchsorted(done, "right")), len(trace.tests)
        if points <= told_points and tests <= told_tests:
            return
        self._told[key] = max(points, told_points), max(tests, told_tests)
        curve = curve_of(trace)
        news = [
            (int(curve["step"][at]), {name: values[at] for name, values in curve.items() if name != "step"})
            for at in range(told_points, points if curve else 0)
        ]
        news += [(int(trace.checkpoints.steps[at]), test_means(trace, at)) for at in range(told_tests, tests)]
        ends = done == trace.plan.steps and tests == len(trace.checkpoints.steps)
        with self._lock:
            for number, (step, metrics) in enumerate(sorted(news, key=lambda each: each[0]), 1):
                values = {name: float(value) for name, value in metrics.items()}
                self.listener(Measured(run, step, values, ends and number == len(news)))


class TensorBoard:
    """A listener that writes each run's metrics to a folder of its own: `on_metrics=TensorBoard("logs")`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError:
            raise InputError("TensorBoard is not installed. Run: pip install 'jaxcl[tensorboard]'") from None
        self.folder, self._open = Path(folder).expanduser(), Writer
        self._writers: dict[str, Any] = {}
        with files.writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, measured: Measured) -> None:
        words = ",".join(f"{name}={value}" for name, value in measured.run.items())
        # Names may hold anything, so a digest keeps apart those that look alike without it.
        name = f"{in_file_name(words)}-{digest(words)[:6]}"
        if name not in self._writers:
            self._writers[name] = self._open(str(self.folder / name))
        for metric, value in measured.metrics.items():
            self._writers[name].add_scalar(metric, value, measured.step)
        if measured.is_last:
            self._writers.pop(name).close()
