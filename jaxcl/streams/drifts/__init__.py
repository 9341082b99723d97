"""The kinds of drift (section 3.2 of the paper), each a recipe that fills in tables of contexts."""

from jaxcl.streams.drifts.base import Drift
from jaxcl.streams.drifts.criterion import CriterionDrift
from jaxcl.streams.drifts.domain import Contrast, Domains, GivenTasks, NewInstances, Noise, Permuted, Rotated
from jaxcl.streams.drifts.generators import SEA, Hyperplane, RegressionTeacher
from jaxcl.streams.drifts.real import Background, Merged, Refined, Relabelled
from jaxcl.streams.drifts.recorded import Recorded
from jaxcl.streams.drifts.virtual import ClassIncremental, ClassPrior

DRIFTS: dict[str, type[Drift]] = {
    "class_incremental": ClassIncremental,
    "class_prior": ClassPrior,
    "permuted": Permuted,
    "rotated": Rotated,
    "noise": Noise,
    "contrast": Contrast,
    "new_instances": NewInstances,
    "domains": Domains,
    "given_tasks": GivenTasks,
    "relabelled": Relabelled,
    "merged": Merged,
    "refined": Refined,
    "background": Background,
    "criterion": CriterionDrift,
    "recorded": Recorded,
    "sea": SEA,
    "hyperplane": Hyperplane,
    "regression_teacher": RegressionTeacher,
}
