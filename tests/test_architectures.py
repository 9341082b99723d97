"""XdG, PackNet and separate networks."""

import jax
import numpy as np
from flax import nnx
from reference import Reference, batches, joined, pair
from support import assert_close, config, simulate

import jaxcl

TASKS = [[0, 1], [2, 3]]


def test_xdg_gates_each_row_by_its_own_task():
    stepper, twin = pair(jaxcl.XdG(gated=0.7), tasks=TASKS)
    (gates,) = stepper.state.strategies[0]
    assert gates.sum(1).tolist() == [3, 3] and not np.array_equal(*gates)
    for x, y in batches([0, 2, 1, 3], [3, 0]):
        gate = np.asarray(gates)[y // 2]
        assert_close(stepper.step(x, y, y // 2), twin.logits(x, gate))
        assert_close(stepper.state.params, twin.descend((1, twin.gradient(x, y, gate=gate))).theta)


def test_packnet_prunes_the_smallest_retrains_the_rest_and_fixes_them():
    stepper, twin = pair(jaxcl.PackNet(pruned=0.6, retrain_epochs=2), tasks=TASKS)
    free, biases = np.ones((10, 3), bool), 1
    for task, (x, y) in enumerate(batches(*TASKS)):

        def descend(movable, x=x, y=y, task=task, biases=biases):
            b1, w1, b2, w2 = twin.gradient(x, y, np.isin(range(4), TASKS[task]))
            twin.descend((1, [b1 * biases, w1 * movable, b2, w2]))

        stepper.step(x, y, task)
        stepper.end_task()
        descend(free)
        sizes = abs(twin.theta[1])
        given_back = free & (sizes < np.sort(sizes[free])[round(0.6 * free.sum())])
        twin.theta[1][given_back] = 0
        descend(free & ~given_back)
        descend(free & ~given_back)
        assert_close(stepper.state.params, twin.theta)
        free, biases = given_back, 0


def normalised(shape, outputs, rngs):
    layers = nnx.Linear(6, 24, rngs=rngs), nnx.BatchNorm(24, momentum=0.5, rngs=rngs), nnx.relu
    return nnx.Sequential(*layers, nnx.Linear(24, outputs, rngs=rngs))


def test_packnet_forgets_nothing_with_batch_norm_adam_shrinking_blurred_boundaries_and_returning_tasks():
    scenario = {
        "kind": "permuted",
        "annotation": "train_and_test",
        "pattern": "cyclic",
        "intensity": "gradual",
    }
    train = {"optimizer": "adamw", "learning_rate": 0.03, "weight_decay": 0.1, "epochs": 2}
    (run,) = simulate(config(scenario, [jaxcl.PackNet(), jaxcl.ShrinkPerturb()], train, model=normalised))
    losses = run.tests["loss"].reshape(-1, 3)[1:]
    assert all((losses[task:, task] == losses[task, task]).all() for task in range(3))
    assert run.run["final_accuracy"] > 0.8


def test_separate_networks_each_learn_from_their_own_rows_alone():
    stepper, _ = pair(jaxcl.SeparateNetworks(), tasks=TASKS)
    twins = [Reference(jax.tree.map(lambda leaf: leaf[0], stepper.state.params)) for _ in TASKS]
    stream = list(batches([0, 1], [0, 2, 3, 1], [3, 2]))
    for x, y in stream:
        stepper.step(x, y, y // 2)
        for task in set(y // 2):
            own = y // 2 == task
            twins[task].descend((1, twins[task].gradient(x[own], y[own], np.isin(range(4), TASKS[task]))))
    x, y = joined(stream)
    logits = stepper.logits(x, y // 2)
    for task, twin in enumerate(twins):
        assert_close(logits[y // 2 == task][:, TASKS[task]], twin.logits(x[y // 2 == task])[:, TASKS[task]])
