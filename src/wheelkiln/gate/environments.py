"""The environments that a wheel is tested in: which they are, and the wheel put beside each one's torch."""

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from wheelkiln.client.requirements import plain
from wheelkiln.config.recipe import Recipe
from wheelkiln.fetch.download import Downloader
from wheelkiln.gate.candidate import Candidate, requirements_of
from wheelkiln.gate.runner.checks import Assignment, Tester
from wheelkiln.gate.runner.supervise import Rig
from wheelkiln.model import compat
from wheelkiln.model.axes import THIS_PLATFORM, CudaVersion, Platform, PythonVersion, TorchVersion
from wheelkiln.model.cells import Cell
from wheelkiln.model.torch_family import TORCH_EXTRA
from wheelkiln.system.errors import KilnError
from wheelkiln.system.files import copy_atomic, digest_of, load_table

if TYPE_CHECKING:
    from wheelkiln.toolchains.emulators import Emulator
    from wheelkiln.toolchains.environments import TorchEnvironment


class Setting(NamedTuple):
    """The part of a cell that an environment provides. Settings sort from old to new."""

    torch: TorchVersion
    python: PythonVersion
    cuda: CudaVersion

    def __str__(self) -> str:
        return f"Python {self.python}, torch {self.torch}+{self.cuda.tag}"


def settings_of(cells: Sequence[Cell]) -> list[Setting]:
    return sorted({Setting(cell.torch, cell.python, cell.cuda) for cell in cells})


def to_test(cells: Sequence[Cell], every_cell: bool) -> list[Setting]:
    """By default the oldest and the newest. A standalone wheel needs no second CUDA of one torch."""
    settings = settings_of(cells)
    if every_cell or not settings:
        return settings
    if cells[0].abi == "standalone":
        settings = sorted({setting[:2]: setting for setting in sorted(settings, key=_is_on_pypi)}.values())
    return sorted({settings[0], settings[-1]})


def may_stand_in(cells: Sequence[Cell]) -> bool:
    """An exact wheel is linked to its own CUDA's torch, so no other can speak for it."""
    return all(cell.abi != "exact" for cell in cells)


def _is_on_pypi(setting: Setting) -> bool:
    release = compat.torch_releases().get(setting.torch)
    return bool(release and release.pypi_cuda == setting.cuda)


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    shared: bool = False  # one of the cache's, not the user's own
    extras: tuple[Path, ...] = ()  # folders with what the wheel needs and the environment lacks
    stand_in: str | None = field(default=None, compare=False)
    emulator: "Emulator | None" = None


class UnpackedWheel:
    """Unpacked when a test first needs it, put beside a Python with torch, and removed with `stack`."""

    def __init__(self, candidate: Candidate, downloader: Downloader, stack: contextlib.ExitStack) -> None:
        self.candidate = candidate
        self._downloader, self._cache = downloader, downloader.cache
        self._stack = stack

    @functools.cached_property
    def log(self) -> Path:
        return self._cache.log(f"verify-{self.candidate.recipe.name}-{self.candidate.sha256[:8]}")

    @functools.cached_property
    def _root(self) -> Path:
        return self._stack.enter_context(self._cache.scratch())

    @functools.cached_property
    def assignment(self) -> Assignment:
        return self.candidate.assign(self._root)

    def provide(self, setting: Setting, platform: Platform, *, stand_in: bool, kernels: bool) -> Interpreter:
        """All that a test would download, so that what cannot be had is known before it starts."""
        if kernels:
            provide_pytest(self._downloader)
        if platform != THIS_PLATFORM and self.candidate.needs_cuda_torch:
            stand_in = False
        requirements = self.candidate.requirements()
        unused = () if kernels else self.candidate.recipe.optional_needs
        return provide_interpreter(
            setting, platform, requirements, self._downloader, stand_in=stand_in, unused=unused
        )

    @contextlib.contextmanager
    def tester(self, interpreter: Interpreter, title: str, *, kernels: bool = False) -> Iterator[Tester]:
        cache = self._cache
        pytest = provide_pytest(self._downloader) if kernels else None
        # Two tests on a GPU would spoil each other's timings, and could run it out of memory.
        turn = cache.lock("gpu", "tests") if kernels else contextlib.nullcontext()
        emulator = interpreter.emulator
        started = emulator.started(interpreter.executable, cache) if emulator else contextlib.nullcontext()
        title += f" under {emulator.name}" if emulator else ""
        with turn, cache.scratch() as scratch, cache.reporter.step(title) as progress, started as guest:
            for (
                name,
                path,
            ) in self.candidate.test_files.items():  # a copy, so that none can write in the recipe
                copy_atomic(path, scratch / "recipe" / name)
            target = Rig(
                executable=interpreter.executable,
                root=self._root,
                scratch=scratch,
                log=self.log,
                sms=self.candidate.sms,
                path=(self._root, *interpreter.extras),
                pytest=pytest,
                clean=interpreter.shared,
                emulation=guest,
            )
            yield Tester(self.assignment, scratch / "recipe", target, progress)


