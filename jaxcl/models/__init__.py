"""Flax models behind a pure interface."""

from jaxcl.models.mlp import MLP
from jaxcl.models.network import Model, Network, UserModel

MODELS = {"mlp": MLP}

__all__ = ["MLP", "MODELS", "Model", "Network", "UserModel"]
