"""Flax models behind a pure interface."""

from jaxcl.models.cnn import CNN
from jaxcl.models.mlp import MLP
from jaxcl.models.model import Model, UserModel
from jaxcl.models.network import Network
from jaxcl.models.resnet import ResNet18

MODELS: dict[str, type[Model]] = {"mlp": MLP, "cnn": CNN, "resnet18": ResNet18}

__all__ = ["CNN", "MLP", "MODELS", "Model", "Network", "ResNet18", "UserModel"]
