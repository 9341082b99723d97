"""The smallest set of kinds that explains the change between two sides of a drift (section 3.2)."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit

from jaxcl.analysis.two_sample import Evidence, Sides

VIRTUAL, DOMAIN, REAL = KINDS = ("virtual_concept", "domain", "real_concept")
# The least size at which a kind is named beside another.
LEAST_BESIDE = {VIRTUAL: 0.05, DOMAIN: 0.1, REAL: 0.08}
# Each side's rule is also just the better one on its own inputs, the more so the less they overlap.
HOME_ADVANTAGE = 0.15
LEAST_OVERLAP = 0.25
# A label is known to a side with so many rows, or with a tenth of that side's if it is short.
KNOWN_ROWS = 20
FAINT = 1.5


class Verdict(NamedTuple):
    sizes: dict[str, float]
    """Of the kinds that are named. With none, the classifiers do not confirm the drift."""
    overlap: float
    cannot_tell: list[str]


def classify(sides: Sides) -> Verdict:
    counts = sides.counts(sides.y)
    known = counts >= np.minimum(KNOWN_ROWS, counts.sum(1, keepdims=True) / 10)
    shared, prior = known.all(0), sides.shift(sides.y)
    logits = sides.side_logits(np.zeros_like(sides.y), sides.plain)
    inputs, within = sides.separation(logits, sides.plain), _within(sides, sides.y, shared)
    overlap, unknown = 1 - inputs.size, list[str]()

    if not (inputs.sure or inputs.score > max(FAINT, 0.6 * within.score, 0.6 * prior.score)):
        renamed = (known.any(0) & ~counts.all(0)).any()
        sizes = _with_the_same_inputs(sides, prior, relabelled=within.sure or renamed, shared=shared)
    elif prior.sure and not _counts(DOMAIN, within):
        sizes = {VIRTUAL: prior.size}
    else:
        sizes = {VIRTUAL: prior.size} if _counts(VIRTUAL, prior) else {}
        sizes[DOMAIN] = within.size if sizes or within.sure else inputs.size
        if overlap >= LEAST_OVERLAP and within.sure:
            sizes = _with_a_conflict(sides, logits, shared, prior, overlap) or sizes
    if not shared.any() and VIRTUAL in sizes:
        unknown.append(DOMAIN)
    if overlap < LEAST_OVERLAP and (DOMAIN in sizes or not shared.any()):
        unknown.append(REAL)
    return Verdict({kind: float(sizes[kind]) for kind in KINDS if kind in sizes}, float(overlap), unknown)


def _counts(kind: str, evidence: Evidence) -> bool:
    return evidence.sure and evidence.size >= LEAST_BESIDE[kind]


def _within(sides: Sides, groups: np.ndarray, shared: np.ndarray) -> Evidence:
    """The change of P(x | group), over the groups that both sides have."""
    if not (share := sides.shares(groups).min(0) * shared).any():
        return Evidence(0, 0)
    weight = sides.balanced(groups, share)
    return sides.separation(sides.side_logits(groups, weight), weight)


def _guesses(sides: Sides, shared: np.ndarray, *, after: bool) -> np.ndarray:
    """By one side's rule among the shared labels, whatever their frequencies."""
    guesses = sides.label_guesses(sides.balanced(sides.y, shared) * (sides.after == after))
    return np.where(shared[sides.y], guesses, sides.y)


def _with_the_same_inputs(
    sides: Sides, prior: Evidence, *, relabelled: bool, shared: np.ndarray
) -> dict[str, float]:
    if prior.sure and not relabelled and shared.any():
        # A new prior moves the old rule's guesses as far as that rule is right. New labels do not.
        guesses, confusion = _guesses(sides, shared, after=False), np.zeros((sides.labels,) * 2)
        np.add.at(confusion, (sides.y[~sides.after], guesses[~sides.after]), 1)
        confusion /= np.maximum(confusion.sum(1, keepdims=True), 1)
        expected = np.diff(sides.shares(sides.y), axis=0)[0] @ confusion
        moved = np.diff(sides.shares(guesses), axis=0)[0]
        if np.abs(expected).sum() / 2 < 0.2 * prior.size or moved @ expected > expected @ expected / 2:
            return {VIRTUAL: prior.size}
    joint = sides.separation(sides.side_logits(sides.y, sides.plain), sides.plain)
    confirmed = relabelled or max(joint.score, prior.score) > FAINT
    return {REAL: max(joint.size, prior.size)} if confirmed else {}


def _with_a_conflict(
    sides: Sides, logits: np.ndarray, shared: np.ndarray, prior: Evidence, overlap: float
) -> dict[str, float] | None:
    """If the sides' rules disagree where the inputs overlap, the kinds with that relabelling taken out."""
    margins = logits * np.where(sides.after, 1, -1)
    calibration = minimize_scalar(lambda by: sides.plain @ np.logaddexp(0, -by * margins), bounds=(0, 4)).x
    # Weighing a row by the other side's chance gives both sides the same inputs.
    weight = sides.plain * expit(-calibration * margins) * shared[sides.y]
    old, new = (_guesses(sides, shared, after=each) for each in (False, True))
    own_is_better = ((new == sides.y).astype(int) - (old == sides.y)) * np.where(sides.after, 1, -1)
    conflict = sides.mean(own_is_better, weight)
    if not _counts(REAL, conflict._replace(size=conflict.size - HOME_ADVANTAGE * (1 - overlap))):
        return None
    found = {VIRTUAL: sides.shift(old), DOMAIN: _within(sides, old, shared)}
    if _counts(DOMAIN, found[DOMAIN]):
        # New inputs mislead the old rule too.
        found[VIRTUAL] = min(found[VIRTUAL], prior)
    return {kind: each.size for kind, each in found.items() if _counts(kind, each)} | {REAL: conflict.size}
