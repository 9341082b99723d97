"""What can be checked of the programs for a GPU and a TPU without having one."""

import re

import jax
import numpy as np
import pytest
from support import blobs, config

from jaxcl.build import build_experiment
from jaxcl.engine import testing, training
from jaxcl.engine.examiner import Examiner
from jaxcl.engine.groups import make_groups
from jaxcl.methods import METHODS

# Primes, so that no other axis has their size.
LANES, EXAMPLES = 13, 211
IMAGES = blobs(sizes=(23, 31, 17, 40, 26, 38), shape=(8, 8), test=6)
CASES = {name: {"method": name} for name in METHODS} | {
    **{
        name: {"method": name, "scenario": {"feedback": "reward"}}
        for name in ("epsilon_greedy", "policy_gradient")
    },
    "cnn": {"model": {"kind": "cnn", "channels": [8, 8]}, "train": {"precision": "bfloat16", "flip": True}},
    "resnet18": {"model": {"kind": "resnet18", "width": 2}},
    "drifts": {"scenario": {"kind": ["rotated", "permuted", "noise"], "intensity": "gradual"}},
}


@pytest.mark.parametrize("case", CASES)
def test_programs_lower_with_no_way_to_the_host_and_one_dataset_for_all_lanes(case):
    settings = {"method": "replay", "scenario": {"annotation": "train_and_test"}} | CASES[case]
    (group,) = make_groups([build_experiment(config(**settings, data=IMAGES, seeds=LANES)).cells[0].setup])
    lanes = group.lanes(group.runs, [setup.plan(seed) for setup, seed in group.runs])
    given, steps = (group.program, lanes, group.source), np.zeros(LANES, np.int32)
    carry = training.start.eval_shape(*given)
    frozen, _ = testing.freeze.eval_shape(*given, carry, steps)
    programs = {
        training.train_segment: (*given, carry, steps, steps),
        testing.score_contexts: Examiner(group, lanes, group.source).arguments([frozen]),
    }
    for program, arguments in programs.items():
        text = jax.export.export(program, platforms=("cuda", "tpu"))(*arguments).mlir_module()
        assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)|custom_call @\w*(callback|lapack)", text)
        shapes = {tuple(map(int, each.split("x"))) for each in re.findall(r"tensor<([\dx]+)x", text)}
        assert {shape for shape in shapes if EXAMPLES in shape and len(shape) > 1} == {(EXAMPLES, 64)}
