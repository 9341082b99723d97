"""Finds all drifts: cuts the series until no part holds one, then joins the cuts that are one drift."""

import itertools
from collections.abc import Callable

import numpy as np

from jaxcl.analysis.ramps import Ramp, advantage_of_two, fit
from jaxcl.analysis.scan import BLOCKS, scan
from jaxcl.analysis.series import Series

# A stretch's part of the false-alarm rate is its share of the stream. This splits that part between a look
# at the whole, at its quarters and at their quarters, where visits shorter than a block can show.
SHARES = (0.6, 0.2, 0.2)
FINEST_BLOCK_ROWS = 12
# Two cuts stay apart if one ramp fits with less than this chance, or so much worse than two.
MISFIT, TWO_DRIFTS_EVIDENCE = 0.01, 12
# A cut may have been made for a change that a neighbour has since taken over.
CONFIRMED = 0.05
SAME_DIRECTION = 0.9
MOST_ROUNDS = 4


def find_ramps(series: Series, false_alarm_rate: float, advance: Callable[[float], None]) -> list[Ramp]:
    waiting, cuts = [(0, series.length)], []
    while waiting:
        first, stop = waiting.pop()
        cuts += (found := _some_cuts(series, first, stop, false_alarm_rate))
        waiting += itertools.pairwise([first, *found, stop]) if found else []
        advance(0 if found else (stop - first) / series.length)
    ramps, apart = [Ramp(cut, cut) for cut in sorted(cuts)], set[tuple[Ramp, Ramp]]()
    for _ in range(MOST_ROUNDS):
        for at, ramp in enumerate(ramps):
            ramps[at] = fit(series, *_room(series, ramps, at, at), ramp.middle)[1]
        if not _join(series, ramps, apart):
            break
    # One at a time, since of two cuts for one drift each hides it from the other.
    for at in reversed(range(len(ramps))):
        if scan(series, *_room(series, ramps, at, at)).chance > CONFIRMED:
            del ramps[at]
    return ramps


def _some_cuts(series: Series, first: int, stop: int, rate: float, depth: int = 0) -> list[int]:
    finding = scan(series, first, stop)
    if finding.chance < rate * SHARES[depth] * (stop - first) / series.length:
        return finding.cuts
    finer = (stop - first) / 4 / BLOCKS
    if depth + 1 == len(SHARES) or finer < series.shortest or series.rows(finer) < FINEST_BLOCK_ROWS:
        return []
    quarters = itertools.pairwise(np.linspace(first, stop, 5).astype(int).tolist())
    return [cut for quarter in quarters for cut in _some_cuts(series, *quarter, rate, depth + 1)]


def _room(series: Series, ramps: list[Ramp], first: int, last: int) -> tuple[int, int]:
    """From the end of the drift before some drifts to the start of that after them."""
    start = ramps[first - 1].last if first else 0
    return start, ramps[last + 1].first if last + 1 < len(ramps) else series.length


def _join(series: Series, ramps: list[Ramp], apart: set[tuple[Ramp, Ramp]]) -> bool:
    """Joins neighbours in place, the nearest first, and tells whether there were any."""
    count = len(ramps)
    while open_pairs := [at for at, pair in enumerate(itertools.pairwise(ramps)) if pair not in apart]:
        at = min(open_pairs, key=lambda at: ramps[at + 1].first - ramps[at].last)
        room, (left, right) = _room(series, ramps, at, at + 1), ramps[at : at + 2]
        if _are_one(series, room, left, right):
            ramps[at : at + 2] = [fit(series, *room, _stronger(series, room, left, right))[1]]
        else:
            apart.add((left, right))
    return len(ramps) < count


def _stronger(series: Series, room: tuple[int, int], *ramps: Ramp) -> int:
    def gain(cut: int) -> float:
        jump = series.mean(cut, room[1]) - series.mean(room[0], cut)
        return jump @ jump * (cut - room[0]) * (room[1] - cut)

    return max((int(each.middle) for each in ramps), key=gain)


def _are_one(series: Series, room: tuple[int, int], left: Ramp, right: Ramp) -> bool:
    are_jumps = left.first == left.last and right.first == right.last
    if are_jumps and right.first - left.last <= 2 * series.shortest:
        return True
    # A pause on the way from one context to another, as in a half-and-half mix, or a ramp that is curved.
    before, between, after = (room[0], left.first), (left.last, right.first), (right.last, room[1])
    one, other = np.diff([series.mean(*each) for each in (before, between, after)], axis=0)
    is_brief = 3 * np.ptp(between) < max(np.ptp(before), np.ptp(after))
    if is_brief and one @ other > SAME_DIRECTION * np.linalg.norm(one) * np.linalg.norm(other):
        return True
    # Looking closely keeps a short visit from being lost among long ones.
    margin = max(2 * (right.last - left.first), 16 * series.shortest)
    near = max(room[0], left.first - margin), min(room[1], right.last + margin)
    if advantage_of_two(series, *near, left, right) > TWO_DRIFTS_EVIDENCE:
        return False
    ramp, _ = fit(series, *near, _stronger(series, near, left, right))
    return scan(series, *near, ramp.share).chance > MISFIT
