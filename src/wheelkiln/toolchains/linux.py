"""GCC and nvcc on Linux: the pinned ones, or those that --nvcc and --cxx name."""

import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from wheelkiln.fetch.archives import unpack
from wheelkiln.fetch.download import Downloader
from wheelkiln.model import compat
from wheelkiln.model.axes import THIS_PLATFORM, CudaVersion, Platform
from wheelkiln.store.cache import Cache, TreeSlot
from wheelkiln.system.children import child_env, run
from wheelkiln.system.errors import InputError, KilnError
from wheelkiln.system.files import digest_of, expanded
from wheelkiln.toolchains import Compilers, Toolchain, conda

KIND = "toolchains"
_LAYOUT = 1  # raise it when _adjust_gcc or _adjust_toolkit changes
_TRIPLET = "x86_64-conda-linux-gnu"
_TARGET = "targets/x86_64-linux"
_PLAIN_NAMES = ("gcc", "g++", "cc", "c++", "ar", "as", "ld", "nm", "objcopy", "ranlib", "strip")
_GCC_PARTS = {"gcc": "gcc_impl_linux-64", "binutils": "binutils_impl_linux-64", "glibc": "sysroot_linux-64"}
# Ours -> the conda package. NVIDIA's version.json calls each `cuda_` and our name.
_CUDA_PARTS = {"nvcc": "cuda-nvcc-impl", "cudart": "cuda-cudart-static", "cccl": "cuda-cccl"}

_OLDEST_GCC = 9  # the first with all of C++17

# <cmath> is where a glibc too new for nvcc shows; <string> is where a libstdc++ too new does.
_HOST_CODE = """\
#include <cmath>
#include <string>
std::string describe(double value) { return std::to_string(std::sqrt(value)); }
"""
_KERNEL = """\
__global__ void fill(float* out) { out[threadIdx.x] = sqrtf(2.0f); }
void launch(float* out) { fill<<<1, 32>>>(out); }
"""


@dataclass(frozen=True)
class Gcc:
    cc: Path
    cxx: Path
    platform_tag: str
    identity: dict[str, str]

    @property
    def major(self) -> int:
        return int(self.identity["gcc"].partition(".")[0])


@dataclass(frozen=True)
class Toolkit:
    cuda: CudaVersion
    nvcc: Path
    home: Path
    identity: dict[str, str]


def provide(cuda: CudaVersion | None, compilers: Compilers, *, torch_headers: bool = False) -> Toolchain:
    here = Platform.of(sys.platform, platform.machine())
    if here is None or (here == Platform.LINUX_AARCH64 and not compilers.are_installed):
        raise InputError(
            f"wheelkiln has no pinned compilers that run on {platform.system()} for {platform.machine()}.",
            "Name the installed toolkit with --nvcc, or build on x86-64 Linux."
            if here
            else "Build on Linux or Windows, on x86-64.",
        )
    toolkit = _toolkit(cuda, compilers) if cuda else None
    compiler = _compiler(toolkit, compilers)
    includes = [toolkit.home / "include"] if toolkit else []
    if toolkit and torch_headers and not compilers.nvcc:
        includes.append(pinned_torch_headers(toolkit.cuda, compilers.downloader))
    programs = [compiler.cxx.parent, *([toolkit.nvcc.parent] if toolkit else [])]
    toolchain = Toolchain(
        os=THIS_PLATFORM,
        family="gcc",
        cc=compiler.cc,
        cxx=compiler.cxx,
        platform_tag=compiler.platform_tag,
        identity=compiler.identity | (toolkit.identity if toolkit else {}),
        cuda=toolkit.cuda if toolkit else None,
        nvcc=toolkit.nvcc if toolkit else None,
        cuda_home=toolkit.home if toolkit else None,
        # Debian's toolkit lives in /usr, which must not be named: it would reorder GCC's own headers.
        cuda_include_dirs=tuple(folder for folder in includes if str(folder) != "/usr/include"),
        env={"PATH": os.pathsep.join([*map(str, programs), os.environ.get("PATH", os.defpath)])}
        | ({"CUDA_HOME": str(toolkit.home)} if toolkit else {}),
    )
    preflight(toolchain, compilers)
    return toolchain


