"""The wheel against each Python that its tags claim: its native modules, and its Python files' syntax."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from wheelkiln.binary.archive import MAX_TEXT_BYTES, WheelFile
from wheelkiln.binary.image import Binary
from wheelkiln.binary.linking import tied_pythons
from wheelkiln.binary.wheel import Wheel
from wheelkiln.model.axes import PythonVersion
from wheelkiln.model.findings import REBUILD, Finding, few
from wheelkiln.system import children
from wheelkiln.system.errors import KilnError
from wheelkiln.system.text import size

_FORMATS = {"linux": "elf", "windows": "pe"}
_ABI3_FIX = "Compile with Py_LIMITED_API set to the tag's Python, or tag the wheel for one Python."

_MINORS = range(7, 16)  # that ruff knows
_OLDEST_UNNAMED = 9  # a `py3` tag names no Python, and no older one runs a torch that wheelkiln knows
# What CPython's compiler refuses and ruff reports as a rule, such as `return` outside a function.
_RULES = "F404,F406,F407,F621,F622,F701,F702,F704,F706,F707,PLE0115,PLE0117,PLE0118,PLE1142,PLE1700"
_SYNTAX_FIX = "Correct the file, or claim fewer Pythons with the tag or Requires-Python."


def check_python(wheel: Wheel) -> Iterator[Finding]:
    """System, processor, Python version and abi3."""
    yield from _check_platform(wheel)
    for member, binary in wheel.binaries.items():
        if binary.is_library:
            yield from _check_python_version(wheel, member, binary)
            yield from _check_entry_point(wheel, member, binary)
            if wheel.name.abi3_floor:
                yield from _check_abi3(member, binary, wheel.name.abi3_floor)
    for module in wheel.provenance.modules if wheel.provenance else ():
        if not wheel.member_of(module):
            yield Finding(
                "modules", "error", f"The module {module} was built, and is not in the wheel.", REBUILD
            )


def _check_platform(wheel: Wheel) -> Iterator[Finding]:
    platforms = wheel.name.platforms
    if any(platform.os not in (*_FORMATS, "any") for platform in platforms):
        message = "Only ELF and PE files are read, so this platform's native code was not checked."
        yield Finding("tags", "warning", message)
        return
    foreign = {
        member: binary
        for member, binary in wheel.binaries.items()
        if not all(
            _FORMATS.get(platform.os) == binary.format
            and (platform.machine == binary.machine or binary.machine.startswith("machine"))
            for platform in platforms
        )
    }
    if foreign:
        # Tools for several systems can travel in one wheel. A module that Python loads cannot.
        loaded = any(binary.python_modules or binary.fatbins for binary in foreign.values())
        kinds = few(
            f"{member} ({binary.format.upper()}, {binary.machine})" for member, binary in foreign.items()
        )
        message = (
            f"Its platform tag is {few(sorted({t.platform for t in wheel.name.tags}))}, and it holds {kinds}."
        )
        yield Finding(
            "tags", "error" if loaded else "warning", message, "Tag it for the platform it was built on."
        )
    elif wheel.binaries and all(tag.abi == "none" for tag in wheel.name.tags):
        yield Finding("tags", "info", "Its ABI tag is `none`, yet it holds native code.")


def _check_python_version(wheel: Wheel, member: str, binary: Binary) -> Iterator[Finding]:
    by_interpreter = {tag.interpreter for tag in wheel.name.tags}
    for python in tied_pythons(member, binary):
        if wheel.name.abi3_floor:
            yield Finding(
                "abi3", "error", f"{member} loads on Python {python} only, and is tagged abi3.", _ABI3_FIX
            )
        elif python not in wheel.name.pythons and by_interpreter != {python.tag}:
            message = f"{member} loads on Python {python} only; the tag says {wheel.name.describe_python()}."
            yield Finding(
                "tags", "error", message, "Renaming a wheel does not convert it. Build it for that Python."
            )


def _check_entry_point(wheel: Wheel, member: str, binary: Binary) -> Iterator[Finding]:
    stem, _, suffix = member.rpartition("/")[2].partition(".")
    if stem == "__init__" or stem in binary.python_modules or not stem.isascii():
        return
    if member in wheel.loaded_libraries:
        return
    # torch.ops.load_library loads files that are named like modules and are none.
    listed = wheel.provenance is not None and member in map(wheel.member_of, wheel.provenance.modules)
    if listed or (binary.python_modules and (suffix == "pyd" or "." in suffix) and ".so." not in member):
        message = f"{member} does not export PyInit_{stem}, so Python cannot import it."
        yield Finding(
            "modules",
            "error",
            message,
            "Give the file the name that the module was compiled with. If Python loads it in another way, "
            "set `library = true` in the recipe.",
        )


def _check_abi3(member: str, binary: Binary, floor: PythonVersion) -> Iterator[Finding]:
    """abi3audit's rule and its table, on symbols that have been read already."""
    import abi3info

    added = {
        symbol.name: entry.added for symbol, entry in (*abi3info.FUNCTIONS.items(), *abi3info.DATAS.items())
    }
    used = [
        imported.name
        for imported in binary.imports
        if re.match("_?Py[A-Z_]", imported.name) and not imported.optional
    ]
    outside = [name for name in used if name not in added]
    newer = [
        f"{name} ({added[name]})"
        for name in used
        if name in added and (added[name].major, added[name].minor) > floor[:2]
    ]
    if outside:
        yield Finding(
            "abi3", "error", f"{member} uses functions outside the stable ABI: {few(outside)}.", _ABI3_FIX
        )
    if newer:
        yield Finding(
            "abi3", "error", f"{member} uses functions newer than Python {floor}: {few(newer)}.", _ABI3_FIX
        )
    if any("torch_python" in name for name in binary.needed) and any(
        "pybind11" in w.name for w in binary.imports
    ):
        message = f"{member} calls torch's pybind11 casters, which belong to one Python version."
        yield Finding("abi3", "error", message, _ABI3_FIX)


