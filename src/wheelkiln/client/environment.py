"""Describes a Python environment and its machine in a fraction of a second. torch is never imported."""

from __future__ import annotations

import ast
import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from wheelkiln.client.interpreter import find_interpreter, is_embedded, python_command, run_script
from wheelkiln.model.axes import CudaVersion, PythonVersion
from wheelkiln.model.catalog import Catalog
from wheelkiln.model.profile import Driver, Gpu, Profile, TorchBuild, parse_glibc
from wheelkiln.model.traits import KnownPackages
from wheelkiln.system.children import quoted
from wheelkiln.system.errors import InputError
from wheelkiln.system.files import load_table

# nvmlReturn_t
_NOT_LOADED = 9
_TROUBLES = {
    4: "this user may not use the NVIDIA driver",
    18: "the NVIDIA driver was updated, and the old one is still running",
}


class Hardware(NamedTuple):
    driver: Driver | None = None
    gpus: tuple[Gpu, ...] = ()
    trouble: str = ""  # why an installed driver gave no answer


class Distribution(NamedTuple):
    name: str
    version: str
    metadata: Path  # its .dist-info or .egg-info


@dataclass(frozen=True)
class Environment:
    """A profile, with the paths that stay on this machine."""

    profile: Profile
    executable: Path
    prefix: Path
    base_prefix: Path
    site_packages: Path  # where to install: the user's own, if torch is there
    include: Path  # where Python.h belongs
    externally_managed: bool = False
    distributions: tuple[Distribution, ...] = ()  # in import order
    folders: Mapping[str, Path] = field(default_factory=dict)  # of importable packages
    driver_trouble: str = ""
    known: KnownPackages = field(default_factory=KnownPackages)

    @property
    def torch_dir(self) -> Path | None:
        return self.folders.get("torch")

    @property
    def in_use(self) -> list[Distribution]:
        """Of two with one name, the first on Python's path."""
        return list({found.name: found for found in reversed(self.distributions)}.values())[::-1]

    def installed(self, *names: str) -> list[Distribution]:
        return [distribution for distribution in self.distributions if distribution.name in names]

    def copies_of(self, package: str) -> list[Distribution]:
        """The installed distributions that write its folder."""
        return self.installed(*self.known[package].distributions)

    def informed_by(self, catalog: Catalog, index: str) -> Environment:
        """With what an index says about its packages. The profile stays, so it lists none of a team's own."""
        known = self.known.overlaid(catalog.packages, index)
        if _folder_names(known) == _folder_names(self.known):
            return replace(self, known=known)
        return replace(probe(self.executable, known), profile=self.profile)

    def command(self, *words: str) -> str:
        """`words` given to this Python, ready to paste."""
        return quoted([*python_command(self.executable), *words], self.profile.os == "windows")


def probe(interpreter: Path | None = None, known: KnownPackages | None = None) -> Environment:
    """`interpreter` is anything that `find_interpreter` takes."""
    executable, known = find_interpreter(interpreter), known or KnownPackages()
    answer = run_script(executable, "describe", {"packages": sorted(_folder_names(known))}, timeout=120)
    if not answer.records:
        raise InputError(
            f"{executable} is not a working Python 3.8 or later: it {answer.failure or 'gave no answer'}. "
            f"{answer.last_line}".strip(),
            "Pass --interpreter with the Python that starts ComfyUI.",
        )
    facts = answer.records[0]
    folders = {name: Path(folder) for name, folder in facts["folders"].items() if folder}
    distributions = tuple(
        {  # lib64 is a link to lib in a venv, so one folder can be seen twice
            Path(found["metadata"]).resolve(): Distribution(
                canonicalize_name(found["name"]), found["version"], Path(found["metadata"])
            )
            for found in facts["distributions"]
        }.values()
    )
    torch_is_users = "torch" in folders and str(folders["torch"].parent) == facts["user_site"]
    hardware = find_gpus()
    # A profile lists no other distribution: the rest could say what somebody works on.
    listed = {"torch", *neighbours(), *(name for package in known for name in package.distributions)}
    profile = Profile(
        os={"win32": "windows", "darwin": "macos"}.get(facts["system"], facts["system"]),
        python=PythonVersion(facts["version"][0], facts["version"][1], facts["free_threaded"]),
        machine=_machine(facts),
        embedded=is_embedded(executable),
        glibc=parse_glibc(facts["glibc"]),
        torch=read_torch(folders["torch"]) if "torch" in folders else None,
        driver=hardware.driver,
        gpus=hardware.gpus,
        packages={found.name: found.version for found in reversed(distributions) if found.name in listed},
    )
    return Environment(
        profile=profile,
        executable=executable,
        prefix=Path(facts["prefix"]),
        base_prefix=Path(facts["base_prefix"]),
        site_packages=Path(facts["user_site" if torch_is_users else "site_packages"]),
        include=Path(facts["include"]),
        externally_managed=facts["externally_managed"],
        distributions=distributions,
        folders=folders,
        driver_trouble=hardware.trouble,
        known=known,
    )


