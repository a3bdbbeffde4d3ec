"""The cache that machines share. It is a folder, or one of the servers of `fetch.servers`."""

import shutil
from pathlib import Path
from typing import Protocol

from wheelkiln.store.cache import Cache
from wheelkiln.system.files import copy_atomic, remove


class Store(Protocol):
    """Each raises OSError or KilnError when the store cannot be used."""

    location: str

    def get(self, name: str, target: Path) -> bool:
        """False when the store does not hold `name`."""

    def size(self, name: str) -> int | None:
        """None if there is no such file, and -1 if a server does not say."""

    def put(self, name: str, source: Path) -> None:
        """Readers see all of it or nothing."""

    def delete(self, name: str) -> None:
        """It may be gone already. A name that ends in a slash is a folder whose files have been deleted."""


class SharedFolder:
    def __init__(self, root: Path) -> None:
        self._root, self.location = root, str(root)

    def get(self, name: str, target: Path) -> bool:
        try:
            shutil.copyfile(self._root / name, target)
        except FileNotFoundError:
            return False
        return True

    def size(self, name: str) -> int | None:
        try:
            return (self._root / name).stat().st_size
        except FileNotFoundError:
            return None

    def put(self, name: str, source: Path) -> None:
        copy_atomic(source, self._root / name)

    def delete(self, name: str) -> None:
        remove(self._root / name)


def read_from(store: Store, name: str, cache: Cache) -> bytes | None:
    with cache.scratch() as scratch:
        return (scratch / "file").read_bytes() if store.get(name, scratch / "file") else None


def write_to(store: Store, name: str, content: bytes, cache: Cache) -> None:
    with cache.scratch() as scratch:
        (scratch / "file").write_bytes(content)
        store.put(name, scratch / "file")
