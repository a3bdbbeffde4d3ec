"""What an environment needs from an index, which wheel suits it best, and whether it has that wheel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

from wheelkiln.client import records
from wheelkiln.client.environment import Distribution
from wheelkiln.client.fits.system import SeenWheel, Target, allows_python, check_system
from wheelkiln.client.journal import FOLDER
from wheelkiln.client.records import hashes_in
from wheelkiln.client.remote import RemoteIndex
from wheelkiln.model import compat
from wheelkiln.model.axes import Platform
from wheelkiln.model.catalog import ListedWheel
from wheelkiln.model.cells import channel_name, option_in
from wheelkiln.model.profile import Gpu, Profile
from wheelkiln.model.traits import Traits
from wheelkiln.model.wheelnames import parse_wheel_name
from wheelkiln.system.files import sha256_file, write_atomic

_EARLY_GENERATIONS = {3: "Kepler", 5: "Maxwell", 6: "Pascal", 7: "Volta"}


def generation(sm: int) -> str:
    family = compat.gpu_families().get(sm)
    return family.generation if family else _EARLY_GENERATIONS.get(sm // 10, "unknown generation")


def describe_gpu(gpu: Gpu) -> str:
    return f"{gpu.name} ({generation(gpu.sm)}, sm{gpu.sm})"


def without_kernel(package: Traits, profile: Profile) -> str | None:
    """A sentence, when its recipe has a kernel for no GPU here."""
    if not profile.gpus or any(map(package.has_kernel_for, profile.sms)):
        return None
    names, lowest = ", ".join(dict.fromkeys(map(describe_gpu, profile.gpus))), min(package.sms)
    if max(profile.sms) >= lowest:
        return f"{package.title} has no kernel for the {names}."
    return f"{names} is too old for {package.title}, which needs {generation(lowest)} (sm{lowest}) or later."


def obstacle(profile: Profile) -> str | None:
    """Why no matrix can describe this environment."""
    torch, reason = profile.torch, why_unserved(profile)
    if torch and torch.is_prerelease and not reason:
        return f"its torch {torch.version} is a nightly or a pre-release, and wheels are checked on releases"
    return reason


def why_unserved(profile: Profile) -> str | None:
    """Why no wheel of any index can work in this environment."""
    torch = profile.torch
    if profile.platform is None:
        served = ", ".join(f"{platform.system} on {platform.machine}" for platform in Platform)
        return f"it runs {profile.os} on {profile.machine}, and wheels are for {served}"
    if torch is None:
        return "it has no torch"
    if torch.cuda is None:
        return f"its torch {torch.version} is built for {'ROCm' if torch.hip else 'the CPU'}, not for CUDA"
    return None


def channel_of(profile: Profile) -> str | None:
    if profile.torch is None or profile.torch.cuda is None or obstacle(profile):
        return None
    return channel_name(profile.torch.cuda, profile.torch.release)


def matrix_lines(profile: Profile, package: Traits | None = None) -> list[str]:
    """This environment as a matrix spells it, less the GPUs that the package cannot serve."""
    assert profile.torch
    sms = [sm for sm in profile.sms if not package or package.has_kernel_for(sm)] or list(profile.sms)
    return [
        f'python = ["{profile.python}"]',
        f'torch = ["{profile.torch.release}"]',
        f'cuda = ["{profile.torch.cuda}"]',
        *([f"sm = {sms}"] if sms else []),
        f'os = ["{profile.platform}"]',
    ]


def best_wheel(wheels: Iterable[ListedWheel], profile: Profile) -> ListedWheel | None:
    usable = (wheel for wheel in wheels if not _objection(wheel, profile))
    return max(usable, key=lambda wheel: merit(wheel, profile.sms), default=None)


def merit(wheel: ListedWheel, sms: Iterable[int]) -> tuple[object, ...]:
    """Most GPUs served, then a full wheel, then the channel's own, then the newest.

    A sub-channel with newer code comes before the channel's own.
    A newer wheel wins over one with more evidence, as it may be the fix for what no test has caught.
    """
    is_full = not option_in(wheel.subchannel)
    return sum(map(wheel.serves, sms)), is_full, wheel.preferred, not wheel.subchannel, wheel.version


def objections(wheels: Iterable[ListedWheel], profile: Profile) -> list[str]:
    """Why none was picked, newest first."""
    newest_first = sorted(wheels, key=lambda wheel: wheel.version, reverse=True)
    return [f"{wheel.filename}: {_objection(wheel, profile)}" for wheel in newest_first]


def _objection(wheel: ListedWheel, profile: Profile) -> str | None:
    for finding in check_system(SeenWheel(parse_wheel_name(wheel.filename)), Target.of(profile)):
        if finding.level == "error":
            return finding.message
    if not allows_python(wheel.requires_python, Target.of(profile)):
        return f"It needs Python {wheel.requires_python}, and this is Python {profile.python}."
    if profile.sms and not any(map(wheel.serves, profile.sms)):
        return f"It has no code for {', '.join(f'sm{sm}' for sm in profile.sms)}."
    if wheel.yanked is not None:
        return f"It is yanked: {wheel.yanked or 'no reason given'}"
    return None


def is_wheel(found: Distribution, wheel: ListedWheel, index: RemoteIndex) -> bool:
    """Whether it is that wheel's very bytes, which a version alone does not say.

    Later edits to its files do not count. What another installer left is compared with the wheel.
    """
    if not records.named_like(found, wheel):
        return False
    if sha256 := records.wheel_sha256(found):
        return sha256 == wheel.sha256
    installed = records.hashes(found.metadata / "RECORD")
    if not installed:
        return False
    if _comparison_note(found, wheel).exists():
        return True
    packed = hashes_in(index.fetched(wheel))
    # Installers add compiled files, scripts and notes of their own.
    added = (name for name in installed if not name.startswith(("..", f"{found.metadata.name}/")))
    return packed.items() <= installed.items() and all(n in packed or n.endswith(".pyc") for n in added)


def remember(found: Distribution, wheel: ListedWheel) -> None:
    """Spares later runs the download for that comparison."""
    if not records.wheel_sha256(found):
        with contextlib.suppress(OSError):  # a folder that is only read, as the system's can be
            write_atomic(_comparison_note(found, wheel), "")


def _comparison_note(found: Distribution, wheel: ListedWheel) -> Path:
    record = sha256_file(found.metadata / "RECORD")
    return found.metadata.parent / FOLDER / "compared" / f"{wheel.sha256[:24]}-{record[:24]}"
