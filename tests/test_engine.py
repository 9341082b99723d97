from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import (
    PathIntegral,
    assert_close,
    assert_same_metrics,
    blobs,
    compilations,
    config,
    flat,
    play,
    python,
    simulate,
)

import jaxcl
import jaxcl.engine.devices
from jaxcl.engine import training
from jaxcl.engine.plasticity import effective_rank
from jaxcl.results.assemble import COST_COLUMNS


def test_a_diverged_run_is_marked_and_disturbs_no_other():
    method = {"kind": ["replay", "ewc"], "strength": jaxcl.Sweep([1e12, 1.0])}
    diverged, sound = simulate(config({}, method))
    assert diverged.group is sound.group
    assert diverged.run.keys() == {"status", "updates", "memory_budget", *COST_COLUMNS}
    assert (diverged.run["status"], diverged.run["flops"]) == ("diverged", sound.run["flops"])
    assert np.isnan(diverged.tests["accuracy"]).all()
    assert_close(sound.state, simulate(config({}, method | {"strength": 1.0}))[0].state)


def test_weights_that_overflow_in_the_last_step_count_as_diverged():
    settings = config({"tasks": 1}, train={"steps": 1, "learning_rate": 1e38}, evaluation={"rows": 0})
    settings["data"]["x_train"] *= 1e6
    assert simulate(settings)[0].run["status"] == "diverged"


def test_ewc_is_right_when_markov_lanes_meet_boundaries_inside_a_segment():
    scenario = {"kind": "permuted", "pattern": "markov", "stay": 0.8, "length": 50}
    settings = config(
        scenario, {"kind": "ewc", "strength": 0.5}, {"momentum": 0.5}, seeds=4, evaluation={"rows": 2}
    )
    lanes = simulate(settings)
    assert len({tuple(lane.trace.plan.stream.schedule.visits.stop) for lane in lanes}) == 4
    for lane, alone in zip(lanes, simulate(settings, width=1), strict=True):
        assert_close(lane.state, alone.state, 1e-4)
        assert flat(lane.state.strategies[0].importance).max() > 0


@pytest.mark.parametrize(
    "scenario",
    [
        {},
        {"pattern": "markov", "stay": 0.9, "length": 80},
        {"pattern": "cyclic", "intensity": "gradual", "steps": 3},
    ],
)
def test_end_task_sees_exactly_the_examples_presented_since_the_last_boundary(scenario):
    class Sums(jaxcl.Strategy):
        def init(self, view):
            return jax.numpy.zeros((40, 2))

        def end_task(self, state, view, past):
            def add(total, batch):
                return total + jax.numpy.stack([batch.weight.sum(), batch.weight @ batch.x[:, 0]])

            return state.at[view.boundaries - 1].set(past.fold(add, jax.numpy.zeros(2), rows=5))

    for run in simulate(config(scenario, Sums(), {"epochs": 2}, seeds=3)):
        rows, stops = play(run.trace.plan), run.trace.plan.stream.schedule.visits.stop
        visit = np.searchsorted(stops, rows.step, side="right")
        expected = [np.unique(rows.x[visit == each, 0]) for each in range(len(stops))]
        assert_close(run.state.strategies[0][: len(stops)], [(len(x), x.sum()) for x in expected], 1e-4)


def test_scenarios_of_one_shape_are_lanes_of_one_program_and_agree_with_their_runs_alone():
    kinds = ["class_incremental", "permuted", "rotated", "relabelled"]
    scenarios = {kind: {"kind": kind, "tasks": 3, "annotation": "train_and_test"} for kind in kinds}
    methods = {"er": {"kind": "replay"}, "ewc": {"kind": ["ewc", "multi_head"]}}
    settings = config(train={"steps": 10}, data=blobs(shape=(5, 5)), scenarios=scenarios, methods=methods)
    jax.clear_caches()
    with compilations() as compiled:
        lanes = simulate(settings)
    assert sum("train_segment" in each["fun_name"] for each in compiled) == 3, (
        "heads are split only where tasks share labels"
    )
    alone = [run for kind in kinds for run in simulate(settings | {"scenarios": {kind: scenarios[kind]}})]
    for lane, single in zip(lanes, alone, strict=True):
        assert_same_metrics(lane.run, single.run)
        assert_close(lane.tests["loss"], single.tests["loss"], 1e-4)


def test_long_experiments_keep_scenarios_apart_to_spare_needless_transforms(monkeypatch):
    monkeypatch.setattr("jaxcl.engine.groups.SHARE_PROGRAM_BELOW", 100)
    scenarios = {kind: {"kind": kind} for kind in ("class_incremental", "permuted", "relabelled")}
    cells = jaxcl.build.build_experiment(config(scenarios=scenarios)).cells
    assert len(jaxcl.engine.groups.make_groups([cell.setup for cell in cells])) == 3


