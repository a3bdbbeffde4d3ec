"""Reading files within a limit, and writing them so that a kill leaves the old or the new."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import pkgutil
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from wheelkiln.system.errors import InputError, NewerFormat
from wheelkiln.system.text import decode, size

JSON_LIMIT = 64 << 20
SET_ASIDE = ".replaced"
_SETTLED_SECONDS = 3  # more than the coarsest file system's clock


def read_bytes(path: Path, limit: int) -> bytes:
    """A user's file, refused without being read whole when it is over `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        cause = "it is a folder" if path.is_dir() else error.strerror
        raise InputError(f"{path}: cannot be read: {cause}.", "Check the path.") from None
    if len(data) > limit:
        raise InputError(
            f"{path}: larger than the limit of {size(limit)}.", "Check that it is the right file."
        )
    return data


def read_text(path: Path, limit: int) -> str:
    return decode(read_bytes(path, limit))


def replace(source: Path, target: Path) -> None:
    """os.replace, patient with Windows, which refuses while a reader or a virus scanner has the file."""
    for pause in (0.01, 0.05, 0.2, 0.5, 1, 2) if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(pause)
    os.replace(source, target)


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path to fill. It becomes `target` when the block ends well, and vanishes otherwise."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        yield partial
        replace(partial, target)
    except OSError as error:
        if error.filename in (partial, str(partial)):  # a name that the user has never seen
            error.filename = str(target)
        raise
    finally:
        remove(partial)


def write_atomic(target: Path, content: bytes | str) -> None:
    with staged(target) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_atomic(source: Path, target: Path) -> None:
    with staged(target) as partial:
        shutil.copyfile(source, partial)


def set_aside(path: Path, digest: str) -> Path:
    """Makes room for another file of this name, and loses nothing."""
    target = path.parent / SET_ASIDE / digest[:12] / path.name
    target.parent.mkdir(parents=True, exist_ok=True)
    replace(path, target)
    return target


def remove(path: Path) -> None:
    """Delete a file or a tree if it is there, read-only members too."""
    if path.is_symlink() or not path.is_dir():
        try:
            path.unlink(missing_ok=True)
        except PermissionError:  # Windows does not delete a read-only file
            path.chmod(stat.S_IRWXU)
            path.unlink()
        return
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for member in path.rglob("*"):
            if not member.is_symlink():
                member.chmod(stat.S_IRWXU)
        shutil.rmtree(path)


def sha256_file(path: Path) -> str:
    """Several stages ask for the same wheel's. A file that has just changed may do so again unnoticed."""
    state = path.stat()
    if state.st_size < 1 << 18 or time.time() - max(state.st_mtime, state.st_ctime) < _SETTLED_SECONDS:
        return _hashed(path)
    return _remembered(path, (state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns))


@functools.lru_cache(256)
def _remembered(path: Path, _state: tuple[int, ...]) -> str:
    return _hashed(path)


def _hashed(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def sha256_tree(root: Path) -> str:
    """A digest of the names and contents under a folder, the same wherever the folder is."""
    files = (path for path in root.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return digest_of({path.relative_to(root).as_posix(): sha256_file(path) for path in files})


def digest_of(value: object) -> str:
    """A key for JSON-like inputs."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def to_json(value: object) -> str:
    return json.dumps(value, indent=1) + "\n"


def parse_document(data: bytes | str, origin: object, kind: str, newest_format: int) -> dict[str, Any]:
    """A stored JSON document whose `format` this release can read."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{origin}: not valid JSON: {error}.", f"Use {kind} as wheelkiln wrote it."
        ) from None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise InputError(
            f"{origin}: not {kind}: it has no format number.", "Check that it is the right file."
        )
    if document["format"] > newest_format:
        raise NewerFormat(
            f"{origin}: {kind} of format {document['format']}; this wheelkiln reads up to {newest_format}.",
            "Upgrade wheelkiln.",
        )
    return document


def read_document(path: Path, kind: str, newest_format: int) -> dict[str, Any]:
    return parse_document(read_bytes(path, JSON_LIMIT), path, kind, newest_format)


@functools.cache
def load_table(package: str, name: str) -> dict[str, Any]:
    """`name`.toml in `package`. The .pyz holds `name`.json in its place, as Python 3.9 reads no TOML."""
    table: dict[str, Any]
    try:
        table = json.loads(pkgutil.get_data(package, f"{name}.json") or b"")
    except OSError:
        import tomllib

        table = tomllib.loads((pkgutil.get_data(package, f"{name}.toml") or b"").decode())
    return table


def expanded(path: str | Path) -> Path:
    """With `~` spelled out."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InputError(
            f"{path} begins with a home folder that is not known.", "Write the whole path."
        ) from None


def local_path(url: str) -> Path | None:
    """The file that a path or a file: URL names."""
    if not url.startswith("file:"):
        return None if "://" in url else Path(url)
    from urllib.request import url2pathname

    parts = urlsplit(url)
    share = f"//{parts.netloc}" if parts.netloc not in ("", "localhost") else ""
    return Path(url2pathname(share + parts.path))


def file_name(url: str) -> str:
    local = local_path(url)
    name = local.name if local else unquote(re.sub(r"^.*?://[^/]*|[?#].*", "", url).rpartition("/")[2])
    return re.sub(r"[^\w.+!-]", "_", name, flags=re.ASCII).strip(".")[-150:] or "download"
