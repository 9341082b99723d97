"""A scenario in the paper's terms: which drifts, in what pattern, how sharply, with what annotation."""

from typing import Annotated, Any, Literal

from pydantic import Field, InstanceOf, PositiveInt

from jaxcl.errors import InputError
from jaxcl.options import Options, Sweep, parts_of
from jaxcl.streams.drifts import Drift
from jaxcl.streams.intensities import Abrupt, Intensity
from jaxcl.streams.material import Catalog, Material
from jaxcl.streams.patterns import Once, Pattern
from jaxcl.streams.stream import Annotation

DEFAULT_TASKS = 5
MAX_TASKS = 100_000
SUPPORT_OPTIONS = ("tasks", "pattern", "intensity", "steps")


class Scenario(Options):
    """`Scenario(ClassIncremental(), Rotated(), tasks=5, pattern=Cyclic(), intensity=Gradual())`"""

    drifts: tuple[Any, ...]
    tasks: Annotated[int, Field(gt=0, le=MAX_TASKS)] | None = None
    """The number of contexts; by default what the other options imply, or else 5."""
    pattern: InstanceOf[Pattern] = Once()
    """The order of the contexts."""
    intensity: InstanceOf[Intensity] = Abrupt()
    """How sharply they change."""
    annotation: Annotation = "train"
    """Task labels in training and at test, in training only, boundary signals only, or nothing."""
    test_outputs: Literal["all", "seen", "task"] = "all"
    """The outputs that a prediction chooses from."""
    steps: PositiveInt | None = None
    """Updates in each visit, in place of the epochs or steps under train."""
    feedback: Literal["labels", "reward"] = "labels"
    """With reward the stream is a contextual bandit: the learner acts, and sees only its reward."""
    support: Annotated[int, Field(gt=0, le=MAX_TASKS)] | InstanceOf[Options] | None = None
    """Contexts that are set aside for meta-training: how many of the same kinds, or a scenario."""
    support_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The share of the training examples that only those contexts draw."""

    def __init__(self, /, *drifts: Drift | Sweep, **options: Any) -> None:
        super().__init__(**{"drifts": drifts} | options)

    def check(self) -> None:
        if not self.drifts or not all(isinstance(drift, Drift) for drift in self.drifts):
            raise InputError("A scenario is made of one or more drifts, such as jaxcl.ClassIncremental().")
        if len({type(drift) for drift in self.drifts}) < len(self.drifts):
            raise InputError("A scenario lists one kind of drift twice. Remove the repeat.")
        if self.test_outputs == "task" and self.annotation != "train_and_test":
            raise InputError(
                'test_outputs = "task" needs task labels at test. Set annotation = "train_and_test".'
            )

        if self.feedback == "reward" and self.test_outputs != "all":
            raise InputError(
                "Under reward feedback a learner chooses among the valid actions. Remove test_outputs."
            )
        if self.support is None and "support_share" in self.model_fields_set:
            raise InputError("support_share belongs to support contexts. Set support, or remove it.")
        if isinstance(self.support, Options):
            if not isinstance(self.support, Scenario):
                raise InputError(
                    "support is a number of contexts, or a scenario such as jaxcl.Scenario(...)."
                )
            for name in sorted(self.support.model_fields_set - {"drifts", *SUPPORT_OPTIONS}):
                raise InputError(
                    f"{name} belongs to the scenario itself, and its support follows it. Move it."
                )

    def support_scenario(self) -> "Scenario | None":
        """What the support does not set is as in this scenario."""
        if self.support is None:
            return None
        own = {"tasks": self.support}
        if isinstance(self.support, Scenario):
            own = {name: getattr(self.support, name) for name in {"tasks", *self.support.model_fields_set}}
        steps = {"steps": None} if getattr(own.get("pattern"), "random", False) else {}
        return self.model_copy(update={"support": None} | steps | own)

    def recorded(self) -> dict[str, Any]:
        """An option that the support leaves out is inherited, and so differs from its default."""
        if isinstance(self.support, Scenario):
            return dict(self) | {"support": parts_of(self.support)}
        return dict(self)

    def count_tasks(self, catalog: Catalog | None) -> int:
        implied = [self.pattern.own_tasks(), *(drift.implied_tasks(catalog) for drift in self.drifts)]
        tasks = self.tasks or max(filter(None, implied), default=DEFAULT_TASKS)
        if tasks > MAX_TASKS:
            raise InputError(f"The scenario has {tasks:,} tasks, past the limit of {MAX_TASKS:,}.")
        return tasks

    def material(self, catalog: Catalog | None) -> Material:
        tasks = self.count_tasks(catalog)
        asked = {
            type(drift).__name__: own for drift in self.drifts if (own := drift.material(catalog, tasks))
        }
        if len(asked) > 1:
            raise InputError(f"{' and '.join(asked)} each decide where the examples come from. Keep one.")
        if asked:
            return asked.popitem()[1]
        if catalog is None:
            raise InputError('This scenario needs data. Name some, such as source = "mnist" under [data].')
        return catalog.grouped(None)
