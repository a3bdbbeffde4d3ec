"""Installs packages with all their dependencies for an environment, whose torch stays the only one."""

import importlib.metadata
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from wheelkiln.client.requirements import TORCH_FAMILY, allows, is_pin, parse_all
from wheelkiln.fetch import network
from wheelkiln.fetch.download import Downloader
from wheelkiln.model.axes import THIS_PLATFORM, Platform
from wheelkiln.toolchains.environments import UV_PLATFORMS
from wheelkiln.toolchains.uv import PrivateRequirements, run_uv


class Site:
    """The folder that holds an environment's torch, which is only read."""

    def __init__(self, folder: Path) -> None:
        infos = {_name_of(path): path for path in folder.glob("*.dist-info")}
        self.versions = {name: path.stem.partition("-")[2] for name, path in infos.items()}
        self._names = {_name_of(path) for path in folder.glob("*")}
        torch = importlib.metadata.PathDistribution(infos["torch"]).requires if "torch" in infos else None
        self.torch_needs = [need for need in parse_all(torch or ()) if "extra" not in str(need.marker)]

    @property
    def torch(self) -> str:
        return self.versions.get("torch", "0")

    @property
    def parts_of_torch(self) -> set[str]:
        """Its Triton and its CUDA libraries, which nothing may replace either."""
        pinned = {canonicalize_name(need.name) for need in self.torch_needs if is_pin(need)}
        return {name for name in self.versions if name in pinned or name.startswith("nvidia-")}

    def meets(self, requirement: Requirement) -> bool:
        """A package counts under its folder's name too, which is how a fork stands in for it."""
        name = canonicalize_name(requirement.name)
        if name not in self.versions or name in self.parts_of_torch:
            return name in self._names
        return not requirement.extras and allows(requirement.specifier, self.versions[name])


def install_beside(
    site: Site,
    folder: Path,
    requirements: Sequence[str],
    executable: Path,
    downloader: Downloader,
    *,
    platform: Platform = THIS_PLATFORM,
    without: Collection[str] = (),
    use_present: bool = True,
) -> None:
    """Fills `folder`, which goes before `site` on the path, with versions that accept its torch.

    With `use_present`, whatever `site` has in a suitable version is not installed again.
    """
    what = f"{', '.join(requirements)} (for torch {site.torch})"
    # Source distributions are allowed for another platform too: many are pure Python.
    target = [] if platform == THIS_PLATFORM else ["--python-platform", UV_PLATFORMS[platform]]
    private = PrivateRequirements()
    present = site.versions if use_present else {}
    with downloader.cache.scratch() as scratch:

        def uv(command: str, *arguments: str | Path, index: str | None = None) -> None:
            whole: list[str | Path] = ["pip", command, "--python", executable, *target, *arguments]
            run_uv(whole, what, downloader, index=index, variables=private.variables)

        wanted = [private.for_uv(text, scratch, downloader) for text in requirements]
        limits = [_without_extras(need) for need in site.torch_needs if use_present]
        # uv keeps to the versions that it finds in its output file, where it can.
        chosen = _listed(scratch / "chosen.txt", (f"{n}=={v}" for n, v in present.items() if n != "torch"))
        uv(
            "compile",
            _listed(scratch / "wanted.txt", [*wanted, f"torch @ {_empty_torch(site, scratch).as_uri()}"]),
            *("--constraints", _listed(scratch / "limits.txt", limits).as_uri()),
            *("--excludes", _listed(scratch / "without.txt", {*without, *site.parts_of_torch}).as_uri()),
            *("--output-file", chosen, "--no-header", "--no-annotate", "--no-emit-package", "torch"),
        )
        for index, lines in _by_index(chosen.read_text(encoding="utf-8"), present, site.torch).items():
            uv("install", "--target", folder, "--no-deps", "--", *lines, index=index)


def search_path(folder: Path) -> list[Path]:
    """Python reads no .pth file in a folder of PYTHONPATH, so the folders that those name are added."""
    files = sorted(folder.glob("*.pth"))
    lines = [line.strip() for file in files for line in file.read_text("utf-8", "replace").splitlines()]
    named = [folder / line for line in lines if line and not line.startswith(("#", "import ", "import\t"))]
    return [folder, *filter(Path.is_dir, named)]


def _by_index(chosen: str, present: Mapping[str, str], torch: str) -> dict[str | None, list[str]]:
    """torchvision and torchaudio load only with the build of torch that came from the same index."""
    label = torch.partition("+")[2]
    found: dict[str | None, list[str]] = {}
    for line in (line for line in chosen.splitlines() if re.match(r"\w", line)):
        name, _, version = line.partition("==")
        if present.get(name) == version:
            continue
        if label and name in TORCH_FAMILY:
            index = f"{network.mirrored(network.PYTORCH)}/{label}"
            found.setdefault(index, []).append(f"{name}=={version.partition('+')[0]}+{label}")
        else:
            found.setdefault(None, []).append(line)
    return found


def _empty_torch(site: Site, folder: Path) -> Path:
    """Tells the resolver which torch there is. The index may lack it, or have it for another CUDA."""
    wheel, info = folder / f"torch-{site.torch}-py3-none-any.whl", f"torch-{site.torch}.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {site.torch}\n")
    return wheel


def _without_extras(need: Requirement) -> str:
    return f"{need.name}{need.specifier}" + (f" ; {need.marker}" if need.marker else "")


def _listed(file: Path, lines: Iterable[str]) -> Path:
    file.write_text("".join(f"{line}\n" for line in sorted(lines)), encoding="utf-8")
    return file


def _name_of(path: Path) -> str:
    return canonicalize_name(path.name.partition("-")[0])
