"""`wheelkiln check`: whether a package can have a `stable` wheel, and if not, all that stands in the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wheelkiln.builders.cmake.gaps import Gaps, find_gaps
from wheelkiln.builders.make import Order
from wheelkiln.builders.pool import JobPool
from wheelkiln.config.matrix import Project
from wheelkiln.model.axes import THIS_PLATFORM, Abi
from wheelkiln.model.cells import Build
from wheelkiln.model.findings import Finding, few
from wheelkiln.pipeline.host import Host
from wheelkiln.pipeline.sources import settle_sources
from wheelkiln.plan.recipes import pin_of
from wheelkiln.system.errors import InputError

_USE_EXACT = "Build it with --abi exact, or remove the use with an edit in the recipe."
_WORDING = {
    "header": ("bridge-header", "The bridge has no header {what}", _USE_EXACT),
    "name": ("bridge-name", "Not in the bridge: {what}", _USE_EXACT),
    "foreign header": (
        "header",
        "The header {what} is neither in the source nor in the toolchain",
        "Add its folder to the recipe's `include`, or its download to the source's `inputs`.",
    ),
    "error": (
        "compile",
        "It does not compile: {what}",
        "If this is about torch's API, try --abi exact. Otherwise the source needs an edit.",
    ),
}


@dataclass(frozen=True)
class Checked:
    package: str
    abi: Abi | None  # the variant to use; None if it is not the bridge that is in the way
    findings: list[Finding]


def check_packages(project: Project, host: Host, names: Sequence[str]) -> list[Checked]:
    """One build of each package stands for the rest, with this machine's compilers."""
    sourced = settle_sources(project, host, names)
    for failure in sourced.failures.values():
        raise failure
    by_size = sorted(sourced.builds, key=lambda build: (build.os == THIS_PLATFORM, len(build.cells)))
    if not by_size:
        raise InputError(
            "No cell can be built, so there is nothing to check.", "`wheelkiln plan` gives the reasons."
        )
    return [_check(project, host, build) for build in {build.package: build for build in by_size}.values()]


def _check(project: Project, host: Host, build: Build) -> Checked:
    recipe = project.recipes[build.package]
    if build.builder != "cmake" or recipe.sources[build.source].route != "bridge":
        note = Finding("bridge", "info", f"The source {build.source} does not use the bridge.")
        return Checked(build.package, build.abi, [note])
    job = Order(build, recipe, pin_of(project, build), host.compilers).native_job()
    with host.reporter.step(f"Checking {build.package} against the bridge"):
        gaps = find_gaps(job, JobPool.for_this_machine(host.settings.jobs))
    lacking = any(gap.kind in ("header", "name") for gap in gaps.places)
    return Checked(
        build.package, "exact" if lacking else None if gaps.places else "stable", list(_findings(gaps))
    )


def _findings(gaps: Gaps) -> Iterator[Finding]:
    for gap, places in sorted(gaps.places.items()):
        check, message, fix = _WORDING[gap.kind]
        yield Finding(check, "error", f"{message.format(what=gap.what)} ({few(places, 2)}).", fix)
    for files, what in ((gaps.unparsed, "only the names were read"), (gaps.unread, "nothing was read")):
        if files:
            message = (
                f"For lack of time, {what} of {len(set(files))} of its {gaps.files} files: {few(files, 2)}."
            )
            yield Finding("unchecked", "warning", message, "Only a build tries them all.")
