"""Validated settings that are also pytrees: floats are traced, all else is static."""

import math
import typing
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any, ClassVar, Literal, Self

import jax
import numpy as np
import pydantic

from jaxcl.errors import InputError, unknown
from jaxcl.randomness import host_generator


class Sweep:
    """Several values for one option. The experiment runs each of them.

    `Sweep([1.0, 10.0])` stands wherever a value does. `labels` names the values in the results.
    """

    def __init__(self, values: Iterable[Any], labels: Iterable[Any] | None = None) -> None:
        if isinstance(values, str | dict) or not isinstance(values, Iterable):
            raise InputError(f"A sweep takes a list of values, not {values!r}.")
        self.values = tuple(_plain(value) for value in values)
        self._given_labels = None if labels is None else tuple(labels)
        self.labels = tuple(map(label_of, self._given_labels or self.values))
        if not self.values or len(self.labels) != len(self.values):
            raise InputError(
                "A sweep needs at least one value, and as many labels as values if it has labels."
            )
        if len(set(map(repr, self.labels))) < len(self.labels):
            raise InputError(
                f"A sweep has a value twice: {list(self.labels)}. Remove the repeat or, if they are "
                "different objects, name them with labels=[...]."
            )

    def map(self, change: Callable[[Any], Any]) -> "Sweep":
        return self.with_values(map(change, self.values), self._given_labels)

    def with_values(self, values: Iterable[Any], labels: Iterable[Any] | None) -> "Sweep":
        return Sweep(values, labels)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.labels)})"


class Tune(Sweep):
    """Candidates for one option, of which the best on validation data is run and reported.

    `Tune([0.1, 1.0])` is a grid. `Tune.uniform` and `Tune.log_uniform` are ranges to draw from.
    """

    def __init__(
        self, values: Iterable[Any], labels: Iterable[Any] | None = None, *, scale: str | None = None
    ) -> None:
        super().__init__(values, labels)
        self.scale = scale
        is_range = len(self.values) == 2 and self._is_numeric and self.values[0] < self.values[1]
        if scale and not (is_range and (scale == "uniform" or self.values[0] > 0)):
            limit = ", both above 0" * (scale == "log_uniform")
            raise InputError(f"{scale} takes [low, high]{limit}; got {list(self.values)!r:.80}.")

    @classmethod
    def uniform(cls, low: float, high: float) -> "Tune":
        return cls([low, high], scale="uniform")

    @classmethod
    def log_uniform(cls, low: float, high: float) -> "Tune":
        return cls([low, high], scale="log_uniform")

    def with_values(self, values: Iterable[Any], labels: Iterable[Any] | None) -> "Tune":
        return Tune(values, labels, scale=self.scale)

    def drawn(self, sample: int, option: str) -> float:
        """A whole number between whole numbers, and else one of four digits, which can be typed as shown."""
        (low, high), share = self.values, host_generator(sample, option).random()
        whole = isinstance(low, int) and isinstance(high, int)
        top = high + whole
        value = low + share * (top - low) if self.scale == "uniform" else low * (top / low) ** share
        return min(max(math.floor(value) if whole else float(f"{value:.4g}"), low), high)

    def edge(self, value: Any) -> str | None:
        """Gives "low" or "high" for the last value of a grid of numbers, or the outer tenth of a range."""
        if not self._is_numeric or len(self.values) < 2 or not isinstance(value, int | float):
            return None
        low, high, value = (
            math.log(each) if self.scale == "log_uniform" else each
            for each in (min(self.values), max(self.values), value)
        )
        margin = (high - low) / 10 if self.scale else 0
        return "low" if value <= low + margin else "high" if value >= high - margin else None

    @property
    def _is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)


