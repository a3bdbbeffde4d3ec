"""The recipe's [[modules]] and [compile] tables, from the extensions and from reading their code."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from wheelkiln.binary.linking import kind_of
from wheelkiln.fetch import folders
from wheelkiln.fetch.edits import rewrite_launches
from wheelkiln.model.findings import few
from wheelkiln.pipeline.new.declaration import Extension
from wheelkiln.pipeline.new.draft import Table
from wheelkiln.pipeline.new.flags import Sorted, sort_flags

COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")
_FEWEST_FOR_A_GLOB = 3
_CUTLASS = {"cutlass", "cute"}
_THIRD_PARTY = {"glm", "Eigen", "boost", "opencv2", "numpy", "nanobind"}

_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/""", re.DOTALL)
_INCLUDE = re.compile(r"""^\s*#\s*include\s*["<]([^">\n]+)[">]""", re.MULTILINE)
# A PyInit that makes no module is there only to satisfy the Windows linker.
_MAKES_A_MODULE = re.compile(
    r"\b(PYBIND11_MODULE|PYBIND11_PLUGIN|NB_MODULE|PyModule_Create2?|PyModuleDef_Init)\b"
)
_ON_DEFAULT_STREAM = re.compile(
    r"\b(cudaMem(?:cpy|set)(?:2D|3D|ToSymbol|FromSymbol)?"
    r"|cudaStreamCreate\w*|cublasCreate|cub::Device\w+)\s*[(:]"
    r"|\b(getDefaultCUDAStream|cudaStreamLegacy|cudaStream_t \w+ *= *(?:0|NULL|nullptr)\b"
    r"|cudaStreamSynchronize\(0\))"
    r"|\b(thrust::(?:device_ptr|device_vector|device_pointer_cast|device)\b)"
)
# A setup.py gets away without naming these, as torch has loaded them, and may name one that it never calls.
_LIBRARY_CALLS = {
    "cublas": r"getCurrentCUDABlasHandle"
    r"|cublas(Create|Set[A-Z]|Gemm|[SDHCZ](ge|sy|tr|he|axpy|dot|scal|nrm|copy|swap|asum))\w*",
    "cublasLt": r"cublasLt(Create|Matmul)\w*",
    "cusparse": r"cusparse(Create|SetStream|Sp|[SDCZX](csr|coo|bsr|gtsv))\w*",
    "cusolver": r"cusolver(Dn|Sp)\w+",
    "cufft": r"cufft(Create|Plan|Exec|Xt)\w*",
    "curand": r"curand(Create|Generate)\w*",
    "nvrtc": r"nvrtc(Create|Compile)\w+",
}
# The toolkit has these only for a recipe that names one of its libraries.
_LIBRARY_HEADER = re.compile(r"(cublas|cusparse|cusolver)(_v2|_api|_common|Lt|Xt|Dn|Sp)?\.h")
# What the compilers, the toolkit, Python and torch supply, though a project may write it in quotes.
_SUPPLIED = re.compile(
    r"(torch|ATen|c10|caffe2|TH\w*|pybind11|cub|thrust|cuda|crt|cooperative_groups|sys|bits|nvtx3)/.*|[^.]*"
    r"|cuda(_(runtime\w*|fp\d+|bf16|pipeline\w*|profiler_api|occupancy)|Typedefs)?\.h(pp)?"
    r"|(cu(blas|sparse|solver|rand|fft|dnn|Complex)|nv[A-Zr]|(device|vector|driver|math|sm|texture)_)\w*\.h"
    r"|(Python|mma|cooperative_groups|(builtin|library)_types|omp|assert|ctype|errno|float|limits|malloc|math"
    r"|memory|pthread|signal|std(arg|bool|def|int|io|lib)|inttypes|string|time|unistd|\w*intrin)\.h"
)
_CONDITION = re.compile(r"^\s*#\s*(?:(if|endif)|include\s*([\"<])([^\">\n]+))", re.MULTILINE)
_GUARD = re.compile(r"\s*(#\s*pragma once\s*)?#\s*ifndef\s+(\w+)\s*#\s*define\s+\2\b")
_DRIVER_CALL = re.compile(
    r"(?<![\w.>])(cu(?:Init|(?:Ctx|Device|Driver|Event|Func|GetError|Launch|Mem|Module|Pointer|Stream"
    r"|TensorMap)\w*))\s*\("
)


