"""The wheel as a package: the zip, RECORD, the name against the metadata, licences and dependencies."""

from __future__ import annotations

import re
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from wheelkiln.binary import libtorch
from wheelkiln.binary.archive import Recorded, WheelFile, parse_record, path_faults, record_hash
from wheelkiln.binary.wheel import Wheel, parse_requirement
from wheelkiln.model import compat
from wheelkiln.model.findings import REBUILD, Finding, Level, few
from wheelkiln.model.torch_family import MOVES_TORCH

_NOT_RECORDED = re.compile(r"[^/]+\.dist-info/RECORD(\.jws|\.p7s)?")
_STRONG_HASHES = ("sha256", "sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s")
_LICENCE_FILE = re.compile(r"(^|/)(licen[cs]es/|(licen[cs]e|copying)[^/]*$)", re.IGNORECASE)


def hygiene(wheel: Wheel) -> Level:
    """A flaw that leaves the wheel working stops our own builds, and is a warning for anybody else's."""
    return "error" if wheel.provenance and wheel.provenance.builder != "adopt" else "warning"


def check_archive(wheel: Wheel) -> Iterator[Finding]:
    yield from _check_members(wheel)
    for member, cause in list(wheel.contents.damaged.items())[:20]:
        yield Finding("binary", "error", f"{few([member])} cannot be loaded: {cause}.", REBUILD)
    yield from _check_record(wheel)


def _check_members(wheel: Wheel) -> Iterator[Finding]:
    contents = wheel.contents
    on_windows = any(platform.os in ("windows", "any") for platform in wheel.name.platforms)
    faults = {
        **path_faults(contents.members, windows=on_windows),
        "Files cannot be unpacked": [f"{name} ({cause})" for name, cause in contents.unreadable.items()],
        "It is an editable stub, which points at a folder on its builder's machine": [
            member.filename for member in contents.members if member.filename.startswith("__editable__")
        ],
    }
    for fault, members in faults.items():
        if members:
            yield Finding("archive", "error", f"{fault}: {few(members)}.", REBUILD)


def _check_record(wheel: Wheel) -> Iterator[Finding]:
    content = wheel.contents.info("RECORD")
    rows = parse_record(content or b"")
    if not rows or any(row.size is None for row in rows.values()):
        cause = "missing" if content is None else "not a list of path, hash and size"
        yield Finding("record", "error", f"RECORD is {cause}.", REBUILD)
        return
    with WheelFile(wheel.contents.path) as file:
        # RECORD is read with forward slashes. A backslash in a member's name is the archive's fault.
        present = {name.replace("\\", "/") for name in file.files}
        passed_over = {*wheel.contents.unreadable, *filter(_NOT_RECORDED.fullmatch, file.files)}
        checked = [name for name in file.files if name in present and name not in passed_over]
        faults = {
            "Files are not in RECORD": [name for name in checked if name not in rows],
            "RECORD lists files that are not in the wheel": sorted(
                name for name in rows.keys() - present if not name.endswith("/")
            ),
            "Files differ from their hash or size in RECORD": [
                name for name in checked if name in rows and not _matches(wheel, file, name, rows[name])
            ],
        }
    for fault, members in faults.items():
        if members:
            yield Finding("record", "error", f"{fault}: {few(members)}.", REBUILD)


def _matches(wheel: Wheel, file: WheelFile, name: str, row: Recorded) -> bool:
    member, algorithm = file.files[name], row.hash.partition("=")[0]
    if algorithm not in _STRONG_HASHES or row.size not in ("", str(member.file_size)):
        return False
    digest = wheel.contents.sha256[name] if algorithm == "sha256" else file.digest(member, algorithm)
    return row.hash == record_hash(digest, algorithm)


def check_metadata(wheel: Wheel) -> Iterator[Finding]:
    yield from _check_file_name(wheel)
    absent = [name for name in ("METADATA", "WHEEL") if wheel.contents.info(name) is None]
    if len(wheel.contents.dist_infos) != 1:
        folders = few(wheel.contents.dist_infos) or "none"
        yield Finding("metadata", "error", f"It must have one .dist-info folder, and has {folders}.", REBUILD)
    elif absent:
        yield Finding("metadata", "error", f"It has no {' and no '.join(absent)}.", REBUILD)
    else:
        yield from _check_identity(wheel)
        yield from _check_fields(wheel)
        yield from _check_tags(wheel)
        yield from _check_licence(wheel)
        yield from _check_dependencies(wheel)


def _check_file_name(wheel: Wheel) -> Iterator[Finding]:
    actual, proper = wheel.contents.path.name, str(wheel.name)
    try:
        parse_wheel_filename(actual)
    except (InvalidWheelFilename, InvalidVersion) as error:
        fix = REBUILD if actual == proper else f"Rename it to {proper}."
        yield Finding("name", "error", f"Installers refuse the file's name: {error}.", fix)
    else:
        if actual != proper:
            yield Finding("name", "error", f"{actual} has been renamed.", f"Rename it to {proper}.")


def _same_version(one: str, other: str) -> bool:
    try:
        return Version(one) == Version(other)
    except (InvalidVersion, ValueError):
        return False


