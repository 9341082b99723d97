"""How sharply one context gives way to the next (section 5.3 of the paper)."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from jaxcl.options import Options


class Intensity(Options):
    pass


class Abrupt(Intensity):
    """One context ends and the next begins."""


class Gradual(Intensity):
    """Two contexts are mixed over a window around each switch. Rows only change places: none is lost."""

    window: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The window's length as a share of the shorter of the two visits."""
    mix: Literal["ramp", "blurry"] = "ramp"
    """The new context's share rises linearly through the window, or is one half throughout."""

    def reorder(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For visits of so many rows, the row of the abrupt stream that each row shows.

        Rows in a window get random times in it. Each side's times are sorted, so it keeps its order.
        """
        half = (self.window * np.minimum(rows[:-1], rows[1:]) / 2).astype(np.int64)
        switch = np.cumsum(rows)[:-1]
        side = np.repeat(np.arange(2 * len(half)), np.repeat(half, 2))
        chance = rng.random(len(side))
        chance = chance[np.lexsort((chance, side))]
        if self.mix == "ramp":
            chance = np.where(side % 2, np.sqrt(chance), 1 - np.sqrt(1 - chance))
        start, width = (switch - half)[side // 2], 2 * half[side // 2]
        place = start + np.arange(len(side)) - (np.cumsum(2 * half) - 2 * half)[side // 2]
        times = np.arange(rows.sum(), dtype=np.float64)
        times[place] = start + width * chance
        return np.argsort(times, kind="stable")


class Continuous(Intensity):
    """Angles, noise, contrast, priors, teachers and criteria move at every step; all else still jumps."""


INTENSITIES: dict[str, type[Intensity]] = {"abrupt": Abrupt, "gradual": Gradual, "continuous": Continuous}
