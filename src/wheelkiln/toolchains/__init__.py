"""A CUDA toolkit and a host compiler that are known to work together, and where they come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from wheelkiln.config.recipe import MsvcNeed
from wheelkiln.fetch.download import Downloader
from wheelkiln.model.axes import THIS_PLATFORM, CudaVersion, Platform
from wheelkiln.store.cache import Cache


@dataclass(frozen=True)
class Compilers:
    """Where compilers come from: the pinned ones are downloaded, unless the user names installed ones."""

    downloader: Downloader
    nvcc: Path | None = None
    cxx: Path | None = None

    @property
    def cache(self) -> Cache:
        return self.downloader.cache

    @property
    def are_installed(self) -> bool:
        return bool(self.nvcc or self.cxx)


@dataclass(frozen=True)
class Toolchain:
    os: Platform
    family: Literal["gcc", "msvc", "mingw", "clang"]  # clang makes cross builds
    cc: Path
    cxx: Path
    platform_tag: str  # of the wheels that it makes
    # Exact versions by component, for cache keys and provenance. No paths.
    identity: Mapping[str, str]
    cuda: CudaVersion | None = None  # None: host code only
    nvcc: Path | None = None
    cuda_home: Path | None = None  # laid out as CUDA_HOME: bin, include, and lib or lib64
    cuda_include_dirs: tuple[Path, ...] = ()  # with `torch_headers`, also those that ATen includes
    env: Mapping[str, str] = field(default_factory=dict)  # on top of child_env()
    cxx_flags: tuple[str, ...] = ()  # for the host compiler, behind nvcc too
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    # Added to the above where torch's real headers are compiled.
    torch_cxx_flags: tuple[str, ...] = ()
    build_root: Path | None = None  # a short path to build under, where the cache's is too long
    trial: str = ""  # a bundled recipe that must build and import before any long compile
    cross: "Cross | None" = None

    @property
    def ccbin(self) -> Path | None:
        """The host compiler to name to nvcc. With MSVC none is named, as ours is the first on PATH.

        nvcc refuses a cl.exe that is spelled otherwise than on PATH, and CMake gives it the 8.3 name.
        """
        return None if self.family == "msvc" else self.cxx


class Linked(NamedTuple):
    """A library of the toolchain that ends up in the wheel."""

    name: str
    version: str
    licence: str  # an SPDX expression
    texts: tuple[Path, ...]


@dataclass(frozen=True)
class Cross:
    """What a cross build needs besides. These flags name this machine's folders, so no key holds them."""

    native: Toolchain  # compiles the GPU code
    target: tuple[str, ...]  # with which clang reads a file for the target; the first is --target
    reference: tuple[str, ...]  # and as the native compiler does
    linking: tuple[str, ...]
    cuda_wrappers: Path
    demangler: Path
    runtime: Path | None  # CUDA's: a static library, or a DLL to ship
    linked: tuple[Linked, ...]


def require(msvc: MsvcNeed | None, compilers: Compilers) -> None:
    """Refuses a source that no toolset of this Windows machine can build. It downloads nothing."""
    if msvc and THIS_PLATFORM == "windows":
        from wheelkiln.toolchains import windows

        windows.require(msvc, compilers)


def provide(
    cuda: CudaVersion | None,
    compilers: Compilers,
    *,
    target: Platform = THIS_PLATFORM,
    torch_headers: bool = False,
    msvc: MsvcNeed | None = None,
) -> Toolchain:
    """A toolchain for that CUDA, or for host code alone. `torch_headers` adds those that ATen includes."""
    if target != THIS_PLATFORM:
        from wheelkiln.toolchains import cross

        return cross.provide(
            provide(cuda, compilers, torch_headers=torch_headers), target, compilers.downloader
        )
    if THIS_PLATFORM == "windows":
        from wheelkiln.toolchains import windows

        return windows.provide(cuda, compilers, torch_headers=torch_headers, need=msvc)
    from wheelkiln.toolchains import linux

    return linux.provide(cuda, compilers, torch_headers=torch_headers)


def identity(
    cuda: CudaVersion | None,
    compilers: Compilers,
    target: Platform = THIS_PLATFORM,
    msvc: MsvcNeed | None = None,
) -> Mapping[str, str]:
    """`provide(...).identity`. The pins alone give it on Linux, so a cached wheel needs no compiler."""
    if THIS_PLATFORM == "linux" and not compilers.are_installed:
        from wheelkiln.toolchains import cross
        from wheelkiln.toolchains.linux import pinned_identity

        native = pinned_identity(cuda)
        return native if target == THIS_PLATFORM else cross.identity(native, cuda, target)
    return provide(cuda, compilers, target=target, msvc=msvc).identity


def download_pins(cuda: CudaVersion | None, downloader: Downloader, target: Platform = THIS_PLATFORM) -> None:
    """Cache the pinned packages even where an installed toolkit matches: another machine may have none."""
    if THIS_PLATFORM == "linux":
        from wheelkiln.toolchains import conda
        from wheelkiln.toolchains.linux import conda_sets

        for name in conda_sets(cuda):
            conda.download_set(name, downloader)
    if target != THIS_PLATFORM:
        from wheelkiln.toolchains import cross

        cross.download_pins(cuda, target, downloader)
