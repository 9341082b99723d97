"""How gradients are turned into updates, and how long each task lasts."""

from typing import Annotated, Any, Literal

import jax
import optax
from pydantic import Field, NonNegativeFloat, PositiveInt

from jaxcl.errors import InputError, unknown
from jaxcl.options import Options, Sweep

OPTIMIZERS = ("sgd", "adam", "adamw", "rmsprop", "adagrad")
WITH_MOMENTUM = ("sgd", "rmsprop")


class Train(Options):
    """The optimiser and the amount of training."""

    optimizer: Any = "sgd"
    """sgd, adam, adamw, rmsprop or adagrad; in Python also an Optax optimiser, or a function from the
    learning rate to one."""
    learning_rate: NonNegativeFloat = 0.01
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    """For sgd and rmsprop."""
    weight_decay: NonNegativeFloat | None = None
    """Added to the gradient as weight_decay × θ; for adamw it is decoupled."""
    batch_size: Annotated[int, Field(gt=0, le=2**20)] = 32
    epochs: PositiveInt | None = None
    """Passes over each task; one unless this or steps is set."""
    steps: PositiveInt | None = None
    """A fixed number of updates for each task, instead of epochs."""
    outputs: Literal["all", "seen", "task"] = "all"
    """The outputs that the training loss runs over."""
    reset_optimizer: bool = False
    """Whether the optimiser's state starts afresh at each boundary."""

    def check(self) -> None:
        ready = isinstance(self.optimizer, optax.GradientTransformation)
        if not (ready or callable(self.optimizer) or self.optimizer in OPTIMIZERS):
            raise unknown("optimizer", self.optimizer, OPTIMIZERS)
        if self.epochs and self.steps:
            raise InputError("Set epochs or steps, not both.")
        if self.momentum is not None and self.optimizer not in WITH_MOMENTUM:
            raise InputError("momentum belongs to the optimizers sgd and rmsprop. Remove it.")
        if ready and "learning_rate" in self.model_fields_set:
            raise InputError(
                "A ready Optax optimiser has its own learning rate. Remove learning_rate, "
                "or pass a function of it, such as optimizer=optax.lion."
            )
        if not isinstance(self.optimizer, str):
            try:
                made, params = self.transformation(), {"weights": jax.ShapeDtypeStruct((2, 2), "float32")}
                jax.eval_shape(lambda params: made.update(params, made.init(params), params), params)
            except (TypeError, AttributeError) as error:
                raise InputError(
                    "optimizer must be an Optax optimiser that needs only gradients and weights, or a "
                    f"function from the learning rate to one. This one failed with: {error}"
                ) from error
            except (ValueError, KeyError):
                pass  # It may be tied to the structure of the real parameters, as a masked optimiser is.

    def overridden_by(self, other: "Train | None") -> "Train":
        changes = {} if other is None else {name: getattr(other, name) for name in other.model_fields_set}
        if changes.keys() & {"epochs", "steps"}:
            changes = {"epochs": None, "steps": None} | changes
        # What the new optimiser cannot take is not inherited.
        kept, optimizer = self.model_fields_set, changes.get("optimizer", "sgd")
        if optimizer not in WITH_MOMENTUM and not isinstance(optimizer, Sweep):
            kept = kept - {"momentum"}
        if isinstance(optimizer, optax.GradientTransformation):
            kept = kept - {"learning_rate"}
        return Train(**{name: getattr(self, name) for name in kept} | changes)

    def transformation(self) -> optax.GradientTransformation:
        """The optimiser. It is built where it is used, so that its floats may be traced."""
        decay = self.weight_decay
        if self.optimizer == "adamw":
            return optax.adamw(self.learning_rate, weight_decay=0.0 if decay is None else decay)
        if isinstance(self.optimizer, optax.GradientTransformation):
            update = self.optimizer
        elif isinstance(self.optimizer, str):
            momentum = {} if self.momentum is None else {"momentum": self.momentum}
            update = getattr(optax, self.optimizer)(self.learning_rate, **momentum)
        else:
            update = self.optimizer(self.learning_rate)
        return update if decay is None else optax.chain(optax.add_decayed_weights(decay), update)
