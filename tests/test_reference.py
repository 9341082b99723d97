"""The engine against plain NumPy in float64, fed the same batches."""

import itertools

import jax
import numpy as np
import pytest
from reference import Reference
from scipy.special import softmax
from support import assert_close, blobs, config, held_out, simulate

import jaxcl


class WithEWC(Reference):
    """EWC with a list of terms."""

    def __init__(self, params):
        super().__init__(params)
        self.terms = []

    def update(self, x, y, rate, strength):
        gradient = self.gradient(x, y)
        for fisher, centre in self.terms:
            gradient = [
                g + strength * f * (t - c)
                for g, f, t, c in zip(gradient, fisher, self.theta, centre, strict=True)
            ]
        self.theta = [t - rate * g for t, g in zip(self.theta, gradient, strict=True)]

    def consolidate(self, x, decay):
        fisher = [np.zeros_like(t) for t in self.theta]
        for row, p in zip(x, softmax(self.logits(x), 1), strict=True):
            for label in range(len(p)):
                for total, g in zip(fisher, self.gradient(row[None], [label]), strict=True):
                    total += p[label] * g**2 / len(x)
        if decay is not None and self.terms:
            fisher = [decay * old + new for old, new in zip(self.terms.pop()[0], fisher, strict=True)]
        self.terms.append((fisher, self.theta))

    def score(self, x, y):
        return self.losses(x, y), self.logits(x).argmax(1) == y


def tapped(settings, strategies):
    """Runs one seed, and gives the parameters and the whole batch that each step began with."""
    steps = {}

    class Tap(jaxcl.Strategy):
        def freeze(self, state, view, batch):
            jax.debug.callback(
                lambda step, *seen: steps.update({int(step): jax.device_get(seen)}),
                view.step,
                view.params,
                batch,
            )

    (run,) = simulate(settings | {"methods": {"m": [*strategies, Tap()]}})
    jax.effects_barrier()
    return run, [steps[step] for step in range(len(steps))]


CASES = {
    "replay": ({}, 1, 20, 0.0, None),
    "ewc over two epochs": ({}, 2, 0, 5.0, None),
    "online ewc": ({"kind": "permuted"}, 1, 0, 3.0, 0.5),
    "both": ({"kind": "permuted"}, 2, 5, 2.0, None),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_matrix_and_online_loss_agree_with_numpy(case):
    scenario, epochs, capacity, strength, decay = CASES[case]
    online = {} if decay is None else {"online": True, "decay": decay}
    strategies = [jaxcl.Replay(capacity=capacity, replay_batch=4), jaxcl.EWC(strength=strength, **online)]
    run, steps = tapped(config(scenario, train={"epochs": epochs}), strategies)
    reference, tests = WithEWC(steps[0][0]), [held_out(run.trace.plan, task) for task in range(3)]
    table, online_scores, presented = [[reference.score(test.x, test.y) for test in tests]], [], set()

    for task, batches in itertools.groupby((batch for _, batch in steps), lambda batch: batch.task[0]):
        examples, earlier_tasks_replayed = [], set()
        for batch in batches:
            rows = [(x.tobytes(), y, own) for x, y, own in zip(batch.x, batch.y, batch.task, strict=True)]
            real = batch.weight > 0
            replayed = [row for row, flag in zip(rows, real & batch.replayed, strict=True) if flag]
            assert len(set(replayed)) == len(replayed) == min(4, capacity, len(presented))
            assert set(replayed) <= presented, "a replayed row keeps its permutation, label and task"
            earlier_tasks_replayed |= {row for row in replayed if row[2] < task}
            new = real & ~batch.replayed & np.array([row not in presented for row in rows])
            online_scores.append(reference.score(batch.x[new], batch.y[new]))
            presented |= set(itertools.compress(rows, new))
            examples += list(batch.x[new])
            reference.update(batch.x[real], batch.y[real], 0.1, strength)
        assert len(earlier_tasks_replayed) <= capacity
        reference.consolidate(np.stack(examples), decay)
        table.append([reference.score(test.x, test.y) for test in tests])

    loss, accuracy = np.array([[np.mean(pair, axis=1) for pair in row] for row in table]).transpose(2, 0, 1)
    losses, hits = map(np.concatenate, zip(*online_scores, strict=True))
    sizes = run.trace.plan.cut.train.sizes
    assert_close(run.state.params, reference.theta)
    assert_close((run.tests["loss"], run.tests["accuracy"]), (loss, accuracy))
    assert run.run["online_examples"] == len(losses) == len(blobs()["y_train"]) * (3 if scenario else 1)
    expected = {
        "cumulative_loss": losses.sum(),
        "online_loss": losses.mean(),
        "online_accuracy": hits.mean(),
        "current_loss": loss[-1].sum(),
        "final_loss": loss[-1].mean(),
        "final_accuracy": accuracy[-1].mean(),
        "context_cumulative_loss": sizes @ loss.diagonal(),
        "context_online_accuracy": accuracy.diagonal().mean(),
        "backward_transfer": (accuracy[-1] - accuracy[1:].diagonal())[:2].mean(),
        "forward_transfer": (accuracy.diagonal() - accuracy[0])[1:].mean(),
    }
    assert {name: run.run[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