def _toolkit(cuda: CudaVersion, compilers: Compilers) -> Toolkit:
    if compilers.nvcc:
        return installed_toolkit(compilers.nvcc, cuda, compilers.cache)
    return pinned_toolkit(cuda, compilers.downloader)


def _compiler(toolkit: Toolkit | None, compilers: Compilers) -> Gcc:
    if compilers.are_installed:
        return installed_compiler(compilers.cxx, toolkit, compilers.cache)
    return pinned_compiler(toolkit.cuda if toolkit else None, compilers.downloader)


def pinned_identity(cuda: CudaVersion | None) -> dict[str, str]:
    return _versions(_gcc_set(cuda), _GCC_PARTS) | (_versions(_cuda_set(cuda), _CUDA_PARTS) if cuda else {})


def conda_sets(cuda: CudaVersion | None) -> list[str]:
    """All that a toolchain for `cuda` may need from conda-forge."""
    return [_gcc_set(cuda), "link-floor", *([_cuda_set(cuda), f"torch-headers-{cuda}"] if cuda else [])]


def pinned_compiler(cuda: CudaVersion | None, downloader: Downloader) -> Gcc:
    name = _gcc_set(cuda)
    place = conda.slot(KIND, name, downloader.cache, salt=[_LAYOUT, conda.locked_sets()["link-floor"]])
    programs = conda.provide(place, name, downloader, lambda prefix: _adjust_gcc(prefix, downloader)) / "bin"
    versions = _versions(name, _GCC_PARTS)
    tag = f"manylinux_{versions['glibc'].replace('.', '_')}_x86_64"
    return Gcc(programs / f"{_TRIPLET}-gcc", programs / f"{_TRIPLET}-g++", tag, versions)


def pinned_toolkit(cuda: CudaVersion, downloader: Downloader) -> Toolkit:
    name = _cuda_set(cuda)
    versions = _versions(name, _CUDA_PARTS)
    home = next((home for home in _installed_homes(cuda) if _matches(home, versions)), None)
    home = home or conda.provide(
        conda.slot(KIND, name, downloader.cache, _LAYOUT), name, downloader, _adjust_toolkit
    )
    return Toolkit(cuda, home / "bin" / "nvcc", home, versions)


def pinned_torch_headers(cuda: CudaVersion, downloader: Downloader) -> Path:
    name = f"torch-headers-{cuda}"
    return conda.provide(conda.slot(KIND, name, downloader.cache), name, downloader) / _TARGET / "include"


def _cuda_set(cuda: CudaVersion) -> str:
    if str(cuda) not in conda.pins()["gcc"]:
        raise InputError(
            f"wheelkiln has no pinned toolkit for CUDA {cuda}, only for {', '.join(conda.pins()['gcc'])}.",
            "Install that toolkit and pass --nvcc, or choose one of those.",
        )
    return f"cuda-{cuda}"


def _gcc_set(cuda: CudaVersion | None) -> str:
    return f"gcc-{conda.pins()['gcc'].get(str(cuda), conda.pins()['default-gcc'])}"


def _versions(name: str, parts: dict[str, str]) -> dict[str, str]:
    return {part: conda.versions(name)[package] for part, package in parts.items()}


def _installed_homes(cuda: CudaVersion) -> Iterator[Path]:
    yield from (Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name)))
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    yield Path(f"/usr/local/cuda-{cuda}")


def _matches(home: Path, versions: dict[str, str]) -> bool:
    """Whether NVIDIA's installer put the pinned version of every part there."""
    try:
        listed = json.loads((home / "version.json").read_bytes())
        same = all(listed[f"cuda_{part}"]["version"] == version for part, version in versions.items())
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return same and all((home / file).is_file() for file in ("bin/nvcc", "lib64/libcudart_static.a"))


def _adjust_toolkit(prefix: Path) -> None:
    """Lay it out like NVIDIA's installer, which is what projects expect of CUDA_HOME."""
    for name, target in (("include", "include"), ("lib64", "lib")):
        shutil.rmtree(prefix / name, ignore_errors=True)
        (prefix / name).symlink_to(f"{_TARGET}/{target}")


