"""How many chunks run at once, where, and how wide they are."""

import math

import jax
import joblib
import psutil

from jaxcl.engine.groups import Group
from jaxcl.errors import InputError

# More lanes spread each kernel's overhead, until their state outgrows the caches near the core.
CPU_STATE_BYTES = 2_400_000
CPU_MOST_LANES = 32
# Two chunks per accelerator, so that one runs while the host prepares or compiles the other.
CHUNKS_PER_ACCELERATOR = 2
ACCELERATOR_MOST_LANES = 1024


def workers() -> list[jax.Device]:
    """The device of each dispatching thread. On a CPU, a thread for each core keeps every core busy."""
    chosen = jax.default_device.value
    devices = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
    if devices[0].platform == "cpu":
        return [devices[core % len(devices)] for core in range(max(joblib.cpu_count(), len(devices)))]
    return devices * CHUNKS_PER_ACCELERATOR


def chunk_width(group: Group, threads: list[jax.Device]) -> int:
    """The widest chunks that suit the device, evened out so that the threads finish together."""
    if group.working_bytes > _memory(threads[0]):
        raise InputError(
            f"One run needs about {group.working_bytes / 1e9:,.0f} GB of memory, and the device has "
            f"{_memory(threads[0]) / 1e9:,.0f} GB. Use a smaller model or batch."
        )
    if threads[0].platform == "cpu":
        # One lane's feature maps fill the caches already.
        most = 1 if group.convolves else min(CPU_STATE_BYTES // group.state_bytes, CPU_MOST_LANES)
    else:
        most = min(
            _memory(threads[0]) // (2 * CHUNKS_PER_ACCELERATOR * group.working_bytes), ACCELERATOR_MOST_LANES
        )
    rounds = math.ceil(len(group.runs) / (max(most, 1) * len(threads)))
    return math.ceil(len(group.runs) / (rounds * len(threads)))


def _memory(device: jax.Device) -> int:
    return (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total