def _check_identity(wheel: Wheel) -> Iterator[Finding]:
    name = wheel.name
    folder = wheel.contents.dist_infos[0].removesuffix(".dist-info").rpartition("-")
    said = {
        "METADATA": (wheel.contents.header("METADATA", "name"), wheel.contents.header("METADATA", "version")),
        "the .dist-info folder": (folder[0], folder[2]),
    }
    for place, (distribution, version) in said.items():
        if canonicalize_name(distribution) != name.distribution:
            message = f"The file is named {name.distribution}, and {place} says {distribution!r}."
            yield Finding("name", "error", message, REBUILD)
        if not _same_version(version, name.version):
            message = f"The file's name has version {name.version}, and {place} has {version!r}."
            fix = (
                "Installers refuse that from an index. Set the version when building; do not rename the file."
            )
            yield Finding("version", "error", message, fix)
            return


def _check_fields(wheel: Wheel) -> Iterator[Finding]:
    declared = wheel.contents.fields("METADATA", "requires-dist")
    faults = [f"Requires-Dist: {text}" for text in declared if not parse_requirement(text)]
    if not wheel.contents.fields("METADATA", "metadata-version"):
        faults.append("no Metadata-Version")
    if not (version := wheel.contents.header("WHEEL", "wheel-version")).startswith("1."):
        faults.append(f"Wheel-Version: {version}")
    text = wheel.contents.header("METADATA", "requires-python")
    try:
        pythons = SpecifierSet(text)
    except InvalidSpecifier:
        faults.append(f"Requires-Python: {text}")
    else:
        minors = [minor for minor in range(40) if any(f"3.{minor}.{patch}" in pythons for patch in (0, 99))]
        if wheel.name.pythons and not any(python.minor in minors for python in wheel.name.pythons):
            faults.append(f"Requires-Python: {text} rules out the Python of its own tag")
    if faults:
        yield Finding("metadata", "error", f"Installers cannot use its metadata: {few(faults)}.", REBUILD)


def _check_tags(wheel: Wheel) -> Iterator[Finding]:
    inside = [text.lower() for text in wheel.contents.fields("WHEEL", "tag")]
    named = sorted(map(str, wheel.name.tags))
    if _parts(inside) == _parts(named):
        return
    # Installers go by the name alone, and the glibc check judges a linux tag that became manylinux.
    same_system = [
        {re.sub(r"manylinux(_\d+_\d+|\d+)", "linux", tag) for tag in tags} for tags in (inside, named)
    ]
    yield Finding(
        "tags",
        hygiene(wheel) if set.intersection(*same_system) else "error",
        f"Its name has the tags {few(named)}; WHEEL has {few(inside) or 'none'}.",
        "Renaming a wheel does not convert it. Use `wheel tags` to retag one.",
    )


def _parts(tags: list[str]) -> list[set[str]]:
    """The interpreters, the ABIs and the platforms, whether or not a tag is in the short form with dots."""
    return [
        set(".".join(column).split(".")) for column in zip(*(tag.split("-") for tag in tags), strict=False)
    ]


def _check_licence(wheel: Wheel) -> Iterator[Finding]:
    files = [member.filename for member in wheel.contents.members if member.file_size]
    fix = "Put the source's licence files into .dist-info/licenses/: most licences require it of a copy."
    declared = wheel.contents.fields("METADATA", "license-file")
    base_names = {name.rpartition("/")[2] for name in files}
    absent = [name for name in declared if re.split(r"[\\/]", name)[-1] not in base_names]
    if absent:
        yield Finding("license", hygiene(wheel), f"METADATA names absent licence files: {few(absent)}.", fix)
    elif not declared and not any(map(_LICENCE_FILE.search, files)):
        yield Finding("license", hygiene(wheel), "It holds no licence file.", fix)


def _check_dependencies(wheel: Wheel) -> Iterator[Finding]:
    fix = "Install it with --no-deps. A wheel for torch should not require torch."
    for requirement in wheel.requirements:
        name = canonicalize_name(requirement.name)
        if not MOVES_TORCH.fullmatch(name):
            continue
        wrong = _admitted_but_unusable(wheel, requirement) if name == "torch" else None
        if wrong:
            message = (
                f"It requires `{requirement}`, so an installer may bring torch {wrong}, which it cannot use."
            )
            yield Finding("dependencies", "error", message, fix)
        else:
            message = f"It requires `{requirement}`, so an installer may replace torch or its CUDA libraries."
            yield Finding("dependencies", hygiene(wheel), message, fix)


def _admitted_but_unusable(wheel: Wheel, requirement: Requirement) -> str | None:
    """The newest torch that the requirement allows, if the wheel does not work with it."""
    newest = max((v for v in compat.torch_releases() if str(v) in requirement.specifier), default=None)
    if newest is None or newest[:2] not in libtorch.surveyed():
        return None
    claim = wheel.claims.torch
    if claim and not claim.floor and newest[:2] not in claim.series:
        return str(newest)
    return str(newest) if any(use.absent_from(newest[:2]) for use in wheel.torch_uses.values()) else None
