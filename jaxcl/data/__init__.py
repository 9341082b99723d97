"""Reads every kind of source into one checked `Dataset`."""

from jaxcl.data.built_in import BUILT_IN
from jaxcl.data.dataset import Column, Dataset
from jaxcl.data.settings import Data
from jaxcl.data.sources import is_named

__all__ = ["BUILT_IN", "Column", "Data", "Dataset", "is_named"]
