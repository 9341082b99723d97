"""The combinations that the sweeps inside some settings stand for."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcl.options import Options, Sweep, Tune, is_swept, parts_of


def variants(
    value: Any, path: tuple[str, ...] = (), sample: int = 0
) -> Iterator[tuple[Any, dict[tuple[str, ...], Any]]]:
    """Every combination of the sweeps inside `value`, each with the values chosen by their paths.

    Random values are those of draw number `sample`.
    """
    if isinstance(value, Tune) and value.scale:
        yield (drawn := value.drawn(sample, "/".join(path))), {path: drawn}
    elif isinstance(value, Sweep):
        for label, each in zip(value.labels, value.values, strict=True):
            for resolved, chosen in variants(each, path, sample):
                yield resolved, {path: label} | chosen
    elif not is_swept(value):
        yield value, {}
    else:
        parts = parts_of(value)
        choices = [variants(part, (*path, name), sample) for name, part in parts.items()]
        for combination in itertools.product(*choices):
            resolved = {name: part for name, (part, _) in zip(parts, combination, strict=True)}
            chosen = {where: label for _, labels in combination for where, label in labels.items()}
            yield value.replace(**resolved) if isinstance(value, Options) else (*resolved.values(),), chosen


def count_variants(value: Any) -> int:
    """How many combinations `variants` would give, without making them."""
    if isinstance(value, Sweep):
        return 1 if getattr(value, "scale", None) else sum(count_variants(each) for each in value.values)
    return int(np.prod([count_variants(part) for part in parts_of(value).values()], dtype=object))


def sweeps_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Sweep]]:
    """Every sweep inside `value`, under the path that `variants` gives it."""
    if isinstance(value, Sweep):
        yield path, value
    parts = (
        [((), each) for each in value.values]
        if isinstance(value, Sweep)
        else [((name,), part) for name, part in parts_of(value).items()]
    )
    for step, part in parts:
        yield from sweeps_in(part, (*path, *step))
