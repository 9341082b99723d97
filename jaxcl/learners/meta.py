"""A learner whose start, rates or settings are meta-learned, and the options that say how."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from jaxcl.control import Order
from jaxcl.errors import InputError, unknown
from jaxcl.learners.gradient import initial_weights
from jaxcl.learners.learner import Learner, State, World, Wrapper
from jaxcl.learners.train import Train
from jaxcl.models.weights import Params, by_path, name_of, shaped_like
from jaxcl.options import Options, as_several

MAX_HORIZON = 10_000


class Meta(Options):
    """Meta-training: descends the cumulative loss of episodes from the scenario's support contexts."""

    learn: Annotated[tuple[str, ...], BeforeValidator(as_several), Field(min_length=1)] = ("weights",)
    """Any of the initial "weights", the "rates" of the layers, and float options such as "strength"."""
    order: Order = "second"
    """The exact gradient, or one that leaves out the curvature of the loss on the data."""
    updates: PositiveInt = 300
    episodes: Annotated[int, Field(gt=0, le=4096)] = 4
    """For each update."""
    horizon: Annotated[int, Field(gt=0, le=MAX_HORIZON)] = 20
    """The steps in an episode. With 1 this is plain pretraining."""
    contexts: PositiveInt | None = None
    """Uses only so many of the support contexts, chosen by the seed."""
    rate: PositiveFloat = 0.003
    """Adam's learning rate for the weights."""
    scalar_rate: PositiveFloat = 0.03
    """The same for the logarithms of the rates and options."""


class Learned(NamedTuple):
    weights: Params
    rates: dict[str, Array]
    """For each layer, the logarithm of a factor on its updates."""
    options: dict[str, Array]
    """How far each has moved from its given value, on a logarithmic or, if it is bounded, a logit scale."""


class MetaState(NamedTuple):
    learner: State
    learned: Learned


class MetaLearned(Wrapper):
    """Runs its learner with what was learned. The engine's meta-training puts that into its first state."""

    meta: Meta

    def check(self) -> None:
        floats = {name.partition(".")[2] for name, _, _ in _floats_in(self.learner)}
        for name in set(self.meta.learn) - {"weights", "rates", *floats}:
            raise unknown("name in meta.learn", name, ["weights", "rates", *sorted(floats)])
        learned = self._learned_floats()
        names = [name for name, _, _ in learned]
        for name, value, limit in learned:
            if names.count(name) > 1:
                raise InputError(f"meta.learn cannot tell two of {name} apart. Keep one such part.")
            if value in (0, limit):
                raise InputError(f"meta.learn cannot move {name} from {value}. Start it inside its range.")

    def init(self, world: World) -> MetaState:
        weights, zero = initial_weights(world), jnp.float32(0)
        rates = {_layer(path): zero for path in by_path(weights) if "rates" in self.meta.learn}
        options = {name: zero for name, _, _ in self._learned_floats()}
        return self.starting_from(
            Learned(weights if "weights" in self.meta.learn else None, rates, options), world
        )

    def starting_from(self, learned: Learned, world: World) -> MetaState:
        learner, world = self.inside(MetaState(None, learned), world)
        return MetaState(learner.init(world), learned)

    def inside(self, state: MetaState, world: World) -> tuple[Learner, World]:
        weights, rates, _ = state.learned
        train = _RatedTrain.model_construct(**dict(world.train), rates=rates) if rates else world.train
        return _with(self.learner, self.values(state.learned)), replace(world, start=weights, train=train)

    def values(self, learned: Learned) -> dict[str, Array]:
        """The learned options, as KIND.OPTION."""
        return {
            name: value * jnp.exp(learned.options[name])
            if limit is None
            else limit * jax.nn.sigmoid(jax.scipy.special.logit(value / limit) + learned.options[name])
            for name, value, limit in self._learned_floats()
        }

    def _learned_floats(self) -> list[tuple[str, Any, float | None]]:
        return [each for each in _floats_in(self.learner) if each[0].partition(".")[2] in self.meta.learn]


class _RatedTrain(Train):
    rates: Any

    def transformation(self) -> optax.GradientTransformation:
        plain = super().transformation()

        def update(*arguments: Any) -> tuple[Params, Any]:
            change, state = plain.update(*arguments)
            scaled = {
                path: leaf * jnp.exp(self.rates[_layer(path)]) for path, leaf in by_path(change).items()
            }
            return shaped_like(change, scaled), state

        return optax.GradientTransformation(plain.init, update)


def _layer(path: tuple[Any, ...]) -> str:
    return name_of(path[:-1] or path)


def _floats_in(part: Any) -> Iterator[tuple[str, Any, float | None]]:
    """Each float option as KIND.OPTION, with its value and its upper limit."""
    for each in part if type(part) is tuple else ():
        yield from _floats_in(each)
    for name, value in part if isinstance(part, Options) else ():
        if isinstance(value, float | jax.Array):
            bounds = (
                getattr(each, "le", getattr(each, "lt", None))
                for each in type(part).model_fields[name].metadata
            )
            yield f"{type(part).__name__}.{name}", value, next(filter(None, bounds), None)
        yield from _floats_in(value)


def _with(part: Any, values: Mapping[str, Array]) -> Any:
    if type(part) is tuple:
        return tuple(_with(each, values) for each in part)
    if not values or not isinstance(part, Options):
        return part
    kind = type(part).__name__
    return part.model_copy(
        update={name: values.get(f"{kind}.{name}", _with(own, values)) for name, own in part}
    )
