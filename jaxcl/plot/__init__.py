"""Figures of results. Each function draws on `ax`, or on new axes, and returns them.

Further keywords choose runs, as in `Results.select`. Bands and bars are 95% intervals over seeds.
"""

from jaxcl.plot.contexts import drifts, examples, matrix
from jaxcl.plot.means import cost, ranking, response
from jaxcl.plot.style import save
from jaxcl.plot.through_time import accuracy, cumulative, online, stability_gap

__all__ = [
    "accuracy",
    "cost",
    "cumulative",
    "drifts",
    "examples",
    "matrix",
    "online",
    "ranking",
    "response",
    "save",
    "stability_gap",
]