def test_compilations_do_not_grow_with_tasks_and_other_seeds_and_floats_need_none():
    def count(tasks, seeds, rate):
        train = {"steps": 2, "learning_rate": rate}
        with compilations() as compiled:
            jaxcl.run(
                config(
                    {"kind": "permuted", "tasks": tasks}, "ewc", train, seeds=seeds, evaluation={"rows": 2}
                )
            )
        return len(compiled)

    counts = []
    for tasks in (10, 1000):
        jax.clear_caches()
        counts.append(count(tasks, [0], 0.01))
    assert counts[0] == counts[1] > 0
    assert count(1000, [7], 0.02) == 0


def test_capacity_does_not_set_the_amount_of_training():
    class Count(jaxcl.Strategy):
        def init(self, view):
            return 0

        def after_step(self, state, view, gradients, update):
            return state + 1

    method = [jaxcl.Replay(capacity=jaxcl.Sweep([1, 500])), Count()]
    for run in simulate(config({"tasks": 1}, method, {"batch_size": 10}, data=blobs((50, 53)))):
        assert (run.state.strategies[1], run.run["updates"], run.run["online_examples"]) == (11, 11, 103)


def test_memory_is_offered_each_example_once():
    (run,) = simulate(config({"pattern": "cyclic"}, {"kind": "replay", "capacity": 1000}, {"epochs": 2}))
    stored = run.state.memory
    assert np.sort(stored.handles.example[: stored.filled]).tolist() == list(range(len(blobs()["y_train"])))


def test_a_seed_has_the_same_stream_and_weights_alone_among_others_and_under_any_method():
    methods = {"plain": {"kind": "finetune"}, "ewc": {"kind": "ewc"}, "joint": {"kind": "joint"}}
    many, alone = jaxcl.run(config(methods=methods, seeds=5)), jaxcl.run(config(seeds=[3]))
    untrained = many.untrained(score="loss").reshape(3, 5, 3)
    assert_close(untrained, [untrained[0]] * 3)
    assert len(np.unique(untrained[0, :, 0])) == 5
    assert_close(many.matrix(method="plain", score="loss", seed=3), alone.matrix(score="loss"))
    assert_close(*(many.matrix(method=name, score="loss")[:, 0] for name in ("plain", "ewc")))


def test_joint_has_only_the_last_row_and_no_forgetting():
    results = jaxcl.run(config({}, "joint", {"epochs": 4}, seeds=2, evaluation={"every": 4}))
    assert np.isnan(results.matrix()).all(axis=(0, 2)).tolist() == [True, True, False]
    assert results.runs["final_accuracy"].min() > 0.8
    assert results.runs[["forgetting", "forward_transfer", "cumulative_loss"]].isna().all(axis=None)


def test_the_matrix_can_be_thinned_or_turned_off_and_periodic_tests_stay_out_of_it():
    def run(**evaluation):
        return jaxcl.run(config({"kind": "permuted", "tasks": 6}, train={"steps": 4}, evaluation=evaluation))

    full, thin, off, periodic = run(), run(rows=2), run(rows=0, curve_points=3), run(every=3)
    assert_close(thin.matrix(), full.matrix()[:, [2, 5]])
    assert_close(periodic.matrix(), full.matrix())
    assert thin.runs["forgetting"].isna().all() and full.runs["forgetting"].notna().all()
    assert (
        off.tests.empty
        and off.runs["final_accuracy"].isna().all()
        and off.curves["step"].tolist() == [8, 16, 24]
    )
    assert_close(off.runs["cumulative_loss"].to_numpy(), full.runs["cumulative_loss"].to_numpy())
    assert set(periodic.tests["step"]) == {*range(0, 25, 3), *range(0, 25, 4)}
    old = periodic.tests.query("step > 4 * (context + 1)")
    assert periodic.runs["lowest_old_accuracy"][0] == pytest.approx(
        old.groupby("context")["accuracy"].min().mean()
    )


def test_tests_that_wait_for_each_other_give_what_they_give_at_once(monkeypatch):
    scenario = {"kind": ["class_incremental", "permuted", "relabelled"], "test_outputs": "seen"}
    settings = config(scenario, seeds=3, evaluation={"every": 2})
    waiting = simulate(settings)
    monkeypatch.setattr("jaxcl.engine.groups.MOST_TESTS_AT_ONCE", 1)
    for late, prompt in zip(waiting, simulate(settings), strict=True):
        assert len(late.trace.tests) > late.group.tests_at_once > prompt.group.tests_at_once
        assert_close(late.trace.tests, prompt.trace.tests)


def test_where_contexts_recur_the_matrix_is_checkpoints_by_contexts():
    assert jaxcl.run(config({"pattern": "cyclic", "cycles": 3})).matrix().shape == (1, 9, 3)
    assert jaxcl.run(config({"pattern": "markov", "length": 40}, seeds=2)).matrix().shape == (2, 20, 3)


def test_metrics_that_need_a_test_before_or_after_each_visit_are_empty_without_one():
    markov = simulate(config({"pattern": "markov", "stay": 0.5, "length": 20}))[0].run
    gradual = simulate(config({"intensity": "gradual"}))[0].run
    needing = {"forgetting", "forward_transfer", "context_cumulative_loss", "context_online_accuracy"}
    assert (needing & markov.keys(), needing & gradual.keys()) == (set(), {"forgetting"})


