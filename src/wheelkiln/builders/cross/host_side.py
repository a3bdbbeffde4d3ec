"""Host code for another platform: clang compiles it around Linux's GPU code, and the two are compared."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from wheelkiln.builders.cmake.flags import compiler_env
from wheelkiln.builders.cmake.objects import read_depfile
from wheelkiln.builders.cmake.units import Unit, paths_in
from wheelkiln.builders.cross.agreement import (
    Agreement,
    Disagreement,
    GpuCode,
    HostCode,
    for_windows,
    read_gpu_code,
)
from wheelkiln.builders.cross.shared_source import (
    Reached,
    check_source,
    declarations,
    named_by,
    without_device_bodies,
)
from wheelkiln.builders.job import BuildJob, first_error
from wheelkiln.model.axes import Platform
from wheelkiln.system import children
from wheelkiln.system.errors import KilnError
from wheelkiln.system.files import remove
from wheelkiln.toolchains import Cross, Toolchain

HEADERS = Path(__file__).with_name("headers")
# clang brings its own, and defines __CUDACC__ when its headers are ready for that.
_ONLY_FOR_GCC = ("-D__CUDACC__", "-D__CUDACC_EXTENDED_LAMBDA__", "-D__CUDACC_DEVICE_ATOMIC_BUILTINS__=1")
_COMPARING = (f"-I{HEADERS / 'compare'}", "-include", str(HEADERS / "compare" / "one_spelling.h"))
# With NDEBUG, libcu++ declares this for both sides. clang has its own for the device, and refuses that.
_ASSERT_FOR_BOTH = re.compile(
    r"__attribute__\(\(host\)\) __attribute__\(\(device\)\)((?:\s|# .*)+void(?:\s|# .*)+__assert_fail\()"
)

_NATIVE_WAY = {
    Platform.WINDOWS: "Build it natively: the same command on Windows uses MSVC",
    Platform.LINUX_AARCH64: "Build it natively: the same command on an ARM machine, with --nvcc",
}
_NAME_LIMIT = 400  # a kernel of a template library has a name of many thousand characters


@dataclass(frozen=True)
class CrossTools:
    """Runs the compilers of one cross build, and words their failures."""

    job: BuildJob
    folder: Path  # the project's `build` folder, where compilers run

    @property
    def toolchain(self) -> Toolchain:
        return self.job.toolchain

    @property
    def cross(self) -> Cross:
        assert self.toolchain.cross
        return self.toolchain.cross

    @property
    def target_flags(self) -> list[str]:
        """A header can put its own path into an object, so this machine's folders are mapped away."""
        folders = (self.job.cache.root.resolve(), HEADERS)
        return [
            *self.cross.target,
            *self.toolchain.cxx_flags,
            *("-include", str(HEADERS / "as_on_linux.h")),
            *(f"-ffile-prefix-map={folder}=." for folder in folders),
        ]

    def run(self, command: Sequence[str | Path], file: str) -> str:
        env = compiler_env(self.toolchain)
        done = children.run(command, cwd=self.folder, env=env, log=self.job.log)
        if done.returncode:
            build = self.job.build
            what = f"{build.id}: {file.removeprefix('tree/')} cannot be cross-built for {build.os.label}"
            fix = f"{_NATIVE_WAY[build.os]}.\nThe whole log: {self.job.log}"
            raise KilnError(f"{what}:\n{first_error(done.output)}", fix)
        return done.raw

    def run_reporting(self, command: Sequence[str | Path], unit: Unit) -> list[str]:
        """Runs GCC or clang on a unit's source, and returns the files that it read."""
        depfile = self.folder / f"{unit.target}.d"
        self.run([*command, "-MD", "-MF", depfile], unit.file)
        return read_depfile(depfile)

    @property
    def given_paths(self) -> tuple[str, ...]:
        """What the recipe's flags name. Headers there are the package's own, wherever they lie."""
        paths = paths_in(self.job.recipe.given_flags, self.folder)
        return tuple(path if (self.folder / path).is_file() else path.rstrip("/") + "/" for path in paths)

    @contextlib.contextmanager
    def checking(self, file: str) -> Iterator[None]:
        try:
            yield
        except Disagreement as found:
            raise self.refusal(file, found.thing, found.reason) from None

    def refusal(self, file: str, thing: str, reason: str) -> KilnError:
        build = self.job.build
        name = thing if len(thing) <= _NAME_LIMIT else thing[:_NAME_LIMIT] + "..."
        return KilnError(
            f"{build.id}: {file.removeprefix('tree/')}: {name} cannot be cross-built: {reason}.",
            f"{_NATIVE_WAY[build.os]}. Or make the source mean the same on both, as with int64_t for long.",
        )


