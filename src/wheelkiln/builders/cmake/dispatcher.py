"""Gives ninja's compilers their turns in the job pool, and keeps each object as soon as it is made."""

import contextlib
import json
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple

from wheelkiln.builders.cmake.objects import Objects, files_read, report_flags
from wheelkiln.builders.cmake.timings import Timings
from wheelkiln.builders.cmake.units import Unit
from wheelkiln.builders.job import BuildJob
from wheelkiln.builders.pool import ALL_MEMORY, JobPool, Ticket
from wheelkiln.system.errors import KilnError
from wheelkiln.system.terminal import Progress
from wheelkiln.system.text import duration

_KILLED = (-9, 137, 9)
_OUT_OF_MEMORY = re.compile(
    r"\bKilled\b|died due to signal 9|out of memory|"
    r"memory allocation failure|memory exhausted|bad_alloc|C1060|C1076",
    re.IGNORECASE,
)
_MESSAGE_LIMIT = 4 << 20
_LINK_SECONDS = 2  # with packing
_OVERDUE = 0.8  # how far a file counts as done when it outlasts its expected time


class Failure(NamedTuple):
    unit: Unit
    output: str


class Dispatcher:
    def __init__(
        self, job: BuildJob, folder: Path, units: Sequence[Unit], pool: JobPool, objects: Objects
    ) -> None:
        """`folder` is where the compilers run."""
        timings = Timings(job.cache, job.build, objects.store)
        self._toolchain, self._folder = job.toolchain, folder
        self._units = {unit.target: unit for unit in units}
        expected = {unit: timings.expected(unit) for unit in units}
        # A file that would outlast all the rest has its cubins assembled side by side, to the same bytes.
        even_share = sum(expected.values()) / pool.slots
        self._threads = {u: min(len(u.code), pool.slots) if expected[u] > even_share else 1 for u in units}
        self._tickets = {u: Ticket(expected[u], u.gigabytes * max(self._threads[u], 1)) for u in units}
        self._pool, self._objects, self._timings, self._reporter = pool, objects, timings, job.cache.reporter
        self._token = secrets.token_hex(16)
        self._lock = threading.Lock()
        self._enqueued = False
        self._estimate = Estimate(expected)
        self.failure: Failure | None = None
        self.error: OSError | KilnError | None = None  # our own, such as a full disk

    @contextlib.contextmanager
    def listening(self, progress: Progress) -> Iterator[str]:
        """Yields the value of WHEELKILN_POOL, by which launchers find this."""
        stop = threading.Event()
        with socket.create_server(("127.0.0.1", 0), backlog=len(self._units) + 8) as server:
            server.settimeout(0.25)
            acceptor = threading.Thread(target=self._accept, args=(server, stop, progress), daemon=True)
            acceptor.start()
            try:
                yield f"{server.getsockname()[1]}:{self._token}"
            finally:
                stop.set()
                acceptor.join()
                self._pool.release(self._tickets.values())

    def _accept(self, server: socket.socket, stop: threading.Event, progress: Progress) -> None:
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                connection, _ = server.accept()
                connection.settimeout(None)
                threading.Thread(target=self._attend, args=(connection,), daemon=True).start()
            with self._lock:
                progress(*self._estimate.at(time.monotonic(), self._pool.slots))

    def _attend(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), connection, connection.makefile("rwb") as stream:
            hello = _receive(stream)
            if not (isinstance(hello, dict) and hello.get("token") == self._token):
                return
            unit = self._units[hello["target"]]
            with self._lock:
                # Not before: while CMake configures, other builds have better use for the cores.
                if not self._enqueued:
                    self._pool.enqueue(self._tickets.values())
                self._enqueued = True
            succeeded = False
            try:
                succeeded = self._compile(unit, stream)
            finally:
                self._close(unit, succeeded)
            _send(stream, "done" if succeeded else "stop")

    def _compile(self, unit: Unit, stream: BufferedIOBase) -> bool:
        while self._pool.wait(ticket := self._tickets[unit]):
            started = time.monotonic()
            with self._lock:
                self._estimate.started.setdefault(unit, started)
            threads = 1 if ticket.gigabytes == ALL_MEMORY else self._threads[unit]
            more = [f"--threads={threads}"] if threads > 1 else []
            _send(stream, " ".join(["compile", *more, *report_flags(unit, self._toolchain)]))
            result = _receive(stream)
            if result["status"] == 0:
                return self._keep(unit, result, time.monotonic() - started)
            was_killed = result["status"] in _KILLED or _OUT_OF_MEMORY.search(result["output"])
            if not was_killed or ticket.gigabytes == ALL_MEMORY:
                self.failure = self.failure or Failure(unit, result["output"] or f"{_name(unit)}: Killed")
                return False
            self._retry_alone(unit, ticket)
        return False

    def _keep(self, unit: Unit, result: Mapping[str, Any], seconds: float) -> bool:
        try:
            read = files_read(unit, self._folder, result["depfile"])
            self._objects.keep(unit.key, unit, Path(result["object"]), read)
            self._timings.record(unit, seconds, result["cpu"])
        except (OSError, KilnError) as error:
            self.error = error
        return self.error is None

    def _retry_alone(self, unit: Unit, ticket: Ticket) -> None:
        self._pool.slow_down()
        self._reporter.warn(
            f"the compiler ran out of memory on {_name(unit)}. That file is tried again alone, "
            f"and the rest go on with {self._pool.slots} at a time."
        )
        with self._lock:
            self._tickets[unit] = Ticket(ticket.seconds, ALL_MEMORY)
            self._pool.enqueue([self._tickets[unit]])
        self._pool.release([ticket])

    def _close(self, unit: Unit, succeeded: bool) -> None:
        """After a failure nothing more starts, but what is running may finish and be kept."""
        with self._lock:
            self._estimate.finished[unit] = time.monotonic()
            unstarted = set() if succeeded else self._tickets.keys() - self._estimate.started.keys()
            self._pool.release(self._tickets[other] for other in (unit, *unstarted))


