"""What a run costs, against counts by hand, and `jaxcl.profile`."""

import gzip
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, blobs, config, simulate

import jaxcl
from jaxcl.build import build_experiment
from jaxcl.engine.metering import metered
from jaxcl.profiling import _with_finetuning

# Three tasks of 64 examples in batches of 8, so that no row is padding.
EVEN, ROWS, STEPS = blobs(sizes=(32,) * 6, shape=(50,)), 192, 24
WIDTHS = (50, 40, 30, 6)
PRODUCTS = [n * m for n, m in itertools.pairwise(WIDTHS)]
PARAMETERS = sum(PRODUCTS) + sum(WIDTHS[1:])


def counts(method, scenario=None, **sections):
    settings = {"data": EVEN, "model": {"hidden": WIDTHS[1:-1]}, "evaluation": {"rows": 0}} | sections
    return simulate(config(scenario, method, **settings))[0].run


def passes(run):
    return run["forward_examples"], run["backward_examples"]


def test_the_flops_of_an_mlp_and_its_penalty_match_a_count_by_hand():
    plain, anchored = counts("finetune"), counts("l2")
    # No gradient is taken for the inputs.
    matmuls = ROWS * 2 * (3 * sum(PRODUCTS) - PRODUCTS[0])
    assert 0 < plain["flops"] - matmuls - STEPS * 2 * PARAMETERS < 10 * ROWS * sum(WIDTHS[1:])
    assert 3 <= (anchored["flops"] - plain["flops"]) / STEPS / PARAMETERS <= 6
    assert passes(plain) == (ROWS, ROWS)
    assert (plain["state_bytes"], plain["stored_examples"]) == (4 * PARAMETERS, 0)
    assert anchored["state_bytes"] == 4 * (2 * PARAMETERS + 6)


def test_the_flops_of_a_cnn_are_those_of_plain_convolutions_on_every_backend():
    images = blobs(sizes=(32,) * 6, shape=(12, 12, 3))
    run = counts("finetune", data=images, model={"kind": "cnn", "channels": [16, 32]})
    first, second, head = 12 * 12 * 9 * 3 * 16, 6 * 6 * 9 * 16 * 32, 3 * 3 * 32 * 6
    assert 1 < run["flops"] / (ROWS * 2 * (2 * first + 3 * second + 3 * head)) < 1.04


@pytest.mark.parametrize(
    ("method", "forward", "backward"),
    [
        ({"kind": "replay", "capacity": 20, "replay_batch": 4}, 1.5, 1.5),
        ({"kind": "lwf"}, 2, 1),
        ({"kind": "ewc"}, 2, 1 + 6),
        ({"kind": "ewc", "fisher": "empirical"}, 2, 2),
        ({"kind": "gdumb", "capacity": 16, "fit_epochs": 6}, 1.5, 1.5),
        ({"kind": "packnet", "retrain_epochs": 2}, 3, 3),
        ({"kind": "nearest_mean"}, 0, 0),
    ],
)
def test_every_pass_through_the_network_is_counted(method, forward, backward):
    run = counts(method, {"annotation": "train_and_test"})
    assert passes(run) == (forward * ROWS, backward * ROWS)
    held = method.get("capacity", 0)
    assert (run["stored_examples"], run["stored_bytes"]) == (held, held * (4 * 50 + 4))


def test_a_lane_is_not_charged_for_its_neighbours_steps_and_boundaries():
    settings = config({"pattern": "markov", "stay": 0.7, "length": 30}, "ewc", seeds=3)
    together, alone = ([each.trace.cost for each in simulate(settings, width)] for width in (3, 1))
    assert together == alone and len({each["flops"] for each in together}) > 1


def test_loops_and_branches_cost_what_they_run_and_give_what_they_gave():
    weights = jnp.eye(4)[::-1] / 2

    def work(x, turns):
        def inner(x, scale):
            x = lax.fori_loop(0, turns, lambda _, x: x @ weights, x)
            return lax.cond(scale > 1, lambda x: x * scale, lambda x: x, x), x[0]

        unused = x @ weights
        return lax.scan(jax.jit(inner), x, jnp.array([1.0, 2.0, 3.0]), reverse=True), unused.shape

    x, turns = jnp.arange(36.0).reshape(3, 3, 4), jnp.array([0, 1, 5])
    found, cost = jax.jit(jax.vmap(lambda *each: metered(lambda: work(*each)[0])))(x, turns)
    assert_close(found, jax.vmap(lambda *each: work(*each)[0])(x, turns), 0)
    assert cost[:, 0].tolist() == [3 * each * 2 * 3 * 4 * 4 + 2 * 12 for each in turns]


def test_what_cannot_be_counted_is_empty():
    assert math.isnan(metered(lambda: jnp.fft.fft(jnp.ones(4)))[1][0])
    assert jaxcl.run(config({"steps": 1}), debug=True).runs["flops"].isna().all()


def test_a_profile_has_the_counts_of_a_run_and_ratios_to_fine_tuning(tmp_path):
    methods = {"a/../b": {"kind": "ewc", "strength": {"sweep": [1.0, 2.0]}}}
    settings = config(data=EVEN, methods=methods, seeds=3)
    profile = jaxcl.profile(settings, trace=tmp_path, progress=False).set_index("method")
    plain, ewc, run = profile.loc["finetune"], profile.loc["a/../b"], jaxcl.run(settings).runs.iloc[0]
    assert len(profile) == 2 and all(ewc[name] == run[name] for name in ("flops", "state_bytes"))
    assert (plain["flops_ratio"], ewc["backward_examples_ratio"], ewc["state_bytes_ratio"]) == (1, 7, 3)
    assert np.isnan([plain["boundary_seconds"], ewc["stored_bytes_ratio"]]).all()
    parts = ewc[["step_seconds", "boundary_seconds", "test_seconds"]] @ np.array([STEPS, 3, 4])
    assert ewc["run_seconds"] == pytest.approx(parts) and ewc["peak_bytes"] > ewc["state_bytes"]

    assert sorted(each.name for each in tmp_path.iterdir()) == ["0_s_finetune", "1_s_a_.._b"]
    recorded = next(tmp_path.glob("1_*/**/*.xplane.pb")).read_bytes()
    assert b"EWC.end_task" in recorded and b"penalty" in recorded
    assert b"train_segment" in gzip.decompress(next(tmp_path.glob("1_*/**/perfetto*.gz")).read_bytes())


def test_a_loop_that_was_mapped_first_stops_for_each_entry_and_counts_the_longest():
    def doubled(x):
        return jax.lax.while_loop(lambda x: x < 8, lambda x: 2 * x, x)

    values, cost = metered(lambda: jax.vmap(doubled)(jax.numpy.array([1.0, 5.0])))
    assert values.tolist() == [8, 10] and cost[0] == 3 * 2


@pytest.mark.parametrize(
    ("scenario", "method", "parts"),
    [
        (
            {"feedback": "reward"},
            {"kind": ["epsilon_greedy", "replay"]},
            (jaxcl.Finetune(), jaxcl.EpsilonGreedy()),
        ),
        ({"kind": "relabelled", "support": 5}, {"kind": "finetune", "meta": {}}, (jaxcl.Finetune(),)),
    ],
)
def test_the_baseline_of_a_profile_has_a_policy_if_it_must_and_no_meta_training(scenario, method, parts):
    baseline, _ = _with_finetuning(build_experiment(config(scenario, method))).cells
    assert (baseline.method, baseline.parts.parts, baseline.parts.meta) == ("finetune", parts, None)
