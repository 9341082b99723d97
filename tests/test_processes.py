"""Real processes: signals, several devices and several hosts."""

import signal
import sys

import jax
import pytest
from faults import Bench
from support import assert_same_tables

import jaxcl
from jaxcl.cli import main

pytestmark = pytest.mark.xdist_group("processes")


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("bench"), seeds=7, steps=24, every=1) as bench:
        bench.unbroken = bench.finish("unbroken")
        yield bench


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(bench, tmp_path):
    (tmp_path / "cache").symlink_to(bench.folder / "cache")
    signals = [signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM]
    # Long enough that no process finishes before its signal.
    with Bench(tmp_path, seeds=7, steps=300, every=1) as longer:
        longer.kill_at_random("killed", signals, longest=0.15)
        assert_same_tables(longer.finish("killed"), longer.finish("unbroken"))


def test_four_devices_give_the_same_results_and_resume_the_work_of_one(bench):
    bench.kill_at_random("devices", [signal.SIGTERM], longest=0)
    assert_same_tables(bench.finish("devices", bench.start("devices", devices=4)), bench.unbroken, rtol=1e-3)


def test_when_a_host_is_killed_the_other_exits_and_a_restart_finishes(bench):
    bench.kill_a_host("hosts", victim=0)
    assert_same_tables(bench.finish("hosts", *bench.start_hosts("hosts")), bench.unbroken, rtol=1e-3)


def test_when_a_host_is_told_to_stop_the_other_follows_and_one_host_finishes(bench):
    leader, follower = bench.start_hosts("stopped", saving=True)
    bench.await_work("stopped", follower)
    follower.terminate()
    assert "Host 1 stopped" in leader.communicate(timeout=120)[1] and follower.wait(120) == 143
    assert_same_tables(bench.finish("stopped"), bench.unbroken, rtol=1e-3)


def test_a_mistake_on_one_host_ends_both(bench):
    hosts = bench.start_hosts("mistaken", of_last=["--set", "train.epoch=2"])
    errors = [host.communicate(timeout=120)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [2, 2] and all(
        "Unknown option 'epoch'" in each for each in errors
    )


@pytest.mark.parametrize(
    ("flags", "environment", "expected"),
    [
        ([], {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4"}, None),
        (["--hosts", "1"], {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "a"}, None),
        ([], {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "a"}, (None, None, None, None, None)),
        (["--cluster"], {}, (None, None, None, None, None)),
        (
            ["--coordinator", "127.0.0.1:9", "--hosts", "2", "--host-id", "1"],
            {},
            ("127.0.0.1:9", 2, 1, "deactivate", "127.0.0.1:9"),
        ),
        (["--coordinator", "a:9", "--hosts", "2", "--host-id", "0"], {}, ("a:9", 2, 0, "deactivate", None)),
    ],
)
def test_a_cluster_is_looked_for_only_when_asked_or_under_srun(flags, environment, expected, monkeypatch):
    calls = []

    def initialize(*given, cluster_detection_method, coordinator_bind_address, heartbeat_timeout_seconds):
        calls.append((*given, cluster_detection_method, coordinator_bind_address))

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr(sys, "argv", ["jaxcl", "run", "nowhere.toml", *flags])
    with pytest.raises(SystemExit):
        main()
    assert calls == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("given", "message"),
    [((None, 2, 0), "together"), (("a", 2, 0), "HOST:PORT"), (("a:1", 2, 2), "from 0 to 1")],
)
def test_a_mistake_in_the_hosts_is_named(given, message):
    with pytest.raises(jaxcl.InputError, match=message):
        jaxcl.join_hosts(*given)
