"""Environments with one build of torch in them, shared by all builds and never changed once made."""

import importlib.util
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from wheelkiln.binary.archive import parse_record
from wheelkiln.fetch import network
from wheelkiln.fetch.download import Downloader
from wheelkiln.model import compat
from wheelkiln.model.axes import THIS_PLATFORM, CudaVersion, Platform, PythonVersion, TorchVersion
from wheelkiln.store.cache import Cache, ListedTree, TreeSlot, files_under
from wheelkiln.system.errors import KilnError, Unreachable
from wheelkiln.system.files import remove
from wheelkiln.system.secrets import redact
from wheelkiln.toolchains.package_index import remembered_torch
from wheelkiln.toolchains.pythons import pinned_python, provide_python
from wheelkiln.toolchains.uv import NoSuchPackage, PrivateRequirements, run_uv

_BESIDE_TORCH = ("numpy", "setuptools")
UV_PLATFORMS = {Platform.WINDOWS: "x86_64-pc-windows-msvc", Platform.LINUX_AARCH64: "aarch64-manylinux_2_28"}
_FIRST_WITH_CUDA_ON_ARM = TorchVersion(2, 11, 0)  # of PyPI's wheels

KIND = "envs"
SDK_KIND = "sdks"
# c10::Error's constructor, taking the std::string of the old C++ ABI.
_OLD_ABI_SYMBOL = b"_ZN3c105ErrorC2ENS_14SourceLocationESs"

T = TypeVar("T")


@dataclass(frozen=True)
class TorchEnvironment:
    executable: Path
    python: PythonVersion
    torch: TorchVersion
    cuda: CudaVersion | None  # the real one: a stand-in has another, or on Windows perhaps none
    torch_dir: Path


@dataclass(frozen=True)
class TorchSdk:
    include_dirs: tuple[Path, ...]
    lib_dir: Path
    cxx11_abi: bool  # means nothing on Windows


class TorchRequest(NamedTuple):
    python: PythonVersion
    torch: TorchVersion
    cuda: CudaVersion | None  # None: whichever PyPI has
    platform: Platform = THIS_PLATFORM
    cpu: bool = False  # no CUDA, even where PyPI's has one

    @property
    def pypi_cuda(self) -> CudaVersion | None:
        release = compat.torch_releases().get(self.torch)
        too_old = self.platform == Platform.LINUX_AARCH64 and self.torch < _FIRST_WITH_CUDA_ON_ARM
        return release.pypi_cuda if release and self.platform.system == "linux" and not too_old else None

    def normalised(self) -> "TorchRequest":
        if self.cpu:
            return self._replace(cpu=self.platform.system == "linux" and self.pypi_cuda is not None)
        return self._replace(cuda=self.cuda or self.pypi_cuda)

    @property
    def label(self) -> str:
        """The part of its version after the +."""
        return self.cuda.tag if self.cuda else "cpu" if self.cpu else ""

    @property
    def is_foreign(self) -> bool:
        return self.platform != THIS_PLATFORM

    @property
    def tag(self) -> str:
        return f"torch{self.torch}-{self.label or 'pypi'}" + (f"-{self.platform}" if self.is_foreign else "")

    def __str__(self) -> str:
        name = f"torch {self.torch}+{self.label}" if self.label else f"PyPI's torch {self.torch}"
        return f"{name} ({self.platform})" if self.is_foreign else name


def torch_environment(
    python: PythonVersion,
    torch: TorchVersion,
    cuda: CudaVersion | None,
    downloader: Downloader,
    *,
    stand_in: bool = False,
) -> TorchEnvironment:
    """torch with numpy and setuptools. With `stand_in`, another CUDA does where this one cannot be had."""
    return _or_stand_in(
        TorchRequest(python, torch, cuda), lambda b: _environment(b, downloader), downloader.cache, stand_in
    )


