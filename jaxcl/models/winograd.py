"""A CPU's form of a stack of 3×3 convolutions, each with a bias, ReLU and 2×2 max-pooling.

XLA's CPU code is quick at matmuls and at flat elementwise loops, and slow at padding, transposing and
pooling. So the four outputs of a pooling window are made as four flat arrays, and activations lie as
[height, width, rows, channels], where moving along the image moves long runs of numbers.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

# A block of this many small images stays in the caches near the core.
BLOCK_ROWS = 8

# Winograd's F(2, 3): two outputs are OUTPUT @ ((KERNEL @ three weights) * (INPUT @ four inputs)).
INPUT = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
KERNEL = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
OUTPUT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])

CORNERS = tuple(itertools.product((0, 1), repeat=2))
# The winner of a window is one of its corners, or this where the ReLU is off.
NO_WINNER = len(CORNERS)


def pooled_convolutions(x: Array, kernels: Sequence[Array], biases: Sequence[Array]) -> Array:
    """The last layer's output for images [rows, height, width, channels] and kernels [3, 3, in, out]."""
    rows, height, width, _ = x.shape
    blocks = max(1, math.ceil(rows / BLOCK_ROWS))
    size = max(1, math.ceil(rows / blocks))
    x = jnp.pad(x, ((0, blocks * size - rows), (0, 0), (0, 0), (0, 0))).reshape(blocks, size, *x.shape[1:])

    first, transformed = _corner_kernels(kernels[0]), [_transform_kernel(kernel) for kernel in kernels[1:]]
    # Tiled outside the loop, since a broadcast inside would keep the pooling from being vectorised.
    tiled = [jnp.tile(bias, (height >> n) * (width >> n) * size) for n, bias in enumerate(biases, 1)]
    # Making patches and tiles again is cheaper than storing four times the input for the backward pass.
    policy = jax.checkpoint_policies.save_only_these_names("winner")
    first_layer = jax.checkpoint(_first_layer, policy=policy, prevent_cse=False)
    later_layer = jax.checkpoint(_winograd_layer, policy=policy, prevent_cse=False)

    def one_block(cells: Array) -> Array:
        hidden = first_layer(cells, first, tiled[0])
        for kernel, bias in zip(transformed, tiled[1:], strict=True):
            hidden = later_layer(hidden, kernel, bias)
        return hidden.transpose(2, 0, 1, 3)

    y = lax.map(one_block, _cells(x))
    return y.reshape(blocks * size, *y.shape[2:])[:rows]


def _cells(x: Array) -> Array:
    """Blocks of padded images, cut into 2×2 cells: [blocks, cells down, cells across, rows, 4 channels]."""
    blocks, rows, height, width, channels = x.shape
    edges = ((0, 0), (0, 0), (1, 1 - height % 2), (channels, channels * (1 - width % 2)))
    padded = jnp.pad(x.reshape(blocks, rows, height, -1), edges)
    down, across = height // 2 + 1, width // 2 + 1
    cells = padded.reshape(blocks, rows, down, 2, across, 2 * channels).transpose(0, 2, 4, 1, 3, 5)
    return cells.reshape(blocks, down, across, rows, 4 * channels)


def _corner_kernels(kernel: Array) -> list[Array]:
    """For each corner of a pooling window, the kernel spread over the four cells that the window sees."""
    spread = [jnp.pad(kernel, ((i, 1 - i), (j, 1 - j), (0, 0), (0, 0))) for i, j in CORNERS]
    outputs = kernel.shape[-1]
    return [each.reshape(2, 2, 2, 2, -1).swapaxes(1, 2).reshape(-1, outputs) for each in spread]


def _first_layer(cells: Array, kernels: list[Array], bias: Array) -> Array:
    """Plain matmuls on 4×4 patches: with so few input channels, Winograd's transforms would not pay."""
    down, across, rows = cells.shape[0] - 1, cells.shape[1] - 1, cells.shape[2]
    patches = jnp.concatenate([cells[i : i + down, j : j + across] for i, j in CORNERS], -1)
    patches = patches.reshape(down * across * rows, -1)
    return _pool([(patches @ kernel).ravel() for kernel in kernels], bias).reshape(down, across, rows, -1)


def _transform_kernel(kernel: Array) -> list[Array]:
    """For each of the four columns of a transformed tile, the weights [4, in, out] of its rows."""
    flat = kernel.reshape(9, -1)
    return [_mix(np.kron(KERNEL, column), flat).reshape(4, *kernel.shape[2:]) for column in KERNEL]


