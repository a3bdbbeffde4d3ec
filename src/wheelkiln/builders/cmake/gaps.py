"""What a package uses that the bridge lacks, found without a build.

A compiler stops at the first missing header, and buries a missing name under the errors that follow from it.
So missing headers get empty stand-ins, names are read from the preprocessed text, and of the compiler's
errors only those count that cannot follow from another.
"""

import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from wheelkiln.builders.cmake import laid_out, project_folder
from wheelkiln.builders.cmake.flags import compiler_env
from wheelkiln.builders.cmake.project import compiler_of, units_of, write_sources
from wheelkiln.builders.cmake.units import BRIDGE, Unit
from wheelkiln.builders.job import BuildJob
from wheelkiln.builders.pool import JobPool, Ticket
from wheelkiln.system import children
from wheelkiln.system.files import write_atomic

SECONDS = 45  # after which no file is parsed, and a large package is judged by its names

_STUBS = "stubs/a/b/c/"  # deep enough for an #include that starts with ../
_SPACES = "at|c10|torch|caffe2|py|pybind11"
_NAME = re.compile(rf"(?<![\w:])(?:::)?((?:{_SPACES})(?:::\w+)+)|\b((?:AT|C10|TORCH|PYBIND11)_[A-Z_\d]+)\b")
_TORCH_HEADER = re.compile(r"(ATen|c10|torch|caffe2|pybind11|THC?)/")
_NOT_CODE = re.compile(r'"(?:\\.|[^"\\\n])*"|//.*')
_LINE_MARKER = re.compile(r'^#(?:line)? (\d+) "(.*)".*$', re.MULTILINE)
_NO_HEADER = re.compile(r"fatal error(?:: (.+): No such file| C1083: Cannot open include file: '(.+)':)")
_ERROR = re.compile(
    r"^(.+?)[:(](\d+)[:,\d)]* ?: (?:catastrophic |fatal )?error(?: C\d+)?: (.*)", re.MULTILINE
)
_PRIVATE = re.compile(r"\w*wheelkiln_subset\w*::")
_OWNER = rf"(?P<owner>(?:{_SPACES})\b(?:::\w+)*)"
_ROOT_CAUSES = [  # in the words of the bridge itself, GCC, nvcc and MSVC
    re.compile(r"""(?:failed[^:"']*[:"']+ ?)(?P<name>.*) is not in wheelkiln's bridge"""),
    re.compile(rf"'(?:using [^']*' {{aka ')?(?:const )?\w+ {_OWNER}.*has no member named '(?P<name>\w+)'"),
    re.compile(rf"'(?P<name>\w+)':? (?:is not a member of|in namespace) '{_OWNER}"),
    re.compile(rf'(?:class|namespace|enum) "{_OWNER}.*has no member "(?P<name>\w+)"'),
]


class Gap(NamedTuple):
    # A "foreign header" is neither torch's nor in the source. An "error" has no missing name to explain it.
    kind: Literal["header", "name", "foreign header", "error"]
    what: str


@dataclass
class Gaps:
    places: dict[Gap, list[str]] = field(default_factory=dict)  # each a file and a line, in the source
    files: int = 0
    unparsed: list[str] = field(default_factory=list)  # for lack of time
    unread: list[str] = field(default_factory=list)  # nor were their names read


Found = list[tuple[Gap, str]]


def find_gaps(job: BuildJob, pool: JobPool) -> Gaps:
    with project_folder(job) as folder, ThreadPoolExecutor(pool.slots) as threads:
        _, modules = laid_out(job, folder)
        units = [unit for unit in units_of(modules) if unit.file.startswith("tree/")]
        write_sources(folder, job.tree, units)
        (folder / "build").mkdir()
        reader = _Reader(job, folder, pool)
        units = _most_telling_first(units, folder)
        named = list(threads.map(reader.names_in, units))
        parsed = list(threads.map(reader.parse, units))

    gaps = Gaps(files=len({unit.file for unit in units}))
    for unit, names, errors in zip(units, named, parsed, strict=True):
        if errors is None:
            (gaps.unread if names is None else gaps.unparsed).append(unit.file.removeprefix("tree/"))
        for gap, place in _causes(names or [], errors):
            places = gaps.places.setdefault(gap, [])
            places += [place] if place not in places else []
    return gaps


def _most_telling_first(units: Sequence[Unit], folder: Path) -> list[Unit]:
    """C++ files are quick and hold most of torch's names. A short kernel file only fills in a template."""
    return sorted(units, key=lambda unit: (unit.is_cuda, -(folder / unit.file).stat().st_size))


