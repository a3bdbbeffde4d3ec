"""What a recipe means for one cell: the pin that it is built from, and each module's GPU code."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from wheelkiln.config.matrix import Package, Project
from wheelkiln.config.recipe import Module, Pin, Recipe
from wheelkiln.model import compat
from wheelkiln.model.axes import Arch, CudaVersion, Platform, TorchVersion, within
from wheelkiln.model.cells import Build
from wheelkiln.plan import libraries
from wheelkiln.system.errors import InputError, suggest
from wheelkiln.system.files import digest_of, file_name

MISFIT = "edits-"


class Choice(NamedTuple):
    source: str
    pin: Pin


def address(pin: Pin) -> str:
    """A name for the place that a pin is fetched from."""
    return digest_of([pin.git, pin.commit, pin.sdist, pin.archive, pin.folder, sorted(pin.wheels)])[:24]


def misfit(recipe: Recipe, source: str, pin: Pin) -> str:
    """A name for this recipe's edits not matching this pin. Other edits, or another pin, have another."""
    edits = [edit.model_dump() for edit in recipe.edits_of(source, pin.version)]
    shape = recipe.sources[source].model_dump(include={"layout", "inputs", "overlay", "builder"})
    tree = [recipe.folder, source, address(pin), pin.submodules, shape, recipe.compile.current_stream]
    return MISFIT + digest_of([tree, edits])[:24]


def is_passed_over(recipe: Recipe, choice: Choice, names: Collection[str]) -> bool:
    return bool(names) and (address(choice.pin) in names or misfit(recipe, *choice) in names)


def wanted_version(recipe: Recipe, package: Package, torch: TorchVersion) -> str | None:
    """None leaves it to the source."""
    return package.version or recipe.version_pinned_by(torch)


def awaits_look_up(project: Project, name: str, torch: TorchVersion) -> bool:
    """Whether only this torch's own metadata can say which version of the package it needs."""
    follower = project.followers.get(name)
    is_unread = compat.is_past_table(torch) and torch not in project.looked_up
    return bool(follower and is_unread and not wanted_version(*follower, torch))


def comes_with_torch(project: Project, name: str, os: Platform) -> bool:
    return name in project.followers and os == Platform.LINUX


def adoptable(recipe: Recipe, choice: Choice, os: Platform, version: str | None) -> frozenset[str]:
    """Another machine may have found an earlier release that answers for the same version."""
    pins = [p for p in recipe.sources[choice.source].pins if os in p.os and version in (p.version, *p.serves)]
    return frozenset(name for pin in (choice.pin, *pins) for name in pin.wheels)


def choose(
    recipe: Recipe, package: Package, os: Platform, version: str | None, unreachable: Collection[str] = ()
) -> Choice | None:
    """The first allowed source that has this version and has not given way."""
    choices = [
        Choice(name, pin) for name in package.sources if (pin := _pin(recipe, package, name, os, version))
    ]
    reachable = (choice for choice in choices if not is_passed_over(recipe, choice, unreachable))
    return next(reachable, choices[0] if choices else None)


def pin_of(project: Project, build: Build) -> Pin:
    recipe, package = project.recipes[build.package], project.matrix.packages[build.package]
    version = wanted_version(recipe, package, build.cells[0].torch)
    pin = _pin(recipe, package, build.source, build.os, version)
    assert pin, "the plan chose this source because it has the pin"
    return pin


def _pin(recipe: Recipe, package: Package, source: str, os: Platform, version: str | None) -> Pin | None:
    pins = [pin for pin in recipe.sources[source].pins if os in pin.os]
    pin = next((pin for pin in pins if version in (None, pin.version, *pin.serves)), None)
    if pin is None and pins and (package.commit or package.folder):
        pin = pins[0].model_copy(update={"version": version})  # the user's own code, under the user's version
    if pin is None:
        return None
    pin = _completed(recipe, package, source, pin)
    if package.folder:
        elsewhere = dict.fromkeys(("git", "commit", "tag", "sdist", "archive", "sha256"))
        return None if pin.wheels else pin.model_copy(update={**elsewhere, "folder": package.folder})
    if package.commit or package.git:
        moved = {"git": package.git or pin.git, "commit": package.commit or pin.commit}
        return pin.model_copy(update=moved) if pin.git else None
    return pin


