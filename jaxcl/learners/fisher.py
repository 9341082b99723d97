"""The diagonal of the Fisher information, from per-example gradients."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.batch import Batch
from jaxcl.learners.learner import Past
from jaxcl.learners.strategy import View
from jaxcl.losses import restrict
from jaxcl.models.network import Params, Path, by_path

FisherKind = Literal["exact", "sampled", "empirical"]

# How many numbers the per-example gradients of one block may take.
GRADIENT_BUDGET = 2**22


def diagonal_fisher(view: View, past: Past, kind: FisherKind = "exact") -> Params:
    """The mean over examples of E_y[(∂ log p(y|x) / ∂θ)²]. Regression is a Gaussian of variance 1.

    A dense kernel's gradient for one example is input ⊗ output gradient, so the sum of its squares
    over a block is one matmul. Other parameters get a gradient for each example.
    """
    structure, params = jax.tree.structure(view.params), by_path(view.params)
    dense = view.network.dense_kernels()
    others = {path: leaf for path, leaf in params.items() if path not in dense}

    def one_example(row: Batch, key: Array) -> Any:
        batch = jax.tree.map(lambda leaf: leaf[None], row)

        def logits(others: dict[Path, Array], shifts: dict[Path, Array]) -> Any:
            merged = jax.tree.unflatten(structure, (params | others).values())
            raw, fed = view.network.probe(merged, batch.x, batch.task, shifts)
            return restrict(raw, view.active(batch))[0], {path: fed[path][0].ravel() for path in dense}

        shifts = {
            path: jnp.zeros(params[path].shape[axis], params[path].dtype) for path, axis in dense.items()
        }
        outputs, pull_back, fed = jax.vjp(logits, others, shifts, has_aux=True)

        def add_label(label: Array, squares: Any) -> Any:
            gradients = pull_back(_score(outputs, row.y, label, key, kind, view.problem.regression))
            return jax.tree.map(
                lambda total, gradient: total + row.weight * jnp.square(gradient), squares, gradients
            )

        labels = len(outputs) if kind == "exact" else 1
        return lax.fori_loop(0, labels, add_label, jax.tree.map(jnp.zeros_like, (others, shifts))), fed

    def add_block(carried: Any, batch: Batch) -> Any:
        totals, count, key = carried
        keys = jax.random.split(key, len(batch.x) + 1)
        (by_example, by_output), fed = jax.vmap(one_example)(batch, keys[1:])
        block = {path: squares.sum(0) for path, squares in by_example.items()}
        for path, axis in dense.items():
            inputs, outputs = jnp.square(fed[path]), by_output[path]
            block[path] = inputs.T @ outputs if axis else outputs.T @ inputs
        return jax.tree.map(jnp.add, totals, block), count + (batch.weight > 0).sum(dtype=jnp.int32), keys[0]

    rows = min(256, max(1, GRADIENT_BUDGET // max(1, sum(leaf.size for leaf in others.values()))))
    totals, count, _ = past.fold(
        add_block, (jax.tree.map(jnp.zeros_like, params), jnp.int32(0), view.key), rows
    )
    return jax.tree.unflatten(structure, [totals[path] / jnp.maximum(count, 1) for path in params])


def _score(outputs: Array, y: Array, label: Array, key: Array, kind: FisherKind, regression: bool) -> Array:
    """∂ log p(label) / ∂ outputs, times the square root of the label's weight in the expectation."""
    if regression:
        if kind == "exact":
            return jnp.ones_like(outputs)
        return y - outputs if kind == "empirical" else jax.random.normal(key, outputs.shape, outputs.dtype)
    p = jax.nn.softmax(outputs)
    if kind != "exact":
        label = y if kind == "empirical" else jax.random.categorical(key, outputs)
    score = (jnp.arange(len(p)) == label) - p
    return score * jnp.sqrt(p[label]) if kind == "exact" else score
