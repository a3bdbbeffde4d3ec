"""The cache of objects, keyed by all that each compile read or looked for, as in ccache's direct mode.

A command's key leads to a manifest: the `Inputs` of its earlier compiles. The state of those inputs now
completes the key of an object. So a manifest that is old, damaged or lost can only cost a compile.
"""

from __future__ import annotations

import functools
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wheelkiln.builders.cmake.flags import search_folders
from wheelkiln.builders.cmake.units import (
    Probes,
    ProjectFiles,
    Unit,
    embeds_files,
    file_name,
    paths_in,
    probes_in,
    project_folders,
)
from wheelkiln.builders.job import BuildJob
from wheelkiln.model.axes import Platform
from wheelkiln.store.artifacts import Artifacts
from wheelkiln.store.cache import Cache
from wheelkiln.store.shared import Store
from wheelkiln.system.errors import KilnError
from wheelkiln.system.files import digest_of, sha256_file, write_atomic
from wheelkiln.toolchains import Toolchain

_WORD = re.compile(r"(?:\\ |[^ \t\r\n])+")

_RECORD = "outside.json"
_MSVC_SEARCHES = ("INCLUDE", "EXTERNAL_INCLUDE") if sys.platform == "win32" else ()

# A version in the key stands for the headers in these parts of the cache, and a digest for our own.
_PINNED_KINDS = ("toolchains", "pythons", "envs", "sdks")
_OURS = Path(__file__).parents[1]
_DEEPEST_INCLUDE = 8  # folders in the name that an #include gives


class Objects:
    """For one build, whose project is or will be written into `folder`."""

    def __init__(self, job: BuildJob, folder: Path) -> None:
        self._job, self._finder = job, InputFinder(job, folder)
        self._files, self._disk = ProjectFiles(project_folders(job.tree)), Disk()
        self._used: set[Outside] = set()
        self.store = Artifacts(job.cache, "objects", job.shared_store)

    def find(self, command: str) -> str | None:
        """The key in `store` of what this command would make now."""
        for inputs in self.store.manifest(command, Inputs.from_json):
            if self.store.get(key := self._key(command, inputs)):
                self._note(command, inputs)
                return key
        return None

    def is_shared(self, command: str) -> bool:
        """Whether another machine would find it. Nothing on this one counts, and a failure is raised."""
        manifest = self.store.shared_manifest(command, Inputs.from_json)
        return any(self.store.is_shared(self._key(command, inputs)) for inputs in manifest)

    def share(self, command: str) -> None:
        """Makes `is_shared` true of an object that this machine has, or raises."""
        if self.is_shared(command):
            return
        for inputs in self.store.manifest(command, Inputs.from_json):
            if file := self.store.get(key := self._key(command, inputs)):
                self.store.share(key, file, command, inputs)
                break
        if not self.is_shared(command):
            raise KilnError("it is not there afterwards.")

    def keep(self, command: str, unit: Unit, made: Path, reported: Sequence[str] | None) -> str:
        inputs = self._finder.inputs_of(unit, reported)
        key = self._key(command, inputs)
        changed = [*self._disk.changed(inputs.outside)]
        if inputs.state_in(self._finder.files) != inputs.state_in(self._files):
            changed.append("the source")
        if changed:
            raise KilnError(
                f"{self._job.build.id}: {changed[0]} changed while {unit.file.removeprefix('tree/')} "
                "was compiled, so its object was not kept.",
                "Run it again.",
            )
        self.store.put(key, made)
        self._note(command, inputs)
        return key

    def path(self, key: str | None) -> Path:
        if key and (found := self.store.get(key)):
            return found
        raise KilnError(
            f"{self._job.build.id}: an object left the cache during the build, or a header changed.",
            "Run it again.",
        )

    def leave_record(self, out: Path) -> None:
        """Tells the cache of wheels which outside headers these objects depend on."""
        leave_record(out, Outside.union(self._used), self._disk)

    def _note(self, command: str, inputs: Inputs) -> None:
        self.store.add_to_manifest(command, inputs)
        self._used.add(inputs.outside)

    def _key(self, command: str, inputs: Inputs) -> str:
        return digest_of([command, inputs, inputs.state_in(self._files), self._disk.state(inputs.outside)])[
            :40
        ]


