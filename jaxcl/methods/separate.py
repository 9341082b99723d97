"""A network for each task."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl.batch import Inputs
from jaxcl.control import for_each_task
from jaxcl.learners.classifier import Classifier
from jaxcl.learners.gradient import GradientLearner, GradientState
from jaxcl.learners.learner import Arrival, Learner, Need, Past, Predictor, World
from jaxcl.learners.train import Train
from jaxcl.losses import restrict


class SeparateNetworks(Learner):
    """Each task trains its own copy of the model on its own outputs, so nothing is forgotten or shared.

    The baseline of van de Ven et al. 2022, except that every copy has the model's full size.
    """

    def requirements(self, train: Train) -> dict[Need, str]:
        return GradientLearner().requirements(train) | {"task_at_test": "SeparateNetworks"}

    def init(self, world: World) -> GradientState:
        single = GradientLearner().init(world)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (world.problem.tasks, *leaf.shape)), single)

    def step(self, state: GradientState, arrival: Arrival, world: World) -> tuple[GradientState, None]:
        batch, world = arrival.batch, replace(world, train=world.train.model_copy(update={"outputs": "task"}))
        assert batch.task is not None
        tasks = batch.task

        def train_next(loop: tuple[Array, GradientState]) -> tuple[Array, GradientState]:
            waiting, state = loop
            task = tasks[jnp.argmax(waiting)]
            own = replace(arrival, batch=replace(batch, weight=batch.weight * (tasks == task)))
            single, _ = GradientLearner().step(jax.tree.map(lambda leaf: leaf[task], state), own, world)
            state = jax.tree.map(lambda leaf, new: leaf.at[task].set(new), state, single)
            return waiting & (tasks != task), state

        # Most batches hold one task. Taking it outside the loop spares lanes a pass over all the networks.
        after_first = train_next((batch.weight > 0, state))
        return lax.while_loop(lambda loop: loop[0].any(), train_next, after_first)[1], None

    def end_task(self, state: GradientState, past: Past, world: World) -> GradientState:
        return jax.vmap(lambda single: GradientLearner().end_task(single, past, world))(state)

    def predictor(self, state: GradientState, world: World) -> Predictor:
        return jax.tree_util.Partial(_by_own_network, GradientLearner().predictor(state, world))


def _by_own_network(networks: Classifier, inputs: Inputs) -> Array:
    logits = for_each_task(inputs.task, lambda task: jax.tree.map(lambda leaf: leaf[task], networks)(inputs))
    return restrict(logits, inputs.outputs)