@dataclass(frozen=True)
class Tree:
    files: Mapping[str, Path]

    @functools.cached_property
    def folders(self) -> set[str]:
        return {str(folder) for name in self.files for folder in PurePosixPath(name).parents}

    @functools.cached_property
    def _code(self) -> dict[str, str]:
        return {}

    def text(self, name: str) -> str:
        return folders.plain(self.files[name]).decode(errors="replace")

    def code(self, name: str) -> str:
        if name not in self._code:
            self._code[name] = _COMMENT.sub(lambda match: match[1] or " ", self.text(name))
        return self._code[name]

    def reached(self, sources: Iterable[str], include: Sequence[str]) -> list[str]:
        """The sources, and every file of the tree that they may include."""
        found = dict.fromkeys(name for name in sources if name in self.files)
        waiting = list(found)
        for name in waiting:
            for header in _INCLUDE.findall(self.code(name)):
                if (place := self.find(header, name, include)) and place not in found:
                    found[place] = None
                    waiting.append(place)
        return waiting

    def find(self, header: str, includer: str, include: Sequence[str]) -> str | None:
        places = (
            posixpath.normpath(f"{at or '.'}/{header}") for at in (posixpath.dirname(includer), *include)
        )
        return next((each for each in places if each in self.files), None)

    def always_included(self, name: str) -> Iterator[tuple[str, bool]]:
        """The headers under no #if but the file's guard, and whether each is written in quotes."""
        depth = -1 if _GUARD.match(self.code(name)) else 0
        for word, mark, header in _CONDITION.findall(self.code(name)):
            depth += {"if": 1, "endif": -1}.get(word, 0)
            if header and depth <= 0:
                yield header, mark == '"'


