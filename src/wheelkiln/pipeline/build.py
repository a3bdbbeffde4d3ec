"""`build` and `fetch`: plan -> source -> toolchain -> build -> audit -> import -> kernel test -> index."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from wheelkiln import toolchains
from wheelkiln.builders.make import Driver, Made, Order
from wheelkiln.builders.pool import JobPool
from wheelkiln.config.matrix import Project, find_recipe
from wheelkiln.config.recipe import Recipe
from wheelkiln.fetch import sources
from wheelkiln.fetch.servers import ServerFault
from wheelkiln.gate import environments, examination, records
from wheelkiln.index.channels import Lacking, Publication, Refusal
from wheelkiln.index.ledger import row_of
from wheelkiln.index.ledger_draft import Recency
from wheelkiln.index.operations import Index
from wheelkiln.model.axes import THIS_PLATFORM
from wheelkiln.model.cells import Build
from wheelkiln.model.evidence import Evidence, evidence_path, now
from wheelkiln.model.verdicts import broken_test
from wheelkiln.pipeline import wheelhouse
from wheelkiln.pipeline.host import Host
from wheelkiln.pipeline.prove import Proving
from wheelkiln.pipeline.publish import release_held, supply_headers
from wheelkiln.pipeline.shards import warn_of_missing_shares
from wheelkiln.pipeline.sources import settle_sources
from wheelkiln.pipeline.wheelhouse import (
    WHEELHOUSE,
    clear_failed_build,
    deliver,
    with_revision,
    write_failed_build,
)
from wheelkiln.plan.planner import Plan
from wheelkiln.plan.recipes import pin_of
from wheelkiln.system.children import result_of, stop_all
from wheelkiln.system.errors import KilnError, Unreachable
from wheelkiln.toolchains import conda, pythons
from wheelkiln.toolchains.emulators import NoEmulator
from wheelkiln.toolchains.pythons import headers_archive


@dataclass(frozen=True)
class Request:
    index: Index | None  # None: build only
    names: Sequence[str] = ()  # packages, build ids or patterns; none means all
    wheelhouse: Path = WHEELHOUSE
    every_cell: bool = False
    refresh: bool = False
    driver: Driver = "native"


@dataclass
class BuildResult:
    """How far one build got."""

    build: Build
    wheel: Path | None = None
    cached: bool = False
    evidence: Evidence | None = None
    publication: Publication | None = None
    waiting: str = ""  # what only a machine of its own platform can add, before it is published
    error: KilnError | None = None
    seconds: float = 0


def build_matrix(project: Project, host: Host, request: Request) -> tuple[Plan, list[BuildResult]]:
    """One failing build does not stop the others."""
    sourced = settle_sources(project, host, request.names, request.refresh)
    project = sourced.project
    if index := request.index:
        index.record_plan(sourced.plan.cells, whole=_is_whole(project, sourced.plan, request.names, index))
        index.describe_packages({name: recipe.for_clients() for name, recipe in project.recipes.items()})
        wheelhouse.tell_index([request.wheelhouse], index)
        Proving(index, project, host).take_in()
    factory = _Factory(project, host, request, sourced.failures)
    # Compilers are capped by the job pool. A few more builds than that keep it fed.
    with ThreadPoolExecutor(factory.pool.slots + 1) as threads:
        try:
            started = [threads.submit(factory.process, build) for build in sourced.builds]
            outcomes = [result_of(future) for future in started]
        except BaseException:
            stop_all()
            threads.shutdown(cancel_futures=True)
            raise
    if index:
        for released in release_held(index, project, host):
            host.reporter.note(f"Published {released.path.name}, which now has its evidence.")
        for outcome in outcomes:
            _take_stock(outcome, index, host)
        wheelhouse.learn_from(index, request.wheelhouse, host)
        for loss in index.mend(request.wheelhouse):
            host.reporter.warn(str(loss))
        if any(outcome.publication for outcome in outcomes):
            supply_headers(index, sourced.plan.cells, host)
    return sourced.plan, outcomes


def _is_whole(project: Project, plan: Plan, names: Sequence[str], index: Index) -> bool:
    """Whether these are all the cells of their packages, so that any others have left the matrix."""
    if project.overrides.change_cells or any(name not in project.recipes for name in names):
        return False
    planned = index.ledger().planned if project.overrides.sources else {}
    return not any(cell.sm in planned.get(row_of(cell), ()) for cell, _ in plan.excluded)


def _take_stock(outcome: BuildResult, index: Index, host: Host) -> None:
    """A later build's failure can withdraw an earlier build's wheel, so the index has the last word."""
    if not (outcome.wheel and outcome.evidence):
        return
    if (known := index.known(outcome.evidence)) != outcome.evidence:
        outcome.evidence = records.keep(evidence_path(outcome.wheel), known, host.cache)
    if found := index.last_word(outcome.evidence, outcome.build.cells, outcome.publication):
        outcome.publication, withdrawal = found
        outcome.error = withdrawal or outcome.error


class _Factory:
    def __init__(
        self, project: Project, host: Host, request: Request, failures: dict[str, KilnError]
    ) -> None:
        self._project, self._host, self._request, self._index = project, host, request, request.index
        self._failures = failures
        self.pool = JobPool.for_this_machine(host.settings.jobs)

    def process(self, build: Build) -> BuildResult:
        outcome, started = BuildResult(build), time.monotonic()
        folder = self._request.wheelhouse
        if not self._index:  # first, as a process that is killed can write nothing
            write_failed_build(folder, build, f"{build.id}: the build did not finish.")
        try:
            if build.id in self._failures:
                raise self._failures[build.id]
            self._advance(outcome)
        except ServerFault as fault:  # the wheel is not to blame, and the other builds' work is worth keeping
            outcome.error = fault
            self._host.reporter.note(f"{build.id} is not published.")
        except KilnError as error:
            outcome.error = error
            if isinstance(error, Unreachable) and build.os != THIS_PLATFORM:
                outcome.error = Unreachable(
                    error.message, f"{error.fix} Or leave it out: --os {THIS_PLATFORM}."
                )
            self._host.reporter.note(f"{build.id} failed.")
            if not self._index:
                write_failed_build(folder, build, error.message)
            elif not isinstance(error, Refusal):  # which the index has recorded
                self._index.record_failure(build.cells, error.message)
        else:
            clear_failed_build(folder, build)
        outcome.seconds = time.monotonic() - started
        return outcome

    def _advance(self, outcome: BuildResult) -> None:
        build, host, request, index = outcome.build, self._host, self._request, self._index
        recipe, pin = self._project.recipes[build.package], pin_of(self._project, build)
        if build.builder == "adopt":
            wheel = sources.fetch_wheel(pin, build.python, build.os, host.downloader)
            outcome.cached = (request.wheelhouse / wheel.name).exists()
        else:
            made = self._make(Order(build, recipe, pin, host.compilers, host.shared_store, request.driver))
            wheel = self._numbered(made, index) if index else made.wheel
            outcome.cached = made.cached
        outcome.wheel = deliver(wheel, request.wheelhouse, link=build.builder == "adopt")
        if index:
            outcome.evidence = examination.examine(
                outcome.wheel,
                recipe,
                build.cells,
                host.downloader,
                every_cell=request.every_cell,
                sha256=pin.wheels.get(wheel.name),
            )
            self._publish(outcome, outcome.wheel, outcome.evidence, index)

    def _numbered(self, made: Made, index: Index) -> Path:
        folder = self._request.wheelhouse
        return wheelhouse.numbered(
            lambda revision: with_revision(made, revision, self._host), [folder], index
        )

    def _publish(self, outcome: BuildResult, wheel: Path, evidence: Evidence, index: Index) -> None:
        """It is no failure that this machine cannot give another platform's wheel a test that it needs."""
        build, proving = outcome.build, Proving(index, self._project, self._host)
        evidence = proving.with_returned(evidence if evidence.built else replace(evidence, built=now()))
        if evidence != outcome.evidence:
            outcome.evidence = records.keep(evidence_path(wheel), evidence, self._host.cache)
        try:
            outcome.publication = proving.publish(
                wheel, evidence, build.cells, build.subchannel, Recency.JUST_BUILT
            )
        except Lacking as lacking:
            if build.os == THIS_PLATFORM or broken_test(evidence):
                raise
            outcome.waiting = lacking.reason

    def _make(self, order: Order) -> Made:
        if made := order.cached():
            return made
        build, cuda = order.build, order.toolkit
        warn_of_missing_shares(order, self._host)
        if cuda and build.os == THIS_PLATFORM:
            trial = toolchains.provide(cuda, self._host.compilers).trial
            if trial and trial != build.package:
                self._try_toolchain(build, find_recipe(trial))
        with ThreadPoolExecutor(1) as meanwhile:
            if self._index:  # torch arrives while the compilers work; the gate reports it if it cannot
                recipe = self._project.recipes[build.package]
                meanwhile.submit(
                    environments.fetch,
                    recipe,
                    build.cells,
                    self._host.downloader,
                    every_cell=self._request.every_cell,
                )
            return order.make(self.pool)

    def _try_toolchain(self, build: Build, small: Recipe) -> None:
        """Build and import a small package as this build would be, so that a fault shows in seconds."""
        host, route = self._host, self._project.recipes[build.package].sources[build.source].route
        source = route if build.abi == "stable" else "bridge"
        pin = small.sources[source].pins[0]
        newest = max(build.cells, key=lambda cell: (cell.torch, cell.python))._replace(package=small.name)
        trial = replace(build, id=f"{small.name}-for-{build.id}", package=small.name, version=pin.version)
        trial = replace(trial, source=source, builder="cmake", cells=(newest,), option="", subchannel="")
        order = Order(trial, small, pin, host.compilers, host.shared_store)
        made = order.cached() or order.make(self.pool)
        record = evidence_path(host.cache.path("trials", made.key))
        if record.exists() and Evidence.read(record).select(result="failed"):  # the machine may be mended
            record.unlink()
        evidence = examination.examine(made.wheel, small, [newest], host.downloader, record=record)
        for failed in evidence.select(result="failed"):
            raise KilnError(
                f"{build.id}: the {small.name} fails its {failed.check} check with this toolchain: "
                f"{failed.reason}",
                f"Nothing long was compiled. `wheelkiln build {small.name}` repeats this.",
            )


