"""The built-in methods: short recipes over the parts in `jaxcl.learners`."""

from jaxcl.learners.baselines import Finetune, Joint
from jaxcl.learners.method import Part
from jaxcl.methods.continual_backprop import ContinualBackprop
from jaxcl.methods.continual_maml import ContinualMAML
from jaxcl.methods.der import DER, DERPP
from jaxcl.methods.ewc import EWC
from jaxcl.methods.gdumb import GDumb
from jaxcl.methods.gem import AGEM, GEM
from jaxcl.methods.generative_replay import GenerativeReplay
from jaxcl.methods.icarl import ICaRL
from jaxcl.methods.lwf import LwF
from jaxcl.methods.multi_head import MultiHead, XdG
from jaxcl.methods.packnet import PackNet
from jaxcl.methods.policies import EpsilonGreedy, PolicyGradient
from jaxcl.methods.prototypes import NearestMean, StreamingLDA
from jaxcl.methods.regularisers import L2, MAS, SI
from jaxcl.methods.replay import ERACE, MIR, Replay
from jaxcl.methods.separate import SeparateNetworks
from jaxcl.methods.shrink_perturb import ShrinkPerturb

METHODS: dict[str, type[Part]] = {
    "finetune": Finetune,
    "joint": Joint,
    "replay": Replay,
    "der": DER,
    "der_pp": DERPP,
    "er_ace": ERACE,
    "mir": MIR,
    "agem": AGEM,
    "gem": GEM,
    "gdumb": GDumb,
    "icarl": ICaRL,
    "generative_replay": GenerativeReplay,
    "ewc": EWC,
    "si": SI,
    "mas": MAS,
    "l2": L2,
    "lwf": LwF,
    "multi_head": MultiHead,
    "xdg": XdG,
    "packnet": PackNet,
    "separate_networks": SeparateNetworks,
    "nearest_mean": NearestMean,
    "streaming_lda": StreamingLDA,
    "shrink_perturb": ShrinkPerturb,
    "continual_backprop": ContinualBackprop,
    "continual_maml": ContinualMAML,
    "epsilon_greedy": EpsilonGreedy,
    "policy_gradient": PolicyGradient,
}