def provide_interpreter(
    setting: Setting,
    platform: Platform,
    requirements: Sequence[Requirement],
    downloader: Downloader,
    *,
    stand_in: bool,
    unused: Collection[str] = (),
) -> Interpreter:
    """It has what torch pins too, where that can be had, but for the `unused` that nothing requires."""
    from wheelkiln.toolchains.environments import torch_environment

    if platform != THIS_PLATFORM:
        return _emulated(setting, platform, requirements, downloader, stand_in, unused)
    found = torch_environment(setting.python, setting.torch, setting.cuda, downloader, stand_in=stand_in)
    extras = _extras(requirements, unused, setting, platform, found, downloader)
    return Interpreter(found.executable, True, tuple(extras), _stand_in(found, setting))


def _emulated(
    setting: Setting,
    platform: Platform,
    requirements: Sequence[Requirement],
    downloader: Downloader,
    stand_in: bool,
    unused: Collection[str],
) -> Interpreter:
    """No GPU can be used there, so the CPU build is the stand-in of choice."""
    from wheelkiln.toolchains import emulators
    from wheelkiln.toolchains.environments import foreign_environment

    emulator = emulators.provide(platform, downloader)
    cuda = None if stand_in else setting.cuda
    found = foreign_environment(platform, setting.python, setting.torch, cuda, downloader)
    extras = [*_extras(requirements, unused, setting, platform, found, downloader), found.torch_dir.parent]
    return Interpreter(found.executable, True, tuple(extras), _stand_in(found, setting), emulator)


def _extras(
    requirements: Sequence[Requirement],
    unused: Collection[str],
    setting: Setting,
    platform: Platform,
    found: "TorchEnvironment",
    downloader: Downloader,
) -> list[Path]:
    """Folders with what the environment lacks."""
    from wheelkiln.toolchains.beside_torch import Site, install_beside, search_path
    from wheelkiln.toolchains.environments import pins_published_apart
    from wheelkiln.toolchains.pythons import provide_python
    from wheelkiln.toolchains.uv import NoSuchPackage

    def python() -> Path:
        return (found if platform == THIS_PLATFORM else provide_python(setting.python, downloader)).executable

    def install(folder: Path) -> None:
        with downloader.reporter.step(f"Install {', '.join(others)} for the tests"):
            install_beside(site, folder, others, python(), downloader, platform=platform, without=pinned)

    site = Site(found.torch_dir.parent)
    pinned = pins_published_apart(setting.torch, platform, downloader.cache)
    missing = [each for each in _applying(requirements, setting, platform) if not site.meets(each)]
    required = {canonicalize_name(each.name) for each in missing}
    others = sorted({plain(each) for each in missing if canonicalize_name(each.name) not in pinned})
    folders = []
    if others:
        key = digest_of([others, str(setting.python), platform, site.torch])[:16]
        folders += search_path(downloader.cache.entry("test-packages", key, install))
    for name, pin in pinned.items():
        if site.meets(Requirement(name)) or (name in unused and name not in required):
            continue
        try:
            folders.append(_installed([pin], python(), str(setting.python), downloader, platform))
        except KilnError as error:
            if name in required or not (isinstance(error, NoSuchPackage) or downloader.offline):
                raise
            downloader.reporter.warn(f"There is no {pin} for {setting}, so the tests go without it.")
    return folders


def _stand_in(found: "TorchEnvironment", setting: Setting) -> str | None:
    return (
        None if found.cuda == setting.cuda else f"{setting.torch}+{found.cuda.tag if found.cuda else 'cpu'}"
    )


def provide_pytest(downloader: Downloader) -> Path:
    requirements = load_table("wheelkiln.gate", "pytest")["requirements"]
    return _installed(requirements, Path(sys.executable), "any", downloader)


def _installed(
    requirements: Sequence[str],
    executable: Path,
    python: str,
    downloader: Downloader,
    platform: Platform = THIS_PLATFORM,
) -> Path:
    from wheelkiln.toolchains.environments import install_into

    key = digest_of([sorted(requirements), python, platform])[:16]
    return downloader.cache.entry(
        "test-packages",
        key,
        lambda folder: install_into(folder, requirements, executable, downloader, platform=platform),
    )


def _applying(requirements: Sequence[Requirement], setting: Setting, platform: Platform) -> list[Requirement]:
    python = str(setting.python).removesuffix("t")
    markers = {"python_version": python, "python_full_version": f"{python}.0"}
    if platform == Platform.WINDOWS:
        markers |= {"os_name": "nt", "sys_platform": "win32", "platform_machine": "AMD64"}
    else:
        markers |= {"os_name": "posix", "sys_platform": "linux", "platform_machine": platform.machine}
    markers["platform_system"] = platform.system.title()
    return [
        each
        for each in requirements
        if not each.marker or any(each.marker.evaluate(markers | {"extra": e}) for e in ("", TORCH_EXTRA))
    ]


def fetch(
    recipe: Recipe,
    cells: Sequence[Cell],
    downloader: Downloader,
    *,
    every_cell: bool = False,
    declared: Sequence[str] | None = None,
) -> None:
    """Caches what `examine` will download, before the wheel exists. It may declare more than its recipe."""
    requirements = requirements_of(recipe, recipe.requires if declared is None else declared)
    for setting in to_test(cells, every_cell):
        platform = cells[0].os
        unused = () if platform == THIS_PLATFORM else recipe.optional_needs  # an emulator tests no kernel
        provide_interpreter(
            setting, platform, requirements, downloader, stand_in=may_stand_in(cells), unused=unused
        )
    if recipe.checks.kernel_test:
        provide_pytest(downloader)
