import os

import jax
import pytest
from hypothesis import settings

from jaxcl.engine.cache import make_room_for_programs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# The suite is many small programs, and unoptimised code compiles in a quarter of the time. The tests that
# start the command or an experiment, on MNIST among others, get the compiler as users have it.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.jit(lambda: 0)()
del os.environ["XLA_FLAGS"]

# Tests here count compilations, and those in other processes must not write to the developer's cache.
jax.config.update("jax_enable_compilation_cache", False)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def room_for_programs():
    """Sooner than a run would, so that none drops its programs within a test that counts compilations."""
    make_room_for_programs(0.35)
