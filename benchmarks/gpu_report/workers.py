"""Running each measurement in a process of its own: all compile in parallel, and are then timed one at a time."""

import multiprocessing
import os
import pkgutil
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

CACHE_VARIABLES = "SCM_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
TIMING_FRACTION = 0.25  # of the timeout, reserved for the timings
Result = dict[str, Any]


@dataclass(frozen=True)
class Measurement:
    """`function` is the `module:name` of a generator function, which is called with `arguments`.

    It builds and compiles up to its first `yield`. It is then resumed with the device to itself, and yields its result.
    """

    section: str
    name: str
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)


def run_measurements(
    measurements: Sequence[Measurement], timeout: float, simulated: bool = False
) -> Iterator[tuple[Measurement, Result]]:
    """Yield each result as it arrives, within `timeout` seconds in all. That of a failed measurement has an `error`."""
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        workers = [stack.enter_context(_Worker(measurement, simulated)) for measurement in measurements]
        preparations = [worker.receive_result(deadline - TIMING_FRACTION * timeout) for worker in workers]
        for measurement, worker, result in zip(measurements, workers, preparations):
            if "error" not in result:
                result |= worker.request_timing(deadline)
            worker.kill_processes()
            yield measurement, result


class _Worker:
    def __init__(self, measurement: Measurement, simulated: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.cache_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.connection, child_connection = context.Pipe()
        arguments = measurement, simulated, self.cache_directory.name, child_connection
        self.process = context.Process(target=_serve_measurement, args=arguments)
        self.process.start()

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_processes()
        self.cache_directory.cleanup()

    def receive_result(self, deadline: float) -> Result:
        try:
            if self.connection.poll(max(0, deadline - time.monotonic())):
                return self.connection.recv()
        except (EOFError, ConnectionError):
            return {"error": "the process exited without a result"}
        self.kill_processes()
        return {"error": "timed out"}

    def request_timing(self, deadline: float) -> Result:
        with suppress(ConnectionError):  # `receive_result` reports a process that has exited
            self.connection.send("start")
        return self.receive_result(deadline)

    def kill_processes(self) -> None:
        """Kill its process group, which includes the compiler's subprocesses."""
        if self.process.pid:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def _serve_measurement(measurement: Measurement, simulated: bool, cache_directory: str, connection: Connection) -> None:
    start = time.monotonic()
    os.setpgrp()
    os.environ |= {name: os.path.join(cache_directory, name) for name in CACHE_VARIABLES}  # empty, for a cold start
    tempfile.tempdir = cache_directory
    try:
        from scm.runtime.hardware import release_memory, tune_process

        tune_process()
        with pkgutil.resolve_name("tests.simulation:simulated_cuda")() if simulated else nullcontext():
            phases = pkgutil.resolve_name(measurement.function)(**measurement.arguments)
            next(phases)
            release_memory()
            connection.send({"preparation_seconds": time.monotonic() - start})
            connection.recv()
            connection.send(next(phases))
    except Exception as error:  # one failed measurement must not end the report
        traceback.print_exc()
        connection.send({"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]})