class Native:
    """`settings` is the [compile] table."""

    def __init__(self, extensions: Sequence[Extension], tree: Tree, project: str, settings: Table) -> None:
        self.tree, self.settings = tree, settings
        self.modules: list[Table] = []
        self.reached: dict[str, None] = {}
        self._own: dict[str, str] = {}  # the code that is not a library which the project carries along
        each = [sort_flags(extension, project) for extension in extensions]
        for extension, flags in zip(extensions, each, strict=True):
            self.modules.append(self._module(extension, flags))
        self._share(each)
        self._choose_stream()

    @property
    def is_for_stable_libtorch(self) -> bool:
        code = "\n".join(self._own.values())
        usual = re.search(r"include\s*[<\"](torch/(extension|all|torch|script|library)\.h|ATen/)", code)
        return "STABLE_TORCH_LIBRARY" in code and not usual

    def _module(self, extension: Extension, flags: Sorted) -> Table:
        tree, table = self.tree, Table("[[modules]]", {"name": extension.name})
        inside = [name for name in extension.sources if not Path(name).is_absolute()]
        table.put("files", _with_globs([name for name in inside if name.endswith(COMPILED)], tree.files))
        if absent := [name for name in extension.sources if name not in tree.files]:
            table.ask(
                "files", f"The source lacks {few(absent)}. Try the project's git URL, or add an overlay."
            )
        if others := [name for name in inside if not name.endswith(COMPILED)]:
            table.ask("files", f'{few(others)} is not C, C++ or CUDA, and needs builder = "backend".')
        missing = [folder for folder in flags.keys["include"] if folder not in tree.folders]
        flags.keys["include"] = [folder for folder in flags.keys["include"] if folder in tree.folders]
        reached = tree.reached(inside, flags.keys["include"])
        self.reached |= dict.fromkeys(reached)
        own = {name: tree.code(name) for name in reached if name in inside or not _is_vendored(name)}
        self._own |= own
        code = "\n".join(own.values())
        if not absent and not any(_MAKES_A_MODULE.search(tree.code(name)) for name in reached):
            table.note("library", "It defines no Python module, so the package loads it as a library.")
            table.put("library", True)
        table.put("driver-functions", sorted(set(_DRIVER_CALL.findall(code))))
        on_host = (name for name in inside if name in own and not name.endswith(".cu"))
        if callers := [name for name in on_host if _DRIVER_CALL.search(own[name])]:
            table.ask(
                "driver-functions",
                f"Only .cu files can call the driver. Rename {few(callers)} with `layout`.",
            )
        _libraries(extension, code, flags, table)
        always = [(name, *each) for name in reached for each in tree.always_included(name)]
        headers = [*_INCLUDE.findall(code), *(header for _, header, _ in always)]
        needs_headers = any(map(_LIBRARY_HEADER.fullmatch, headers))
        if needs_headers and not {"cublas", "cublasLt", "cusparse", "cusolver"} & {*flags.keys["libraries"]}:
            flags.add("libraries", "cublas")  # it brings the others' too, and suits a `stable` wheel
            flags.dropped.pop("-lcublas", None)
        if lost := {
            header
            for name, header, is_quoted in always
            if is_quoted and name in own and not tree.find(header, name, flags.keys["include"])
            if not _SUPPLIED.fullmatch(header) and header.partition("/")[0] not in (*_CUTLASS, *_THIRD_PARTY)
        }:
            table.ask("files", _about_lost(lost, tree))
        _architectures(flags.architectures, table)
        self._ask_for_headers(code, reached, [name for name in missing if not Path(name).is_absolute()])
        if flags.unserved:
            table.ask(
                "unserved",
                f"setup.py also passes {few(flags.unserved)}, which a recipe cannot. If the module needs "
                'that, use builder = "backend".',
            )
        return table

    def _ask_for_headers(self, code: str, reached: Collection[str], absent_folders: Sequence[str]) -> None:
        tops = {header.partition("/")[0] for header in _INCLUDE.findall(code) if "/" in header}
        lacking = {top for top in tops if not any(f"/{top}/" in f"/{name}" for name in reached)}
        if lacking & _CUTLASS:
            self.settings.ask(
                "include",
                "The code includes CUTLASS, which the source lacks. Add its headers from the package "
                "nvidia-cutlass with [sources.NAME.inputs.cutlass], and their folder to `include`.",
            )
        elif others := sorted(lacking & _THIRD_PARTY):
            self.settings.ask(
                "include",
                f"The code includes {few(others)}, which the source lacks. Add it with `inputs` or an "
                "overlay.",
            )
        elif absent_folders:
            self.settings.note(
                "include", f"setup.py also names {few(absent_folders)}, which the source lacks."
            )

    def _share(self, each: Sequence[Sorted]) -> None:
        """What all modules have goes to [compile]. Only CUDA files get nvcc's flags, so only they count."""
        for key in each[0].keys:
            users = [
                flags.keys[key]
                for flags, table in zip(each, self.modules, strict=True)
                if key != "nvcc-flags" or any(name.endswith(".cu") for name in table.values.get("files", ()))
            ]
            shared = [value for value in (users or [[]])[0] if all(value in other for other in users)]
            if key == "include" and any(other != shared for other in users):
                shared = []  # their order matters
            self.settings.put(key, shared)
            for flags, table in zip(each, self.modules, strict=True):
                table.put(key, [value for value in flags.keys[key] if value not in shared])
        by_reason = defaultdict(list)
        for flag, reason in {flag: why for flags in each for flag, why in flags.dropped.items()}.items():
            by_reason[reason].append(flag)
        for reason, dropped in by_reason.items():
            self.settings.note("cxx-flags", f"{' '.join(dropped)} is left out: {reason}.")

    def _choose_stream(self) -> None:
        """Moving the launches is right only if nothing that they must keep in step with stays behind."""
        if not any(rewrite_launches(code).launches for code in self._own.values()):
            return
        matches = (match for code in self._own.values() for match in _ON_DEFAULT_STREAM.finditer(code))
        if staying := sorted({match[match.lastindex or 0] for match in matches}):
            cause = f"the code also uses {few(staying)}, which would not move with them"
        else:
            everything = (
                name for name in self.tree.files if PurePosixPath(name).suffix in folders.CXX_SUFFIXES
            )
            unread = next(
                (name for name in everything if rewrite_launches(self.tree.text(name)).unread_lines), ""
            )
            cause = unread and f"a launch in {unread} cannot be rewritten"
        if cause:
            self.settings.note(
                "current-stream",
                "Its kernels stay on the default stream, as in the makers' build. `current-stream` is off "
                f"because {cause}.",
            )
        else:
            self.settings.note(
                "current-stream", "Some launches name no stream. This gives them torch's current one."
            )
            self.settings.put("current-stream", True)