def test_the_caller_s_jax_settings_reach_the_workers():
    seen = set()

    class Look(jaxcl.Strategy):
        def rehearse(self, state, view):
            seen.add((jax.default_matmul_precision.value, jax.enable_x64.value))

    plain = jaxcl.run(config({}, [jaxcl.Replay(), jaxcl.EWC()]))
    with jax.default_matmul_precision("highest"), jax.enable_x64(True):
        wide = jaxcl.run(config({}, [jaxcl.Replay(), jaxcl.EWC(), Look()]))
    assert seen == {("highest", True)}
    assert_close(wide.matrix(score="loss"), plain.matrix(score="loss"), 1e-4)


@pytest.mark.parametrize(
    ("platform", "threads", "memory", "width"),
    [("cpu", 2, 2**34, 32), ("gpu", 2, 2**36, 500), ("gpu", 8, 2**36, 125), ("gpu", 2, 20 * 10**6, 10)],
)
def test_chunks_suit_the_device_and_keep_every_thread_busy(platform, threads, memory, width):
    device = SimpleNamespace(platform=platform, memory_stats=lambda: {"bytes_limit": memory})
    group = SimpleNamespace(state_bytes=10**4, one_lane_on_cpu=False, working_bytes=10**6, held_states=1)
    assert jaxcl.engine.devices.chunk_width(group, 1000, [device] * threads) == width


def test_a_folder_with_no_work_in_it_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcl.engine.runner.run_chunk", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        jaxcl.run(config(method="replay"), out=tmp_path)
    monkeypatch.undo()
    assert len(jaxcl.run(config(), out=tmp_path).runs) == 1


def test_several_devices_share_the_work_and_give_the_same_results(tmp_path):
    meta = {"kind": "finetune", "meta": {"updates": 2, "horizon": 2}}
    settings = {"scenario": {"kind": "relabelled", "support": 4}, "method": meta, "seeds": 7}
    code = f"""
import jaxcl, jaxcl.engine.runner as runner, support
used, run_chunk = set(), runner.run_chunk
runner.run_chunk = lambda *arguments: used.add(arguments[4].id) or run_chunk(*arguments)
jaxcl.run(support.config(**{settings}), out={str(tmp_path)!r})
print(sorted(used))"""
    assert python(code, JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu").strip() == "[0, 1, 2]"
    pd.testing.assert_frame_equal(jaxcl.load(tmp_path).runs, jaxcl.run(config(**settings)).runs, rtol=1e-4)


def test_importing_starts_no_backend_and_changes_no_setting():
    code = """
import jax, sys
before = dict(jax.config.values)
import jaxcl
assert "flax" not in sys.modules
[getattr(jaxcl, name) for name in jaxcl.__all__]
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
print(len(jax.devices("cpu")))"""
    assert python(code).strip() == "2"


def test_no_factorisation_is_batched_over_lanes_on_a_cpu_where_that_can_hang():
    class Whitening(jaxcl.Strategy):
        def penalty(self, state, params):
            return jax.numpy.linalg.svdvals(params["layers"][0]["kernel"]).sum()

    def group_of(method):
        cells = jaxcl.build.build_experiment(config({}, method, seeds=7)).cells
        return jaxcl.engine.groups.make_groups([cells[0].setup])[0]

    assert group_of(Whitening()).one_lane_on_cpu and not group_of(PathIntegral()).one_lane_on_cpu
    programs = [jax.jit(jax.vmap(effective_rank)).trace(np.ones((7, 4, 3), np.float32))]
    for group in map(group_of, ("gem", "streaming_lda")):
        lanes, steps = (
            group.lanes(group.runs, [setup.plan(seed) for setup, seed in group.runs]),
            np.zeros(7, np.int32),
        )
        carry = training.start.eval_shape(group.program, lanes, group.source)
        programs.append(training.train_segment.trace(group.program, lanes, group.source, carry, steps, steps))
    for program in programs:
        calls = [
            line
            for line in program.lower(lowering_platforms=("cpu",)).as_text().splitlines()
            if "@lapack" in line
        ]
        assert calls and not any("tensor<7x" in line for line in calls)


def test_a_user_s_sum_of_squares_over_many_rows_is_compiled_right():
    """With XLA's default options, JAX 0.10.2 gets a fifth of these wrong."""
    rows = np.random.default_rng(0).standard_normal((40_000, 3)).astype(np.float32)

    def lengths(rows):
        return jax.vmap(lambda row: jnp.sum((np.eye(3, dtype=np.float32) @ row) ** 2))(rows)

    class Measuring(jaxcl.Strategy):
        def init(self, view):
            return jnp.stack([rows, 0 * rows]), lengths(rows + view.step)

        def after_step(self, state, view, gradients, update):
            return state[0], state[1] + lengths(state[0][view.step.clip(0, 0)])

    (run,) = simulate(config({"steps": 1}, Measuring()))
    np.testing.assert_allclose(run.state.strategies[0][1], 4 * np.square(rows).sum(1), rtol=1e-5)
