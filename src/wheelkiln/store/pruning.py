"""What the cache holds, and which of it to drop."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from wheelkiln.store.cache import Cache, locked
from wheelkiln.system.files import remove

DAY = 24 * 3600

KINDS = {
    "downloads": "archives, wheels and conda packages",
    "sources": "unpacked sources",
    "prepared": "sources with their edits",
    "toolchains": "compilers and CUDA toolkits",
    "pythons": "Pythons and their headers",
    "emulators": "Wine and qemu",
    "envs": "environments with torch",
    "sdks": "torch's headers and libraries",
    "build-tools": "build requirements",
    "test-packages": "test requirements",
    "test-programs": "programs for wheelkiln's own tests",
    "test-wheels": "sample wheels for wheelkiln's own tests",
    "objects": "compiled files",
    "wheels": "finished wheels",
    "backend-wheels": "wheels as a project's own backend made them",
    "numbered": "finished wheels under an index's revision",
    "probes": "what installed programs answered",
    "timings": "how long each file took to compile",
    "trials": "evidence from trying a toolchain on a small package",
    "partial": "interrupted downloads",
    "logs": "logs",
    "tmp": "work in progress",
    "uv": "uv's cache, less what it shares with the above",
    "sccache": "sccache's objects",
}
_WHOLE = ("uv", "sccache")  # other programs' caches, which are kept or dropped in one piece
_LINKED_TO_UV = ("envs", "sdks")
_LOOSE = ("timings", "trials", "partial", "logs", "tmp")  # have no marker, and need none
# short-root is the only record of a folder outside the cache. An unreachable source that was forgotten
# would change which source the next build takes, and a forgotten look-up which hashes it trusts.
_KEPT = ("short-root", "unreachable", "looked-up")


@dataclass(frozen=True)
class Item:
    kind: str
    path: Path
    last_use: float
    sizes: dict[int, int]  # by inode, since environments share their files
    abandoned: bool = False  # by a run that was killed

    @property
    def marker(self) -> Path:
        return self.path.with_name(f"{self.path.name}.done")


def survey(cache: Cache) -> list[Item]:
    items = []
    for folder in sorted(cache.root.glob("*"), key=lambda folder: (folder.name in _WHOLE, folder.name)):
        if folder.name in _WHOLE:
            items.append(_item(folder.name, folder))
        elif folder.name not in _KEPT:
            items += _items_in(folder)
    return items


def bytes_by_kind(items: Sequence[Item]) -> dict[str, int]:
    """A file with several links counts once, for the first kind that has it."""
    totals: Counter[str] = Counter()
    seen: set[int] = set()
    for item in items:
        totals[item.kind] += sum(size for inode, size in item.sizes.items() if inode not in seen)
        seen.update(item.sizes)
    return dict(totals)


def total_bytes(items: Sequence[Item]) -> int:
    return sum(bytes_by_kind(items).values())


def choose(items: Sequence[Item], *, days: float, max_bytes: int | None) -> list[Item]:
    """What is abandoned or older than `days`, then the least recently used until the rest fits."""
    now = time.time()
    links = Counter(inode for item in items for inode in item.sizes)
    total = total_bytes(items)
    chosen: dict[Path, Item] = {}
    for item in sorted(items, key=lambda item: (not item.abandoned, item.last_use)):
        too_large = max_bytes is not None and total > max_bytes
        if not (item.abandoned or too_large or now - item.last_use >= days * DAY):
            continue
        # An environment's files stay on disk for as long as uv's cache links to them.
        with_it = [other for other in items if other.kind == "uv"] if item.kind in _LINKED_TO_UV else []
        for each in (each for each in (item, *with_it) if each.path not in chosen):
            chosen[each.path] = each
            links.subtract(each.sizes.keys())
            total -= sum(size for inode, size in each.sizes.items() if not links[inode])
    return list(chosen.values())


def drop(cache: Cache, item: Item) -> None:
    """The marker goes first, so that an interruption leaves nothing that looks whole."""
    with locked(cache.lock_file(item.kind, item.path.name)):
        if not (item.abandoned and item.marker.exists()):
            item.marker.unlink(missing_ok=True)
            remove(item.path)


def _items_in(folder: Path) -> Iterator[Item]:
    kind = folder.name
    for path in sorted(folder.glob("*")):
        marker = path.with_name(f"{path.name}.done")
        if marker.exists():
            yield _item(kind, path, marker=marker)
        elif kind in KINDS and path.suffix != ".done":
            item = _item(kind, path)
            idle = time.time() - item.last_use > 3600
            abandoned = kind not in _LOOSE or (kind == "tmp" and idle)
            yield Item(kind, path, item.last_use, item.sizes, abandoned)


def _item(kind: str, path: Path, marker: Path | None = None) -> Item:
    files = list(_statuses(path))
    last_use = max((status.st_mtime for status in (_statuses(marker) if marker else files)), default=0)
    return Item(kind, path, last_use, {status.st_ino: status.st_size for status in files})


def _statuses(path: Path) -> Iterator[os.stat_result]:
    inside = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
    for file in (str(path), *inside):
        try:
            yield os.lstat(file)
        except OSError:  # a running build has just removed it
            continue