def neighbours() -> dict[str, list[str]]:
    return load_table("wheelkiln.client", "neighbours")


def _folder_names(known: KnownPackages) -> set[str]:
    others = (modules[-1] for modules in neighbours().values())
    return {"torch", "pip", *others, *(package.folder for package in known)}


def _machine(facts: dict[str, Any]) -> str:
    name: str = facts["platform"].rpartition("-")[2]
    return "x86" if facts["bits"] == 32 else {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def read_torch(folder: Path) -> TorchBuild | None:
    """From torch/version.py, which names the CUDA even where the distribution's version does not."""
    try:
        statements = ast.parse((folder / "version.py").read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return None
    values: dict[str, str] = {}
    for node in statements:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Constant):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(node.value.value, str):
                values[ast.unparse(target)] = node.value.value
    if not re.match(r"\d\.\d", values.get("__version__", "")):
        return None
    cuda = CudaVersion.parse(values["cuda"]) if values.get("cuda") else None
    return TorchBuild(values["__version__"], cuda, values.get("hip"), _cxx11_abi(folder))


def _cxx11_abi(torch: Path) -> bool | None:
    """Under the new ABI, c10's functions that take a std::string have `__cxx11` in their names."""
    try:
        library = (torch / "lib" / "libc10.so").read_bytes()
    except OSError:
        return None
    return re.search(rb"\0_ZN3c10\w*NSt7__cxx1112basic_string", library) is not None


def find_gpus() -> Hardware:
    """From NVML, which needs no CUDA context and lists every GPU, whatever CUDA_VISIBLE_DEVICES says."""
    nvml = _load_nvml()
    if nvml is None:
        return Hardware()
    if status := nvml.nvmlInit_v2():
        unknown = f"the NVIDIA driver does not answer (NVML error {status})"
        return Hardware(trouble="" if status == _NOT_LOADED else _TROUBLES.get(status, unknown))
    try:
        count = ctypes.c_uint()
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        return Hardware(_driver(nvml), tuple(filter(None, (_gpu(nvml, i) for i in range(count.value)))))
    finally:
        nvml.nvmlShutdown()


def _load_nvml() -> ctypes.CDLL | None:
    if sys.platform == "win32":
        programs = os.environ.get("PROGRAMFILES", r"C:\Program Files")
        names = ["nvml.dll", rf"{programs}\NVIDIA Corporation\NVSMI\nvml.dll"]
    else:
        names = ["libnvidia-ml.so.1"]
    for name in names:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    return None


def _driver(nvml: ctypes.CDLL) -> Driver | None:
    version, cuda = ctypes.create_string_buffer(80), ctypes.c_int()
    if nvml.nvmlSystemGetDriverVersion(version, len(version)):
        return None
    if nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda)):
        return None
    return Driver(
        version.value.decode(errors="replace"), CudaVersion(cuda.value // 1000, cuda.value % 1000 // 10)
    )


def _gpu(nvml: ctypes.CDLL, index: int) -> Gpu | None:
    handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
        return None
    if nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor)):
        return None
    name = ctypes.create_string_buffer(96)
    nvml.nvmlDeviceGetName(handle, name, len(name))
    memory = (ctypes.c_ulonglong * 3)()  # total, free, used; left at 0 where memory is shared with the CPU
    nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    return Gpu(name.value.decode(errors="replace"), major.value * 10 + minor.value, memory[0] >> 20)
