from .api import describe, run
from .batch import Batch, Inputs, Problem
from .data import Data
from .engine.evaluation import Evaluation
from .errors import InputError
from .learners.anchor import Anchor
from .learners.baselines import Finetune, Joint
from .learners.ewc import EWC
from .learners.fisher import diagonal_fisher
from .learners.learner import Arrival, Learner, Past, World
from .learners.memory import ClassBalanced, Memory, Reservoir
from .learners.method import Method
from .learners.multi_head import MultiHead
from .learners.replay import Replay
from .learners.strategy import Changed, Strategy, View
from .learners.train import Train
from .models import CNN, MLP, Model
from .options import Sweep
from .results.results import Results
from .results.store import load
from .streams.drifts.criterion import CriterionDrift
from .streams.drifts.domain import Contrast, Domains, GivenTasks, NewInstances, Noise, Permuted, Rotated
from .streams.drifts.generators import SEA, Hyperplane, RegressionTeacher
from .streams.drifts.real import Background, Merged, Refined, Relabelled
from .streams.drifts.recorded import Recorded
from .streams.drifts.virtual import ClassIncremental, ClassPrior
from .streams.intensities import Abrupt, Continuous, Gradual
from .streams.patterns import Cyclic, Markov, Once, OpenEnded, Sequence
from .streams.scenario import Scenario

__all__ = [
    "CNN",
    "EWC",
    "MLP",
    "SEA",
    "Abrupt",
    "Anchor",
    "Arrival",
    "Background",
    "Batch",
    "Changed",
    "ClassBalanced",
    "ClassIncremental",
    "ClassPrior",
    "Continuous",
    "Contrast",
    "CriterionDrift",
    "Cyclic",
    "Data",
    "Domains",
    "Evaluation",
    "Finetune",
    "GivenTasks",
    "Gradual",
    "Hyperplane",
    "InputError",
    "Inputs",
    "Joint",
    "Learner",
    "Markov",
    "Memory",
    "Merged",
    "Method",
    "Model",
    "MultiHead",
    "NewInstances",
    "Noise",
    "Once",
    "OpenEnded",
    "Past",
    "Permuted",
    "Problem",
    "Recorded",
    "Refined",
    "RegressionTeacher",
    "Relabelled",
    "Replay",
    "Reservoir",
    "Results",
    "Rotated",
    "Scenario",
    "Sequence",
    "Strategy",
    "Sweep",
    "Train",
    "View",
    "World",
    "describe",
    "diagonal_fisher",
    "load",
    "run",
]
