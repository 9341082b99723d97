"""Parameters by name, and given weights to start from."""

import hashlib
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path as FilePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxcl.errors import InputError, unknown

Params = Any
Path = tuple[Any, ...]


def by_path(params: Params) -> dict[Path, Any]:
    """The parameters in leaf order, each under its path of names."""
    return {tuple(entry.key for entry in path): leaf for path, leaf in jax.tree.leaves_with_path(params)}


def shaped_like(params: Params, leaves: Mapping[Path, Any]) -> Params:
    """The inverse of `by_path`. Leaves that are not given are those of `params`."""
    return jax.tree.unflatten(jax.tree.structure(params), (by_path(params) | dict(leaves)).values())


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


class GivenWeights(str):
    """Arrays by name. As text it is their origin and digest, by which it is compared and recorded."""

    arrays: dict[str, np.ndarray]

    def put_into(self, params: Params, statistics: Params) -> tuple[Params, Params]:
        leaves = {
            name_of(path): leaf for tree in (params, statistics) for path, leaf in by_path(tree).items()
        }
        for name, array in self.arrays.items():
            if name not in leaves:
                raise unknown("array in weights", name, leaves)
            if array.shape != leaves[name].shape:
                raise InputError(
                    f"weights: {name} has shape {list(array.shape)}, but the model's is "
                    f"{list(leaves[name].shape)}. Leave it out to start it at random."
                )

        def replaced(tree: Params) -> Params:
            own = {path: leaf for path, leaf in by_path(tree).items() if name_of(path) in self.arrays}
            return shaped_like(
                tree,
                {path: jnp.asarray(self.arrays[name_of(path)], leaf.dtype) for path, leaf in own.items()},
            )

        return replaced(params), replaced(statistics)


def read_weights(source: Any) -> GivenWeights | None:
    if source is None or isinstance(source, GivenWeights):
        return source
    origin = "arrays"
    if isinstance(source, str | os.PathLike):
        origin, source = FilePath(source).name, _read_file(FilePath(source).expanduser())
    if isinstance(source, nnx.Module):
        source = nnx.state(source, nnx.Not(nnx.RngState))
    if isinstance(source, nnx.State):
        source = nnx.to_pure_dict(source)
    if not isinstance(source, Mapping) or not jax.tree.leaves(source):
        raise InputError(f"weights must be an .npz file or a dict of arrays; got {source!r:.80}.")
    arrays = dict(sorted(_named(source).items()))
    digest = hashlib.sha256()
    for name, array in arrays.items():
        if array.dtype.kind in "OSUMmc" or not np.isfinite(array).all():
            raise InputError(f"weights: {name} holds something other than finite numbers.")
        digest.update(f"{name} {array.shape} {array.dtype}".encode() + array.tobytes())
    weights = GivenWeights(f"{origin} {digest.hexdigest()[:16]}")
    weights.arrays = arrays
    return weights


def _named(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for key, part in tree.items():
        # Linen keeps its parameters under "params", and PyTorch joins names with dots.
        name = f"{prefix}{key}".replace(".", "/").removeprefix("params/")
        arrays |= _named(part, f"{name}/") if isinstance(part, Mapping) else {name: np.array(part)}
    return arrays


def _read_file(file: FilePath) -> dict[str, np.ndarray]:
    try:
        with file.open("rb") as stream:
            return dict(np.lib.npyio.NpzFile(stream, allow_pickle=False))
    except OSError as error:
        raise InputError(f"Cannot read the weights in {file}: {error.strerror}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{file} is no .npz file of plain arrays. Save the weights with numpy.savez."
        ) from None