def _adjust_gcc(prefix: Path, downloader: Downloader) -> None:
    """Make plain `g++` link for manylinux, so that a project's own build needs no flags from us.

    A symbol is taken from GCC 7's shared libstdc++ where that has it. What is newer is copied in
    from this GCC's static one and hidden, which is also how manylinux's own compilers work.
    """
    (libraries,) = (prefix / "lib" / "gcc" / _TRIPLET).iterdir()
    with downloader.cache.scratch() as floor:
        for archive in conda.download_set("link-floor", downloader):
            unpack(
                archive, floor, keep=lambda name: name.startswith(("lib/libstdc++.so.6", "lib/libgcc_s.so.1"))
            )
        for name in ("libstdc++.so.6", "libgcc_s.so.1"):
            _rewrite(libraries / name, (floor / "lib" / name).read_bytes())
    _rewrite(libraries / "libstdc++.so", b"GROUP ( libstdc++.so.6 libstdc++.a )\n")
    _rewrite(libraries / "libgcc_s.so", b"GROUP ( libgcc_s.so.1 -lgcc )\n")
    # conda's specs add an RPATH to everything. These are GCC's own.
    builtin = (libraries / "builtin.specs").read_bytes()
    _rewrite(libraries / "specs", builtin + b"*link:\n+ --exclude-libs libstdc++.a\n\n")
    for header in ("zlib.h", "zconf.h"):
        shutil.copy(prefix / "include" / header, prefix / _TRIPLET / "sysroot" / "usr" / "include")
    for name in _PLAIN_NAMES:
        (prefix / "bin" / name).unlink(missing_ok=True)
        (prefix / "bin" / name).symlink_to(f"{_TRIPLET}-{name}")


def _rewrite(path: Path, content: bytes) -> None:
    path.unlink(missing_ok=True)  # it may be a link to a file that has to stay as it is
    path.write_bytes(content)


def installed_toolkit(nvcc: Path, asked: CudaVersion, cache: Cache) -> Toolkit:
    inside = nvcc / "bin" / "nvcc"
    program = _program(inside if inside.is_file() else nvcc, "--nvcc").resolve()
    match = re.search(r"release (\d+)\.(\d+), V([\d.]+)", _answer(program, "--version", cache))
    if not match:
        raise InputError(f"--nvcc: {program} does not answer --version as nvcc does.", "Name NVIDIA's nvcc.")
    found = CudaVersion(int(match[1]), int(match[2]))
    if found.major != asked.major:
        raise InputError(
            f"--nvcc: {program} is CUDA {found}, but this build is for CUDA {asked}: the majors differ.",
            f"Pass --cuda {found} as well, or leave --nvcc out and the right toolkit is provisioned.",
        )
    if found != asked:
        cache.reporter.warn(f"{program} is CUDA {found}, and is used in place of {asked}.")
    home = program.parents[1]
    conda_home = home / "targets" / ("x86_64-linux" if THIS_PLATFORM == Platform.LINUX else "sbsa-linux")
    if not (home / "include" / "cuda.h").exists() and conda_home.is_dir():
        home = conda_home
    return Toolkit(found, program, home, {"nvcc": match[3]})


def installed_compiler(cxx: Path | None, toolkit: Toolkit | None, cache: Cache) -> Gcc:
    """`cxx`, or else the system's g++, or else the newest g++-N that the toolkit accepts."""
    newest = _newest_gcc(toolkit) if toolkit else 99
    names = ["g++", *(f"g++-{major}" for major in range(min(newest, 30), _OLDEST_GCC - 1, -1))]
    programs = (
        [_program(cxx, "--cxx")] if cxx else [Path(found) for name in names if (found := shutil.which(name))]
    )
    if not programs:
        raise InputError("There is no g++ on PATH.", "Install it, pass --cxx, or leave --nvcc out.")
    compilers = [_described(program, cache) for program in programs]
    for each in compilers:
        if _OLDEST_GCC <= each.major <= newest:
            return each
    user = f"{toolkit.nvcc} (CUDA {toolkit.cuda}) takes GCC {_OLDEST_GCC} to {newest}" if toolkit else ""
    raise InputError(
        f"{compilers[0].cxx} is GCC {compilers[0].identity['gcc']}, but {user or 'C++17 needs a newer one'}.",
        "Pass such a g++ as --cxx, or leave out --cxx and --nvcc and a matching pair is provisioned.",
    )


