"""A wheel as a whole: what it holds, what it is said to be for, and which SMs it serves."""

from __future__ import annotations

import hashlib
import re
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO

from packaging.requirements import InvalidRequirement, Requirement

from wheelkiln.binary.archive import (
    DESCRIPTION,
    MAX_TEXT_BYTES,
    DamagedWheel,
    WheelFile,
    parse_headers,
    read_provenance,
    too_large,
)
from wheelkiln.binary.image import Binary, BinaryError
from wheelkiln.binary.libtorch import TorchUse, is_torch_symbol, torch_use
from wheelkiln.binary.linking import MAGICS, needed_of_kind, parse_binary
from wheelkiln.model import provenance
from wheelkiln.model.axes import CudaVersion, TorchVersion
from wheelkiln.model.findings import Finding
from wheelkiln.model.provenance import Provenance
from wheelkiln.model.wheelnames import Claims, CudaClaim, TorchClaim, WheelName, parse_wheel_name
from wheelkiln.system.errors import InputError

CHECK = "gpu-code"
MAX_SYMBOLS = 3_000_000
_NATIVE_NAME = re.compile(r".*\.(pyd|dll|so)", re.IGNORECASE)


@dataclass
class WheelContents:
    """What one pass over a wheel found. No member's name is ever used as a path."""

    path: Path
    members: list[zipfile.ZipInfo]
    sha256: dict[str, str] = field(default_factory=dict)  # of each member that can be unpacked
    binaries: dict[str, Binary] = field(default_factory=dict)
    descriptions: dict[str, bytes] = field(default_factory=dict)  # METADATA, WHEEL, RECORD, provenance
    unreadable: dict[str, str] = field(default_factory=dict)  # member -> why it cannot be unpacked
    damaged: dict[str, str] = field(default_factory=dict)  # native file -> why it cannot be read
    symbol_count: int = 0

    @property
    def dist_infos(self) -> list[str]:
        tops = (member.filename.partition("/")[0] for member in self.members)
        return sorted({top for top in tops if top.endswith(".dist-info")})

    def info(self, name: str) -> bytes | None:
        """A file in the .dist-info folder."""
        return next((data for member, data in self.descriptions.items() if member.endswith(f"/{name}")), None)

    def fields(self, name: str, key: str) -> list[str]:
        """The values of one field of METADATA or WHEEL."""
        return [str(value).strip() for value in parse_headers(self.info(name) or b"").get_all(key, ())]

    def header(self, name: str, key: str) -> str:
        return next(iter(self.fields(name, key)), "")


@dataclass(frozen=True)
class Wheel:
    """What it holds, beside what it is said to be for."""

    contents: WheelContents
    name: WheelName
    provenance: Provenance | None
    claims: Claims

    @cached_property
    def binaries(self) -> dict[str, Binary]:
        """Those that run on the host, without loose GPU objects."""
        return {m: b for m, b in self.contents.binaries.items() if b.machine not in ("cuda", "amdgpu")}

    @cached_property
    def torch_symbols_provided(self) -> frozenset[str]:
        return frozenset(name for b in self.binaries.values() for name in b.exports if is_torch_symbol(name))

    @cached_property
    def torch_uses(self) -> dict[str, TorchUse]:
        """Of the files that use libtorch."""
        uses = {member: torch_use(b, self.torch_symbols_provided) for member, b in self.binaries.items()}
        return {member: use for member, use in uses.items() if use.route != "none"}

    @cached_property
    def gpu_binaries(self) -> dict[str, Binary]:
        return {member: binary for member, binary in self.binaries.items() if binary.fatbins}

    @cached_property
    def requirements(self) -> list[Requirement]:
        """Those that a plain install can pull in: the valid ones that belong to no extra."""
        parsed = map(parse_requirement, self.contents.fields("METADATA", "requires-dist"))
        return [r for r in parsed if r and not re.search(r"\bextra\b", str(r.marker or ""))]

    @cached_property
    def bundled(self) -> frozenset[str]:
        """The names of its native files, in lower case."""
        return frozenset(member.rpartition("/")[2].lower() for member in self.binaries)

    def stray_libraries(self, binary: Binary) -> list[str]:
        """Needed, and supplied by neither the wheel, torch nor the system."""
        # On Linux the interpreter itself has Python's symbols, and many have no libpython.
        kinds = (None, "python") if binary.format == "elf" else (None,)
        return [name for name in needed_of_kind(binary, *kinds) if name.lower() not in self.bundled]

    @cached_property
    def no_module_loads(self) -> bool:
        """One module with a stray library may be an optional one. All of them cannot be."""
        modules = [binary for binary in self.binaries.values() if binary.python_modules]
        return bool(modules) and all(map(self.stray_libraries, modules))

    @cached_property
    def loaded_libraries(self) -> frozenset[str | None]:
        """The members that its recipe built to be loaded, not imported."""
        return frozenset(map(self.member_of, self.provenance.libraries if self.provenance else ()))

    def member_of(self, module: str) -> str | None:
        """The native file behind a dotted module name."""
        pattern = re.compile(re.escape(module.replace(".", "/")) + r"(\.[\w-]+)?\.(so|pyd)")
        return next((member for member in self.binaries if pattern.fullmatch(member)), None)