def _completed(recipe: Recipe, package: Package, source: str, pin: Pin) -> Pin:
    """`pin` with the matrix's hashes, where the recipe has none."""
    if not (package.commits or package.sha256):
        return pin
    hashed = {
        name: each.model_copy(update={"sha256": sha256})
        for name, each in recipe.inputs_of(source, pin).items()
        if not each.sha256 and (sha256 := package.sha256.get(file_name(each.url)))
    }
    commit = pin.commit or package.commits.get(pin.tag or "")
    return pin.model_copy(update={"commit": commit, "inputs": pin.inputs | hashed})


def check_request(project: Project, name: str) -> None:
    """Refuse a version, commit or folder that no allowed source can honour."""
    recipe, package = project.recipes[name], project.matrix.packages[name]
    libraries.check(recipe)
    where = f"{project.path}: packages.{name}"
    pins = [pin for source in package.sources for pin in recipe.sources[source].pins]
    if (package.commit or package.git) and not any(pin.git for pin in pins):
        raise InputError(f"{where}: `commit` and `git` need a git source.", "List one in `sources`.")
    if package.folder and all(pin.wheels for pin in pins):
        raise InputError(f"{where}: `folder` needs a source that is compiled.", "List one in `sources`.")
    known = list(dict.fromkeys(version for pin in pins for version in (*pin.serves, pin.version)))
    explained = any(rule.versions and within(package.version, rule.versions) for rule in recipe.exclusions)
    if package.version not in (None, *known) and not (package.commit or package.folder or explained):
        raise InputError(
            f"{where}.version: {package.version} is not pinned by {' or '.join(package.sources)}.",
            f"{suggest(str(package.version), known)} For another version, give its `commit` too.",
        )


class ModulePlan(NamedTuple):
    module: Module
    sms: list[int]
    passes: dict[Arch, list[Arch]]  # a front-end pass -> the cubins assembled from it
    uses_cuda: bool = True

    @property
    def cubins(self) -> list[Arch]:
        return sorted(cubin for cubins in self.passes.values() for cubin in cubins)


def can_build(module: Module, toolkit: CudaVersion | None) -> bool:
    return not (module.min_cuda and toolkit and toolkit < module.min_cuda.version)


def is_needed_by(module: Module, sm: int) -> bool:
    return sm in module.needed_by if module.needed_by is not None else sm in (module.sms or [sm])


def plan_modules(recipe: Recipe, build: Build) -> list[ModulePlan]:
    """The modules that some SM of the build can call, each with no more code than those SMs need."""
    plans = []
    for module in recipe.modules_of(build.source, build.version):
        sms = [sm for sm in build.sms if sm in (module.sms or build.sms)]
        if sms and can_build(module, build.cuda):
            plans.append(
                ModulePlan(module, sms, _passes(module, _with_peers(module, sms, build)))
                if module.has_kernels
                else ModulePlan(module, [], {}, libraries.uses_cuda(recipe, module))
            )
    return plans


def _with_peers(module: Module, sms: Sequence[int], build: Build) -> list[int]:
    """Builds that need some of the same code from a module take all of it, so that it is compiled once."""

    def code(some: Collection[int]) -> set[Arch]:
        return {module.cubin.get(sm, Arch(sm)) for sm in some}

    shared, peers = set(sms), [{sm for sm in peer if sm in (module.sms or peer)} for peer in build.peers]
    for _ in peers:  # a peer can join through another
        shared = shared.union(*(peer for peer in peers if code(peer) & code(shared)))
    return sorted(shared)


def _passes(module: Module, sms: Sequence[int]) -> dict[Arch, list[Arch]]:
    passes: dict[Arch, list[Arch]] = {}
    for cubin in sorted({module.cubin.get(sm, Arch(sm)) for sm in sms}):
        front = module.front_end.get(cubin.sm, cubin)
        passes.setdefault(front._replace(ptx=True), []).append(cubin)
    return passes
