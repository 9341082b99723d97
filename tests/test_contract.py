"""What must hold for every strategy, alone or composed."""

import functools

import jax
import numpy as np
import pytest
from support import PathIntegral, assert_close, assert_same_metrics, blobs, config, flat, simulate

import jaxcl
from jaxcl.learners import METHODS

# Each method, and the same with its strength at nothing where it has one.
CASES = {
    "finetune": ([jaxcl.Finetune()], None),
    "joint": ([jaxcl.Joint()], None),
    "replay": ([jaxcl.Replay(capacity=20)], [jaxcl.Replay(capacity=20, replay_batch=0)]),
    "balanced": ([jaxcl.Replay(capacity=20, policy="class_balanced")], [jaxcl.Replay(capacity=0)]),
    "ewc": ([jaxcl.EWC(strength=3.0)], [jaxcl.EWC(strength=0.0)]),
    "online_ewc": ([jaxcl.EWC(online=True, decay=0.5, fisher="sampled")], None),
    "multi_head": ([jaxcl.MultiHead()], None),
    "composed": ([jaxcl.Replay(capacity=20), jaxcl.EWC(strength=3.0), jaxcl.MultiHead()], None),
    "own": ([PathIntegral(strength=1.0)], [PathIntegral(strength=0.0)]),
}
# Momentum and decay would show any padded step.
TRAIN = {"optimizer": "adamw", "learning_rate": 0.02, "weight_decay": 0.1}
SEEDS = 3


def settings(parts, scenario=(), **sections):
    scenario = {"annotation": "train_and_test", **dict(scenario)}
    return config(scenario, parts, TRAIN, **{"seeds": SEEDS} | sections)


@functools.cache
def together(name):
    return simulate(settings(CASES[name][0]))


each_method = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in CASES]
)


def test_every_built_in_method_is_covered():
    assert set(METHODS.values()) <= {type(part) for parts, _ in CASES.values() for part in parts}


@each_method
def test_a_lane_equals_its_run_alone_though_boundaries_fall_on_other_steps(name):
    lanes = together(name)
    assert len({tuple(run.trace.plan.stream.schedule.visits.stop) for run in lanes}) == SEEDS
    for lane, alone in zip(lanes, simulate(settings(CASES[name][0]), width=1), strict=True):
        assert_close(lane.state, alone.state, 1e-4)
        assert_same_metrics(lane.run, alone.run)


@each_method
def test_testing_at_every_step_does_not_alter_training(name):
    for tested, plain in zip(
        simulate(settings(CASES[name][0], evaluation={"every": 1})), together(name), strict=True
    ):
        assert_close(tested.state, plain.state, 1e-4)


@each_method
def test_it_learns_and_differs_from_fine_tuning_unless_its_strength_is_nothing(name):
    def distance(runs):
        return max(
            np.abs(flat(a.state.params) - flat(b.state.params)).max()
            for a, b in zip(runs, together("finetune"), strict=True)
        )

    assert np.mean([run.run["task_il_accuracy"] for run in together(name)]) > 0.7
    assert (distance(together(name)) > 0.01) == (name != "finetune")
    if off := CASES[name][1]:
        assert distance(simulate(settings(off))) < 1e-4


@each_method
def test_test_labels_and_future_rows_never_change_the_present(name):
    plan, data = together(name)[0].trace.plan, blobs()
    data["y_test"] = np.roll(data["y_test"], 1)
    if name != "joint":
        data["x_train"][plan.cut.present[-1][data["y_train"]]] += 5
    changed, plain = simulate(settings(CASES[name][0], data=data))[0], together(name)[0]
    if name == "joint":
        assert_close(changed.state, plain.state, 0)
    else:
        before = plain.curve["step"] <= plan.stream.schedule.visits.start[-1]
        assert np.array_equal(changed.curve["cumulative_loss"] == plain.curve["cumulative_loss"], before)


@each_method
def test_state_does_not_grow_with_tasks_except_for_heads(name):
    def size(tasks):
        cells = jaxcl.build.build_experiment(
            settings(CASES[name][0], {"kind": "permuted", "tasks": tasks}, seeds=1)
        ).cells
        return jaxcl.engine.groups.make_groups([cells[0].setup])[0].state_bytes

    assert (size(1000) == size(10)) != any(part.head_per_task for part in CASES[name][0])


@each_method
def test_the_programs_lower_for_accelerators_with_no_callback(name):
    run = together(name)[0]
    group, steps = run.group, np.zeros(SEEDS, np.int32)
    lanes = group.lanes(group.runs, [each.trace.plan for each in together(name)])
    carry = jaxcl.engine.training.start.eval_shape(group.program, lanes, group.source)
    traced = jaxcl.engine.training.train_segment.trace(
        group.program, lanes, group.source, carry, steps, steps
    )
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "dot_general" in text and "callback" not in text
        assert f"tensor<{SEEDS}x{len(group.source.x)}x" not in text, "the dataset is copied for each lane"
    assert jax.tree.structure(carry.state) == jax.tree.structure(run.state)
