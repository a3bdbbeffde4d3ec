"""What a wheel of ours says about itself in `.dist-info/wheelkiln.json`, and the code that it runs.

The record names no cell, so a new Python or torch leaves a `stable` wheel's bytes as they are.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from wheelkiln.model.axes import Abi
from wheelkiln.system.errors import InputError
from wheelkiln.system.files import digest_of

FORMAT = 1
FILE_NAME = "wheelkiln.json"
_OF_ONE_FILE = re.compile(r"[^-]|--(pre-)?include|--generate-code|-Xcudafe")
_ONLY_IF_SET = ("libraries", "option", "option_summary", "for_tests")


def member_for_tests(file: str) -> str:
    """Where in .dist-info a wheel carries that file. Under this suffix no tool takes it for code."""
    return f"wheelkiln-tests/{file}.data"


@dataclass(frozen=True)
class EditRecord:
    file: str
    reason: str
    applied: bool


@dataclass(frozen=True)
class ModuleRecord:
    sms: list[int]  # the SMs that can call it
    archs: list[str]  # the code compiled for them


@dataclass(frozen=True)
class Provenance:
    package: str  # the recipe's name
    version: str  # the pin's
    source: str
    pin: dict[str, str]
    builder: str
    abi: Abi
    route: str | None = None  # "bridge" or "libtorch", for `stable`
    torch: str | None = None  # `exact`: the one that it needs; libtorch's stable ABI: the oldest
    cuda: str | None = None  # the toolkit
    sms: list[int] = field(default_factory=list)
    subchannel: str = ""
    modules: dict[str, ModuleRecord] = field(default_factory=dict)
    edits: list[EditRecord] = field(default_factory=list)
    toolchain: dict[str, str] = field(default_factory=dict)
    flags: dict[str, list[str]] = field(default_factory=dict)
    cross: bool = False  # its host code was compiled on Linux for another platform
    inputs: str = ""  # a digest of all that decides the revision; the same on every OS
    code: str = ""  # a digest of the source and its settings alone; the same for all SMs and toolkits
    # Released clients ignore a new key here, and refuse one in a module's record.
    libraries: list[str] = field(default_factory=list)  # the modules that are loaded, never imported
    option: str = ""  # the recipe's, if it has less in it than the full wheel
    option_summary: str = ""
    for_tests: list[str] = field(default_factory=list)  # files of the source, which it carries

    def to_json(self) -> dict[str, Any]:
        stated = {k: value for k, value in asdict(self).items() if value or k not in _ONLY_IF_SET}
        return {"format": FORMAT, **stated}

    @classmethod
    def from_json(cls, document: dict[str, Any], origin: object) -> Provenance:
        fields = {key: value for key, value in document.items() if key in cls.__dataclass_fields__}
        try:
            fields["modules"] = {name: ModuleRecord(**m) for name, m in fields.get("modules", {}).items()}
            fields["edits"] = [EditRecord(**edit) for edit in fields.get("edits", ())]
            return cls(**fields)
        except (AttributeError, TypeError) as error:
            raise InputError(
                f"{origin}: {FILE_NAME} is damaged: {error}.", "Build the wheel again."
            ) from None


class Code(NamedTuple):
    """What a wheel runs, apart from its name, version and description. A failure sticks to this."""

    marks: tuple[str, ...]  # two wheels that share one of these run the same code
    sms: tuple[int, ...]  # empty: any
    gpu_code: str  # the same in an x86-64 Linux wheel and in those that are cross-built from it
    cross: bool

    def reaches(self, other: Code, sm: int | None) -> bool:
        """Whether a failure of this code is one of `other` too. An import's has no `sm`."""
        same = not set(self.marks).isdisjoint(other.marks)
        if sm is None:  # the module to blame may be one that fewer SMs leave out
            return same and set(self.sms) <= set(other.sms)
        carried = other.cross and not self.cross and self.gpu_code == other.gpu_code != ""
        return (same or carried) and (sm in other.sms or not other.sms)

    @classmethod
    def from_json(cls, items: list[Any]) -> Code:
        marks, sms, gpu_code, cross = items
        return cls(tuple(map(str, marks)), tuple(map(int, sms)), str(gpu_code), bool(cross))

    @classmethod
    def of(
        cls,
        made: Provenance,
        tags: list[str] | None,
        requires: list[str] | None,
        hashes: Mapping[str, str],
        python_files: Mapping[str, bytes],
    ) -> Code:
        """A Python file counts without its comments and layout, and any other by its hash."""
        files = dict(hashes)
        for name, source in python_files.items():
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                files[name] = ast.unparse(ast.parse(source))
        python = {name: content for name, content in files.items() if name.endswith(".py")}
        ways = [[python, way] for way in _ways_of_making(made)]
        marks = tuple(digest_of([[made.package, tags, requires], mark])[:16] for mark in (files, *ways))
        has_linux_objects = made.code and (made.cross or "x86_64" in str(tags))
        gpu_code = digest_of([made.package, made.code, made.abi, made.cuda])[:16] if has_linux_objects else ""
        return cls(marks, tuple(made.sms), gpu_code, made.cross)


def _ways_of_making(made: Provenance) -> list[object]:
    """Compilers do not repeat byte for byte, so the same source through the same compilers counts too."""
    how = [made.abi, made.route, made.torch, made.cuda, made.toolchain, made.cross]
    for_any_sm = made.code and [made.code, _common_flags(made)]
    return [[how, what] for what in (for_any_sm, made.inputs and [made.inputs, made.flags]) if what]


def _common_flags(made: Provenance) -> dict[str, list[str]]:
    """By kind of file, the options that do not depend on which SMs and modules are built."""
    common: dict[str, list[str]] = {}
    for file, flags in made.flags.items():
        kind = Path(file).suffix
        common[kind] = [f for f in common.get(kind, flags) if f in flags and not _OF_ONE_FILE.match(f)]
    return common