def _winograd_layer(x: Array, kernels: list[Array], bias: Array) -> Array:
    """An output tile of F(2×2, 3×3) is one pooling window, and takes 16 products instead of 36."""
    height, width, rows, channels = x.shape
    strips = _mix(_tiling(height).reshape(-1, height), x.reshape(height, -1))
    # An odd last column belongs to no window, but the last window's convolutions see it.
    strips = jnp.pad(strips.reshape(-1, width, rows * channels), ((0, 0), (0, width % 2), (0, 0)))
    products = [
        (column[:, : width // 2].reshape(4, -1, channels) @ kernel).reshape(4, -1)
        for column, kernel in zip(_columns(strips), kernels, strict=True)
    ]
    return _pool_products(products, bias).reshape(height // 2, width // 2, rows, -1)


def _tiling(length: int) -> np.ndarray:
    """The table [4, tiles, length] that pads an axis, cuts it into tiles and transforms each."""
    padded = np.eye(length + 2, length, -1)
    return np.stack([INPUT @ padded[2 * tile : 2 * tile + 4] for tile in range(length // 2)], 1)


def _multiply(table: np.ndarray, x: Array) -> Array:
    return jnp.asarray(np.broadcast_to(table, (*x.shape[:-2], *table.shape)), x.dtype) @ x


# Autodiff would leave the transpose to the matmul, which XLA then runs with a kernel of half the speed.
_mix = jax.custom_vjp(_multiply, nondiff_argnums=(0,))
_mix.defvjp(lambda table, x: (_multiply(table, x), None), lambda table, _, dy: (_multiply(table.T, dy),))


def _shift(x: Array, places: int) -> Array:
    """Moves the second axis along, filling in zeros."""
    kept = x[:, :-places] if places > 0 else x[:, -places:]
    return jnp.pad(kept, ((0, 0), (max(places, 0), max(-places, 0)), (0, 0)))


def _split(strips: Array) -> list[Array]:
    """What `_tiling` does, along the second axis, where sums are quicker than many small matmuls."""
    pairs = strips.reshape(len(strips), -1, 2, strips.shape[-1])
    even, odd = pairs[:, :, 0], pairs[:, :, 1]
    return [_shift(odd, 1) - odd, even + odd, odd - even, even - _shift(even, -1)]


def _merge(_: None, columns: list[Array]) -> tuple[Array]:
    """The transpose of `_split`, in one pass."""
    a, b, c, d = columns
    even, odd = b - c + d - _shift(d, 1), b + c - a + _shift(a, -1)
    return (jnp.stack([even, odd], 2).reshape(len(a), -1, a.shape[-1]),)


_columns = jax.custom_vjp(_split)
_columns.defvjp(lambda strips: (_split(strips), None), _merge)


def _choose(corners: list[Array], bias: Array) -> tuple[Array, Array]:
    """The pooled activations, and the first corner at which each is reached."""
    a, b, c, d = corners
    top, bottom = jnp.where(a >= b, a, b), jnp.where(c >= d, c, d)
    y = jnp.where(top >= bottom, top, bottom) + bias
    corner = jnp.where(top >= bottom, jnp.where(a >= b, 0.0, 1.0), jnp.where(c >= d, 2.0, 3.0))
    winner = jnp.where(y > 0, corner, NO_WINNER).astype(jnp.int8)
    return jnp.where(y <= 0, 0, y), checkpoint_name(winner, "winner")


def _unchoose(winner: Array, dy: Array) -> tuple[list[Array], Array]:
    winner = winner.astype(dy.dtype)
    return [jnp.where(winner == n, dy, 0) for n in range(NO_WINNER)], jnp.where(winner < NO_WINNER, dy, 0)


_pool = jax.custom_vjp(lambda corners, bias: _choose(corners, bias)[0])
_pool.defvjp(_choose, _unchoose)


def _choose_from_products(products: list[Array], bias: Array) -> tuple[Array, Array]:
    def outputs(m: Array | Sequence[Array]) -> list[Array]:
        return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]

    top, bottom = zip(*map(outputs, products), strict=True)
    return _choose(outputs(top) + outputs(bottom), bias)


def _unchoose_products(winner: Array, dy: Array) -> tuple[list[Array], Array]:
    winner, table = winner.astype(dy.dtype), OUTPUT.astype(dy.dtype)
    dy = jnp.where(winner < NO_WINNER, dy, 0)
    by_row = jnp.where(winner < 2, table[0, :, None], table[1, :, None]) * dy
    is_left = (winner == 0) | (winner == 2)
    return [by_row * jnp.where(is_left, left, right) for left, right in table.T], dy


_pool_products = jax.custom_vjp(lambda products, bias: _choose_from_products(products, bias)[0])
_pool_products.defvjp(_choose_from_products, _unchoose_products)