def _about_lost(headers: Collection[str], tree: Tree) -> str:
    elsewhere = [name for name in tree.files if any(f"/{name}".endswith(f"/{each}") for each in headers)]
    if elsewhere:
        return (
            f"The code includes {few(sorted(headers))}, which no folder of `include` has. Add the folder of "
            f"{few(elsewhere)}."
        )
    return (
        f"The code includes {few(sorted(headers))}, which the source lacks. Try the project's git URL, or "
        "add an overlay."
    )


def _libraries(extension: Extension, code: str, flags: Sorted, table: Table) -> None:
    for library, call in _LIBRARY_CALLS.items():
        if re.search(rf"\b{call}\s*\(", code):
            flags.add("libraries", library)
        elif library in flags.keys["libraries"]:
            flags.keys["libraries"].remove(library)
            flags.dropped[f"-l{library}"] = "the code was not seen to call it"
    if "cudart" in extension.libraries and not any(name.endswith(".cu") for name in extension.sources):
        flags.add("libraries", "cudart")
    if "-fopenmp" in flags.dropped and re.search(r"\bomp_[gs]et_\w+\s*\(", code) and "_OPENMP" not in code:
        del flags.dropped["-fopenmp"]
        table.note("libraries", "It calls OpenMP's functions, so it cannot do without that runtime.")
        flags.add("cxx-flags", "-fopenmp")
        flags.add("libraries", "gomp")
    if foreign := [name for name in flags.keys["libraries"] if not kind_of(f"lib{name}.so.1")]:
        flags.keys["libraries"] = [name for name in flags.keys["libraries"] if name not in foreign]
        flags.unserved += [f"-l{name}" for name in foreign]


def _is_vendored(name: str) -> bool:
    return bool(
        re.search(
            r"(?i)(^|/)(third[_-]?party|3rd[_-]?party|external|extern|vendor|cutlass|cub|thrust)/", name
        )
    )


def _architectures(named: Collection[str], table: Table) -> None:
    """The matrix chooses the SMs, but code for "90a" has instructions that plain sm90 lacks."""
    special = {name[:-1]: name for name in sorted(named) if name.endswith("a")}
    if special and all(name.rstrip("af") in special for name in named):
        table.put("sms", sorted(map(int, special)))
        table.put("reason", "its setup.py compiles it for no other")
    table.put("cubin", special)


def _with_globs(files: Sequence[str], everything: Collection[str]) -> list[str]:
    """A glob stands for a folder's files of one kind, where it would match those and no other."""

    def glob(name: str) -> str:
        return str(PurePosixPath(name).with_name("*" + PurePosixPath(name).suffix))

    matched, listed = defaultdict(set), defaultdict(set)
    for name in everything:
        if name.endswith(COMPILED):
            matched[glob(name)].add(name)
    for name in files:
        listed[glob(name)].add(name)
    whole = {
        pattern
        for pattern, names in listed.items()
        if len(names) >= _FEWEST_FOR_A_GLOB and names == matched[pattern] and not set(pattern) & set("[?")
    }
    return sorted({glob(name) if glob(name) in whole else name for name in files})
