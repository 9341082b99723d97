"""Carries out an experiment: finds its folder, tunes what is to be tuned, and runs the rest."""

import contextlib
import itertools
import logging
from pathlib import Path

import jax

from jaxcl.errors import InputError
from jaxcl.experiment import Experiment
from jaxcl.results import store
from jaxcl.results.results import Results
from jaxcl.sweeps import folder as folders
from jaxcl.sweeps import tuning
from jaxcl.sweeps.hosts import Hosts
from jaxcl.sweeps.job import Job

log = logging.getLogger("jaxcl")


def conduct(
    experiment: Experiment, out: Path | None, *, progress: bool, or_next: bool = False, debug: bool = False
) -> tuple[Results, Path | None]:
    """The results and their folder. With `or_next`, a taken folder gives way to OUT-2 and so on."""
    hosts, stored, progress = Hosts(), out is not None, progress and not debug
    with contextlib.ExitStack() as stack:
        stack.enter_context(hosts.stopping_together())
        if debug:
            stack.enter_context(jax.disable_jit())
        if hosts.count > 1 and not stored:
            raise InputError("Several hosts need a folder that all of them see. Give one with out=...")
        # Until the winners are known, any candidate stands in for them, so that mistakes show at once.
        job = Job(experiment, tuning.kept(experiment.cells, {}), stored=stored)
        candidates = experiment.trials
        trials = Job(candidates, candidates.tuned_cells, stored=stored) if candidates else None
        folder = out and Path(hosts.from_leader(lambda: str(_claim(out, or_next, job, trials, stack))))
        if trials:
            tried = trials.run(folder and folder / store.TRIALS, hosts, progress=progress)
            cells, accounts = tuning.winners(experiment.cells, trials.cells, tried, experiment.tuning.by)
            for account in accounts if hosts.leads else ():
                if progress or account["at_edge"]:
                    log.warning(tuning.in_words(account))
            job = Job(experiment, cells, stored=stored, tuned=accounts)
        return job.run(folder, hosts, progress=progress), folder


def _claim(out: Path, or_next: bool, job: Job, trials: Job | None, stack: contextlib.ExitStack) -> Path:
    for number in itertools.count(1):
        folder = out if number == 1 else out.with_name(f"{out.name}-{number}")
        try:
            folders.check(folder, job.manifest)
            if trials:
                folders.check(folder / store.TRIALS, trials.manifest)
            break
        except folders.FolderTakenError as error:
            if not or_next:
                raise
            if number == 1:
                log.warning(str(error).partition(" Choose")[0])
    stack.callback(folders.lock(folder).release)
    if trials:
        stack.callback(folders.lock(folder / store.TRIALS).release)
    return folder