def parse_requirement(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except (InvalidRequirement, RecursionError):
        return None


def open_wheel(path: Path) -> Wheel:
    contents = read_wheel(path)
    name = _name(contents)
    record = None if contents.info(provenance.FILE_NAME) is None else read_provenance(path)
    if record is None:
        return Wheel(contents, name, None, name.claims)
    try:
        return Wheel(contents, name, record, _claims(record))
    except (AttributeError, TypeError, ValueError, InputError):
        raise DamagedWheel(f"{path.name}: {provenance.FILE_NAME} is damaged.", "Build it again.") from None


def read_wheel(path: Path) -> WheelContents:
    """Every member is hashed, and every native file is read."""
    with WheelFile(path) as file:
        contents = WheelContents(path, file.members)
        for member in file.members:
            try:
                _add_member(contents, member.filename, file.blocks(member))
            except DamagedWheel as error:
                contents.unreadable[member.filename] = error.cause
    return contents


def _add_member(contents: WheelContents, name: str, blocks: Iterator[bytes]) -> None:
    digest = hashlib.sha256()
    block = next(blocks, b"")
    is_description = DESCRIPTION.fullmatch(name)
    keep = is_description or block.startswith(MAGICS)
    with tempfile.SpooledTemporaryFile(MAX_TEXT_BYTES) as copy:
        while block:
            digest.update(block)
            if keep:
                copy.write(block)
            block = next(blocks, b"")
        if is_description:
            copy.seek(0)
            contents.descriptions[name] = copy.read()
        else:
            _add_binary(contents, name, copy)
    contents.sha256[name] = digest.hexdigest()


def _add_binary(contents: WheelContents, name: str, stream: IO[bytes]) -> None:
    try:
        binary = parse_binary(stream)
    except BinaryError as error:
        contents.damaged[name] = error.message
        return
    if binary is None:
        if _NATIVE_NAME.fullmatch(name):
            contents.damaged[name] = "it is neither an ELF nor a PE file"
        return
    contents.binaries[name] = binary
    contents.symbol_count += len(binary.exports) + len(binary.imports)
    if contents.symbol_count > MAX_SYMBOLS:
        raise too_large(contents.path, f"its libraries have more than {MAX_SYMBOLS:,} symbols")


def _name(contents: WheelContents) -> WheelName:
    """From the file's name, or from its metadata when it was renamed beyond recognition."""
    try:
        return parse_wheel_name(contents.path.name)
    except InputError:
        tags = [tag.split("-") for tag in contents.fields("WHEEL", "tag")]
        if not tags:
            raise InputError(
                f"{contents.path} is not a wheel: it has no WHEEL file.", "Check the path."
            ) from None
        distribution = re.sub(r"[-.]+", "_", contents.header("METADATA", "name"))
        tag = "-".join(".".join(dict.fromkeys(part)) for part in zip(*tags))
        return parse_wheel_name(f"{distribution}-{contents.header('METADATA', 'version')}-{tag}")


def _claims(record: Provenance) -> Claims:
    lists = [record.sms, *(module.sms for module in record.modules.values())]
    if any(type(sm) is not int for sms in lists for sm in sms):
        raise ValueError("an SM is not a number")
    if record.abi == "standalone":
        return Claims()
    stable = record.abi == "stable"
    return Claims(
        torch=TorchClaim((tuple(TorchVersion.parse(record.torch)),), floor=stable) if record.torch else None,
        cuda=CudaClaim(*CudaVersion.parse(record.cuda)) if record.cuda else None,
        sms=tuple(record.sms),
        stable=stable,
    )


def check_sm(wheel: Wheel, sm: int) -> Iterator[Finding]:
    """Nothing when every module that this SM can call has a cubin for it."""
    fix = f"Use a wheel built for sm{sm}: add {sm} to `sm` in the matrix and build again."
    callable_here = _callable_on(wheel, sm)
    lacking = [member for member, binary in callable_here.items() if not binary.runs_on(sm)]
    if not callable_here:
        held = sorted({arch for binary in wheel.gpu_binaries.values() for arch in binary.archs})
        found = f"only {', '.join(map(str, held))}" if held else "no GPU code at all"
        yield Finding(CHECK, "error", f"It was not built for sm{sm}: it holds {found}.", fix)
    # Somebody else's wheel may have optional modules, and a fall-back for a GPU that one does not serve.
    general = [member for member in callable_here if _named_sm(member) is None] or list(callable_here)
    fatal = bool(wheel.provenance and wheel.provenance.modules) or set(general) <= set(lacking)
    for member in lacking:
        held_text = ", ".join(map(str, callable_here[member].archs)) or "no GPU code"
        message = f"{member} has no code that runs on sm{sm}: it holds {held_text}."
        yield Finding(CHECK, "error" if fatal or _named_sm(member) == sm else "warning", message, fix)
    if callable_here and not lacking and wheel.claims.sms and sm not in wheel.claims.sms:
        built_for = ", ".join(f"sm{claimed}" for claimed in wheel.claims.sms)
        message = (
            f"Its code loads on sm{sm}, but it was built for {built_for}: kernels for sm{sm} may be absent."
        )
        yield Finding(CHECK, "warning", message, fix)
    for member, binary in callable_here.items():
        if member not in lacking and all(arch.ptx for arch in binary.archs if arch.runs_on(sm)):
            message = f"{member} serves sm{sm} only through PTX, which the driver compiles at first use."
            yield Finding(CHECK, "warning", message, "It needs a driver as new as the wheel's CUDA toolkit.")


def _callable_on(wheel: Wheel, sm: int) -> dict[str, Binary]:
    record = wheel.provenance
    if record and record.modules:
        members = {wheel.member_of(name): module for name, module in record.modules.items() if module.archs}
        if sm in record.sms:
            return {m: wheel.binaries[m] for m, module in members.items() if m and sm in module.sms}
    # A module such as `_qattn_sm90` is there for other GPUs, unless it runs on this one.
    return {
        member: binary
        for member, binary in wheel.gpu_binaries.items()
        if _named_sm(member) in (None, sm) or binary.runs_on(sm)
    }


def _named_sm(member: str) -> int | None:
    match = re.search(r"(?<![a-z])sm_?(\d{2,3})", member.lower())
    return int(match[1]) if match else None
