"""The cache: folders keyed by their inputs, each either whole or absent."""

import contextlib
import json
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wheelkiln.system.files import expanded, remove, replace
from wheelkiln.system.terminal import Reporter

FORMAT = 1

_ANY_ACCOUNT = 0o666
_DOOR = "door"  # held to come in, and for the whole of a pruning

_ours: "weakref.WeakValueDictionary[Path, Presence]" = weakref.WeakValueDictionary()
_entering = threading.Lock()

_LIST_FILE = "seal.json"
_TREE = "t"  # one letter, for Windows' limit on paths

Facts = dict[str, Any]


def default_root() -> Path:
    if chosen := os.environ.get("WHEELKILN_CACHE"):
        return expanded(chosen).resolve()
    import platformdirs

    return platformdirs.user_cache_path("wheelkiln", appauthor=False, opinion=False)


class Cache:
    def __init__(self, root: Path, reporter: Reporter) -> None:
        # Each format has its own folder, so two releases can share one cache.
        self.root = root / f"v{FORMAT}"
        self.locks = self.root / "locks"
        self.reporter = reporter
        self._presence: Presence | None = None

    def _enter(self) -> None:
        """From its first use on, `cache prune` sees this process. One that is under way is waited for."""
        if self._presence is None:
            with contextlib.suppress(OSError):  # a cache that cannot be written can still be read
                self._presence = enter(
                    self.locks, lambda: self.reporter.note("Waiting for `wheelkiln cache prune` to end")
                )

    def path(self, kind: str, key: str) -> Path:
        if self._presence is None and self.root.is_dir():  # looking into no cache makes none
            self._enter()
        return self.root / kind / key

    def find(self, kind: str, key: str, is_sound: Callable[[Path], bool] = Path.is_dir) -> Path | None:
        folder = self.path(kind, key)
        if not (self._marker(kind, key).exists() and is_sound(folder)):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._marker(kind, key))  # the last use, for pruning
        return folder

    def entry(
        self,
        kind: str,
        key: str,
        fill: Callable[[Path], object],
        is_sound: Callable[[Path], bool] = Path.is_dir,
    ) -> Path:
        """The entry's folder, filled first if it is missing or damaged.

        It is filled in place, since environments cannot be moved, and counts once its marker is written.
        """
        if found := self.find(kind, key, is_sound):
            return found
        with self.lock(kind, key):
            if found := self.find(kind, key, is_sound):
                return found
            folder = self.path(kind, key)
            if self._marker(kind, key).exists():
                self.reporter.note(f"{kind}/{key} in the cache is damaged or out of date, and is made again.")
            self._marker(kind, key).unlink(missing_ok=True)
            remove(folder)
            folder.mkdir(parents=True)
            try:
                fill(folder)
            except BaseException:
                remove(folder)
                raise
            self._marker(kind, key).touch()
            return folder

    def lock(self, kind: str, key: str) -> contextlib.AbstractContextManager[None]:
        self._enter()
        return locked(
            self.lock_file(kind, key),
            lambda: self.reporter.note(f"Waiting for other work on {kind}/{key} in the cache"),
        )

    def lock_file(self, kind: str, key: str) -> Path:
        return self.locks / f"{kind}-{key}.lock"

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the cache's disk, gone afterwards."""
        self._enter()
        (self.root / "tmp").mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="", dir=self.root / "tmp"))
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):
                remove(folder)

    def log(self, name: str) -> Path:
        """An empty log file."""
        self._enter()
        path = self.root / "logs" / f"{name}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        return path

    def _marker(self, kind: str, key: str) -> Path:
        return self.root / kind / f"{key}.done"


@dataclass(frozen=True)
class ListedTree:
    tree: Path
    facts: Facts


