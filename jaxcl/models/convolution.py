"""`lax.conv_general_dilated`, in the form that suits each backend."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

CHANNELS_LAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
# With fewer input channels, XLA's CPU convolution is slow in the forward pass too.
FEWEST_STOCK_CHANNELS = 8
# Each position of the kernel adds operations to the program, so larger kernels are slow to compile.
MOST_TAPS = 49


class _Window(NamedTuple):
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    precision: Any


def convolve(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    *,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    precision: Any = None,
    **rest: Any,
) -> Array:
    """What `lax.conv_general_dilated` returns, with quick gradients and a quick `vmap` over kernels.

    Plain two-dimensional convolutions with channels last are sped up. Any other is left to `lax`.
    """
    stock: Callable[..., Array] = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        precision=precision,
        **rest,
    )
    # This also leaves the checking of the arguments to lax.
    result = jax.eval_shape(stock, lhs, rhs)
    if not (
        lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers) == CHANNELS_LAST
        and {feature_group_count, *(lhs_dilation or ()), *(rhs_dilation or ())} == {1}
        and all(value is None for value in rest.values())
        and jnp.issubdtype(result.dtype, jnp.floating)
        and result.size > 0
        and rhs.shape[0] * rhs.shape[1] <= MOST_TAPS
    ):
        return stock(lhs, rhs)
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(lhs.shape[1:3], rhs.shape[:2], window_strides, padding)
    window = _Window(tuple(window_strides), tuple((low, high) for low, high in padding), precision)
    return lax.platform_dependent(
        lhs,
        rhs,
        cpu=functools.partial(_on_cpu, window),
        # Under vmap the stock form becomes a grouped convolution, and this one a batched matmul.
        cuda=functools.partial(_by_patches, window),
        default=stock,
    )


def _taps(window: _Window, x: Array, kernel: Array) -> list[Array]:
    """For each position in the kernel, the inputs that it meets."""
    padded = lax.pad(
        x, jnp.zeros((), x.dtype), [(0, 0, 0), *((*pair, 0) for pair in window.padding), (0, 0, 0)]
    )
    rows, height, width, channels = padded.shape
    down, across = height - kernel.shape[0] + 1, width - kernel.shape[1] + 1
    return [
        lax.slice(padded, (0, i, j, 0), (rows, i + down, j + across, channels), (1, *window.strides, 1))
        for i, j in itertools.product(*map(range, kernel.shape[:2]))
    ]


def _matmul(window: _Window, x: Array, weights: Array) -> Array:
    y = jnp.matmul(x.reshape(-1, x.shape[-1]), weights, precision=window.precision)
    return y.reshape(*x.shape[:-1], -1)


def _by_patches(window: _Window, x: Array, kernel: Array) -> Array:
    patches = jnp.concatenate(_taps(window, x, kernel), -1)
    return _matmul(window, patches, kernel.reshape(-1, kernel.shape[-1]))


def _by_taps(window: _Window, x: Array, kernel: Array) -> Array:
    pairs = zip(_taps(window, x, kernel), kernel.reshape(-1, *kernel.shape[2:]), strict=True)
    return functools.reduce(jnp.add, (_matmul(window, tap, weights) for tap, weights in pairs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _on_cpu(window: _Window, x: Array, kernel: Array) -> Array:
    if x.shape[-1] < FEWEST_STOCK_CHANNELS:
        return _by_patches(window, x, kernel)

    @jax.custom_batching.custom_vmap
    def stock(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            x, kernel, window.strides, window.padding, None, None, CHANNELS_LAST, precision=window.precision
        )

    @stock.def_vmap
    def never_grouped(lanes: int, batched: Sequence[bool], x: Array, kernel: Array) -> tuple[Array, bool]:
        if not batched[1]:
            y = stock(x.reshape(-1, *x.shape[-3:]), kernel)
            return y.reshape(lanes, -1, *y.shape[1:]), True
        if not batched[0]:
            return lax.map(lambda one: stock(x, one), kernel), True
        return lax.map(lambda pair: stock(*pair), (x, kernel)), True

    return stock(x, kernel)


@_on_cpu.defjvp
def _derivative(window: _Window, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Matmuls, whose transposes take the place of XLA's very slow gradient of the kernel."""
    (x, kernel), (dx, dkernel) = primals, tangents
    return _on_cpu(window, x, kernel), _by_patches(window, dx, kernel) + _by_taps(window, x, dkernel)
