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
from wheelkiln.builders.cmake.includes import PYTHON_API, Includes
from wheelkiln.plan.recipes import ModulePlan, plan_modules
from wheelkiln.system.errors import InputError
from wheelkiln.system.files import digest_of

_NOT_COPIED = frozenset(("__pycache__", ".gitignore"))

# Libraries wrap the operator in macros such as _CCCL_HAS_INCLUDE.
_PROBE = re.compile(rb'(?:has_include|HAS_INCLUDE)\w*(?:\s*\(\s*[<"]([^>"\n]+)[>"])?')
_NO_PROBE = re.compile(rb"(?:defined[\s(]*|#\s*ifn?def\s+)\w+|#\s*e(?:ndif|lse)\b.*")
_EMBEDS = re.compile(rb'\.incbin\b|\.include\s*\\"|__has_embed\b', re.IGNORECASE)
_BEFORE_A_PATH = re.compile(r"^(-I|/I(?=[A-Z]:|\.)|-B|-i(system|quote|dirafter|nclude|macros)|@)")

TEMPLATE = Path(__file__).with_name("template")
BRIDGE = Path(__file__).parents[2] / "bridge"
_BRIDGE_SOURCE = "bridge/src/bridge.cpp"
_BLAS_SOURCE = "bridge/src/blas.cpp"
_MODULE_NAME = "TORCH_EXTENSION_NAME"
_ASKS_FOR_NAME = re.compile(_MODULE_NAME.encode())
_DEFINED = re.compile(r"(?m)^(?:-Xcompiler=)?[-/]D\s*(.+)")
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
        names += [_BLAS_SOURCE] if flags.forwards_cublas(plan.module) else []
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
    defines = [*flags.recipe.compile.defines, *plan.module.defines, *_DEFINED.findall("\n".join(given))]

    def may_use(pattern: re.Pattern[bytes]) -> bool:
        starts = [file, *(path for path in named if files and path in files)]
        return bool(files and files.includes.may_use(pattern, starts, search, defines))

    # A kernel file that never touches Python is compiled without it, so all Pythons share its object.
    uses_python = not is_cuda or may_use(PYTHON_API)
    # Likewise, modules share the object of a file that never asks which of them it is in.
    name = plan.module.name
    if files and not is_ours and name != first_user and not may_use(_ASKS_FOR_NAME):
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
    defines += ["WHEELKILN_CUBLAS"] if flags.forwards_cublas(module) else []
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
        self.includes = Includes(self)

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
