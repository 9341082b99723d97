"""Counter-based random numbers: any draw is a pure function of a key and a position.

A key is a pair of uint32. These draws fuse into the kernel that uses them, where `jax.random` would
add a loop of its own to every step on a CPU.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

# Each round leaves an item in place with probability 1/2.
SHUFFLE_ROUNDS = 24
_GOLDEN = np.uint32(0x9E3779B9)


def host_generator(seed: int, purpose: str) -> np.random.Generator:
    """A NumPy generator that depends on the seed and the purpose alone."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), seed])


def root_key(seed: int) -> np.ndarray:
    return np.random.SeedSequence(seed).generate_state(2, np.uint32)


def derive(key: Array, *path: str | ArrayLike) -> Array:
    """An independent key for each path. Arrays in the path broadcast, giving keys [..., 2]."""
    left, right = key[..., 0], key[..., 1]
    for part in path:
        right = _mix(right + _mix(left ^ _word(part)))
        left = _mix(left + right + _GOLDEN)
    return jnp.stack([left, right], axis=-1)


def jax_key(key: Array) -> Array:
    """The key in the form that `jax.random` and Flax take."""
    return jax.random.wrap_key_data(key, impl="threefry2x32")


def bits(key: Array, position: ArrayLike) -> Array:
    """32 random bits for each position."""
    return _mix(_mix(_word(position) ^ key[..., 0]) + key[..., 1])


def uniform(key: Array, position: ArrayLike) -> Array:
    """Uniform on the open interval (0, 1)."""
    return ((bits(key, position) >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def normal(key: Array, position: ArrayLike) -> Array:
    return lax.erf_inv(2 * uniform(key, position) - 1) * 2.0**0.5


def below(key: Array, position: ArrayLike, bound: ArrayLike) -> Array:
    """Uniform on 0 to `bound` - 1."""
    return _scaled(bits(key, position), _word(bound))


def shuffled(key: Array, position: Array, size: ArrayLike, *, inverse: bool = False) -> Array:
    """Where a random permutation of `size` items sends `position`, with no table and no sort.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round undoes itself.
    """
    # Flat arrays, so that the rounds are vectorised whatever the batch size.
    left, right, bound = (
        jnp.broadcast_to(each, position.shape).ravel() for each in (key[..., 0], key[..., 1], size)
    )

    def swap_or_not(count: Array, place: Array) -> Array:
        round_key = _mix(left + _mix(right + _word(SHUFFLE_ROUNDS - 1 - count if inverse else count)))
        partner = _scaled(round_key, _word(bound)) - place
        partner = jnp.where(partner < 0, partner + bound, partner)
        coin = _mix(_mix(round_key) + _word(jnp.maximum(place, partner)) * _GOLDEN)
        return jnp.where(coin >> 31, partner, place)

    return lax.fori_loop(0, SHUFFLE_ROUNDS, swap_or_not, position.ravel()).reshape(position.shape)


def _scaled(word: Array, bound: Array) -> Array:
    """The high word of word × bound, which needs no division."""
    word_high, word_low, bound_high, bound_low = word >> 16, word & 0xFFFF, bound >> 16, bound & 0xFFFF
    middle = word_high * bound_low + ((word_low * bound_low) >> 16)
    carried = word_low * bound_high + (middle & 0xFFFF)
    return (word_high * bound_high + (middle >> 16) + (carried >> 16)).astype(jnp.int32)


def _word(value: str | ArrayLike) -> Array:
    if isinstance(value, str):
        value = np.uint32(zlib.crc32(value.encode()))
    return jnp.asarray(value).astype(jnp.uint32)


def _mix(word: Array) -> Array:
    """A bijection on 32 bits in which every input bit reaches every output bit (MurmurHash3's)."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
