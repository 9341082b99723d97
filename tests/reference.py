"""A network in plain NumPy and float64, and a `Stepper` that starts from the same weights."""

import jax
import numpy as np
from scipy.special import softmax

import jaxcl

RATE = 0.3


class Reference:
    """A ReLU network with one hidden layer: theta is [b1, w1, b2, w2]."""

    def __init__(self, params):
        self.theta = [np.float64(leaf) for leaf in jax.tree.leaves(params)]

    def hidden(self, x, gate=1):
        return np.maximum(x @ self.theta[1].T + self.theta[0], 0) * gate

    def logits(self, x, gate=1):
        return self.hidden(x, gate) @ self.theta[3].T + self.theta[2]

    def backward(self, x, error, gate=1):
        """The gradient, from that of the logits."""
        hidden = self.hidden(x, gate)
        back = error @ self.theta[3] * (hidden > 0)
        return [back.sum(0), back.T @ x, error.sum(0), error.T @ hidden]

    def gradient(self, x, y, among=True, gate=1):
        """Of the mean cross-entropy."""
        p = softmax(np.where(among, self.logits(x, gate), -np.inf), 1)
        return self.backward(x, (p - np.eye(p.shape[1])[y]) / len(y), gate)

    def losses(self, x, y):
        return -np.log(softmax(self.logits(x), 1)[np.arange(len(y)), y])

    def descend(self, *terms, rate=RATE):
        """Terms are (factor, gradient)."""
        for factor, gradient in terms:
            self.theta = [t - rate * factor * g for t, g in zip(self.theta, gradient, strict=True)]
        return self

    def copy(self):
        return Reference(self.theta)


def pair(method, labels=4, tasks=None, **train):
    """A stepper for rows of 3 features, and its twin."""
    settings = jaxcl.Train(**{"learning_rate": RATE, "batch_size": 6} | train)
    model = jaxcl.MLP(hidden=[10], init="fan_in")
    stepper = jaxcl.Stepper(method, [3], labels, tasks=tasks, model=model, train=settings)
    return stepper, Reference(getattr(stepper.state, "params", []))


def batches(*label_sets, rows=5):
    """A batch for each set of labels, a row short of full so that there is padding."""
    rng = np.random.default_rng(0)
    for labels in label_sets:
        y = np.resize(labels, rows)
        yield np.float32(rng.standard_normal((rows, 3)) + y[:, None] % 3), y


def joined(held):
    return [np.concatenate(part) for part in zip(*held, strict=True)]