class WheelCache:
    """Finished wheels, each found only while the outside headers are those that it was compiled from."""

    def __init__(self, cache: Cache, shared: Store | None) -> None:
        self._wheels = Artifacts(cache, "wheels", shared)

    def get(self, key: str) -> Path | None:
        if wheel := self._wheels.get(key):
            return wheel
        disk = Disk()
        for outside in self._wheels.manifest(key, Outside.from_json):
            if wheel := self._wheels.get(digest_of([key, outside, disk.state(outside)])[:40]):
                self._wheels.add_to_manifest(key, outside)
                return wheel
        return None

    def is_shared(self, key: str) -> bool:
        disk, manifest = Disk(), self._wheels.shared_manifest(key, Outside.from_json)
        keys = [key, *(digest_of([key, outside, disk.state(outside)])[:40] for outside in manifest)]
        return any(map(self._wheels.is_shared, keys))

    def put(self, key: str, wheel: Path, out: Path) -> Path:
        """`out` is the folder that the builder was given."""
        if not (out / _RECORD).exists():
            return self._wheels.put(key, wheel)
        outside, state = json.loads((out / _RECORD).read_bytes())
        kept = self._wheels.put(digest_of([key, outside, state])[:40], wheel)
        self._wheels.add_to_manifest(key, outside)
        return kept


def leave_record(out: Path, outside: Outside, disk: Disk) -> None:
    """Beside a builder's wheel, for `WheelCache.put`."""
    if any(outside):
        write_atomic(out / _RECORD, json.dumps([outside, disk.state(outside)]))


class Inputs(NamedTuple):
    """What one compile read or looked for. Names only, so it serves every version of those files."""

    read: tuple[str, ...]  # in the project
    sought: tuple[str, ...]  # file names: one that appears anywhere in the project could be found first
    any_name: bool  # may have been sought
    any_file: bool  # may have been read
    outside: Outside

    @classmethod
    def from_json(cls, fields: Any) -> Inputs:
        read, sought, any_name, any_file, outside = fields
        names = tuple(map(str, read)), tuple(map(str, sought))
        return cls(*names, bool(any_name), bool(any_file), Outside.from_json(outside))

    def state_in(self, files: ProjectFiles) -> list[object]:
        return [
            {name: files.digest(name) for name in (files.names if self.any_file else self.read)},
            files.names if self.any_name else [files.namesakes(name) for name in self.sought],
        ]


class Outside(NamedTuple):
    """Headers in neither a source nor a pinned toolchain: an installed compiler's, or an absolute -I's.

    No version stands for them, so an object or a wheel is kept by what they held.
    """

    files: tuple[str, ...] = ()  # read or asked for by their whole path
    folders: tuple[str, ...] = ()  # searched
    names: tuple[str, ...] = ()  # an #include may have asked those folders for any tail of one of these
    listed: tuple[str, ...] = ()  # folders that may have been asked for any name

    @classmethod
    def from_json(cls, fields: Any) -> Outside:
        return cls(*(tuple(map(str, field)) for field in fields))

    @classmethod
    def union(cls, several: Iterable[Outside]) -> Outside:
        return cls(*(tuple(sorted(set().union(*field))) for field in zip(*several, strict=True)))