@dataclass(frozen=True)
class TreeSlot:
    """The place of an entry that lists its own files, so that damage is noticed and it is made again."""

    cache: Cache
    kind: str
    key: str
    still_holds: Callable[[ListedTree], bool] = lambda entry: True
    checksums: bool = True  # without them, only missing files and changed sizes are noticed
    closed: bool = False  # an added file is damage too

    @property
    def tree(self) -> Path:
        return self.cache.path(self.kind, self.key) / _TREE

    def find(self) -> ListedTree | None:
        folder = self.cache.find(self.kind, self.key, self._is_sound)
        return _open(folder)[0] if folder else None

    def get(self, make: Callable[[Path], Facts | None]) -> ListedTree:
        """The entry, made first if need be. `make` fills an empty folder and may return facts to keep.

        That folder lies elsewhere and is moved here: a child process that outlives a killed run
        can then never write into the entry.
        """

        def fill(folder: Path) -> None:
            with self.cache.scratch() as scratch:
                (scratch / _TREE).mkdir()
                facts = make(scratch / _TREE) or {}
                replace(scratch / _TREE, self.tree)
            files = {name: self._stamp(file) for name, file in files_under(self.tree)}
            (folder / _LIST_FILE).write_text(json.dumps({"facts": facts, "files": files}), encoding="utf-8")

        return _open(self.cache.entry(self.kind, self.key, fill, self._is_sound))[0]

    def _stamp(self, file: os.DirEntry[str]) -> tuple[int, int, int | None]:
        status = file.stat(follow_symlinks=False)
        checked = self.checksums and not file.is_symlink()
        return status.st_size, status.st_mtime_ns, _checksum(file.path) if checked else None

    def _is_sound(self, folder: Path) -> bool:
        try:
            entry, files = _open(folder)
            found = dict(files_under(entry.tree))
            intact = all(_is_intact(found[name], *stamp) for name, stamp in files.items())
            if self.closed and files.keys() != found.keys():
                return False
            return intact and entry.tree.is_dir() and self.still_holds(entry)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return False


def _open(folder: Path) -> tuple[ListedTree, dict[str, Any]]:
    listed = json.loads((folder / _LIST_FILE).read_bytes())
    return ListedTree(folder / _TREE, listed["facts"]), listed["files"]


def files_under(root: Path | str, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """By relative name. On Windows a listing holds sizes and times, so no file has to be opened."""
    with os.scandir(root) as listing:
        members = list(listing)
    for member in members:
        if not member.is_dir():
            yield prefix + member.name, member
        elif member.name != "__pycache__" and not member.is_symlink():
            yield from files_under(member.path, f"{prefix}{member.name}/")


def _is_intact(file: os.DirEntry[str], size: int, modified: int, checksum: int | None) -> bool:
    """A file is read only when its time has changed, as it does when a cache is copied."""
    status = file.stat(follow_symlinks=False)
    return status.st_size == size and (
        status.st_mtime_ns == modified or checksum is None or _checksum(file.path) == checksum
    )


def _checksum(path: str) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


@contextlib.contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None, mode: int = 0o644) -> Iterator[None]:
    """A lock between processes. The system frees it when its holder dies."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, mode=mode)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        on_wait()
        lock.acquire(poll_interval=0.2)
    try:
        yield
    finally:
        lock.release()


class Presence:
    """A lock that says that this process uses a cache. It ends with its last reference, or the process."""

    def __init__(self, locks: Path) -> None:
        import filelock

        self.path = locks / f"user-{os.getpid()}-{os.urandom(4).hex()}.lock"
        lock = filelock.FileLock(self.path, mode=_ANY_ACCOUNT, thread_local=False)
        lock.acquire()
        weakref.finalize(self, _leave, lock.release, self.path)


def enter(locks: Path, on_wait: Callable[[], None]) -> Presence:
    with _entering:
        presence = _ours.get(locks)
        if presence is None or not presence.path.exists():
            with locked(locks / _DOOR, on_wait, _ANY_ACCOUNT):
                presence = _ours[locks] = Presence(locks)
        return presence


@contextlib.contextmanager
def door_shut(locks: Path) -> Iterator[bool]:
    """Nobody comes in during the block. Gives whether another process is inside."""
    with locked(locks / _DOOR, mode=_ANY_ACCOUNT):
        own = _ours.get(locks)
        others = [path for path in locks.glob("*.lock") if not (own and path == own.path)]
        held = [path for path in others if not _is_free(path)]
        for path in others:
            if path.name.startswith("user-") and path not in held:  # left by a run that was killed
                _leave(bool, path)
        yield bool(held)


def _leave(release: Callable[[], object], path: Path) -> None:
    with contextlib.suppress(OSError):
        release()
        path.unlink(missing_ok=True)


def _is_free(path: Path) -> bool:
    import filelock

    try:
        with filelock.FileLock(path, timeout=0):
            return True
    except filelock.Timeout:
        return False
    except PermissionError:  # another account's lock on one entry; a running process has a user's lock too
        if path.name.startswith("user-"):
            raise
        return True