def check_syntax(wheel: Wheel) -> Iterator[Finding]:
    """Only ruff's parser knows every Python that a wheel can claim."""
    contents, minors = wheel.contents, _claimed_minors(wheel)
    members = [
        m for m in contents.members if m.filename.endswith(".py") and m.filename not in contents.unreadable
    ]
    if not members or not minors:
        return
    faults: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as folder, WheelFile(contents.path) as file:
        # Numbered, so that no name in the wheel is a path, or matches what ruff leaves out.
        for number, member in enumerate(members):
            try:
                Path(folder, f"{number}.py").write_bytes(_as_utf8(file, member))
            except (SyntaxError, ValueError, LookupError) as error:
                faults[member.filename] = f"{member.filename} ({error})"
        for minor in sorted({minors[0], minors[-1]}):  # syntax comes or goes once, so the ends tell
            for number, line, message in syntax_errors(folder, minor):
                name = members[number].filename
                faults.setdefault(name, f"{name}, line {line}, on Python 3.{minor} ({message})")
    if faults:
        yield Finding("syntax", "error", f"Python files do not compile: {few(faults.values())}.", _SYNTAX_FIX)


def _claimed_minors(wheel: Wheel) -> list[int]:
    try:
        allowed = SpecifierSet(wheel.contents.header("METADATA", "requires-python"))
    except InvalidSpecifier:  # which the metadata check reports
        allowed = SpecifierSet()
    unnamed = not str(allowed) and any(tag.interpreter == "py3" for tag in wheel.name.tags)
    return [
        minor
        for minor in _MINORS
        if any(wheel.name.runs_on(PythonVersion(3, minor, threading)) for threading in (False, True))
        and any(f"3.{minor}.{patch}" in allowed for patch in (0, 99))
        and not (unnamed and minor < _OLDEST_UNNAMED)
    ]


def _as_utf8(file: WheelFile, member: zipfile.ZipInfo) -> bytes:
    """Python honours a declared encoding, and ruff reads UTF-8 only."""
    if member.file_size > MAX_TEXT_BYTES:
        raise ValueError(f"over {size(MAX_TEXT_BYTES)}, which is too large to check")
    text = importlib.util.decode_source(file.read(member))
    if "\0" in text:
        raise ValueError("it holds a null byte")
    return text.encode()


def syntax_errors(folder: str, minor: int) -> list[tuple[int, int, str]]:
    """Each file's number, the line, and what is wrong."""
    from ruff import find_ruff_bin

    options = ["--isolated", "--no-cache", "--ignore-noqa", "--no-respect-gitignore", "--exit-zero"]
    options += ["--output-format=json", f"--select={_RULES}", f"--target-version=py3{minor}"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RUFF_")}
    try:
        command = [find_ruff_bin(), "check", *options, "."]
        done = children.capture(command, cwd=Path(folder), env=variables)
        if done.returncode:
            raise ValueError(f"status {done.returncode}")
        found = json.loads(done.stdout)
    except (OSError, children.CannotStart, ValueError) as error:  # no verdict on the wheel
        cause = error.cause if isinstance(error, children.CannotStart) else error
        raise KilnError(
            f"ruff, which checks the wheel's Python files, did not run to its end: {cause}.",
            "Check that `ruff --version` works, or install wheelkiln again.",
        ) from None
    return sorted((int(Path(e["filename"]).stem), e["location"]["row"], e["message"]) for e in found)