def foreign_environment(
    platform: Platform,
    python: PythonVersion,
    torch: TorchVersion,
    cuda: CudaVersion | None,
    downloader: Downloader,
) -> TorchEnvironment:
    """The same for an emulator. The packages lie apart from the Python, so they go on its sys.path.

    Without `cuda` it is the CPU build, which spares gigabytes of libraries that no emulator can use.
    Where that cannot be had, PyPI's build stands in.
    """
    executable = pinned_python(python, platform, downloader).executable
    asked = TorchRequest(python, torch, cuda, platform, cpu=cuda is None)
    folder = (
        _or_stand_in(asked, lambda b: _made(b, downloader), downloader.cache, stand_in=cuda is None) / "torch"
    )
    return TorchEnvironment(executable, python, torch, read_version(folder)[1], folder)


def torch_sdk(
    python: PythonVersion,
    torch: TorchVersion,
    cuda: CudaVersion | None,
    downloader: Downloader,
    *,
    stand_in: bool = False,
) -> TorchSdk:
    """What compiling and linking need. Without an environment at hand, only torch's own wheel is fetched."""
    folder = _or_stand_in(
        TorchRequest(python, torch, cuda), lambda b: _sdk_folder(b, downloader), downloader.cache, stand_in
    )
    c10 = folder / "lib" / "libc10.so"
    return TorchSdk(
        (folder / "include", folder / "include" / "torch" / "csrc" / "api" / "include"),
        folder / "lib",
        cxx11_abi=not (c10.is_file() and _OLD_ABI_SYMBOL in c10.read_bytes()),
    )


def install_into(
    folder: Path,
    requirements: Sequence[str | Path],
    executable: Path,
    downloader: Downloader,
    *,
    deps: bool = False,
    platform: Platform = THIS_PLATFORM,
) -> None:
    """Put packages or wheel files in `folder`, for the PYTHONPATH of that Python on `platform`."""
    if not requirements:
        return
    options = [*platform_options(platform), *([] if deps else ["--no-deps"])]
    if not deps and all(str(each).endswith(".whl") for each in requirements):
        options.append("--no-cache")  # each build's wheel would stay there for ever
    what = ", ".join(each.name if isinstance(each, Path) else each for each in requirements)
    install: list[str | Path] = ["pip", "install", "--python", executable, "--target", folder, *options]
    private = PrivateRequirements()
    with downloader.cache.scratch() as scratch:
        public = [r if isinstance(r, Path) else private.for_uv(r, scratch, downloader) for r in requirements]
        run_uv([*install, "--", *public], what, downloader, variables=private.variables)


def _or_stand_in(asked: TorchRequest, get: Callable[[TorchRequest], T], cache: Cache, stand_in: bool) -> T:
    try:
        return get(asked)
    except (Unreachable, NoSuchPackage) as failure:
        if not stand_in:
            raise
        release = compat.torch_releases().get(asked.torch)
        any_build = asked._replace(cuda=None, cpu=False)
        cudas = release.cudas if release else ()
        others = [any_build._replace(cuda=cuda) for cuda in cudas if cuda != asked.cuda]
        at_hand = [other for other in others if _slot(other, cache).tree.is_dir()]
        substitute = next(iter(at_hand), any_build).normalised()
        if substitute == asked.normalised():
            raise
        result = get(substitute)
        cause = failure.message.splitlines()[0]
        cache.reporter.warn(f"{substitute} stands in for {asked}: {cause}")
        return result


def _slot(build: TorchRequest, cache: Cache) -> TreeSlot:
    def has_its_python(entry: ListedTree) -> bool:
        return build.is_foreign or Path(entry.facts["base"]).is_file()

    return TreeSlot(cache, KIND, f"{build.python.tag}-{build.tag}", has_its_python, checksums=False)


def _made(build: TorchRequest, downloader: Downloader) -> Path:
    def make(folder: Path) -> dict[str, str]:
        index = index_of(build, downloader)
        base = provide_python(build.python, downloader).executable
        with downloader.reporter.step(f"Install {build} for Python {build.python}"):
            make_environment(folder, base, build, index, downloader)
        return {"base": str(base)}

    build = build.normalised()
    return _slot(build, downloader.cache).get(make).tree


