"""Sorts an extension's flags into the recipe's keys, and drops those that are not a recipe's to give."""

import itertools
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from wheelkiln.pipeline.new.declaration import Extension

OPENMP = "OpenMP's runtime differs between platforms, so `#pragma omp` loops run on one thread"
_PROCESSOR = "the wheel must run on every processor"
_FAST_MATH = "it would also change the host code that wheelkiln adds"

# Options whose value may be the next word, under the name by which they are handled.
_WITH_VALUE = {
    name: names[0]
    for names in map(
        str.split,
        (
            "-D --define-macro /D",
            "-U --undefine-macro /U",
            "-I --include-path -isystem --system-include /I",
            "-l --library",
            "-L --library-path",
            "-include --pre-include",
            "-Xcompiler --compiler-options",
            "-Xptxas --ptxas-options",
            "-Xfatbin --fatbin-options",
            "-Xlinker --linker-options",
            "-Xcudafe",
            "-Xpreprocessor",
            "-arch --gpu-architecture -gencode --generate-code -code --gpu-code",
            "-std --std",
            "-t --threads -threads --split-compile -split-compile",
            "-ccbin --compiler-bindir",
            "-rdc --relocatable-device-code",
            "-diag-suppress --diag-suppress",
            "-maxrregcount --maxrregcount",
            "--default-stream -default-stream",
            "--optimize",
            "--fmad -fmad",
            "--ftz -ftz",
            "--prec-div -prec-div",
            "--prec-sqrt -prec-sqrt",
            "--diag-error -diag-error",
            "--diag-warn -diag-warn",
            "--compress-mode -compress-mode",
            "-Xnvlink --nvlink-options",
        ),
    )
    for name in names
}
# wheelkiln sets these itself, or they only serve debugging and warnings.
_SILENT = re.compile(
    r"-O\w*|--optimize=.*|-g\w*|-G|--debug|--device-debug|-lineinfo|--generate-line-info|-[wsv]|--verbose"
    r"|-W(?![lap],|no-(error=)?narrowing).*|-pedantic.*|-fPIC|-fpic|-pipe|-pthread|-m64|-fvisibility.*|-flto.*"
    r"|-fdiagnostics.*|-ftime-report|--?expt-relaxed-constexpr|-(t|ccbin|L|Xfatbin|Xlinker|Xpreprocessor)=.*|-t\d+"
    r"|--?allow-unsupported-compiler|--?res(ource)?-usage|--?keep|--?compress-mode=.*|--?use-local-env|-stdlib=.*"
    r"|-rdc=false|-std=(c|gnu)(\+\+)?(0x|1[1-7yz]|9\d)|/(O\w+|[Ww]\w*|std:c\+\+1\d|M[DTP]\w*|EH\w+|Z[i7])"
)
_PLAIN = re.compile(r"[\w+=,./:@-]+")
_SET_BY_US = re.compile(
    r"(TORCH_EXTENSION_NAME|TORCH_API_INCLUDE_EXTENSION_H|_GLIBCXX_USE_CXX11_ABI|Py_LIMITED_API|PYBIND11_\w+"
    r"|TORCH_TARGET_VERSION|AT_PARALLEL_OPENMP|__CUDA_NO_(HALF2?_OPERATORS|(HALF|BFLOAT16)_CONVERSIONS)__)(=.*)?"
)
_HARMFUL = {
    r"-fopenmp.*|/openmp.*": OPENMP,
    r"-m(arch|tune|cpu)=.*|-m(avx|sse|ssse|fma|f16c|bmi|popcnt|amx).*|/arch:.*": _PROCESSOR,
    r"-ffast-math|/fp:fast": _FAST_MATH,
}
_LINKED_BY_US = re.compile(
    r"c10.*|torch.*|cudart.*|cudadevrt|cuda|[gi]?omp5?|stdc\+\+|m|dl|rt|pthread|python.*"
)


@dataclass
class Sorted:
    keys: dict[str, list[str]]  # by the recipe's key
    architectures: set[str] = field(default_factory=set)  # such as "80" and "90a"
    dropped: dict[str, str] = field(default_factory=dict)  # with the reason
    unserved: list[str] = field(default_factory=list)  # it needs them, and a recipe has no way to say so

    def add(self, key: str, value: str) -> None:
        if value not in self.keys[key]:
            self.keys[key].append(value)


