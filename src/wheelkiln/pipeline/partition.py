"""Which shard compiles which file. Shards agree through the shared cache, without a lock.

The first to start stores the partition, and none uploads anything before that. So a shard that looks at
the shared cache and afterwards still finds no partition has seen what the first one saw, and works out
the same. Nothing that is only on one machine goes into it.
"""

import heapq
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from wheelkiln.store.cache import FORMAT, Cache
from wheelkiln.store.shared import Store, read_from, write_to
from wheelkiln.system.errors import KilnError
from wheelkiln.system.files import digest_of


class Shard(NamedTuple):
    number: int  # from 1
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


@dataclass(frozen=True)
class Partition:
    count: int
    shards: Mapping[str, int]  # by the name of each file that the shared cache lacked
    seconds: Mapping[str, float]  # that each is expected to take

    @classmethod
    def balanced(cls, seconds: Mapping[str, float], count: int) -> "Partition":
        """The longest file that is left goes to the shard that has least."""
        loads = [(0.0, number) for number in range(1, min(count, len(seconds)) + 1)]
        shards = {}
        for name in sorted(seconds, key=lambda name: (-seconds[name], name)):
            load, shards[name] = loads[0]
            heapq.heapreplace(loads, (load + seconds[name], shards[name]))
        return cls(count, shards, seconds)

    def shard_of(self, name: str) -> int:
        """A file that was cached has a shard too, in case it is lost meanwhile."""
        return self.shards.get(name) or int(digest_of(name), 16) % self.count + 1


class Partitions:
    """Those in the shared cache. Each method raises OSError or KilnError when that cannot be used."""

    def __init__(self, store: Store, cache: Cache) -> None:
        self._store, self._cache = store, cache

    def agree(
        self, wheel_keys: Sequence[str], count: int, lacking: Callable[[], Mapping[str, float]]
    ) -> Partition:
        """`lacking` gives the seconds of each file that is to be compiled, from the shared cache alone."""
        key = digest_of([sorted(wheel_keys), count])[:40]
        partition = self._read(key)
        if partition is None:
            ours = Partition.balanced(lacking(), count)
            if self._read(key) is None:
                self._write(key, ours)
            partition = self._read(key) or ours
        # Every shard writes these, so one that may not write learns it before it compiles.
        for wheel_key in wheel_keys:
            self._write(wheel_key, partition)
        return partition

    def last_of(self, wheel_key: str) -> Partition | None:
        """For the job that links, which knows neither the number of shards nor their other builds."""
        return self._read(wheel_key)

    def _read(self, key: str) -> Partition | None:
        if (text := read_from(self._store, _name(key), self._cache)) is None:
            return None
        try:
            stored = json.loads(text)
            count, shards = int(stored["count"]), {name: int(n) for name, n in stored["shards"].items()}
            if count > 0 and all(1 <= number <= count for number in shards.values()):
                return Partition(count, shards, {name: float(stored["seconds"][name]) for name in shards})
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise KilnError(f"its file {_name(key)} is damaged.", "Delete that file, and run every shard again.")

    def _write(self, key: str, partition: Partition) -> None:
        write_to(self._store, _name(key), json.dumps(asdict(partition)).encode(), self._cache)


def _name(key: str) -> str:
    return f"v{FORMAT}/shards/{key}.json"
