"""Which files an installed distribution owns, and which a wheel would put in site-packages."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_version

from wheelkiln.binary.archive import (
    WheelFile,
    parse_headers,
    parse_record,
    record_hash,
    split_scheme,
)
from wheelkiln.client.environment import Distribution
from wheelkiln.model.catalog import StoredWheel
from wheelkiln.model.provenance import FILE_NAME, Provenance
from wheelkiln.system.errors import InputError, KilnError
from wheelkiln.system.files import sha256_file

NATIVE = (".pyd", ".so")
WHEEL_SHA256 = "WHEEL_SHA256"  # the file in .dist-info in which `install` notes the wheel's bytes
_SOURCES = (".py", ".c", ".cpp", ".cu", ".h", ".hpp", ".cuh")  # people do patch these on purpose
_ASIDE = {"test", "tests", "testing", "doc", "docs", "example", "examples", "benchmarks", "scripts", "tools"}
_REPORT = "Tell whoever runs the index."
_INSTALLERS_FILES = ("RECORD", "INSTALLER", "REQUESTED", WHEEL_SHA256)


def recorded(distribution: Distribution) -> list[str]:
    """Paths from site-packages, by its RECORD. Empty for an egg, which has none."""
    return list(hashes(distribution.metadata / "RECORD"))


def hashes(record: Path) -> dict[str, str]:
    try:
        return {name: row.hash for name, row in parse_record(record.read_bytes()).items()}
    except OSError:
        return {}


def wheel_sha256(distribution: Distribution) -> str | None:
    """None after another installer, which may leave the note lying but does not list it."""
    if f"{distribution.metadata.name}/{WHEEL_SHA256}" not in recorded(distribution):
        return None
    return _note(distribution, WHEEL_SHA256) or None


def is_ours(distribution: Distribution) -> bool:
    """It was put in by `install`, or built by wheelkiln."""
    return _note(distribution, "INSTALLER") == "wheelkiln" or (distribution.metadata / FILE_NAME).exists()


def is_editable(distribution: Distribution) -> bool:
    """Its code is a checkout, by `pip install -e` or by `setup.py develop`."""
    folder = distribution.metadata
    if folder.suffix == ".egg-info":
        return not folder.parent.name.endswith("-packages")
    return bool(re.search(r'"editable"\s*:\s*true', _note(distribution, "direct_url.json")))


def provenance(distribution: Distribution) -> Provenance | None:
    with contextlib.suppress(ValueError, InputError):
        return Provenance.from_json(json.loads(_note(distribution, FILE_NAME)), distribution.metadata)
    return None


def _note(distribution: Distribution, name: str) -> str:
    try:
        return (distribution.metadata / name).read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def tags(distribution: Distribution) -> set[Tag]:
    try:
        written = parse_headers((distribution.metadata / "WHEEL").read_bytes()).get_all("Tag", ())
        return {tag for text in written for tag in parse_tag(text.strip())}
    except (OSError, ValueError):
        return set()


def named_like(distribution: Distribution, wheel: StoredWheel) -> bool:
    same_version = canonicalize_version(distribution.version) == canonicalize_version(wheel.version)
    return distribution.name == wheel.distribution and same_version and bool(tags(distribution) & wheel.tags)


def owned(distribution: Distribution) -> set[str]:
    site = distribution.metadata.parent
    return {key(os.path.join(site, name)) for name in recorded(distribution)}


def key(path: str | Path) -> str:
    """One spelling for each file."""
    return os.path.normcase(os.path.normpath(path))


class Changes(NamedTuple):
    """How a distribution's files differ from its RECORD."""

    damaged: list[str]  # gone, or changed as nobody would on purpose
    patched: list[str]  # source files that still read as such


def changes(distribution: Distribution) -> Changes:
    listed, found = hashes(distribution.metadata / "RECORD"), Changes([], [])
    if not listed:
        found.damaged.append(f"{distribution.metadata.name}/RECORD")
    for name, digest in listed.items():
        path = distribution.metadata.parent / name
        if name.endswith(".pyc") or name.startswith(".."):
            continue
        if not path.is_file():
            found.damaged.append(name)
        elif digest.startswith("sha256=") and digest != record_hash(sha256_file(path)):
            (found.patched if _is_source(path) else found.damaged).append(name)
    return found


