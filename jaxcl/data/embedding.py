"""Replaces a dataset's inputs by their embeddings, worked out once for all runs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcl.data.dataset import Dataset
from jaxcl.errors import InputError

BLOCK_ROWS = 256


def embedded(dataset: Dataset, embed: Callable[[np.ndarray], Any], *, standardize: bool) -> Dataset:
    blocks = []
    for first in range(0, len(dataset.x), BLOCK_ROWS):
        x = dataset.x[first : first + BLOCK_ROWS]
        blocks.append(np.asarray(embed(x / np.float32(255) if x.dtype == np.uint8 else x.copy()), np.float32))
        if blocks[-1].ndim < 2 or blocks[-1].shape != (len(x), *blocks[0].shape[1:]):
            raise InputError(
                "embed must give one row of features for each row. "
                f"For {list(x.shape)} it gave {list(blocks[-1].shape)}."
            )
        if not np.isfinite(blocks[-1]).all():
            raise InputError(f"embed gave NaN or infinity within rows {first} to {first + len(x) - 1}.")
    x = np.concatenate(blocks)
    return dataclasses.replace(
        dataset, x=x, encoding=None, standardize=np.ones(x.shape[1:], bool) if standardize else None
    )
