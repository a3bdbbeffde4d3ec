"""The machine and the user's wishes. Only the pipeline holds all of it, and hands each stage its part."""

import functools
import sys
from dataclasses import dataclass
from pathlib import Path

from wheelkiln.fetch.download import Downloader
from wheelkiln.fetch.servers import open_server
from wheelkiln.store.cache import Cache, default_root
from wheelkiln.store.shared import SharedFolder, Store
from wheelkiln.system.files import expanded, local_path
from wheelkiln.system.terminal import LiveBars, Reporter
from wheelkiln.toolchains import Compilers


@dataclass(frozen=True)
class Settings:
    offline: bool = False
    jobs: int | None = None  # default: what cores and free memory allow
    nvcc: Path | None = None  # an installed nvcc, in place of the pinned one
    cxx: Path | None = None  # an installed host compiler, likewise
    shared_cache: str | None = None  # a folder or a server's address, for objects and finished wheels


@dataclass(frozen=True)
class Host:
    cache: Cache
    settings: Settings

    @classmethod
    def create(cls, settings: Settings | None = None, cache_root: Path | None = None) -> "Host":
        reporter = LiveBars() if sys.stderr.isatty() else Reporter()
        return cls(Cache(cache_root or default_root(), reporter), settings or Settings())

    @property
    def reporter(self) -> Reporter:
        return self.cache.reporter

    @property
    def downloader(self) -> Downloader:
        return Downloader(self.cache, self.settings.offline, prefers_installed=bool(self.settings.nvcc))

    @property
    def compilers(self) -> Compilers:
        return Compilers(self.downloader, self.settings.nvcc, self.settings.cxx)

    @functools.cached_property
    def shared_store(self) -> Store | None:
        if not self.settings.shared_cache:
            return None
        if folder := local_path(self.settings.shared_cache):
            return SharedFolder(expanded(folder))
        server = open_server(self.settings.shared_cache)
        return None if self.settings.offline else server