class InputFinder:
    """Turns a compiler's report into `Inputs`. Compilers run in `build`, in the project's `folder`."""

    def __init__(self, job: BuildJob, folder: Path) -> None:
        self._job, self._folder = job, folder.resolve()
        self._parts = {name: self._folder / name for name in project_folders(job.tree)}
        self._pinned = _as_prefixes([_OURS, *(job.cache.root / kind for kind in _PINNED_KINDS)])
        self._place = functools.cache(self._find_place)

    @functools.cached_property
    def files(self) -> ProjectFiles:
        return ProjectFiles(self._parts)

    def inputs_of(self, unit: Unit, reported: Sequence[str] | None) -> Inputs:
        """Without a report that makes sense, the object depends on every file of the project."""
        build = self._folder / "build"
        named = list(paths_in(unit.given, build))
        named_files = [path for path in named if (build / path).is_file()]
        places = [self._place(path) for path in {*(reported or ()), *named_files}]
        read = self._with_copies(place.name for place in places if place.name)
        loose = {place.path for place in places if place.is_outside}
        installed = tuple(os.path.join(folder, "") for folder in self._installed_folders)
        texts = [
            *map(self.files.content, read),
            *(_content(path) for path in loose if not path.startswith(installed)),
            "\n".join([*unit.flags, unit.prelude or ""]).encode(),
        ]
        own = [probes_in(text) for text in texts]
        # A toolchain's headers name what they look for, though they pass it through a macro.
        theirs = [probes_in(_content(path)) for path in loose if path.startswith(installed)]
        theirs += [_probes_of(place.path) for place in places if not (place.name or place.is_outside)]
        probed = {name for probes in (*own, *theirs) for name in probes.names}
        any_name = any(probes.by_macro for probes in own)
        is_whole = unit.file in read and all(os.path.isfile(place.path) for place in places)

        given = {p.path for p in map(self._place, set(named) - set(named_files)) if p.is_outside}
        folders = given | {os.path.dirname(path) for path in loose} | self._installed_folders
        tails = {
            "/".join(Path(place.path).parts[1:][-_DEEPEST_INCLUDE:]) for place in places if not place.name
        }
        outside = Outside(
            files=_sorted(loose | {name for name in probed if Path(name).is_absolute()}),
            folders=_sorted(folders),
            names=_sorted({*tails, *read, *probed} if folders else ()),
            listed=_sorted(given if any_name else ()),
        )
        sought = _sorted(file_name(path) for path in (*read, *probed, *(place.path for place in places)))
        return Inputs(_sorted(read), sought, any_name, not is_whole or any(map(embeds_files, texts)), outside)

    def _with_copies(self, names: Iterable[str]) -> set[str]:
        """GCC leaves out a header with #pragma once when it has read one with the same bytes."""
        return {
            copy
            for name in names
            for copy in (self.files.copies_of(name) if b"once" in self.files.content(name) else [name])
        }

    @functools.cached_property
    def _installed_folders(self) -> set[str]:
        places = (self._place(str(folder)) for folder in search_folders(self._job))
        return {place.path for place in places if place.is_outside}

    def _find_place(self, reported: str) -> _Place:
        path = os.path.join(self._folder, "build", reported)
        real = os.path.realpath(path)
        if Path(real).is_relative_to(self._folder):
            name = Path(real).relative_to(self._folder).as_posix()
            first, _, rest = name.partition("/")
            if first.startswith("cuda") and first[4:].isdigit():  # Windows' copy of a toolkit's headers
                return self._place(str(self._job.toolchain.cuda_include_dirs[int(first[4:])] / rest))
            found = [name] if name in self.files else self.files.in_any_case(name)
            return _Place(real, found[0] if found else None, is_outside=False)
        if (real + os.sep).startswith((*self._pinned, *self._python)):
            return _Place(real, None, is_outside=False)
        # By the name that the compiler used, so that a link which is turned elsewhere is noticed.
        return _Place(real if ".." in Path(path).parts else path, None, is_outside=True)

    @functools.cached_property
    def _python(self) -> tuple[str, ...]:
        """It may be the one that runs wheelkiln. The key holds its version where that matters."""
        return _as_prefixes([self._folder / "python"])


class _Place(NamedTuple):
    path: str
    name: str | None  # in the project
    is_outside: bool


