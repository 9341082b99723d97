"""SI, MAS, L2 and LwF against NumPy and exact cases."""

import jax.numpy as jnp
import numpy as np
import pytest
from reference import Reference, batches, pair
from scipy.special import softmax
from support import assert_close, flat

import jaxcl

TASKS = ([0, 1], [2, 3], [1, 2])
REGULARISERS = {
    "l2": jaxcl.L2(strength=0.8),
    "mas": jaxcl.MAS(strength=0.1),
    "si": jaxcl.SI(strength=0.6, damping=0.05),
    "si as in Mammoth": jaxcl.SI(strength=0.6, damping=0.05, gradient="total"),
}


@pytest.mark.parametrize("name", REGULARISERS)
def test_a_quadratic_penalty_follows_its_formula(name):
    method, limit = REGULARISERS[name], 0.2 if "Mammoth" in name else None
    stepper, twin = pair(method, clip_value=limit)
    centre = flat(twin.theta)
    importance = np.zeros_like(centre)
    for x, y in batches(*TASKS):
        credit = 0
        for fresh in (True, False, False):
            theta, data = flat(twin.theta), flat(twin.gradient(x, y))
            total = np.clip(
                data + 2 * method.strength * importance * (theta - centre), limit and -limit, limit
            )
            credit += 0.3 * total * (total if limit else data)
            stepper.step(x, y, fresh=fresh)
            assert_close(stepper.state.params, theta - 0.3 * total)
            twin = Reference(stepper.state.params)
        if name == "l2":
            importance = 0.5
        elif name == "mas":
            importance += np.mean(
                [abs(flat(twin.backward(row, 2 * twin.logits(row)))) for row in x[:, None]], 0
            )
        else:
            importance = np.maximum(importance + credit / (np.square(flat(twin.theta) - centre) + 0.05), 0)
        centre = flat(twin.theta)
        stepper.end_task()


@pytest.mark.parametrize(
    ("teacher", "student", "expected"),
    [([0, 0, np.log(2)], [0, 0, -30], 0), ([np.log(3), 0, 9], [0, 0, 0], 0.1308)],
)
def test_distillation_picks_the_old_classes_before_the_softmax(teacher, student, expected):
    found = jaxcl.distillation(
        jnp.float32([student]), jnp.float32([teacher]), jnp.array([True, True, False]), 1.0
    )
    assert float(found[0]) == pytest.approx(expected, abs=1e-4)


def soft_error(student, teacher, among):
    """The gradient of T² KL at temperature 2, averaged over rows."""
    q, p = (softmax(np.where(among, each / 2, -np.inf), 1) for each in (student, teacher))
    return 2 * (q - p) / len(q)


@pytest.mark.parametrize("form", ["plain", "all outputs, balanced", "heads", "old_tasks"])
def test_lwf_distils_the_last_task_s_model_on_the_new_inputs(form):
    options = {"distilled": "all", "balance": "tasks"} if "all" in form else {}
    tasks, heads = [[0, 1], [2, 3], [4, 5]], form == "heads"
    lwf = jaxcl.LwF(strength=1.5, **options or {"balance": form if form == "old_tasks" else "rows"})
    stepper, twin = pair([lwf, *[jaxcl.MultiHead()] * heads], 6, tasks)
    own = [np.isin(range(6), labels) for labels in tasks]
    for task, (x, y) in enumerate(batches(*tasks)):
        teacher, share = twin.copy(), 1 / (task + 1)
        old = own[:task] if heads or not task else [True if options else np.any(own[:task], 0)]
        for fresh in (True, False, False):
            terms = [(share if options else 1, twin.gradient(x, y, own[task] if heads else True))]
            for among in old:
                error = soft_error(twin.logits(x), teacher.logits(x), among)
                terms.append(
                    (
                        1.5 * (1 - share if options else task if form == "old_tasks" else 1) / len(old),
                        twin.backward(x, error),
                    )
                )
            stepper.step(x, y, task, fresh=fresh)
            assert_close(stepper.state.params, twin.descend(*terms).theta)
        stepper.end_task()


def test_lwf_holds_an_old_head_whose_labels_the_new_task_shares():
    def drift(strength):
        stepper, _ = pair(
            [jaxcl.LwF(strength=strength), jaxcl.MultiHead()], 2, [[0, 1], [0, 1]], learning_rate=0.1
        )
        x, y = next(batches([0, 1]))
        for task in (0, 1):
            before = softmax(stepper.logits(x, 0), 1)
            for step in range(40):
                stepper.step(x, y ^ task, task, fresh=not step)
            stepper.end_task()
        return abs(softmax(stepper.logits(x, 0), 1) - before).max()

    assert drift(3.0) < drift(0.0) / 2


def test_lwf_on_a_regression_pulls_towards_the_old_values():
    stepper, twin = pair(jaxcl.LwF(strength=0.5), None, learning_rate=0.03)
    for task, (x, y) in enumerate(batches([0, 1], [2, 3])):
        teacher = twin.copy()
        for fresh in (True, False):
            error = 2 * (twin.logits(x) - y[:, None] + 0.5 * task * (twin.logits(x) - teacher.logits(x))) / 5
            stepper.step(x, y, fresh=fresh)
            assert_close(stepper.state.params, twin.descend((1, twin.backward(x, error)), rate=0.03).theta)
        stepper.end_task()
