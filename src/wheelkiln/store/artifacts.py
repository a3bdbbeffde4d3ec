"""Compiled objects and finished wheels, kept by their inputs in the cache and in the shared cache.

The shared cache only saves time, so its failures are warnings. The methods for shards raise them.
"""

import contextlib
import io
import json
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from wheelkiln.store.cache import FORMAT, Cache
from wheelkiln.store.shared import Store, read_from, write_to
from wheelkiln.system.errors import KilnError, Unreachable
from wheelkiln.system.files import digest_of, sha256_file, write_atomic

T = TypeVar("T")

_DIGEST = "sha256"
_MANIFEST_LIMIT = 32  # entries in the shared store, of which the oldest give way
# zipfile takes a damaged header for encryption or for a method that it lacks, which are RuntimeErrors.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


class Artifacts:
    """Each entry is one file and its digest. A damaged entry counts as missing."""

    def __init__(self, cache: Cache, kind: str, shared: Store | None = None) -> None:
        self._cache, self._kind, self._location = cache, kind, shared and shared.location
        # Each is given up when the server fails it: one that is down costs half a minute a request.
        self._reading = self._writing = shared
        self._shared = shared

    def get(self, key: str) -> Path | None:
        if folder := self._cache.find(self._kind, key, _is_sound):
            if (store := self._writing) and not self._shared_marker(folder).exists():
                self._upload(store, key, _file_in(folder))
            return _file_in(folder)
        return self._download(store, key) if (store := self._reading) else None

    def put(self, key: str, file: Path) -> Path:
        kept = self._keep(key, file)
        if store := self._writing:
            self._upload(store, key, kept)
        return kept

    def manifest(self, key: str, parse: Callable[[Any], T]) -> Iterator[T]:
        """What was added under this key here, and then on other machines. Damaged entries are left out."""
        return _parsed(self._manifest_entries(key), parse)

    def add_to_manifest(self, key: str, entry: object) -> None:
        """Two machines that add at once can lose one entry in the shared store, until it is added again."""
        folder = self._cache.entry(self._kind, f"{key}-manifest", lambda _: None)
        text, file = json.dumps(entry), folder / f"{digest_of(entry)[:16]}.json"
        marker = file.with_suffix(f".{self._shared_marker(folder).name}")
        if not (file.exists() and file.read_bytes() == text.encode()):
            write_atomic(file, text)
        if not (store := self._writing) or marker.exists():
            return
        shared = self._shared_manifest(key)
        with self._writing_shared():
            self._extend_manifest(store, key, shared, entry)
            marker.touch()

    def share_note(self, kind: str, key: str, content: bytes) -> None:
        """A small fact about an entry. Its loss is not worth a second warning."""
        if store := self._writing:
            with contextlib.suppress(OSError, KilnError):
                write_to(store, f"v{FORMAT}/{kind}/{key}", content, self._cache)

    # For shards: these ask the shared store itself, whatever this machine holds or remembers of it.

    def shared_note(self, kind: str, key: str) -> bytes | None:
        return read_from(self._shared, f"v{FORMAT}/{kind}/{key}", self._cache) if self._shared else None

    def is_shared(self, key: str) -> bool:
        return bool(self._shared and self._shared.size(self._name(key)))

    def shared_manifest(self, key: str, parse: Callable[[Any], T]) -> list[T]:
        return list(_parsed(self._sound_manifest(key), parse))

    def share(self, key: str, file: Path, manifest: str, entry: object) -> None:
        assert self._shared
        if not self.is_shared(key):
            self._send(self._shared, key, file)
        self._extend_manifest(self._shared, manifest, self._sound_manifest(manifest), entry)

    def _sound_manifest(self, key: str) -> list[Any]:
        try:
            return self._read_manifest(self._shared, key) if self._shared else []
        except _DAMAGE:
            return []

    def _extend_manifest(self, store: Store, key: str, shared: list[Any], entry: object) -> None:
        if (ours := json.loads(json.dumps(entry))) not in shared:
            with self._cache.scratch() as scratch:
                with zipfile.ZipFile(scratch / "packed", "w", zipfile.ZIP_DEFLATED) as packed:
                    packed.writestr("manifest.json", json.dumps([ours, *shared][:_MANIFEST_LIMIT]))
                store.put(self._name(f"{key}-manifest"), scratch / "packed")

    def _manifest_entries(self, key: str) -> Iterator[Any]:
        seen = []
        folder = self._cache.find(self._kind, f"{key}-manifest")
        for file in sorted(folder.glob("*.json")) if folder else ():
            try:
                seen.append(json.loads(file.read_bytes()))
            except (OSError, ValueError):
                continue
            yield seen[-1]
        yield from (entry for entry in self._shared_manifest(key) if entry not in seen)

    def _shared_manifest(self, key: str) -> list[Any]:
        if store := self._reading:
            with self._reading_shared():
                return self._read_manifest(store, key)
        return []

    def _read_manifest(self, store: Store, key: str) -> list[Any]:
        if (content := read_from(store, self._name(f"{key}-manifest"), self._cache)) is None:
            return []
        with zipfile.ZipFile(io.BytesIO(content)) as packed:
            entries = json.loads(packed.read("manifest.json"))
        return entries if isinstance(entries, list) else []

    def _keep(self, key: str, file: Path) -> Path:
        def fill(folder: Path) -> None:
            (folder / "file").mkdir()
            shutil.copyfile(file, folder / "file" / file.name)
            (folder / _DIGEST).write_text(sha256_file(file), encoding="ascii")

        return _file_in(self._cache.entry(self._kind, key, fill, _is_sound))

    def _shared_marker(self, folder: Path) -> Path:
        """Says that this store has the entry, so that work done before a store was named reaches it once."""
        return folder / f"shared-{digest_of(self._location)[:12]}"

    def _upload(self, store: Store, key: str, file: Path) -> None:
        with self._writing_shared():
            self._send(store, key, file)

    def _send(self, store: Store, key: str, file: Path) -> None:
        # A zip of one member carries the file's name and a checksum in one atomic piece.
        with self._cache.scratch() as scratch:
            with zipfile.ZipFile(scratch / "packed", "w") as packed:
                packed.write(file, file.name)
            store.put(self._name(key), scratch / "packed")
            self._shared_marker(file.parents[1]).touch()

    def _download(self, store: Store, key: str) -> Path | None:
        with self._reading_shared(), self._cache.scratch() as scratch:
            if store.get(self._name(key), scratch / "packed"):
                with zipfile.ZipFile(scratch / "packed") as packed:
                    (member,) = packed.namelist()
                    kept = self._keep(key, Path(packed.extract(member, scratch / "file")))
                self._shared_marker(kept.parents[1]).touch()
                return kept
        return None

    @contextlib.contextmanager
    def _writing_shared(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KilnError) as error:
            self._cache.reporter.warn(f"the shared cache cannot be written: {error}")
            if isinstance(error, Unreachable):
                self._writing = None

    @contextlib.contextmanager
    def _reading_shared(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KilnError, *_DAMAGE) as error:
            self._cache.reporter.warn(f"the shared cache cannot be read, so this is built here: {error}")
            if isinstance(error, Unreachable):
                self._reading = None

    def _name(self, key: str) -> str:
        return f"v{FORMAT}/{self._kind}/{key}.zip"


def _parsed(entries: Iterable[Any], parse: Callable[[Any], T]) -> Iterator[T]:
    for entry in entries:
        try:
            parsed = parse(entry)
        except (TypeError, ValueError):
            continue
        yield parsed


def _file_in(folder: Path) -> Path:
    return next((folder / "file").iterdir())


def _is_sound(folder: Path) -> bool:
    try:
        return (folder / _DIGEST).read_bytes() == sha256_file(_file_in(folder)).encode()
    except (OSError, StopIteration):
        return False
