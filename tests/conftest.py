import os

import jax
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# The suite is many small programs, and unoptimised code compiles in a quarter of the time. The tests that
# start a process of their own, on MNIST among others, get the compiler as users have it.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.jit(lambda: 0)()
del os.environ["XLA_FLAGS"]