def _environment(build: TorchRequest, downloader: Downloader) -> TorchEnvironment:
    build = build.normalised()
    spare_a_download = (downloader.offline or downloader.prefers_installed) and not _slot(
        build, downloader.cache
    ).tree.is_dir()
    if spare_a_download and sys.version_info[:2] == build.python[:2] and (own := _own_torch(build)):
        return TorchEnvironment(Path(sys.executable), build.python, build.torch, build.cuda, own)
    root = _made(build, downloader)
    folder = site_packages(root) / "torch"
    cuda = read_version(folder)[1]
    return TorchEnvironment(interpreter(root), build.python, build.torch, cuda, folder)


def _sdk_folder(build: TorchRequest, downloader: Downloader) -> Path:
    """Headers, and the symbols that the libraries export, are the same for every Python."""

    def make(folder: Path) -> None:
        index = index_of(build, downloader)
        base = provide_python(build.python, downloader).executable
        with downloader.reporter.step(f"Get the headers and libraries of {build}"):
            install_alone(folder, base, build, index, downloader)

    build = build.normalised()
    slot = TreeSlot(downloader.cache, SDK_KIND, build.tag, checksums=False)
    if found := slot.find():
        return found.tree / "torch"
    for folder in sorted(downloader.cache.root.glob(f"{KIND}/cp*-{build.tag}")):
        if found := TreeSlot(downloader.cache, KIND, folder.name, checksums=False).find():
            return site_packages(found.tree) / "torch"
    return _own_torch(build) or slot.get(make).tree / "torch"


def _own_torch(build: TorchRequest) -> Path | None:
    """The torch installed beside wheelkiln itself, if it is that build. It is not imported."""
    spec = importlib.util.find_spec("torch")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and read_version(folder) == (build.torch, build.cuda) else None


def index_of(build: TorchRequest, downloader: Downloader) -> str | None:
    """PyTorch's index for that CUDA, once it is seen to have the build. None where PyPI's is the one."""
    if not build.label or (build.cuda and build.cuda == build.pypi_cuda):
        return None
    index = f"{network.mirrored(network.PYTORCH)}/{build.label}"
    if downloader.offline:
        return index
    from wheelkiln.fetch import http

    # uv would take a minute to give up on a host that does not answer.
    try:
        names = [link.name for link in http.links(index, "torch")]
    except http.NotFound:
        names = []
    if not any(name.startswith(f"torch-{build.torch}+{build.label}-") for name in names):
        raise NoSuchPackage(
            f"{redact(index)} does not have {build}.", "Choose a CUDA that this torch was built for."
        )
    return index


def make_environment(
    folder: Path, base: Path, build: TorchRequest, index: str | None, downloader: Downloader
) -> None:
    """A virtual environment; for another platform, only the packages. `base` is a Python of this machine."""
    for attempt in ("first", "last"):
        install: list[str | Path] = ["pip", "install", "--only-binary=:all:"]
        if build.is_foreign:
            install += ["--python", base, "--target", folder, *platform_options(build.platform)]
        else:
            run_uv(
                ["venv", "--relocatable", "--no-project", "--python", base, folder],
                "an environment",
                downloader,
            )
            install += ["--python", interpreter(folder)]
        # torch alone comes from its own index. The rest is PyPI's, which the environments then share.
        if index:
            run_uv([*install, "--no-deps", _requirement(build, index)], str(build), downloader, index=index)
        run_uv([*install, _requirement(build, index), *_BESIDE_TORCH], str(build), downloader)
        if _is_whole(
            folder if build.is_foreign else site_packages(folder), build, downloader, last=attempt == "last"
        ):
            return
        remove(folder)


def install_alone(
    folder: Path, base: Path, build: TorchRequest, index: str | None, downloader: Downloader
) -> None:
    install: list[str | Path] = ["pip", "install", "--only-binary=:all:", "--no-deps", "--python", base]
    for attempt in ("first", "last"):
        run_uv(
            [*install, "--target", folder, _requirement(build, index)], str(build), downloader, index=index
        )
        if _is_whole(folder, build, downloader, last=attempt == "last"):
            return
        remove(folder)


