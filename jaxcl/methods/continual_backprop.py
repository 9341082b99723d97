"""Continual backpropagation."""

import itertools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field, NonNegativeInt

from jaxcl.control import only_if
from jaxcl.errors import InputError
from jaxcl.learners.strategy import Changed, Strategy
from jaxcl.learners.view import Trainee, View
from jaxcl.models.anatomy import DenseLayer
from jaxcl.models.weights import Params, by_path


class Units(NamedTuple):
    """One hidden layer."""

    utility: Array
    age: Array
    owed: Array
    """How many replacements are due."""


class ContinualBackprop(Strategy):
    """Keeps replacing the least useful mature hidden units by new ones whose outgoing weights are zero.

    A unit's utility is the running mean of |activation| × Σ|outgoing weights|. Dohare et al. 2024, "Loss of
    plasticity in deep continual learning".
    """

    replacement_rate: Annotated[float, Field(ge=0, le=1)] = 1e-4
    """The share of the mature units that is replaced at each step."""
    maturity: NonNegativeInt = 100
    """The steps for which a new unit is safe."""
    utility_decay: Annotated[float, Field(ge=0, lt=1)] = 0.99

    def init(self, view: View) -> list[Units]:
        if not (widths := [before.outputs for before, _ in _sandwiches(view)]):
            raise InputError(
                "ContinualBackprop needs hidden units between two dense layers that are not frozen."
            )
        return [Units(jnp.zeros(n, jnp.float32), jnp.zeros(n, jnp.int32), jnp.float32(0)) for n in widths]

    def after_step(self, state: list[Units], view: View, gradients: Params, update: Params) -> Changed:
        state = [
            self._aged(units, view, after) for units, (_, after) in zip(state, _sandwiches(view), strict=True)
        ]
        due = jnp.any(jnp.stack([units.owed for units in state]) >= 1)
        state, trainee = only_if(due, lambda each: self._renewed(*each, view), (state, view.trainee))
        return Changed(state, *trainee)

    def _aged(self, units: Units, view: View, after: DenseLayer) -> Units:
        assert view.stream is not None and view.fed is not None
        activity = jax.vmap(view.stream.mean, 1)(jnp.abs(view.fed[after.kernel]))
        worth = activity * jnp.abs(by_path(view.params)[after.kernel]).sum(after.output_axis)
        utility, age = self.utility_decay * units.utility + (1 - self.utility_decay) * worth, units.age + 1
        return Units(utility, age, units.owed + self.replacement_rate * (age > self.maturity).sum())

    def _renewed(self, state: list[Units], trainee: Trainee, view: View) -> tuple[list[Units], Trainee]:
        incoming, outgoing, layers = {}, {}, []
        for (utility, age, owed), (before, after) in zip(state, _sandwiches(view), strict=True):
            unbiased = jnp.where(age > self.maturity, utility / (1 - self.utility_decay**age), jnp.inf)
            worst = (jnp.argsort(jnp.argsort(unbiased)) < jnp.floor(owed)) & (age > self.maturity)
            layers.append(Units(jnp.where(worst, 0, utility), jnp.where(worst, 0, age), owed % 1))
            incoming[before.kernel] = jnp.expand_dims(worst, 1 - before.output_axis)
            incoming[*before.kernel[:-1], "bias"] = worst
            outgoing[after.kernel] = jnp.expand_dims(worst, after.output_axis)
        fresh = by_path(view.network.init(view.key, given=False)[0])

        def weights(place: Any, leaf: Array) -> Array:
            path = tuple(entry.key for entry in place)
            return jnp.where(
                outgoing.get(path, False), 0, jnp.where(incoming.get(path, False), fresh[path], leaf)
            )

        def moments(place: Any, leaf: Array, initial: Array) -> Array:
            """An optimiser keeps a parameter's moments under a path that ends in the parameter's own."""
            keys = tuple(getattr(entry, "key", None) for entry in place)
            for path, mask in (*incoming.items(), *outgoing.items()):
                if keys[-len(path) :] == path and leaf.shape == fresh[path].shape:
                    leaf = jnp.where(mask, initial, leaf)
            return leaf

        params = jax.tree.map_with_path(weights, trainee.params)
        optimizer = jax.tree.map_with_path(
            moments, trainee.optimizer_state, view.train.transformation().init(params)
        )
        return layers, Trainee(params, optimizer, trainee.statistics)


def _sandwiches(view: View) -> list[tuple[DenseLayer, DenseLayer]]:
    """The dense layers before and after each layer of units that can be replaced."""
    free = by_path(view.network.movable)
    return [
        (before, after)
        for before, after in itertools.pairwise(view.network.dense)
        if after.fed_by_layers
        and before.outputs == after.inputs
        and free[before.kernel]
        and free[after.kernel]
    ]
