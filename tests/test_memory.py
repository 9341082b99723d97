from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcl import ClassBalanced, Reservoir, randomness


def kept(memory, labels, batch, seeds):
    """[seed, slot]: the numbers of the items that a memory holds at the end, or -1."""
    labels = np.asarray(labels)
    item = np.arange(-(-len(labels) // batch) * batch, dtype=np.int32).reshape(-1, batch)
    problem = SimpleNamespace(outputs=labels.max() + 1, regression=False)

    def one_seed(key):
        def offer(stored, items):
            y = jnp.asarray(labels).at[items].get(mode="clip")
            arrival = SimpleNamespace(handles=items, fresh=items < len(labels), batch=SimpleNamespace(y=y))
            return memory.offer(stored, arrival, randomness.derive(key, items[0])), None

        stored = jax.lax.scan(offer, memory.init(jnp.int32(0), problem), item)[0]
        return jnp.where(jnp.arange(memory.capacity) < stored.filled, stored.handles, -1)

    return np.asarray(
        jax.jit(jax.vmap(one_seed))(randomness.derive(randomness.root_key(0), jnp.arange(seeds)))
    )


@pytest.mark.parametrize("policy", [Reservoir, ClassBalanced])
def test_every_item_is_kept_equally_often_with_no_duplicate_or_padding(policy):
    slots = kept(policy(capacity=10), np.zeros(100, int), 32, 20_000)
    assert slots.min() >= 0 and slots.max() < 100
    assert (np.diff(np.sort(slots), axis=1) > 0).all()
    np.testing.assert_allclose(np.bincount(slots.ravel()) / 20_000, 0.1, atol=0.01)


@pytest.mark.parametrize("policy", [Reservoir, ClassBalanced])
def test_one_slot_keeps_either_of_two_items(policy):
    assert kept(policy(capacity=1), [0, 0], 2, 20_000).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("policy", [Reservoir, ClassBalanced])
def test_a_memory_that_is_not_full_holds_everything(policy):
    assert np.sort(kept(policy(capacity=8), [0, 1, 1, 2, 0], 3, 1)[0]).tolist() == [-1, -1, -1, 0, 1, 2, 3, 4]


def test_balanced_memory_keeps_recurring_classes_from_both_domains():
    labels = np.random.default_rng(0).permuted(np.tile(np.arange(1000) % 10, (2, 1)), axis=1).ravel()
    slots = kept(ClassBalanced(capacity=100), labels, 32, 200)
    assert all(np.bincount(labels[row]).tolist() == [10] * 10 for row in slots)
    assert (slots < 1000).sum(1).mean() == pytest.approx(50, abs=1.2)


def test_balanced_memory_gives_a_rare_class_s_room_to_the_others():
    labels = np.repeat([0, 1, 2], [200, 3, 200])
    for row in kept(ClassBalanced(capacity=23), labels, 16, 20):
        assert np.bincount(labels[row]).tolist() == [10, 3, 10]


@pytest.mark.parametrize("filled", [0, 3, 4, 11])
def test_draws_are_distinct_filled_slots_each_equally_likely(filled):
    memory = Reservoir(capacity=16)
    stored = memory.init(jnp.int32(0), None)._replace(handles=jnp.arange(16), filled=jnp.int32(filled))
    keys = randomness.derive(randomness.root_key(1), jnp.arange(20_000))
    slots, real = jax.device_get(jax.vmap(lambda key: memory.draw(stored, 4, key))(keys))
    drawn = min(filled, 4)
    assert (real.sum(1) == drawn).all()
    assert (np.diff(np.sort(slots[:, real[0]]), axis=1) > 0).all()
    expected = np.where(np.arange(16) < filled, drawn / max(filled, 1), 0)
    np.testing.assert_allclose(np.bincount(slots[real], minlength=16) / 20_000, expected, atol=0.012)
