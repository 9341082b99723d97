"""Seeded streams whose drifts are known, on which `jaxcl analyze` is scored."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, signal

import jaxcl

VIRTUAL, DOMAIN, REAL = "virtual_concept", "domain", "real_concept"
MIXTURES = ((VIRTUAL, DOMAIN), (VIRTUAL, REAL), (DOMAIN, REAL))
RECIPES = ((VIRTUAL,), (DOMAIN,), (REAL,)) * 2 + MIXTURES

Arrays = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Context:
    prior: np.ndarray
    labels: np.ndarray
    """The label of each class."""
    dials: np.ndarray
    """What is done to the inputs; its meaning is the world's."""


@dataclass(frozen=True)
class Stream:
    x: np.ndarray
    y: np.ndarray
    drifts: list[dict]


class Table:
    """Each class is a mix of two Gaussians. Further columns carry no label, and domain drift shifts or
    stretches those, which leaves P(y|x) exactly as it was. The columns are then mixed linearly."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.classes = rng, rng.integers(2, 7)
        self.telling, self.idle = rng.integers(3, 12), rng.integers(2, 12)
        self.centres = rng.standard_normal((self.classes, 2, self.telling)) * 4 / self.telling**0.5
        width = self.telling + self.idle
        self.mixing = np.eye(width) + rng.standard_normal((width, width)) * 0.5 / width**0.5
        self.still = np.zeros((2, self.idle))

    def moved(self, dials: np.ndarray, *, mildly: bool) -> np.ndarray:
        rng, dials = self.rng, dials.copy()
        if rng.random() < 0.7:
            direction = rng.standard_normal(self.idle)
            dials[0] += (
                direction
                / np.linalg.norm(direction)
                * np.exp(dials[1])
                * rng.uniform(0.6, 1.5 if mildly else 3)
            )
        else:
            dials[1, :2] += np.where(dials[1, :2] > 0, -1, 1) * rng.uniform(0.4, 0.8)
        return dials

    def draw(self, classes: np.ndarray, dials: np.ndarray, memory: float = 0) -> np.ndarray:
        shocks = self.rng.standard_normal((len(classes) + 1000, len(self.mixing)))
        x = signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], shocks, axis=0)[1000:]
        x[:, : self.telling] += self.centres[classes, self.rng.integers(2, size=len(classes))]
        x[:, self.telling :] = x[:, self.telling :] * np.exp(dials[1]) + dials[0]
        return (x @ self.mixing).astype(np.float32)


class Digits:
    """Images drawn with replacement. Domain drift turns them, dims them or permutes their pixels."""

    classes, still = 10, np.array([0, 1.0, 0])

    def __init__(self, rng: np.random.Generator, images: Arrays) -> None:
        self.rng, self.x = rng, images[0]
        self.by_class = [np.flatnonzero(images[1] == each) for each in range(self.classes)]

    def moved(self, dials: np.ndarray, *, mildly: bool) -> np.ndarray:
        rng, (angle, brightness, shuffle) = self.rng, dials
        match "turn" if mildly else rng.choice(["turn", "turn", "dim", "permute"]):
            case "turn":
                angle += rng.choice([-1, 1]) * (rng.uniform(6, 12) if mildly else rng.uniform(10, 40))
            case "dim":
                brightness = rng.uniform(0.5, 0.8) if brightness == 1 else 1
            case _:
                shuffle = rng.integers(1, 10**6)
        return np.array([angle, brightness, shuffle])

    def draw(self, classes: np.ndarray, dials: np.ndarray, memory: float = 0) -> np.ndarray:
        picks = np.zeros(len(classes), int)
        for each, own in enumerate(self.by_class):
            picks[classes == each] = self.rng.choice(own, np.sum(classes == each))
        side = self.x.shape[1]
        # Turning the pixels' numbers gives one table for all images.
        turned = ndimage.rotate(
            np.arange(side**2).reshape(side, side), dials[0], reshape=False, order=0
        ).ravel()
        order = np.random.default_rng(int(dials[2])).permutation(turned) if dials[2] else turned
        x = self.x[picks].reshape(len(picks), side**2)[:, order] * np.float32(dials[1])
        return x.astype(np.uint8).reshape(-1, side, side)


World = Table | Digits
MakeWorld = Callable[[np.random.Generator], World]


@functools.cache
def world(name: str) -> MakeWorld:
    """A table, or the images of that built-in dataset."""
    if name == "table":
        return Table
    dataset = jaxcl.Data(source=name).load()
    return functools.partial(Digits, images=(dataset.x.reshape(-1, 28, 28), dataset.y))


def drifting(make_world: MakeWorld, seed: int) -> Stream:
    """One to four drifts, each of its own kinds, and abrupt or gradual."""
    world = make_world(rng := np.random.default_rng(seed))
    rows, count = int(rng.integers(6000, 20_000)), int(rng.integers(1, 5))
    lengths = rng.uniform(1, 2, count + 1)
    edges = np.append(0, np.cumsum(lengths) / lengths.sum() * rows)
    contexts, drifts, passed = [first_context(world)], [], np.zeros(rows, int)
    for at in range(1, count + 1):
        kinds = RECIPES[rng.integers(len(RECIPES))]
        contexts.append(_next_context(world, contexts[-1], kinds))
        width = rng.choice([0, rng.uniform(0.2, 0.6)]) * np.diff(edges[at - 1 : at + 2]).min()
        passed += np.arange(rows) >= edges[at] + width * (rng.random(rows) - 0.5)
        drifts.append({"position": edges[at], "kinds": kinds, "intensity": "gradual" if width else "abrupt"})
    return Stream(*played(world, contexts, passed), drifts)


def stationary(make_world: MakeWorld, seed: int, *, autocorrelated: bool) -> Stream:
    """Autocorrelated streams repeat their last class, and a table's noise is AR(1), each with 0.5 to 0.98."""
    world = make_world(rng := np.random.default_rng(seed))
    rows, (sticky, memory) = (
        int(rng.integers(6000, 20_000)),
        autocorrelated * (1 - 0.5 * 0.04 ** rng.random(2)),
    )
    drawn = rng.choice(world.classes, rows, p=rng.dirichlet(np.full(world.classes, 5)))
    classes = drawn[np.maximum.accumulate(np.arange(rows) * (rng.random(rows) >= sticky))]
    return Stream(world.draw(classes, world.still, memory), classes, [])


