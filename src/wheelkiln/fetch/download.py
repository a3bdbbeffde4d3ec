"""Files by their sha256: fetched once, resumed when cut off, and checked each time they are used."""

import contextlib
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from wheelkiln.fetch.network import mirrored, package_index
from wheelkiln.store.cache import Cache
from wheelkiln.system.errors import KilnError, Unreachable
from wheelkiln.system.files import file_name, local_path, replace, sha256_file
from wheelkiln.system.secrets import redact
from wheelkiln.system.terminal import Progress, Reporter
from wheelkiln.system.text import size

KIND = "downloads"
PARTIAL_KIND = "partial"
MAX_BYTES = 4 << 30
_STAMP_FILE = ".checked"
LARGE_BYTES = 32 << 20


@dataclass(frozen=True)
class Downloader:
    """Where fetched things are kept, and whether the network may be used for them."""

    cache: Cache
    offline: bool = False
    prefers_installed: bool = False  # a Python or torch that the machine has is taken, to spare a download

    @property
    def reporter(self) -> Reporter:
        return self.cache.reporter


def download(
    url: str, sha256: str, downloader: Downloader, *, max_bytes: int = MAX_BYTES, quiet: bool = False
) -> Path:
    """The file at `url`, which may also be a path, in the cache under its own name. Do not change it.

    Raises `Unreachable` when no usable answer came, and a plain `KilnError` for the wrong bytes.
    """

    def step(again: bool) -> AbstractContextManager[Progress]:
        title = f"Download {name}{' again' if again else ''}"
        return (
            contextlib.nullcontext(lambda fraction, text: None) if quiet else downloader.reporter.step(title)
        )

    def fill(folder: Path) -> None:
        address = mirrored(url)
        if downloader.offline and local_path(address) is None:
            raise not_cached(name)
        # A partial file outlives the process, so that the next run goes on from where it ends.
        partial = downloader.cache.path(PARTIAL_KIND, key)
        partial.parent.mkdir(parents=True, exist_ok=True)
        _receive_checked(address, sha256, partial, max_bytes, step)
        replace(partial, folder / name)

    name, key = file_name(url), _key(sha256)
    return _file_in(downloader.cache.entry(KIND, key, fill, lambda folder: _holds(folder, sha256)))


def sha256_served(url: str, downloader: Downloader) -> str:
    """The hash of what `url` serves now. It is kept under that hash, so only a pin brings it into use."""
    address, name = mirrored(url), file_name(url)
    if downloader.offline and local_path(address) is None:
        raise not_cached(name)
    with downloader.cache.scratch() as scratch:
        with downloader.reporter.step(f"Download {name}") as progress:
            _receive(address, scratch / name, MAX_BYTES, progress)
        found = sha256_file(scratch / name)
        downloader.cache.entry(KIND, _key(found), lambda folder: replace(scratch / name, folder / name))
    return found


def from_index(
    project: str, is_it: Callable[[str], bool], what: str, sha256: str, downloader: Downloader
) -> Path:
    """The file of a project on the user's package index whose name `is_it` accepts."""
    if found := cached(sha256, downloader.cache):
        return found
    index = package_index()
    if downloader.offline and local_path(index) is None:
        raise not_cached(what)
    from wheelkiln.fetch.http import links

    listed = sorted(link for link in links(index, project) if is_it(link.name))  # .tar.gz before .zip
    if not listed:
        raise KilnError(
            f"{redact(index)} does not list {what}.", "Check the pin, and that the index carries it."
        )
    # Of a release's several wheels the hash chooses one. An index need not list hashes.
    named = [link for link in listed if link.sha256.lower() == sha256.lower()]
    unknown = [link for link in listed if not link.sha256 and link.name.endswith(".whl")]
    *others, last = named[:1] or unknown or listed[:1]
    for link in others:
        if sha256_served(link.url, downloader) == sha256.lower():
            return download(link.url, sha256, downloader)
    return download(last.url, sha256, downloader)


def cached(sha256: str, cache: Cache) -> Path | None:
    folder = cache.find(KIND, _key(sha256), lambda found: _holds(found, sha256))
    return _file_in(folder) if folder else None


def not_cached(what: str) -> Unreachable:
    return Unreachable(
        f"{what} is not in the cache, and --offline forbids a download.",
        "Run `wheelkiln fetch` with the same matrix where there is a network, and use that cache.",
    )


def _key(sha256: str) -> str:
    return sha256[:20].lower()  # short for Windows; the whole hash is checked on the content


def _file_in(folder: Path) -> Path:
    (file,) = folder.glob("[!.]*")
    return file


def _holds(folder: Path, sha256: str) -> bool:
    """A large file is hashed again only when its size or time has changed since it was last found whole."""
    try:
        file, stamp = _file_in(folder), folder / _STAMP_FILE
        pinned, status = sha256.lower(), file.stat()
        state = f"{pinned} {status.st_size} {status.st_mtime_ns}".encode()
        if status.st_size >= LARGE_BYTES and stamp.exists() and stamp.read_bytes() == state:
            return True
        if sha256_file(file) != pinned:
            return False
    except (OSError, ValueError):
        return False
    with contextlib.suppress(OSError):  # a read-only cache is only slower
        stamp.write_bytes(state)
    return True


def _receive_checked(
    url: str,
    sha256: str,
    partial: Path,
    max_bytes: int,
    step: Callable[[bool], AbstractContextManager[Progress]],
) -> None:
    for again in (False, True):
        with step(again) as progress:
            resumed = _receive(url, partial, max_bytes, progress)
            found = sha256_file(partial)
            if found == sha256.lower():
                return
            partial.unlink()
            if again or not resumed:  # otherwise the fault may be in the part that we already had
                raise KilnError(
                    f"{redact(url)} has the sha256 {found}, not the pinned {sha256}.",
                    "Nothing was kept. Find out why the file or its mirror changed "
                    "before you change the pin.",
                )


def _receive(url: str, partial: Path, max_bytes: int, progress: Progress) -> bool:
    """Complete `partial`. True if it was put together from more than one reply."""
    source = local_path(url)
    if source is None:
        from wheelkiln.fetch.http import Transfer

        return Transfer(url, partial, max_bytes, progress).run()
    if not source.is_file():
        raise KilnError(f"{source}: there is no such file.", "Check the path, or the mirror's folder.")
    if source.stat().st_size > max_bytes:
        raise KilnError(f"{source} is larger than the limit of {size(max_bytes)}.", "Check the path.")
    shutil.copyfile(source, partial)
    return False
