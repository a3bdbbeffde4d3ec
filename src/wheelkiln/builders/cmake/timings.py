"""How long each file took last time, so that the longest can start first and shards can be even."""

import contextlib
import math

from wheelkiln.builders.cmake.units import Unit
from wheelkiln.model.cells import Build
from wheelkiln.store.artifacts import Artifacts
from wheelkiln.store.cache import Cache
from wheelkiln.system.files import digest_of, write_atomic

_KIND = "timings"
_LEAST = 0.1


class Timings:
    def __init__(self, cache: Cache, build: Build, objects: Artifacts) -> None:
        self._cache, self._build, self._objects = cache, build, objects

    def expected(self, unit: Unit) -> float:
        """By this machine's record, or else by the recipe's guess."""
        return self._here(unit) or max(unit.seconds, _LEAST)

    def shared(self, unit: Unit) -> float | None:
        """By the shared cache's record, which every machine sees alike."""
        return _seconds(self._objects.shared_note(_KIND, self._key(unit)))

    def record(self, unit: Unit, seconds: float, cpu_seconds: float) -> None:
        """Other machines get the CPU's where it is known, as that does not depend on this one's load."""
        self.remember(unit, seconds)
        self._send(unit, cpu_seconds or seconds)

    def remember(self, unit: Unit, seconds: float) -> None:
        write_atomic(self._cache.path(_KIND, self._key(unit)), f"{seconds:.1f}")

    def share(self, unit: Unit) -> None:
        """For an object that was compiled here before there was a shared cache."""
        if seconds := self._here(unit):
            self._send(unit, seconds)

    def _send(self, unit: Unit, seconds: float) -> None:
        self._objects.share_note(_KIND, self._key(unit), f"{seconds:.1f}".encode())

    def _here(self, unit: Unit) -> float | None:
        with contextlib.suppress(OSError):
            return _seconds(self._cache.path(_KIND, self._key(unit)).read_bytes())
        return None

    def _key(self, unit: Unit) -> str:
        # Defines can leave out most of a file, and two modules can compile it with different ones.
        return digest_of([self._build.package, self._build.abi, unit.file, unit.code, unit.prelude])[:16]


def _seconds(text: bytes | None) -> float | None:
    try:
        seconds = float(text or "")
    except ValueError:
        return None
    return max(seconds, _LEAST) if math.isfinite(seconds) else None