class Options(pydantic.BaseModel):
    """The base of everything that a user sets. Declare each option as an annotated class attribute.

    Under `jax.jit` and `jax.vmap` an option whose value is a float is a traced array, so runs that
    differ only in floats share one compiled program.
    """

    model_config = pydantic.ConfigDict(
        frozen=True,
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    traces_floats: ClassVar[bool] = True
    # Inside a transformation the floats are tracers or placeholders, so their names are kept.
    _traced_names: tuple[str, ...] = ()

    def __init__(self, /, *unnamed: Any, **options: Any) -> None:
        if unnamed:
            raise InputError(
                f"{type(self).__name__} takes its options by name: {', '.join(type(self).model_fields)}."
            )
        for name in options.keys() - type(self).model_fields.keys():
            raise unknown("option", name, type(self).model_fields)
        try:
            super().__init__(**options)
        except pydantic.ValidationError as error:
            raise _explain(type(self), error) from None
        if not is_swept(self):
            self.check()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def check(self) -> None:
        """Raises `InputError` if the options contradict each other. Sweeps are resolved by now."""

    def replace(self, **options: Any) -> Self:
        """A validated copy with some options changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | options)

    def recorded(self) -> dict[str, Any]:
        """The options as results record them, which must tell apart all that behave differently."""
        return dict(self)

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _validate_each(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        if isinstance(value, Sweep):
            return value.map(validate)
        return validate(_plain(value))

    def _flatten(self) -> tuple[list[Any], Any]:
        values = self.__dict__
        traced = self._traced_names or tuple(
            name for name in values if self.traces_floats and _traced(values[name])
        )
        static = tuple((name, value) for name, value in values.items() if name not in traced)
        return [values[name] for name in traced], (traced, static)

    @classmethod
    def _unflatten(cls, structure: Any, children: Iterable[Any]) -> Self:
        traced, static = structure
        options = cls.model_construct(**dict(static), **dict(zip(traced, children, strict=True)))
        options._traced_names = traced
        return options


def label_of(value: Any) -> Any:
    """A swept value as it stands in a table: a number, or text that tells it from the others."""
    if isinstance(value, Options):
        options = (f"{name}={label_of(part)}" for name, part in parts_of(value).items())
        return f"{type(value).__name__}({', '.join(options)})"
    if type(value) in (tuple, list):
        return f"[{', '.join(str(label_of(part)) for part in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}={label_of(part)}' for name, part in value.items())}}}"
    if value is None or isinstance(value, str | int | float | np.generic | Sweep):
        return value
    return str(value) if isinstance(value, PurePath) else getattr(value, "__name__", type(value).__name__)


def parts_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Options):
        return {name: part for name, part in value if name in value.model_fields_set}
    return {str(place): part for place, part in enumerate(value)} if type(value) is tuple else {}


def is_swept(value: Any) -> bool:
    return isinstance(value, Sweep) or any(is_swept(part) for part in parts_of(value).values())


def _traced(value: Any) -> bool:
    if type(value) is tuple:
        return bool(value) and all(_traced(part) for part in value)
    return isinstance(value, float | Options | jax.Array)


def _plain(value: Any) -> Any:
    """Lists and NumPy values as tuples and Python scalars, which hash and pass strict validation."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(_plain(part) for part in value) if type(value) in (list, tuple, range) else value


def as_several(value: Any) -> Any:
    """For an option that lists names, where one may stand alone."""
    return (value,) if isinstance(value, str) else value


def literal_choices(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in literal_choices(part)]


def _explain(owner: type[Options], error: pydantic.ValidationError) -> InputError:
    name = str(error.errors()[0]["loc"][0])
    problems = [problem for problem in error.errors() if problem["loc"][0] == name]
    if problems[0]["type"] == "missing":
        return InputError(f"The option {name!r} is required.")
    given = problems[0]["input"]
    choices = literal_choices(owner.model_fields[name].annotation)
    if choices and isinstance(given, str):
        return unknown(name, given, choices)
    wanted = " or ".join(
        dict.fromkeys(problem["msg"].removeprefix("Input should be ") for problem in problems)
    )
    shown = list(given) if type(given) is tuple else given
    hint = (
        " To try several values, write { sweep = [...] }."
        if type(given) is tuple and "tuple" not in wanted
        else ""
    )
    return InputError(f"{name} cannot be {shown!r:.80}: expected {wanted.replace('tuple', 'list')}.{hint}")
