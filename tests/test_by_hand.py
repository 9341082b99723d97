"""The stepper and the debug mode."""

import threading

import numpy as np
import pytest
from support import assert_close, blobs, config, play, simulate

import jaxcl


def test_stepping_by_hand_through_a_run_s_batches_gives_that_run():
    method, train = (
        [jaxcl.Replay(capacity=20), jaxcl.EWC(strength=3.0)],
        jaxcl.Train(learning_rate=0.1, batch_size=8),
    )
    model = jaxcl.MLP(hidden=[8], dropout=0.2)
    (run,) = simulate(config({}, method, {"epochs": 2}, seeds=[4], model=model))
    rows, stepper = play(run.trace.plan), jaxcl.Stepper(method, [6], 6, model=model, train=train, seed=4)
    for step in range(run.trace.plan.steps):
        now = rows.step == step
        stepper.step(rows.x[now], rows.y[now], fresh=rows.fresh[now][0])
        if step + 1 in run.trace.plan.stream.schedule.visits.stop:
            stepper.end_task()
    assert_close((stepper.state.params, stepper.state.strategies), (run.state.params, run.state.strategies))


def test_labels_come_back_as_they_were_given_and_pixels_are_scaled():
    x, y = np.uint8([[[255, 0]], [[0, 255]]]), ["cat", "dog"]
    stepper = jaxcl.Stepper(jaxcl.NearestMean(), [1, 2], ["dog", "eel", "cat"])
    stepper.step(x, y)
    assert (
        stepper.predict([[0.1, 0.8], [0.9, 0.3]]).tolist() == ["dog", "cat"]
        and stepper.predict(x[:0]).size == 0
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.step(np.ones((2, 5)), [0, 1], 0), r"shape \[2, 3\]"),
        (lambda s: s.step(np.ones((2, 3, 2)), [0, 1], 0), r"has shape \[3, 2\]"),
        (lambda s: s.step(np.ones((2, 6)), [0], 0), "one label for each"),
        (lambda s: s.step(np.ones((2, 6)), [0, 9], 0), "Unknown label 9"),
        (lambda s: s.step(np.ones((2, 6)), [0, 2], 0), "its task does not have"),
        (lambda s: s.step(np.ones((2, 6)), [0, 1]), "task="),
        (lambda s: s.step(np.ones((2, 6)), [0, 1], 2), "from 0 to 1"),
        (lambda s: s.step(np.ones((33, 6)), [0] * 33, 0), "batch_size = 32"),
        (lambda s: s.step(np.full((1, 6), np.nan), [0], 0), "NaN"),
        (lambda s: s.predict(np.ones((1, 6))), "MultiHead predicts by the task label"),
        (lambda s: jaxcl.Stepper(jaxcl.MultiHead(), [6], 4), "tasks="),
        (lambda s: jaxcl.Stepper(jaxcl.EWC(strength=jaxcl.Sweep([1, 2])), [6], 4), "no sweep"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(jaxcl.InputError, match=message):
        call(jaxcl.Stepper(jaxcl.MultiHead(), [2, 3], 4, tasks=[[0, 1], [2, 3]]))


def test_in_debug_mode_hooks_see_plain_values_in_the_caller_s_thread_and_the_results_are_the_same():
    class Printer(jaxcl.Strategy):
        def rehearse(self, state, view):
            seen.append((int(view.step), int(view.stream.weight.sum()), threading.current_thread()))

    seen, settings = [], config({"tasks": 2}, train={"steps": 2}, data=blobs((9, 9)), seeds=2)
    debugged = jaxcl.run(settings, methods={"m": Printer()}, debug=True)
    assert seen == [(step, 8, threading.current_thread()) for step in range(4)] * 2
    assert_close(debugged.matrix(score="loss"), jaxcl.run(settings).matrix(score="loss"))
