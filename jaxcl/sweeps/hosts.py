"""Several hosts on one sweep. They share a folder, and agree through `jax.distributed`."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import distributed

from jaxcl.errors import InputError

# How long a host may be silent before the others give it up and exit.
HEARTBEAT_SECONDS = 20
POLL_SECONDS = 0.05

_sweeps = itertools.count()


class StoppedElsewhereError(InputError):
    """Another host has stopped, and this one follows."""


def join_hosts(coordinator: str | None = None, hosts: int | None = None, host_id: int | None = None) -> None:
    """Joins the other hosts of a sweep. Call it before JAX is first used.

    With no arguments, JAX finds them under SLURM, Open MPI or Kubernetes, or on a TPU pod.
    """
    given = (coordinator, hosts, host_id)
    if None in given and given != (None, None, None):
        raise InputError("Give the coordinator's HOST:PORT, the number of hosts and this host's id together.")
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise InputError(f"The coordinator cannot be {coordinator!r}: expected HOST:PORT.")
    if hosts is not None and host_id not in range(hosts):
        raise InputError(f"With {hosts} hosts, a host's id runs from 0 to {hosts - 1}; got {host_id}.")
    # No arrays pass between hosts, so CPUs need not open sockets for that; and SIGTERM is jaxcl's to handle.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.config.update("jax_enable_preemption_service", False)
    is_loopback = (coordinator or "").startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            *given,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if is_loopback else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other hosts: {error} Give --coordinator, --hosts and --host-id."
        ) from None


def launched_by_slurm() -> bool:
    """Whether this is one of several tasks of an `srun`. Only the environment is read."""
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_STEP_NODELIST" in os.environ


class Hosts:
    """The hosts of one call of `run`. A single one needs no messages."""

    def __init__(self) -> None:
        self._client: Any = distributed.global_state.client
        self.count = jax.process_count() if self._client else 1
        self.leads = self.count == 1 or jax.process_index() == 0
        self._prefix, self._turns = f"jaxcl/{next(_sweeps)}", itertools.count()

    def from_leader(self, make: Callable[[], Any]) -> Any:
        """What the first host makes, on every host. It must be JSON."""
        if self.count == 1:
            return make()
        topic = self.topic()
        if self.leads:
            self._post(topic, "value", made := make())
            return made
        return self._await(topic, 1)[0]

    def from_each(self, value: Any) -> list[Any]:
        """Waits for all hosts, and gives their values."""
        if self.count == 1:
            return [value]
        self._post(topic := self.topic(), str(jax.process_index()), value)
        return self._await(topic, self.count)

    def topic(self) -> str:
        """A new name on which all hosts agree, since all ask in the same order."""
        return f"{self._prefix}/{next(self._turns)}"

    def claim(self, topic: str, number: int) -> bool:
        """True for the first host that asks."""
        try:
            if self.count > 1:
                self._post(topic, str(number), True)
        except jax.errors.JaxRuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise
            return False
        return True

    def follow_any_stop(self) -> None:
        for reason in self._read(f"{self._prefix}/stop") if self.count > 1 else ():
            raise StoppedElsewhereError(reason)

    @contextlib.contextmanager
    def stopping_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.count > 1 and not isinstance(error, StoppedElsewhereError):
                cause = str(error) if isinstance(error, Exception) else "It was told to."
                self._post(
                    f"{self._prefix}/stop",
                    str(jax.process_index()),
                    f"Host {jax.process_index()} stopped: {cause:.500}",
                )
            raise

    def _post(self, topic: str, name: str, value: Any) -> None:
        self._client.key_value_set(f"{topic}/{name}", json.dumps(value))

    def _read(self, topic: str) -> list[Any]:
        return [json.loads(value) for _, value in sorted(self._client.key_value_dir_get(f"{topic}/"))]

    def _await(self, topic: str, count: int) -> list[Any]:
        # Polling, unlike a barrier, has no time limit and lets signals through.
        while len(values := self._read(topic)) < count:
            self.follow_any_stop()
            time.sleep(POLL_SECONDS)
        return values
