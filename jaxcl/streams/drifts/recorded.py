"""A stream that plays the data's rows in their own order."""

from typing import Annotated

import numpy as np
from pydantic import Field

from jaxcl.errors import InputError
from jaxcl.streams.drifts.base import Draft, Drift, Stages
from jaxcl.streams.material import Catalog, Material


class Recorded(Drift):
    """Every row in the data's order, cut into `tasks` equal windows or where the task column changes."""

    test_block: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share at the end of each window that is held out for the matrix."""

    def check(self) -> None:
        if self.stages is not None:
            raise InputError("recorded has no stages. Set tasks to the number of windows.")

    def material(self, catalog: Catalog | None, tasks: int | None) -> Material | None:
        if catalog is None:
            raise InputError(
                "recorded plays the rows of [data]. Name some data, and list no generator with it."
            )
        edges = self._edges(catalog, tasks)
        return catalog.windows(
            edges, self.test_block, catalog.dataset.task is not None and edges == self._edges(catalog, None)
        )

    def own_stages(self, catalog: Catalog | None) -> int | None:
        return len(self._edges(catalog, None)) - 1 if catalog else None

    def apply(self, draft: Draft, stages: Stages, rng: np.random.Generator) -> None:
        """The windows are the material."""

    def _edges(self, catalog: Catalog, tasks: int | None) -> tuple[int, ...]:
        rows, column = catalog.recorded_rows(), catalog.dataset.task
        if column is not None:
            own = (0, *(np.flatnonzero(np.diff(column.codes[:rows])) + 1).tolist(), rows)
            if tasks in (None, len(own) - 1):
                return own
        if (windows := tasks or 1) > rows:
            raise InputError(f"There are more tasks ({tasks}) than rows ({rows}). Lower tasks.")
        size, larger = divmod(rows, windows)
        return tuple(window * size + min(window, larger) for window in range(windows + 1))
