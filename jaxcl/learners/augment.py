"""Random crops and flips of training images."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl import randomness
from jaxcl.batch import Batch
from jaxcl.errors import InputError
from jaxcl.learners.train import Train


def check_images(shape: tuple[int, ...], train: Train) -> None:
    if (train.crop or train.flip) and len(shape) not in (2, 3):
        raise InputError(f"crop and flip need images, and these inputs have shape {list(shape)}.")
    if train.crop >= min(shape[:2]):
        raise InputError(f"crop = {train.crop} would shift a whole image out of view. Lower it.")


def augmented(batch: Batch, train: Train, key: Array) -> Batch:
    """Each row shifted and mirrored on its own."""
    x, row = batch.x, jnp.arange(len(batch.x))
    if train.crop:
        # With the channels folded into the width, each line of an image is one contiguous copy.
        channels, flat = x[0, 0, 0].size, x.reshape(*x.shape[:2], -1)
        framed = jnp.pad(flat, ((0, 0), (train.crop,) * 2, (train.crop * channels,) * 2))
        top, left = (
            randomness.below(randomness.derive(key, way), row, 2 * train.crop + 1) for way in ("top", "left")
        )
        window = jax.vmap(lambda image, *corner: lax.dynamic_slice(image, corner, flat.shape[1:]))
        x = window(framed, top, left * channels).reshape(x.shape)
    if train.flip:
        mirrored = randomness.below(randomness.derive(key, "flip"), row, 2) == 1
        x = jnp.where(mirrored.reshape(-1, *[1] * (x.ndim - 1)), x[:, :, ::-1], x)
    return replace(batch, x=x)
