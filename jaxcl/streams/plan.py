"""One seed's stream, worked out on the host from a scenario."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxcl.batch import Problem
from jaxcl.errors import InputError
from jaxcl.randomness import host_generator, root_key
from jaxcl.streams.contexts import Contexts
from jaxcl.streams.drifts import ClassIncremental
from jaxcl.streams.drifts.base import Draft
from jaxcl.streams.intensities import Continuous, Gradual
from jaxcl.streams.material import Cut, Material
from jaxcl.streams.patterns import OpenEnded
from jaxcl.streams.scenario import Scenario
from jaxcl.streams.schedule import Pace, make_schedule
from jaxcl.streams.stream import Form, Stream

MAX_TABLE_ENTRIES = 50_000_000


@dataclass(frozen=True)
class Plan:
    scenario: Scenario
    draft: Draft
    cut: Cut
    selection: np.ndarray
    """[context]: contexts with the same number draw the same examples."""
    stream: Stream

    @property
    def steps(self) -> int:
        return int(self.stream.schedule.visits.stop[-1])

    @property
    def truth_changes(self) -> bool:
        """Whether contexts disagree on the label of an input."""
        return _varies(self.draft.labels, self.draft.changes.teacher)

    def classes_by_context(self) -> list[np.ndarray]:
        """Each context's classes as places in the data's, in the scenario's own order."""
        order = np.arange(len(self.draft.material.classes or ()))
        order = order if self.draft.class_order is None else self.draft.class_order
        return [order[present[order]] for present in self.cut.present]

    def path(self) -> np.ndarray:
        """For each visit, the first context with the same examples, labels and changes as its own."""
        tables = jax.tree.leaves(
            (self.selection, self.cut.train.group_start, self.draft.labels, self.draft.changes)
        )
        first: dict[bytes, int] = {}
        contents = (b"".join(table[at].tobytes() for table in tables) for at in range(len(self.selection)))
        alike = np.array([first.setdefault(content, at) for at, content in enumerate(contents)])
        return alike[self.stream.schedule.visits.context]

    def drift_onsets(self) -> np.ndarray | None:
        """The updates done before each drift's first row. None where drifts are unknown or never pause."""
        form, schedule = self.stream.form, self.stream.schedule
        if form.origin == "recorded" or form.continuous:
            return None
        starts, rows = schedule.visits.start[1:][np.diff(self.path()) != 0], form.problem.batch_size
        if schedule.blend is None:
            return starts
        return np.searchsorted(np.maximum.accumulate(schedule.blend), starts * rows) // rows


def make_plan(scenario: Scenario, material: Material, tasks: int, seed: int, pace: Pace) -> Plan:
    draft = _draft(scenario, material, tasks, seed)
    stages = np.stack([np.zeros(tasks), *draft.selectors])
    selection = np.unique(stages, axis=1, return_inverse=True)[1].ravel()
    cut = material.cut(draft.member, draft.prior, selection, host_generator(seed, "examples"))
    _check_pools(cut)

    outputs = present_labels(draft, cut) | (not material.announces_labels)
    contexts = Contexts(cut.train, cut.test, draft.labels.astype(np.int32), outputs, draft.changes)
    schedule = make_schedule(scenario, contexts, material.origin, pace, blend_of(scenario, draft), seed)

    annotation = scenario.annotation
    # Whether labels overlap sets the model's size, so it must not turn on the seed.
    chance_overlap = draft.relabelled or any(
        isinstance(d, ClassIncremental) and d.returning for d in scenario.drifts
    )
    problem = Problem(
        material.input_shape,
        outputs.shape[1],
        regression=draft.names is None,
        batch_size=pace.batch_size,
        tasks=tasks if annotation in ("train", "train_and_test") else None,
        tasks_share_labels=chance_overlap or bool(outputs.sum(0).max() > 1),
    )
    if problem.regression and scenario.test_outputs != "all":
        raise InputError("test_outputs chooses among labels, which regression has none of. Remove it.")
    if problem.regression and draft.bandit:
        raise InputError(
            'feedback = "reward" needs classes as its actions, and this is a regression. Remove it.'
        )
    form = Form(
        problem,
        material.origin,
        annotation,
        scenario.test_outputs,
        has_boundaries=annotation != "none" or _varies(*draft.changes.criterion or ()),
        continuous=isinstance(scenario.intensity, Continuous),
        joint=False,
        bandit=draft.bandit,
        input_range=getattr(material, "input_range", None),
    )
    stream = Stream(form, root_key(seed), contexts, schedule, np.float32(draft.label_noise))
    return Plan(scenario, draft, cut, selection, stream)


def present_labels(draft: Draft, cut: Cut) -> np.ndarray:
    """[context, label]: which labels occur."""
    present = np.zeros((len(draft.labels), len(draft.names or [0])), bool)
    present[cut.present.nonzero()[0], draft.labels[cut.present]] = True
    return present


def _varies(*tables: np.ndarray | None) -> bool:
    """Whether any table differs between contexts."""
    return any(table is not None and (table != table[0]).any() for table in tables)


def _draft(scenario: Scenario, material: Material, tasks: int, seed: int) -> Draft:
    classes = len(material.classes or [0])
    if tasks * max(material.groups, classes) > MAX_TABLE_ENTRIES:
        raise InputError(
            f"tasks × classes × domains is past the limit of {MAX_TABLE_ENTRIES:,}. Lower tasks."
        )
    labels = np.tile(np.arange(classes), (tasks, 1))
    draft = Draft(material, np.ones((tasks, material.groups), bool), labels, material.classes)
    draft.bandit = scenario.feedback == "reward"
    for drift in scenario.drifts:
        try:
            drift.apply(draft, drift.stages_over(tasks), host_generator(seed, type(drift).__name__))
        except InputError as error:
            if scenario.tasks or not isinstance(scenario.pattern, OpenEnded):
                raise
            raise InputError(
                f"This open-ended stream may need {tasks} tasks; a higher stay needs fewer. {error}"
            ) from None
    if draft.changes.criterion and draft.changes.criterion.scale.shape[1] != len(draft.names or [0]):
        raise InputError(
            "A drift listed after criterion changes the labels that it weighs. List criterion last."
        )
    return draft


def _check_pools(cut: Cut) -> None:
    for task in np.flatnonzero(cut.train.sizes == 0):
        raise InputError(f"Task {task} has no training example. Use fewer tasks or more data.")
    if cut.test.sizes.any():
        for task in np.flatnonzero(cut.test.sizes == 0):
            raise InputError(f"Task {task} has no test example. Use fewer tasks or a larger test set.")


def blend_of(scenario: Scenario, draft: Draft) -> Gradual | None:
    """How neighbouring visits' rows are mixed. A prior that moves at every step is such a mix."""
    intensity = scenario.intensity
    if isinstance(intensity, Gradual):
        if draft.material.origin == "recorded":
            raise InputError("A recorded stream keeps its order, so it cannot be gradual. Remove intensity.")
        return intensity
    if isinstance(intensity, Continuous):
        if _varies(draft.prior):
            if _varies(draft.member, draft.labels, draft.changes.permutation):
                raise InputError(
                    "A moving prior mixes neighbouring tasks, whose classes, labels or permutations then "
                    'could not jump. Use intensity = "gradual" with window = 1.0 to mix everything.'
                )
            return Gradual(window=1.0)
        if not _varies(*jax.tree.leaves(draft.changes._replace(permutation=None))):
            raise InputError(
                "No drift here has a value that moves from task to task. Use 2 or more tasks and a kind "
                'such as rotated, or intensity = "gradual".'
            )
    return None