class Estimate:
    """Each file's weight is fixed and its share done only grows, so the fraction never falls."""

    def __init__(self, expected: Mapping[Unit, float]) -> None:
        self._expected = expected
        self.started: dict[Unit, float] = {}  # its first try
        self.finished: dict[Unit, float] = {}

    def at(self, now: float, slots: int) -> tuple[float, str]:
        expected = self._expected
        spent = {unit: self.finished.get(unit, now) - started for unit, started in self.started.items()}
        done = sum(
            seconds if unit in self.finished else min(spent.get(unit, 0), seconds * _OVERDUE)
            for unit, seconds in expected.items()
        )
        fraction = done / (sum(expected.values()) + _LINK_SECONDS)
        # The time left goes by this machine's pace, from the files that are done or overdue.
        telling = [unit for unit in spent if unit in self.finished or spent[unit] > expected[unit]]
        pace = (1 + sum(spent[unit] for unit in telling)) / (1 + sum(expected[unit] for unit in telling))
        left = [
            max(seconds * pace - spent.get(unit, 0), spent.get(unit, 0) * (1 / _OVERDUE - 1))
            for unit, seconds in expected.items()
            if unit not in self.finished
        ]
        if not left:
            return fraction, "linking"
        eta = duration(max(*left, sum(left) / slots))
        names = ", ".join(_name(unit) for unit in spent if unit not in self.finished) or "waiting"
        return fraction, f"{len(left)} of {len(expected)} files left, about {eta}: {names}"


def _name(unit: Unit) -> str:
    return unit.file.rpartition("/")[2]


def _send(stream: BufferedIOBase, word: str) -> None:
    stream.write(word.encode() + b"\n")
    stream.flush()


def _receive(stream: BufferedIOBase) -> Any:
    return json.loads(stream.readline(_MESSAGE_LIMIT))