def sort_flags(extension: Extension, project: str) -> Sorted:
    """`project` is the folder of setup.py, where relative paths start."""
    keys = ("include", "defines", "nvcc-flags", "cxx-flags", "msvc-flags", "libraries")
    result = Sorted({key: [] for key in keys})
    for folder in extension.include:
        result.add("include", folder)
    _sort([f"-D={define}" for define in extension.defines], "cxx-flags", result, project)
    if any(not file.endswith(".cu") for file in extension.sources):
        _sort(list(_joined(extension.cxx)), "cxx-flags", result, project)
    if any(file.endswith(".cu") for file in extension.sources):
        _sort(list(_joined(extension.nvcc)), "nvcc-flags", result, project)
        _part_defines(result, any(not file.endswith(".cu") for file in extension.sources))
    for flag in [*(f"-l={name}" for name in extension.libraries), *_joined(extension.link)]:
        if flag.startswith("-l="):
            _sort([flag], "cxx-flags", result, project)
        elif flag.endswith((".a", ".o", ".so", ".lib", ".obj")) and not flag.startswith("-"):
            result.unserved.append(flag)
    given = [*result.keys["cxx-flags"], *result.keys["nvcc-flags"]]
    if any(re.fullmatch(r"-std=(c|gnu)\+\+2[0a]", flag) for flag in given):  # headers go to every compiler
        for key, flag in (("cxx", "-std=c++20"), ("nvcc", "-std=c++20"), ("msvc", "/std:c++20")):
            result.keys[f"{key}-flags"] = [f for f in result.keys[f"{key}-flags"] if f[1:4] != "std"] + [flag]
    return result


def _part_defines(result: Sorted, has_host_files: bool) -> None:
    """`defines` overrules every flag, so a macro that differs for nvcc becomes a flag of each compiler."""
    own = {flag[2:].partition("=")[0] for flag in result.keys["nvcc-flags"] if flag[:2] in ("-D", "-U")}
    for define in [each for each in result.keys["defines"] if each.partition("=")[0] in own]:
        result.keys["defines"].remove(define)
        if has_host_files and _PLAIN.fullmatch(define):  # nvcc puts its own after these, so they win
            result.add("cxx-flags", f"-D{define}")
            result.add("msvc-flags", f"/D{define}")
        elif has_host_files:
            result.unserved.append(f"-D{define}")


def _joined(words: Sequence[str]) -> Iterator[str]:
    """Each option as one word, and as NAME=VALUE if it takes one."""
    parts = [part for word in words for part in _split(word.strip())]
    # nvcc's -Werror takes the kinds of warning as a value, and the host compiler's takes none.
    rest = iter(
        "-Werror" if word.startswith("--Werror") else word
        for before, word in itertools.pairwise(["", *parts])
        if before not in ("-Werror", "--Werror") or word.startswith(("-", "/"))
    )
    for word in rest:
        name, equals, value = word.partition("=")
        if name in _WITH_VALUE:
            yield f"{_WITH_VALUE[name]}={value if equals else next(rest, '')}"
        elif word[:2] in ("-D", "-U", "-I", "-L", "/D", "/U", "/I") or re.match(r"-l(?!ineinfo)", word):
            yield f"-{word[1]}={word[2:]}"
        elif word:
            yield word


def _split(word: str) -> list[str]:
    """torch's builder passes "-gencode arch=..." through a shell, so projects get away with one word."""
    try:
        return shlex.split(word) if word.partition(" ")[0] in _WITH_VALUE else [word]
    except ValueError:
        return [word]


def _sort(flags: Sequence[str], key: str, result: Sorted, project: str) -> None:
    for flag in flags:
        name, _, value = flag.partition("=")
        reason = next((why for pattern, why in _HARMFUL.items() if re.fullmatch(pattern, flag)), "")
        if reason:
            result.dropped[flag] = reason
        elif _SILENT.fullmatch(flag) or (name == "-D" and _SET_BY_US.fullmatch(value)):
            continue
        elif name == "-arch":
            result.architectures.update(re.findall(r"(?:sm|compute)_(\d+[af]?)", value))
        elif name == "-Xcompiler":
            for each in _joined(re.split(r"[,\s]+", value.strip("\"'"))):
                _sort([each], key if each.startswith(("-D=", "-U=")) else "cxx-flags", result, project)
        elif name == "-Xptxas":
            options = [
                each
                for each in re.split(r"[,\s]+", value)
                if not re.fullmatch(r"-v|--verbose|-O3|--?warn.*|", each)
            ]
            if options:
                result.add(key, f"-Xptxas={','.join(options)}")
        elif name == "-I":
            result.add("include", posixpath.normpath(posixpath.join(project, value.replace("\\", "/"))))
        elif name == "-l":
            if not _LINKED_BY_US.fullmatch(value):
                result.add("libraries", value)
        elif name == "-D" and key == "cxx-flags":
            result.add("defines", value)
        elif name in ("-D", "-U"):
            if not (name == "-D" and value in result.keys["defines"]) and "__HIP_" not in value:
                result.add(key, name + value)
        elif name in ("-rdc", "-dlink", "-dc", "--device-c", "-include") or (
            key == "cxx-flags" and not _PLAIN.fullmatch(flag)
        ):
            result.unserved.append(flag)
        else:
            result.add("msvc-flags" if flag.startswith("/") else key, flag)