def _is_source(path: Path) -> bool:
    content = path.read_bytes() if path.suffix in _SOURCES else b""
    try:
        return bool(ast.parse(content).body if path.suffix == ".py" else content and b"\0" not in content)
    except (SyntaxError, ValueError, RecursionError):
        return False


def edited(site: Path, names: Iterable[str], owners: Iterable[Distribution]) -> list[str]:
    """Those of these files in site-packages that no wheel would bring back: changed, or added by hand."""
    pristine = {pair for found in owners for pair in hashes(found.metadata / "RECORD").items()}
    return [
        name
        for name in names
        if not name.startswith("..") and not name.endswith(".pyc")
        if not name.partition("/")[0].endswith((".dist-info", ".egg-info"))
        if (path := site / name).is_file() and not path.is_symlink()
        if (name, record_hash(sha256_file(path))) not in pristine
    ]


def is_library(path: Path) -> bool:
    return bool({*NATIVE, ".dll"} & set(path.suffixes))


def modules(distribution: Distribution) -> list[tuple[str, Path | None]]:
    """Its main packages, which may lie in a namespace, then each extension module with its file."""
    # What is shipped beside the product can import what only its developers have.
    words = set(distribution.name.split("-"))
    aside = _ASIDE - words
    paths = [path for path in map(PurePosixPath, recorded(distribution)) if aside.isdisjoint(path.parts[:1])]
    packages = dict.fromkeys(path.parent for path in paths if path.name == "__init__.py" and path.parts[1:])
    outermost = (folder for folder in packages if not any(above in packages for above in folder.parents))
    names = [".".join(folder.parts) for folder in outermost if all(map(str.isidentifier, folder.parts))]
    # Of loose files only its namesake, as another can be a script that runs when it is imported.
    namesake = f"{distribution.name.replace('-', '_')}.py"
    names += [path.stem for path in paths if str(path).lower() == namesake]
    names = [name for name in names if name.rpartition(".")[2] not in aside] or names
    names = [name for name in names if words & set(re.split(r"[._]", name.lower()))] or names
    found: list[tuple[str, Path | None]] = [(name, None) for name in names]
    site = distribution.metadata.parent
    named, skipped = ((extension_name(path), site / path) for path in paths), libraries(distribution)
    return found + [(name, file) for name, file in named if name and name not in skipped]


def libraries(distribution: Distribution) -> list[str]:
    """Its package chooses among these. Loading them all could register an operator twice."""
    made = provenance(distribution)
    return made.libraries if made else []


def extension_name(path: PurePosixPath) -> str | None:
    """`pkg/_fused.abi3.so` -> `pkg._fused`. A libfoo.so is left to the module that needs it."""
    parts = (*path.parts[:-1], path.name.partition(".")[0])
    is_module = path.suffix in NATIVE and path.name != f"lib{parts[-1][3:]}.so"
    return ".".join(parts) if is_module and all(map(str.isidentifier, parts)) else None


def extensions_among(files: Iterable[str]) -> list[str]:
    return list(filter(None, (extension_name(PurePosixPath(file)) for file in files)))


def hashes_in(path: Path) -> dict[str, str]:
    """What any installer's RECORD says of this wheel's files in site-packages."""
    with opened_wheel(path) as wheel:
        rows = wheel.record()
        return {
            name: rows[member.filename].hash
            for name, member in placed_files(wheel)
            if member.filename in rows and not name.endswith(".pyc")
        }


@contextlib.contextmanager
def opened_wheel(path: Path) -> Iterator[WheelFile]:
    """The file came from the index, so what is wrong with it is no mistake of the user's."""
    try:
        with WheelFile(path) as wheel:
            yield wheel
    except InputError as error:
        raise KilnError(error.message, _REPORT) from None


def placed_files(wheel: WheelFile) -> list[tuple[str, zipfile.ZipInfo]]:
    """Without the files that an installer writes itself."""
    origin, own = wheel.path.name, {f"{wheel.dist_info}/{name}" for name in _INSTALLERS_FILES}
    placed = [(name, member) for name, member in wheel.installed() if member.filename not in own]
    for name in wheel.files:
        scheme, inner = split_scheme(name)
        if scheme not in ("purelib", "platlib", "scripts"):
            raise KilnError(f"{origin} has files for outside site-packages ({name}).", "Install it with pip.")
        if inner.lower().startswith(".wheelkiln"):
            raise KilnError(f"{origin} holds {inner!r}, where install keeps its journal.", _REPORT)
    return placed