def _described(cxx: Path, cache: Cache) -> Gcc:
    version = _answer(cxx, "-dumpfullversion", cache).strip()
    if not re.fullmatch(r"\d+(\.\d+)*", version):
        raise InputError(f"{cxx} does not answer -dumpfullversion as GCC does.", "Pass a g++ as --cxx.")
    cc = cxx.with_name(cxx.name.replace("g++", "gcc").replace("c++", "cc"))
    # It links to this machine's glibc and libstdc++, so no manylinux promise can be made.
    return Gcc(cc, cxx, f"linux_{THIS_PLATFORM.machine}", {"gcc": version, "glibc": platform.libc_ver()[1]})


def _newest_gcc(toolkit: Toolkit) -> int:
    """From the header that enforces it, which is right for toolkits newer than our table too."""
    header = toolkit.home / "include" / "crt" / "host_config.h"
    match = re.search(rb"#if __GNUC__ > (\d+)", header.read_bytes()) if header.is_file() else None
    if match:
        return int(match[1])
    known = compat.toolkits().get(toolkit.cuda)
    return known.newest_gcc if known else 99


def _program(named: Path, option: str) -> Path:
    found = shutil.which(str(expanded(named)))
    if not found:
        raise InputError(f"{option}: {named} is not a program.", "Give its path, or its name on PATH.")
    return Path(found).absolute()


def _answer(program: Path, option: str, cache: Cache) -> str:
    """What a program prints for an option, asked again only when the program changes."""
    status = program.stat()
    place = TreeSlot(cache, "probes", digest_of([program, status.st_size, status.st_mtime_ns, option])[:16])
    if known := place.find():
        return str(known.facts["output"])
    result = run([program, option], timeout=60)
    if result.returncode == 0:  # a failure may be mended without touching the program
        place.get(lambda _: {"output": result.output})
    return result.output


def preflight(toolchain: Toolchain, compilers: Compilers) -> None:
    """A pair that cannot work fails here, in seconds. A pass is remembered until a program changes."""
    programs = [program for program in (toolchain.cxx, toolchain.nvcc) if program]
    key = digest_of([dict(toolchain.identity), [(path, path.stat().st_mtime_ns) for path in programs]])
    compilers.cache.entry("probes", key[:16], lambda _: _compile(toolchain, compilers))


def _compile(toolchain: Toolchain, compilers: Compilers) -> None:
    command: list[str | Path] = [toolchain.cxx, "-fPIC", "probe.cpp"]
    if toolchain.nvcc:
        command = [toolchain.nvcc, "-ccbin", toolchain.cxx, "-Xcompiler=-fPIC", "-arch=sm_80", "probe.cu"]
        if toolchain.cuda_home:  # NVIDIA's PyPI packages keep cudart where nvcc does not look
            command += ["-L", toolchain.cuda_home / "lib"]
    names = " with ".join(
        f"{name} {toolchain.identity[name]}" for name in ("nvcc", "gcc") if name in toolchain.identity
    )
    log = compilers.cache.log("preflight")
    with compilers.cache.reporter.step(f"Try {names}"), compilers.cache.scratch() as folder:
        (folder / "probe.cpp").write_text(_HOST_CODE, encoding="utf-8")
        (folder / "probe.cu").write_text(_HOST_CODE + _KERNEL, encoding="utf-8")
        command += ["-std=c++17", "-shared", "-o", "probe.so"]
        result = run(command, cwd=folder, env=child_env({**toolchain.env, "LC_ALL": "C"}), log=log)
        if result.returncode:
            errors = [line for line in result.output.splitlines() if "error" in line.lower()]
            chosen = compilers.are_installed
            raise KilnError(
                f"{names} cannot build a test program: {errors[0] if errors else result.tail(3)}\n"
                f"nvcc: {toolchain.nvcc or 'none'}\ng++: {toolchain.cxx}\nlog: {log}",
                "Leave out --nvcc and --cxx, and a matching pair is provisioned."
                if chosen
                else "Set WHEELKILN_CACHE to a folder that has free space and may hold programs.",
            )
