import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxcl import randomness

KEY = randomness.root_key(0)


def keys(count):
    return randomness.derive(KEY, jnp.arange(count))[:, None]


def permutations(count, size):
    return np.asarray(randomness.shuffled(keys(count), jnp.tile(jnp.arange(size), (count, 1)), size))


@pytest.mark.parametrize("size", [1, 2, 7, 256, 70_001])
def test_a_shuffle_is_a_permutation_and_its_inverse_undoes_it(size):
    order = randomness.shuffled(KEY, jnp.arange(size), size)
    assert np.array_equal(np.sort(order), np.arange(size))
    assert np.array_equal(randomness.shuffled(KEY, order, size, inverse=True), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 5])
def test_all_permutations_are_equally_likely(size):
    counts = np.unique(permutations(60_000, size), axis=0, return_counts=True)[1]
    assert len(counts) == len(list(itertools.permutations(range(size))))
    assert stats.chisquare(counts).pvalue > 1e-3


def test_neighbours_in_a_long_shuffle_are_unrelated():
    size = 60_000
    order = permutations(1, size)[0]
    for lag in (1, 2, 64):
        cells = order[:-lag] * 20 // size * 20 + order[lag:] * 20 // size
        assert stats.chisquare(np.bincount(cells)).pvalue > 1e-3
    assert stats.chisquare(np.bincount(np.diff(order) % size * 100 // size)).pvalue > 1e-3


@pytest.mark.parametrize("bound", [1, 10, 65_537, 2**31 - 1])
def test_below_is_the_high_word_of_the_product(bound):
    words = np.asarray(randomness.bits(KEY, jnp.arange(5000))).astype(np.uint64)
    assert np.array_equal(
        randomness.below(KEY, jnp.arange(5000), bound), words * np.uint64(bound) >> np.uint64(32)
    )


def test_draws_have_their_distributions_and_are_independent_across_keys_and_positions():
    uniform = np.asarray(randomness.uniform(keys(400), jnp.arange(400)))
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3
    assert stats.kstest(np.asarray(randomness.normal(KEY, jnp.arange(100_000))), "norm").pvalue > 1e-3
    for table in (uniform, uniform.T):
        cells = (table[:-1] * 10).astype(int) * 10 + (table[1:] * 10).astype(int)
        assert stats.chisquare(np.bincount(cells.ravel())).pvalue > 1e-3


def test_paths_give_distinct_keys():
    derived = jax.device_get(randomness.derive(KEY, "a", jnp.arange(300)[:, None], jnp.arange(300)))
    assert len(np.unique(derived.reshape(-1, 2), axis=0)) == 90_000