def fetch_matrix(
    project: Project,
    host: Host,
    names: Sequence[str] = (),
    *,
    every_cell: bool = False,
    refresh: bool = False,
) -> dict[str, KilnError | None]:
    """The downloads without the compiles, so that a later build can be offline. Gives each build's error."""
    sourced = settle_sources(project, host, names, refresh)
    project = sourced.project
    results: dict[str, KilnError | None] = {}
    for build in sourced.builds:
        results[build.id] = sourced.failures.get(build.id) or _fetch(project, build, host, every_cell)
    for python in sorted({cell.python for cell in sourced.plan.cells if cell.os == "windows"}):
        try:
            headers_archive(python, host.downloader)
        except KilnError as error:
            host.reporter.warn(
                f"an offline index will have no headers for an embedded Python {python}. {error}"
            )
    return results


def _fetch(project: Project, build: Build, host: Host, every_cell: bool) -> KilnError | None:
    recipe, pin = project.recipes[build.package], pin_of(project, build)
    try:
        if build.builder == "adopt":
            sources.fetch_wheel(pin, build.python, build.os, host.downloader)
            declared = None
        else:
            order = Order(build, recipe, pin, host.compilers)
            order.fetch()
            declared = order.requirements()
        # The build goes on without an emulator too, and its wheel then waits for a real machine.
        with contextlib.suppress(NoEmulator):
            environments.fetch(recipe, build.cells, host.downloader, every_cell=every_cell, declared=declared)
        # The offline machine may lack the Pythons that are installed here.
        for python in sorted({build.python, *(cell.python for cell in build.cells)}):
            if name := pythons.conda_set(python):
                conda.download_set(name, host.downloader)
    except KilnError as error:
        return error
    return None
