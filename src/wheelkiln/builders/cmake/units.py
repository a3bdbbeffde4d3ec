"""A build as compile units, each with the key of its command. `objects` adds what the compiler read."""

from __future__ import annotations

import fnmatch
import functools
import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from wheelkiln.builders.cmake.flags import Flags
from wheelkiln.plan.recipes import ModulePlan, plan_modules
from wheelkiln.system.errors import InputError
from wheelkiln.system.files import digest_of

_NOT_COPIED = frozenset(("__pycache__", ".gitignore"))

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include(?:_next)?[ \t]*(?:[<"]([^>"\n]+)[>"]|(\S+))', re.MULTILINE)
_DEFINE = re.compile(rb"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]*(.*)", re.MULTILINE)
_HEADER = re.compile(rb'[<"]([^>"]+)[>"]')
_COMMENT = re.compile(rb"/\*.*?\*/", re.DOTALL)
_PYTHON_API = re.compile(rb"\bpy::|\bpybind11::|\bPYBIND11_|\bPy[A-Z_]\w*|<pybind11/")

# Libraries wrap the operator in macros such as _CCCL_HAS_INCLUDE.
_PROBE = re.compile(rb'(?:has_include|HAS_INCLUDE)\w*(?:\s*\(\s*[<"]([^>"\n]+)[>"])?')
_NO_PROBE = re.compile(rb"(?:defined[\s(]*|#\s*ifn?def\s+)\w+|#\s*e(?:ndif|lse)\b.*")
_EMBEDS = re.compile(rb'\.incbin\b|\.include\s*\\"|__has_embed\b', re.IGNORECASE)
_BEFORE_A_PATH = re.compile(r"^(-I|/I(?=[A-Z]:|\.)|-B|-i(system|quote|dirafter|nclude|macros)|@)")

TEMPLATE = Path(__file__).with_name("template")
BRIDGE = Path(__file__).parents[2] / "bridge"
_BRIDGE_SOURCE = "bridge/src/bridge.cpp"
_MODULE_NAME = "TORCH_EXTENSION_NAME"
# Raise this when wheelkiln.cmake changes what reaches a compiler.
_OBJECT_FORMAT = 2


@dataclass(frozen=True)
class Unit:
    file: str  # in the project
    flags: tuple[str, ...]
    prelude: str | None  # the text of a header that is included first
    key: str  # of the command and its source file, but of no header
    seconds: float  # a guess, for the order of work
    gigabytes: float
    uses_python: bool
    given: tuple[str, ...] = ()  # those of its flags that are the recipe's

    @property
    def is_cuda(self) -> bool:
        return self.file.endswith(".cu")

    @property
    def code(self) -> list[str]:
        """The flags that each ask for one cubin."""
        return [flag for flag in self.flags if flag.startswith("--generate-code")]

    @property
    def target(self) -> str:
        return f"o{self.key[:10]}"


@dataclass(frozen=True)
class LinkedModule:
    plan: ModulePlan
    units: tuple[Unit, ...]
    link: tuple[str, ...]
    file: str  # in the wheel


def lay_out(flags: Flags, tree: Path | None) -> list[LinkedModule]:
    """Without a tree, the commands are right but the keys mean nothing, and a glob stands for its files."""
    files = ProjectFiles(project_folders(tree)) if tree else None
    modules = []
    first_user: dict[str, str] = {}  # of each file, a module's name
    for plan in plan_modules(flags.recipe, flags.build):
        names = _sources_of(flags, plan, files)
        names += [_BRIDGE_SOURCE] if flags.binding == "bridge" else []
        units = tuple(
            _unit(flags, plan, name, files, first_user.setdefault(name, plan.module.name)) for name in names
        )
        file = plan.module.name.replace(".", "/") + flags.suffix()
        modules.append(LinkedModule(plan, units, tuple(flags.link(plan)), file))
    return modules


def project_folders(tree: Path) -> Mapping[str, Path]:
    return {"tree": tree, "bridge": BRIDGE, "no-python": TEMPLATE / "no-python"}


def prelude_path(text: str | None) -> str | None:
    return f"preludes/{digest_of(text)[:10]}.h" if text else None


def _sources_of(flags: Flags, plan: ModulePlan, files: ProjectFiles | None) -> list[str]:
    """In the recipe's order, a glob's by name, and each once."""
    names: list[str] = []
    for written in plan.module.files:
        name = f"tree/{written}"
        found = [name] if not files or name in files else files.matching(name)
        if not found:
            fault = "matches no file of" if re.search(r"[*?]", written) else "is not in"
            raise InputError(
                f"{flags.recipe.path}: {plan.module.name}: {written} {fault} the source.",
                "Correct `files`, or the source's `layout`.",
            )
        names += found
    return list(dict.fromkeys(names))


def _unit(flags: Flags, plan: ModulePlan, file: str, files: ProjectFiles | None, first_user: str) -> Unit:
    is_cuda, is_ours = file.endswith(".cu"), not file.startswith("tree/")
    given = [] if is_ours else flags.given(plan.module, is_cuda)
    named = [posixpath.normpath(f"build/{path}") for path in paths_in(given)]
    search = [*flags.include_folders(True, plan.module), *named]
    defines = [*flags.recipe.compile.defines, *plan.module.defines]
    macros = "".join(f"#define {text.replace('=', ' ', 1)}\n" for text in defines)
    macros += "".join(f"#define {flag[2:].replace('=', ' ', 1)}\n" for flag in given if flag[:2] == "-D")
    # A kernel file that never touches Python is compiled without it, so all Pythons share its object.
    uses_python = not is_cuda or bool(files and needs_python_headers(files, file, search, macros))
    # Likewise, modules share the object of a file that never asks which of them it is in.
    name = plan.module.name
    if files and not is_ours and name != first_user and _MODULE_NAME not in macros:
        reached = _closure(files, [file, *(path for path in named if path in files)], search, macros)
        if not any(_MODULE_NAME.encode() in files.content(each) for each in reached if each[:5] == "tree/"):
            name = first_user
    prelude = None if is_ours else _prelude(flags, plan, file, name if uses_python else None)
    if is_cuda:
        own = flags.nvcc(plan, file, uses_python, prelude_path(prelude))
    else:
        own = flags.cxx(plan.uses_cuda, prelude_path(prelude), None if is_ours else plan.module)
    build = flags.build
    inputs = {
        "format": _OBJECT_FORMAT,
        "file": file,
        "flags": own,
        "prelude": prelude,
        "source": files.digest(file) if files else None,
        "toolchain": dict(flags.toolchain.identity),
        "torch": build.torch,
        "python": build.python if uses_python else None,
    }
    with_torch = flags.binding == "exact"
    return Unit(
        file=file,
        flags=(*own, *flags.external_includes(is_cuda, uses_python)),
        prelude=prelude,
        key=digest_of(inputs)[:40],
        seconds=_guess_seconds(plan, file) + (40 if with_torch else 0),
        gigabytes=3 if with_torch else 1,
        uses_python=uses_python,
        given=tuple(given),
    )


def _prelude(flags: Flags, plan: ModulePlan, file: str, imported_as: str | None) -> str | None:
    """A recipe's defines go into a header, where no shell or CMake can misread them."""
    module, is_cuda = plan.module, file.endswith(".cu")
    defines = [*flags.recipe.compile.defines, *module.defines]
    defines += [f"{_MODULE_NAME}={imported_as.rpartition('.')[2]}"] if imported_as else []
    lines = [
        f"#define {name} {value if equals else 1}"
        for name, equals, value in (d.partition("=") for d in defines)
    ]
    if is_cuda:
        # nvcc names a file's private symbols after its first ordinary definition. In a file that holds
        # only templates it finds none, and takes the clock and its process id.
        lines.append(f"void wheelkiln_unit_{digest_of(file)[:10]}() {{}}")
    if is_cuda and module.driver_functions:
        lines.append("#include <wheelkiln/driver.h>")
        lines += [
            f"#define {name}(...) WHEELKILN_DRIVER_CALL({name}, __VA_ARGS__)"
            for name in module.driver_functions
        ]
    return "".join(f"{line}\n" for line in lines) or None


def _guess_seconds(plan: ModulePlan, file: str) -> float:
    stated = (s for pattern, s in plan.module.seconds.items() if fnmatch.fnmatchcase(file, f"tree/{pattern}"))
    return next(stated, 10 if file.endswith(".cu") else 3)


class ProjectFiles:
    """By their path in the project, each as it was when it was first asked for."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._paths = {
            f"{name}/{path.relative_to(folder).as_posix()}": path
            for name, folder in folders.items()
            for parent, _, files in os.walk(folder, followlinks=True)
            for path in (Path(parent, file) for file in files)
            if _NOT_COPIED.isdisjoint(path.relative_to(folder).parts) and path.is_file()
        }
        self.names = sorted(self._paths)
        self._by_file_name: dict[str, list[str]] = {}
        for name in self.names:
            self._by_file_name.setdefault(file_name(name), []).append(name)
        self.content = functools.cache(lambda name: self._paths[name].read_bytes())
        self.digest = functools.cache(self._digest)
        self.included_by = functools.cache(self._included_by)
        self.find = functools.cache(self._find)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def matching(self, glob: str) -> list[str]:
        """`*` stays within a folder, and `**/` stands for any number of them."""
        wanted = glob.split("/")
        return [name for name in self.names if _matches(name.split("/"), wanted)]

    def namesakes(self, path: str) -> list[str]:
        """The files of that name, in any folder."""
        return self._by_file_name.get(file_name(path), [])

    def in_any_case(self, name: str) -> list[str]:
        return [other for other in self.namesakes(name) if other.lower() == name.lower()]

    def copies_of(self, name: str) -> list[str]:
        alike = self._by_size.get(self._paths[name].stat().st_size, ())
        return [other for other in alike if self.digest(other) == self.digest(name)]

    @functools.cached_property
    def _by_size(self) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for name, path in self._paths.items():
            found.setdefault(path.stat().st_size, []).append(name)
        return found

    def _included_by(self, name: str, search: tuple[str, ...]) -> set[str]:
        folders = (posixpath.dirname(name), *search)
        return {found for header in _scan(self.content(name)).headers for found in self.find(header, folders)}

    def _find(self, header: str, folders: tuple[str, ...]) -> list[str]:
        places = (posixpath.normpath(f"{folder}/{header}") for folder in folders)
        return (
            [found for place in places for found in self.in_any_case(place)] if self.namesakes(header) else []
        )

    def _digest(self, name: str) -> str | None:
        return hashlib.sha256(self.content(name)).hexdigest() if name in self else None


def _matches(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    if not (parts and wanted):
        return not (parts or wanted)
    if wanted[0] == "**":
        return any(_matches(parts[skipped:], wanted[1:]) for skipped in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], wanted[0]) and _matches(parts[1:], wanted[1:])


def file_name(path: str) -> str:
    """In lower case, as Windows finds a header in any."""
    return path.replace("\\", "/").rpartition("/")[2].lower()


def needs_python_headers(files: ProjectFiles, source: str, search: Sequence[str], macros: str = "") -> bool:
    """A guess that only chooses flags. What an object depends on comes from the compiler."""
    reached = _closure(files, [source], search, macros)
    return any(_scan(files.content(name)).uses_python for name in reached if name.startswith("tree/"))


def _closure(files: ProjectFiles, sources: Sequence[str], search: Sequence[str], macros: str) -> set[str]:
    """All that `sources` may include. `macros` holds the #define lines that come before them."""
    found, pending = set(sources), list(sources)
    while pending:
        while pending:
            fresh = files.included_by(pending.pop(), tuple(search)) - found
            found |= fresh
            pending += fresh
        scans = {name: _scan(files.content(name)) for name in found}
        texts = [macros.encode(), *map(files.content, found)]
        for name, macro in ((name, macro) for name, scan in scans.items() for macro in scan.by_macro):
            headers = _headers_named(macro, texts)
            if headers is None:
                return set(files.names)
            folders = (posixpath.dirname(name), *search)
            fresh = {each for header in headers for each in files.find(header, folders)} - found
            found |= fresh
            pending += fresh
    return found


def _headers_named(macro: bytes, texts: Sequence[bytes]) -> set[str] | None:
    """By any definition in `texts`. With none, it is the toolchain's or unused. None: it could be any."""
    if not re.fullmatch(rb"\w+", macro):
        return None
    values = [value for text in texts for value in _definitions(text).get(macro, ())]
    named = [_HEADER.match(value) for value in values]
    return {_header_name(match[1]) for match in named if match} if all(named) else None


@functools.lru_cache(maxsize=8192)
def _definitions(text: bytes) -> dict[bytes, list[bytes]]:
    found: dict[bytes, list[bytes]] = {}
    for name, value in _DEFINE.findall(_spliced(text)):
        found.setdefault(name, []).append(value)
    return found


class _Scan(NamedTuple):
    headers: set[str]
    by_macro: set[bytes]  # what follows each #include that names no header itself
    uses_python: bool


@functools.lru_cache(maxsize=8192)
def _scan(text: bytes) -> _Scan:
    spliced = _spliced(text)
    matches = [*_INCLUDE.findall(spliced), *_INCLUDE.findall(_COMMENT.sub(b" ", spliced))]
    return _Scan(
        {_header_name(header) for header, _ in matches if header},
        {macro for _, macro in matches if macro and not macro.startswith(b"/")},
        bool(_PYTHON_API.search(text)),
    )


def _spliced(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").removeprefix(b"\xef\xbb\xbf").replace(b"\\\n", b"")


def _header_name(written: bytes) -> str:
    return written.decode(errors="replace").replace("\\", "/")


class Probes(NamedTuple):
    """Of __has_include, whose misses no compiler lists."""

    names: frozenset[str]
    by_macro: bool  # so it may be any name


def probes_in(text: bytes) -> Probes:
    if b"has_include" not in text and b"HAS_INCLUDE" not in text:
        return Probes(frozenset(), by_macro=False)
    found = _PROBE.findall(_NO_PROBE.sub(b"", re.sub(rb"\\\r?\n", b"", text)))
    return Probes(frozenset(name.decode(errors="replace") for name in found if name), not all(found))


def embeds_files(text: bytes) -> bool:
    """clang's assembler does not say which."""
    return bool(_EMBEDS.search(text))


def paths_in(flags: Sequence[str], folder: Path | None = None) -> Iterator[str]:
    """The files and folders that flags may name. With the compiler's `folder`, also in files of options."""
    pending, seen = [flag for flag in flags if not flag.startswith("-D")], set()
    holds_options = any(re.search(r"options-file|-optf|@", flag) for flag in pending)
    while pending:
        for piece in re.split("[,=]", pending.pop()):
            for word in (piece, *piece.split(), *re.findall('"([^"]+)"', piece)):
                path = _BEFORE_A_PATH.sub("", word.strip()).strip("\"'")
                if path not in seen and (path.startswith("..") or Path(path).is_absolute()):
                    seen.add(path)
                    yield path
                    if folder and holds_options and (folder / path).is_file():
                        pending += (folder / path).read_text("utf-8", "replace").splitlines()