def first_context(world: World) -> Context:
    return Context(np.full(world.classes, 1 / world.classes), np.arange(world.classes), world.still)


def played(world: World, contexts: list[Context], path: np.ndarray) -> Arrays:
    xs, ys = [], []
    for at, context in enumerate(contexts):
        classes = world.rng.choice(world.classes, np.sum(path == at), p=context.prior)
        xs.append(world.draw(classes, context.dials))
        ys.append(context.labels[classes])
    order = np.argsort(np.argsort(path, kind="stable"))
    return np.concatenate(xs)[order], np.concatenate(ys)[order]


def _next_context(world: World, context: Context, kinds: tuple[str, ...]) -> Context:
    rng, old = world.rng, context.prior
    # A swap shows only among classes that both sides have.
    while VIRTUAL in kinds and not (
        np.abs(context.prior - old).sum() / 2 >= 0.2 and np.sort(np.minimum(context.prior, old))[-2] >= 0.08
    ):
        prior = rng.dirichlet(np.full(world.classes, 2.0))
        if world.classes > 3 and kinds == (VIRTUAL,) and rng.random() < 0.5:
            prior[rng.permutation(world.classes)[: world.classes // 3]] = 0
        context = replace(context, prior=prior / prior.sum())
    if DOMAIN in kinds:
        # Relabelling can be seen only where the inputs still overlap.
        context = replace(context, dials=world.moved(context.dials, mildly=REAL in kinds))
    if REAL in kinds:
        shared = np.minimum(context.prior, old)
        size = rng.integers(2, np.count_nonzero(shared) + 1)
        cycle, labels = rng.choice(world.classes, size, False, shared / shared.sum()), context.labels.copy()
        labels[cycle] = labels[np.roll(cycle, 1)]
        context = replace(context, labels=labels)
    return context
