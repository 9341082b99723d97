"""Flax models behind a pure interface."""

from jaxcl.models.cnn import CNN
from jaxcl.models.mlp import MLP
from jaxcl.models.network import Model, Network, UserModel

MODELS: dict[str, type[Model]] = {"mlp": MLP, "cnn": CNN}

__all__ = ["CNN", "MLP", "MODELS", "Model", "Network", "UserModel"]
