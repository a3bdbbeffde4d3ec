"""A cell is one combination that somebody runs. A build makes one wheel, and its audience is many cells."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from wheelkiln.model.axes import Abi, CudaVersion, Platform, PythonVersion, TorchVersion, release_of

if TYPE_CHECKING:
    from wheelkiln.model.provenance import Provenance
    from wheelkiln.model.wheelnames import WheelName


def channel_name(cuda: CudaVersion, torch: TorchVersion) -> str:
    return f"{cuda.tag}-torch{torch}"


def subchannel_of_option(option: str) -> str:
    """Never the channel itself, so that nobody who asks for the package gets less than the whole."""
    return f"option-{option}" if option else ""


def option_in(subchannel: str) -> str:
    first, _, rest = subchannel.partition("-")
    return rest.partition("-")[0] if first == "option" else ""


class Cell(NamedTuple):
    package: str
    python: PythonVersion
    torch: TorchVersion
    cuda: CudaVersion
    sm: int
    os: Platform
    abi: Abi

    @property
    def channel(self) -> str:
        return channel_name(self.cuda, self.torch)

    def to_json(self) -> dict[str, Any]:
        return {
            "package": self.package,
            "python": str(self.python),
            "torch": str(self.torch),
            "cuda": str(self.cuda),
            "sm": self.sm,
            "os": self.os,
            "abi": self.abi,
        }


@dataclass(frozen=True)
class Build:
    id: str
    package: str
    version: str  # the pin's, without our local part
    source: str
    builder: str
    abi: Abi
    os: Platform
    python: PythonVersion  # with `abi3`, the oldest that it runs on
    abi3: bool
    torch: TorchVersion | None  # whose headers it is compiled against
    cuda: CudaVersion | None  # the toolkit
    sms: tuple[int, ...]
    subchannel: str  # "", "exact", "sm89", "exact-sm89" or "option-inference-sm89"
    cells: tuple[Cell, ...]
    native_only: str = ""  # why only its own platform can make it
    groups: tuple[str, ...] = ()  # of the matrix, that have some of its cells
    # The SMs of each build that compiles the same files with the same toolkit, where they differ.
    peers: tuple[tuple[int, ...], ...] = ()
    adoptable: frozenset[str] = frozenset()  # the file names of the makers' wheels that would do
    option: str = ""  # the recipe's; empty for the full wheel

    @property
    def awaits_look_up(self) -> bool:
        """Its version is the one that a torch past the table pins, which only the package index can say."""
        return not self.version

    def can_be_made_on(self, platform: Platform) -> bool:
        return platform == self.os or (platform == Platform.LINUX and not self.native_only)

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "package": self.package,
            "version": self.version,
            "source": self.source,
            "builder": self.builder,
            "abi": self.abi,
            "os": self.os,
            "python": str(self.python),
            "abi3": self.abi3,
            "torch": str(self.torch) if self.torch else None,
            "cuda": str(self.cuda) if self.cuda else None,
            "sm": list(self.sms),
            "option": self.option or None,
            "subchannel": self.subchannel,
            "native_only": self.native_only or None,
            "groups": list(self.groups),
        }


@dataclass(frozen=True)
class Audience:
    """The environments that a wheel is meant for, by its tags and provenance. None stands for any.

    The plan, the gate and a bundle all ask this. It holds plain values, as a bundle stores it as JSON.
    """

    os: str | None  # the name of a platform
    pythons: list[str]
    pythons_in_words: str
    exact: bool = False  # otherwise `torch` and `cuda` are the oldest
    torch: str | None = None
    cuda: str | None = None  # the toolkit

    @classmethod
    def of(cls, name: WheelName, made: Provenance | None) -> Audience:
        tag = name.platforms[0]
        os = None if tag.os == "any" else str(Platform.of(tag.os, tag.machine) or f"{tag.os}-{tag.machine}")
        pythons = list(map(str, name.every_python))
        if made is None or made.abi == "standalone":
            return cls(os, pythons, name.describe_python())
        torch = str(TorchVersion.parse(made.torch)) if made.torch else None
        cuda = str(CudaVersion.parse(made.cuda)) if made.cuda else None
        return cls(os, pythons, name.describe_python(), made.abi == "exact", torch, cuda)

    def misfit(self, python: str, torch: str, cuda: str | None, platform: str | None = None) -> str:
        """Why the wheel is not meant for this environment. A failure there would not be its fault."""
        later = "" if self.exact else " or later"
        if self.os and platform and platform != self.os:
            return f"the wheel is for {self.os}, and this Python is for {platform}"
        if python not in self.pythons:
            return f"the wheel is for {self.pythons_in_words}, not {python}"
        # A nightly of the oldest release came before it.
        if self.torch and torch != self.torch and (self.exact or release_of(torch) <= release_of(self.torch)):
            return f"the wheel is for torch {self.torch}{later}, not {torch}"
        if cuda and self.cuda:
            found, own = release_of(cuda)[0], release_of(self.cuda)[0]
            if found < own or (self.exact and found != own):
                return f"the wheel is for CUDA {own}{later}, and this torch has {cuda}"
        return ""

    def includes(self, cell: Cell) -> bool:
        """An exact wheel runs under its whole major CUDA, but each channel has one of its own."""
        if self.exact and self.cuda not in (None, str(cell.cuda)):
            return False
        return not self.misfit(str(cell.python), str(cell.torch), str(cell.cuda), cell.os)