class Disk:
    """This machine's files, each as it was when it was first asked for."""

    def __init__(self) -> None:
        self._since = time.time()
        self._digest = functools.cache(_digest)
        self._entries = functools.cache(_entries)
        self._listing = functools.cache(_listing)

    def state(self, outside: Outside) -> str:
        if not any(outside):
            return ""
        found = {path: digest for path in self._candidates(outside) if (digest := self._digest(path))}
        variables = [os.environ.get(name) for name in _MSVC_SEARCHES]
        return digest_of([found, [self._listing(folder) for folder in outside.listed], variables])

    def changed(self, outside: Outside) -> Iterator[str]:
        """The files that a compiler may have seen otherwise than `state` does."""
        for path in self._candidates(outside):
            if os.path.isfile(path):
                facts = (os.stat(path), os.lstat(path))
                times = (when for fact in facts for when in (fact.st_mtime, fact.st_ctime))
                if any(self._since <= when <= time.time() + 2 for when in times):
                    yield path

    def _candidates(self, outside: Outside) -> set[str]:
        tails: dict[str, set[str]] = {}
        for parts in (name.split("/") for name in outside.names):
            for at, first in enumerate(parts):
                tails.setdefault(first.lower(), set()).add("/".join(parts[at:]))
        return {
            os.path.join(folder, tail)
            for folder in outside.folders
            for first in self._entries(folder) & tails.keys()
            for tail in tails[first]
        }.union(outside.files)


def report_flags(unit: Unit, toolchain: Toolchain) -> list[str]:
    """Besides the depfile that CMake asks GCC and nvcc for. None of them changes the object."""
    if toolchain.family == "msvc":  # /showIncludes is worded in the user's language
        return [] if unit.is_cuda else ["/sourceDependencies", f"{unit.target}.json"]
    if toolchain.os == Platform.WINDOWS:
        return []
    assembler = f"-Wa,--MD,{unit.target}.as.d"  # for .incbin
    return ["-Xcompiler=" + assembler.replace(",", "\\,") if unit.is_cuda else assembler]


def files_read(unit: Unit, folder: Path, depfile: str | None) -> list[str] | None:
    """After a compile in `folder` with `report_flags`. None when the compiler left no report."""
    try:
        if depfile:
            read = read_depfile(folder / depfile, by_nvcc=unit.is_cuda)
        else:
            read = read_source_dependencies(folder / f"{unit.target}.json")
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if unit.is_cuda and not any(name.endswith("cuda_runtime.h") for name in read):
        return None  # nvcc always reads it, so a flag has cut the report short
    if (assembled := folder / f"{unit.target}.as.d").exists():
        # It also names the compiler's temporary files, which are gone.
        read += [name for name in read_depfile(assembled) if (folder / name).is_file()]
    return read


def read_depfile(path: Path, *, by_nvcc: bool = False) -> list[str]:
    """nvcc's holds the host's pass and every architecture's, and escapes only spaces."""
    text = re.sub(r"\\\r?\n", " ", os.fsdecode(path.read_bytes()))
    _, rule = re.split(r":(?:\s|$)", text, maxsplit=1)
    names = [word.replace("\\ ", " ") for word in _WORD.findall(rule.partition("\n")[0])]
    return names if by_nvcc else [name.replace("\\#", "#").replace("$$", "$") for name in names]


def read_source_dependencies(path: Path) -> list[str]:
    """cl.exe's, from Visual Studio 2019 16.7."""
    data = json.loads(path.read_bytes())["Data"]
    return [str(name) for name in (data["Source"], *data["Includes"])]


def _digest(path: str) -> str | None:
    try:
        return sha256_file(Path(path)) if os.path.isfile(path) else None
    except OSError:
        return "unreadable"


def _entries(folder: str) -> set[str]:
    try:
        return {"..", *(name.lower() for name in os.listdir(folder))}
    except OSError:
        return set()


def _listing(folder: str) -> list[str]:
    return sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _as_prefixes(folders: Iterable[Path]) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


def _sorted(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names)))


@functools.cache
def _probes_of(pinned: str) -> Probes:
    return probes_in(_content(pinned))


def _content(path: str) -> bytes:
    return Path(path).read_bytes() if os.path.isfile(path) else b""