class Kernels(TypedDict):
    """What is learned of a file's kernels, and kept beside its object."""

    filled_bits: dict[str, list[str]]  # by kernel, for each parameter: in hex, a mask of what is not padding
    reached: Reached


class HostSide:
    """`linux` is the unit whose cached object is `compiled`. `python` holds the target's Python.h."""

    def __init__(self, tools: CrossTools, linux: Unit, compiled: Path, python: Sequence[str]) -> None:
        self._tools, self._unit, self._compiled, self._python = tools, linux, compiled, python
        self._cross, self._platform = tools.cross, tools.toolchain.os
        self._source = f"../{linux.file}"
        self._folder = tools.folder / linux.target
        self._folder.mkdir()
        self.read: list[str] = []  # by any pass, the checks' too

    def compile(self, output: Path) -> Kernels:
        gpu = read_gpu_code(self._compiled, self._cuobjdump(), self._folder)
        passes = self._nvcc_passes()
        linux = self._host_code("linux", self._cross.reference, passes[0], b"")
        code = for_windows(gpu.fatbin) if self._platform == Platform.WINDOWS else gpu.fatbin
        target = self._host_code("target", [*self._python, *self._tools.target_flags], passes[0], code)
        plain = self._demangled(gpu, linux, target)
        names = Agreement(gpu, linux, target, self._platform, plain).names()
        reached = named_by(plain[entry.name] for entry in target.registered if entry.is_kernel)
        for flags in reversed(passes):  # the host's last, as only the others show all that a kernel uses
            reached = self._compare_source(reached, flags)
        renamed = self._write("renamed.ll", target.rewritten(names))
        self._clang(*self._tools.target_flags, "-O2", "-w", "-fPIC", "-c", renamed, "-o", output)
        remove(self._folder)  # a hundred megabytes for a large file
        filled_bits = {
            name: [target.filled_bits(value.type).hex() for value in target.values_of(entry) or ()]
            for entry, name in names.items()
            if name and entry.is_kernel
        }
        return Kernels(filled_bits=filled_bits, reached=reached)

    def _nvcc_passes(self) -> list[list[str]]:
        """The flags with which nvcc preprocesses: for the host first, then for each architecture.

        nvcc is asked, because its own options turn into macros that decide types and names.
        """
        native = self._cross.native
        asked = [str(native.nvcc), f"-ccbin={native.cxx}", "--forward-unknown-to-host-compiler", "--dryrun"]
        said = self._tools.run([*asked, *self._unit.flags, "-c", self._source], self._unit.file)
        commands = (
            shlex.split(line[3:]) for line in said.splitlines() if line[:3] == "#$ " and " -E " in line
        )
        passes = [[f for f in words[1 : words.index(self._source)] if f != "-m64"] for words in commands]
        return sorted(passes, key=_is_for_the_gpu)

    def _preprocess(self, platform: Sequence[str], flags: Sequence[str]) -> str:
        """As clang reads the file when it is given what nvcc gives GCC."""
        own = [f"-isystem{self._cross.cuda_wrappers}", f"-I{HEADERS / 'host'}"]
        given = ["__clang_cuda_runtime_wrapper.h" if flag == "cuda_runtime.h" else flag for flag in flags]
        given = [flag for flag in given if flag not in _ONLY_FOR_GCC]
        clang = [str(self._tools.toolchain.cxx), *own, *platform, *given, *self._as_cuda("cuda")]
        return _preprocessed(self._tools, clang, self._unit, self.read)

    def _host_code(self, name: str, platform: Sequence[str], flags: Sequence[str], code: bytes) -> HostCode:
        text = without_device_bodies(self._preprocess(platform, flags))
        text = _ASSERT_FOR_BOTH.sub(r"\1", text)
        # nvcc takes this pragma before any statement, and clang only before a loop.
        source = self._write(f"{name}.cui", re.sub(r"#pragma unroll.*", "", text))
        (self._folder / f"{name}.fatbin").write_bytes(code)
        output = self._folder / f"{name}.ll"
        language = [
            flag for flag in (*platform, *flags) if flag.startswith(("--target", "-std=", "-f", "-m"))
        ]
        if "cudaLaunchKernel_ptsz" in text:  # nvcc's --default-stream, which clang's driver keeps for HIP
            language += ["-Xclang", "-fgpu-default-stream=per-thread"]
        self._clang(
            *language,
            *self._as_cuda("cuda-cpp-output"),
            *("-Xclang", "-fcuda-include-gpubinary", "-Xclang", self._folder / f"{name}.fatbin"),
            *("-Xclang", "-fcuda-allow-variadic-functions"),
            *("-O2", "-Xclang", "-disable-llvm-passes", "-g", "-fstandalone-debug", "-Wno-everything"),
            *("-S", "-emit-llvm", source, "-o", output),
        )
        return HostCode(_read(output))

    def _as_cuda(self, language: str) -> list[str]:
        """With no toolkit to find, clang takes its headers from nvcc's flags."""
        version = ["-Xclang", "-target-sdk-version=12.0"]  # picks the calls that launch, which 13 keeps
        return ["-x", language, "--cuda-host-only", "--cuda-path=.", "-nogpuinc", "-nogpulib", *version]

    def _compare_source(self, start: Reached, flags: Sequence[str]) -> Reached:
        gcc = [str(self._cross.native.cxx), *_COMPARING, *flags]
        linux = _preprocessed(self._tools, gcc, self._unit, self.read)
        if _is_for_the_gpu(flags):
            flags = [*flags, "-include", str(HEADERS / "compare" / "as_nvcc.h")]
        target = self._preprocess([*_COMPARING, *self._python, *self._tools.target_flags], flags)
        given = self._tools.given_paths
        return check_source(start, declarations(linux, given), declarations(target, given), self._platform)

    def _demangled(self, gpu: GpuCode, *views: HostCode) -> dict[str, str]:
        registered = (entry.name for view in views for entry in view.registered)
        names = sorted({*gpu.kernels, *gpu.variables, *registered, *views[-1].unregistered_kernels()})
        listed = self._write("names", "\n".join(["--no-recurse-limit", "--", *names]))
        plain = self._tools.run([self._cross.demangler, f"@{listed}"], self._unit.file) if names else ""
        return dict(zip(names, plain.splitlines(), strict=True))

    def _cuobjdump(self) -> Path:
        program = Path(str(self._cross.native.nvcc)).with_name("cuobjdump")
        if not program.exists():
            raise KilnError(
                f"{program.parent} has no cuobjdump, with which a cross build reads the GPU code.",
                "Install that part of the toolkit, or leave --nvcc out.",
            )
        return program

    def _clang(self, *arguments: str | Path) -> None:
        self._tools.run([self._tools.toolchain.cxx, *arguments], self._unit.file)

    def _write(self, name: str, text: str) -> Path:
        (self._folder / name).write_text(text, encoding="latin-1", newline="")
        return self._folder / name


def check_cxx_file(tools: CrossTools, unit: Unit, twin: Unit, reached: Reached) -> None:
    """A C++ file fills what kernels receive too, and no macro of nvcc's is defined there."""
    comparing = [*_COMPARING, "-E", "-x", "c++"]
    linux = _preprocessed(tools, [str(tools.cross.native.cxx), *comparing, *twin.flags], twin, [])
    target = _preprocessed(
        tools, [str(tools.toolchain.cxx), *comparing, *tools.target_flags, *unit.flags], unit, []
    )
    check_source(reached, declarations(linux), declarations(target), tools.toolchain.os)


def _is_for_the_gpu(flags: Sequence[str]) -> bool:
    return any(flag.startswith("-D__CUDA_ARCH__") for flag in flags)


def _preprocessed(tools: CrossTools, command: Sequence[str], unit: Unit, read: list[str]) -> str:
    output = tools.folder / f"{unit.target}.ii"
    read += tools.run_reporting([*command, "-w", f"../{unit.file}", "-o", output], unit)
    return _read(output)


def _read(path: Path) -> str:
    return path.read_bytes().decode("latin-1")  # which gives back the same bytes, whatever they are
