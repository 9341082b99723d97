"""Whether a stream gives what a learner needs."""

from collections.abc import Mapping

from jaxcl.errors import InputError
from jaxcl.learners.learner import Need
from jaxcl.streams.stream import Annotation, Form

# Each includes those after it.
_ANNOTATIONS: dict[Need, Annotation] = {
    "task_at_test": "train_and_test",
    "task_in_training": "train",
    "boundaries": "boundaries",
}


def least_annotation(needs: Mapping[Need, str]) -> Annotation:
    return next((level for need, level in _ANNOTATIONS.items() if need in needs), "none")


def check_needs(needs: Mapping[Need, str], form: Form) -> None:
    if form.bandit and "rewards" not in needs:
        raise InputError(
            'Reward feedback needs a policy. Add "epsilon_greedy" or "policy_gradient" to its kind.'
        )
    for need, part in needs.items():
        if fix := _unmet(need, form):
            raise InputError(f"{part} needs {fix}")


def _unmet(need: Need, form: Form) -> str | None:
    if need == "boundaries" and form.joint:
        return "task boundaries, and joint training has none. Remove one of the two."
    if need == "boundaries" and not form.has_boundaries:
        return 'task boundaries. Set annotation = "boundaries" or "train" on the scenario, or add a detector.'
    if need == "task_in_training" and form.problem.tasks is None:
        return 'task labels in training. Set annotation = "train" on the scenario.'
    if need == "task_at_test" and form.annotation != "train_and_test":
        return 'task labels at test. Set annotation = "train_and_test" on the scenario.'
    if need == "classes" and form.problem.regression:
        return "classes, and this scenario is a regression. Choose another."
    if need == "rewards" and not form.bandit:
        return 'rewards. Set feedback = "reward" on the scenario.'
    return None
