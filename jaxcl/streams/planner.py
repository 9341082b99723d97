"""Plans of one scenario for any seed, shared between the methods that run on it."""

import dataclasses
from collections.abc import Hashable, Iterable

import jax

from jaxcl.errors import located
from jaxcl.streams.material import Catalog
from jaxcl.streams.plan import Plan, make_plan
from jaxcl.streams.scenario import Scenario
from jaxcl.streams.schedule import Pace
from jaxcl.streams.stream import Stream
from jaxcl.streams.support import HeldOut, Support


class PlanCache(dict[Hashable, Plan]):
    """Keeps plans up to a total size. Later ones are made again whenever they are needed."""

    free_bytes = 2**25

    def offer(self, key: Hashable, plan: Plan) -> None:
        # The small Python objects around the tables count too.
        size = 10_000 + sum(table.nbytes for table in jax.tree.leaves(plan.stream))
        if size <= self.free_bytes:
            self[key] = plan
            self.free_bytes -= size


class Planner:
    def __init__(
        self, scenario: Scenario, catalog: Catalog | None, cache: PlanCache, first_visits: int | None = None
    ) -> None:
        self.support, support = None, scenario.support_scenario()
        if support:
            catalog, aside = catalog.split(scenario.support_share) if catalog else (None, None)
            with located("support"):
                self.support = Support(support, aside)
        self.scenario, self.material = scenario, scenario.material(catalog)
        self.tasks = scenario.count_tasks(catalog)
        self.catalog, self.first_visits = catalog, first_visits
        self._cache, self._checked = cache, set[Pace]()

    def plan(self, pace: Pace, joint: bool, seed: int) -> Plan:
        plan = self._cache.get((self, pace, seed))
        if plan is None:
            plan = make_plan(
                self.scenario, self.material, self.tasks, seed, pace._replace(visits=self.first_visits)
            )
            self._cache.offer((self, pace, seed), plan)
        if not joint:
            return plan
        form = dataclasses.replace(plan.stream.form, joint=True, has_boundaries=False)
        return dataclasses.replace(plan, stream=dataclasses.replace(plan.stream, form=form))

    def check(self, pace: Pace, seeds: Iterable[int]) -> None:
        """Finds what only some seeds get wrong, such as a task left without test examples."""
        if pace not in self._checked:
            self._checked.add(pace)
            for seed in seeds:
                self.plan(pace, False, seed)
                if self.support:
                    self.held_out(pace, seed)

    def held_out(self, pace: Pace, seed: int) -> HeldOut:
        assert self.support
        with located("support"):
            return self.support.beside(self.plan(pace, False, seed), seed)

    def episodes(self, pace: Pace, horizon: int, contexts: int | None, seed: int) -> Stream:
        assert self.support
        held = self.held_out(pace, seed)
        with located("support"):
            return self.support.episodes(held, pace, horizon, contexts, seed)
