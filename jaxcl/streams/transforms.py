"""What a context does to one example's input."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import randomness
from jaxcl.streams.contexts import Changes


def transform(shape: tuple[int, ...], x: Array, changes: Changes, noise_key: Array) -> Array:
    """Applies one context's changes to one flattened input."""
    if changes.angle is not None:
        x = rotate(x.reshape(shape), changes.angle, changes.nearest).ravel()
    if changes.contrast is not None:
        x = changes.contrast * x + (1 - changes.contrast) * x.mean()
    if changes.noise is not None:
        x = x + changes.noise * randomness.normal(noise_key, jnp.arange(len(x)))
    if changes.permutation is not None:
        x = _take(x, changes.permutation)
    return x


def rotate(image: Array, degrees: Array, nearest: Array | None) -> Array:
    """Turns [height, width, ...] anticlockwise about its centre, with zeros outside."""
    height, width = image.shape[:2]
    down, right = np.indices((height, width), np.float32).reshape(2, -1)
    down, right = down - (height - 1) / 2, right - (width - 1) / 2
    cos, sin = jnp.cos(jnp.deg2rad(degrees)), jnp.sin(jnp.deg2rad(degrees))
    # A border of zeros stands for all that lies outside, so no read needs a bounds check.
    framed = jnp.pad(image.reshape(height, width, -1), ((1, 2), (1, 2), (0, 0))).reshape(
        (height + 3) * (width + 3), -1
    )
    row = jnp.clip(cos * down + sin * right + (height + 1) / 2, 0, height + 1)
    column = jnp.clip(cos * right - sin * down + (width + 1) / 2, 0, width + 1)
    if nearest is not None:
        row, column = (jnp.where(nearest, jnp.round(each), each) for each in (row, column))
    corner = row.astype(jnp.int32) * (width + 3) + column.astype(jnp.int32)
    below, beside = (row - jnp.floor(row))[:, None], (column - jnp.floor(column))[:, None]

    def along_row(left: Array) -> Array:
        return (1 - beside) * _take(framed, left) + beside * _take(framed, left + 1)

    return ((1 - below) * along_row(corner) + below * along_row(corner + width + 3)).reshape(image.shape)


def _take(values: Array, places: Array) -> Array:
    return values.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