def _causes(names: Found, errors: Found | None) -> Found:
    if errors == []:  # so the package declares such names itself
        return [(gap, place) for gap, place in names if gap.kind != "name"]
    listed = {part for gap, _ in names for part in gap.what.split("::")}
    causes = [
        *names,
        *(e for e in errors or () if e[0].kind == "name" and e[0].what.split("::")[-1] not in listed),
    ]
    return causes or (errors or [])[:1]


class _Reader:
    def __init__(self, job: BuildJob, folder: Path, pool: JobPool) -> None:
        self._job, self._folder, self._pool = job, folder, pool
        self._deadline = time.monotonic() + SECONDS
        headers = (path for path in (BRIDGE / "include" / "wheelkiln").rglob("*") if path.is_file())
        self._offered = {
            word
            for path in headers
            for word in re.findall(r"\w+", _NOT_CODE.sub("", path.read_text("utf-8")))
        }
        self._offered |= {
            "py",
            *(f"k{word}" for word in self._offered),
        }  # a macro pastes the dtypes' constants

    def names_in(self, unit: Unit) -> Found | None:
        """None if the time ran out. Reading may take half of it."""
        output, stubbed = self._folder / "build" / f"{unit.target}.i", set()
        to_file = ["/P", f"/Fi{output.name}"] if self._is_cl(unit) else ["-E", "-o", output.name]
        while done := self._compile(unit, to_file, self._deadline - SECONDS / 2):
            missing = _NO_HEADER.search(done.output)
            header = missing and (missing[1] or missing[2])
            stub = self._folder / _STUBS / (header or "")
            if (
                not header
                or header in stubbed
                or not stub.resolve().is_relative_to(self._folder.resolve() / "stubs")
            ):
                text = output.read_text("utf-8", "replace") if output.exists() else ""
                output.unlink(missing_ok=True)
                return list(self._missing_from(text))
            stubbed.add(header)
            write_atomic(stub, "\n")
        return None

    def parse(self, unit: Unit) -> Found | None:
        only = ["/Zs"] if self._is_cl(unit) else ["-fsyntax-only"]
        if unit.is_cuda:
            only = ["--cuda", "-fdevice-syntax-only", "-o", f"{unit.target}.ii"]
        done = self._compile(unit, only, self._deadline)
        if done is None or not done.returncode:
            return None if done is None else []
        errors = [
            (_gap_of(words), _place(file, line, unit)) for file, line, words in _ERROR.findall(done.output)
        ]
        return errors or [(Gap("error", done.tail(1)), _place("", "", unit))]

    def _is_cl(self, unit: Unit) -> bool:
        return self._job.toolchain.family == "msvc" and not unit.is_cuda

    def _compile(self, unit: Unit, mode: Sequence[str], deadline: float) -> children.Completed | None:
        tools = self._job.toolchain
        flags = [flag for flag in unit.flags if flag not in unit.code[1:]]
        argv = [*compiler_of(unit, tools), *flags, f"-I../{_STUBS}", *mode]
        with self._pool.turn(Ticket(0, unit.gigabytes)):
            if (left := deadline - time.monotonic()) <= 0:
                return None
            env = compiler_env(tools, {"LC_ALL": "C"})
            done = children.run([*argv, f"../{unit.file}"], cwd=self._folder / "build", env=env, timeout=left)
        return None if done.timed_out else done

    def _missing_from(self, preprocessed: str) -> Iterator[tuple[Gap, str]]:
        parts, stub = _LINE_MARKER.split(preprocessed), ""
        for first, marked, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            path = re.sub(r"\\+", "/", marked)
            if _STUBS in path:
                stub = path.partition(_STUBS)[2]
            if not (file := _in_tree(path)):
                continue
            if stub:  # this marker is the return from it
                yield (
                    Gap("header" if _TORCH_HEADER.match(stub) else "foreign header", stub),
                    f"{file}:{int(first) - 1}",
                )
                stub = ""
            code = _NOT_CODE.sub("", text)
            for used in _NAME.finditer(code):
                if not self._offered.issuperset((used[1] or used[2]).split("::")):
                    yield (
                        Gap("name", used[1] or used[2]),
                        f"{file}:{int(first) - 1 + code.count(chr(10), 0, used.start())}",
                    )


def _in_tree(path: str) -> str:
    found = re.search(r"(?:^|/)tree/(.*)", path.replace("\\", "/"))
    return found[1] if found else ""


def _place(file: str, line: str, unit: Unit) -> str:
    """An error inside a header of ours is given as the unit's."""
    return f"{_in_tree(file)}:{line}" if _in_tree(file) else unit.file.removeprefix("tree/")


def _gap_of(error: str) -> Gap:
    plain = _PRIVATE.sub("", error).replace("'py'", "'pybind11'")
    for pattern in _ROOT_CAUSES:
        if cause := pattern.search(plain):
            return Gap("name", "::".join(filter(None, (cause.groupdict().get("owner"), cause["name"]))))
    return Gap("error", plain[:300])