def platform_options(platform: Platform) -> list[str]:
    """What makes uv choose another platform's wheels."""
    if platform == THIS_PLATFORM:
        return []
    return ["--python-platform", UV_PLATFORMS[platform], "--only-binary=:all:"]


def interpreter(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if THIS_PLATFORM == "windows" else "bin/python")


def site_packages(environment: Path) -> Path:
    return next(
        environment.glob("Lib/site-packages" if THIS_PLATFORM == "windows" else "lib/*/site-packages")
    )


def read_version(torch_dir: Path) -> tuple[TorchVersion | None, CudaVersion | None]:
    file = torch_dir / "version.py"
    text = file.read_text(encoding="utf-8") if file.is_file() else ""
    values = dict(re.findall(r"""^(__version__|cuda)\b[^=\n]*= *['"](.+?)['"]""", text, re.MULTILINE))
    return (
        TorchVersion.parse(values["__version__"]) if "__version__" in values else None,
        CudaVersion.parse(values["cuda"]) if "cuda" in values else None,
    )


def _requirement(build: TorchRequest, index: str | None) -> str:
    return f"torch=={build.torch}+{build.label}" if index else f"torch=={build.torch}"


def pins_published_apart(torch: TorchVersion, platform: Platform, cache: Cache) -> dict[str, str]:
    """On x86-64 Linux torch requires what it pins. On ARM it may not; on Windows they are NAME-windows."""
    if platform == Platform.LINUX:
        return {}
    specifiers = {name: f"=={version}" for name, version in compat.release_of_torch(torch).pins.items()}
    if compat.is_past_table(torch) and (facts := remembered_torch(torch, cache)):
        names = compat.release_of_torch(compat.newest_torch()).pins
        specifiers = {name: facts.requires[name] for name in names if name in facts.requires}
    if platform != Platform.WINDOWS:
        return {name: name + specifier for name, specifier in specifiers.items()}
    series = {name: re.search(r"[=~>]=(\d+\.\d+)", specifier) for name, specifier in specifiers.items()}
    return {name: f"{name}-windows=={found[1]}.*" for name, found in series.items() if found}


def _is_whole(site: Path, build: TorchRequest, downloader: Downloader, *, last: bool) -> bool:
    """Files are links into uv's cache, so one damaged in an old environment comes back in a new one."""
    damaged = _damaged_packages(site)
    if damaged and (last or downloader.offline):
        raise KilnError(
            f"The files of {', '.join(damaged)} differ from their wheel's RECORD.",
            "Run it again without --offline; if that does not help, check the index.",
        )
    if damaged:
        run_uv(["cache", "clean", *damaged], str(build), downloader)
        return False
    found = build._replace(cuda=read_version(site / "torch")[1])
    if build.cuda and found != build:
        raise NoSuchPackage(
            f"The index gave a torch {build.torch} for CUDA {found.cuda}, not {build}.",
            "Make your default index a mirror of PyPI; one of PyTorch's goes in WHEELKILN_TORCH_MIRROR.",
        )
    return True


def _damaged_packages(site: Path) -> list[str]:
    claims: dict[str, dict[int, str]] = defaultdict(dict)  # two packages may install one file
    for record in site.glob("*.dist-info/RECORD"):
        for name, row in parse_record(record.read_bytes()).items():
            if row.size and row.size.isdecimal() and not name.startswith("..") and name[-4:] != ".pyc":
                claims[name][int(row.size)] = record.parent.name.partition("-")[0]
    damaged: set[str] = set()
    listed = {name: file.stat().st_size for name, file in files_under(site) if name in claims}
    for name, sizes in claims.items():
        if listed.get(name) in sizes:
            continue
        if not (site / name).is_file() or (site / name).stat().st_size not in sizes:  # spelled another way
            damaged.update(sizes.values())
    return sorted(damaged)
