"""Pytrees as plain NumPy arrays by name, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def plain(leaf: Any) -> np.ndarray:
    """A typed random key becomes its words."""
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def of_lane(tree: Any, lane: int) -> Any:
    return jax.tree.map(lambda leaf: plain(leaf)[lane], tree)


def named(tree: Any) -> dict[str, np.ndarray]:
    return {_name(path): plain(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def filled(template: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `named`. Raises `ValueError` unless the arrays fit the template exactly."""

    def leaf(path: Any, like: Any) -> Any:
        array: Any = arrays[_name(path)]
        if _is_key(like):
            array = jax.random.wrap_key_data(array)
        elif array.dtype.kind == "V":
            # NumPy's files know bfloat16 only as two raw bytes.
            array = array.view(like.dtype)
        if (array.shape, array.dtype) != (like.shape, like.dtype):
            raise ValueError(
                f"{_name(path)} is {array.dtype}{list(array.shape)}, not {like.dtype}{list(like.shape)}"
            )
        return array

    if odd := sorted({_name(path) for path, _ in jax.tree.leaves_with_path(template)} ^ arrays.keys()):
        raise ValueError(f"only one of the two has {odd[0]}")
    return jax.tree.map_with_path(leaf, template)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
