"""Compiled programs that outlive their process."""

import json
import os
import warnings

import jax
import pytest
from support import assert_same_tables, config, python

import jaxcl
from jaxcl.engine import cache

RUN = """
import json, sys, jax, jaxcl, support
misses = []
jax.monitoring.register_event_listener(lambda name, **_: misses.append(name.endswith("cache_misses")))
before = dict(jax.config.values)
settings = support.config({}, {"kind": "ewc", "strength": %r}, {"learning_rate": %r}, seeds=%r)
loss = jaxcl.run(settings).runs["final_loss"].tolist()
assert before.items() <= jax.config.values.items()
print(json.dumps([sum(misses), loss]))
"""


def test_a_repeat_with_other_seeds_and_floats_compiles_nothing_and_half_an_entry_is_replaced(tmp_path):
    def run(*values):
        return json.loads(
            python(RUN % values, XDG_CACHE_HOME=str(tmp_path), PYTHONWARNINGS="error::UserWarning")
        )

    compiled, losses = run(1.0, 0.1, [0, 1])
    assert compiled >= 4 and run(2.0, 0.03, [7, 8])[0] == 0
    (entry,) = tmp_path.rglob("jit_score_contexts-*")
    entry.write_bytes(entry.read_bytes()[:500])
    assert run(1.0, 0.1, [0, 1]) == [1, losses] and entry.stat().st_size > 500


@pytest.fixture
def top(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    jax.config.update("jax_enable_compilation_cache", True)
    yield tmp_path / "compiled"
    jax.config.update("jax_enable_compilation_cache", False)


def folder_in_use():
    with cache.kept_programs():
        return jax.config.jax_compilation_cache_dir


def test_only_a_private_folder_is_used(top, caplog):
    assert folder_in_use().startswith(str(top)) and top.stat().st_mode & 0o777 == 0o700
    top.chmod(0o777)
    assert folder_in_use() is None and "others can open" in caplog.text


def test_a_run_goes_on_without_a_cache_that_cannot_be_made(top):
    top.write_text("a file in the way")
    assert folder_in_use() is None


def test_the_oldest_entries_go_past_the_limit(top, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 25)
    folder = top / folder_in_use()
    for age, name in enumerate("abc"):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (100 - age, 100 - age))
    folder_in_use()
    assert sorted(each.name for each in folder.iterdir()) == ["a", "b"]


def test_other_warnings_still_show(top):
    with pytest.warns(UserWarning, match="mine"), cache.kept_programs():
        warnings.warn("mine", stacklevel=1)


@pytest.mark.skipif(not cache.MAPS.exists(), reason="only Linux limits memory maps")
def test_a_sweep_of_many_programs_drops_earlier_ones_before_its_memory_maps_run_out(tmp_path, monkeypatch):
    def maps():
        return cache.MAPS.read_bytes().count(b"\n")

    settings = config(method={"kind": "replay", "capacity": {"sweep": [3, 4, 5]}}, evaluation={"rows": 0})
    jax.clear_caches()
    kept, with_all = jaxcl.run(settings), maps()
    (tmp_path / "limit").write_text("1")
    monkeypatch.setattr(cache, "MAP_LIMIT", tmp_path / "limit")
    assert_same_tables(jaxcl.run(settings), kept)
    assert maps() < with_all - 50
