"""`build --shard`: compiles one share of the builds' files into the shared cache, for a last job to link."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from wheelkiln.builders.cmake.units import Unit
from wheelkiln.builders.make import Driver, Order
from wheelkiln.builders.pool import JobPool
from wheelkiln.builders.shardable import Shardable
from wheelkiln.config.matrix import Project
from wheelkiln.model.cells import Build
from wheelkiln.model.findings import few
from wheelkiln.pipeline.host import Host
from wheelkiln.pipeline.partition import Partition, Partitions, Shard
from wheelkiln.pipeline.sources import settle_sources
from wheelkiln.plan.recipes import pin_of
from wheelkiln.store.shared import Store
from wheelkiln.system.children import result_of, stop_all
from wheelkiln.system.errors import InputError, KilnError

_NOT_SHARDED = {"backend": "its own backend builds it in one piece", "adopt": "it is adopted, not compiled"}

Result = Literal["compiled", "uploaded", "cached", "failed"]


class FileResult(NamedTuple):
    build: str
    file: str
    seconds: float  # as the partition expected; 0 for one that the shared cache had
    result: Result


@dataclass
class ShardResult:
    shard: Shard
    total: int = 0  # the files of all shards
    files: list[FileResult] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # a build's id -> why no shard has work for it
    errors: dict[str, KilnError] = field(default_factory=dict)  # by build id


def build_shard(
    project: Project,
    host: Host,
    shard: Shard,
    names: Sequence[str] = (),
    *,
    refresh: bool = False,
    driver: Driver = "native",
) -> ShardResult:
    """A build that does not compile stops no other. One whose files cannot be listed stops the shard."""
    if driver != "native":
        raise InputError(f"--shard cannot go with --driver {driver}, which caches no objects.", "Drop one.")
    store, outcome = _shared_store(host), ShardResult(shard)
    orders = _orders(project, host, names, refresh, outcome.skipped)
    work = _Work(orders, store)
    partition = work.agree(shard.of, host)
    shares: dict[Shardable, dict[str, Unit]] = defaultdict(dict)
    for name, build in work.files.items():
        if partition.shard_of(name) == shard.number:
            shares[build][name] = build.units[name]
    outcome.total = len(work.files)
    outcome.skipped |= dict.fromkeys(work.linked, "its wheel is in the shared cache")
    pool = JobPool.for_this_machine(host.settings.jobs)
    with ThreadPoolExecutor(pool.slots + 1) as threads:
        try:
            started = {
                b: threads.submit(_supply, b, units, partition, pool, store) for b, units in shares.items()
            }
            for build, future in started.items():
                files, error = result_of(future)
                outcome.files += files
                if error:
                    outcome.errors[build.build.id] = error
        except BaseException:
            stop_all()
            threads.shutdown(cancel_futures=True)
            raise
    return outcome


def _shared_store(host: Host) -> Store:
    if store := host.shared_store:
        return store
    if host.settings.shared_cache:
        raise InputError(
            "--shard cannot reach a shared cache on a server with --offline.",
            "Leave out --offline, or name a folder.",
        )
    raise InputError(
        "--shard needs a shared cache, through which its objects reach the job that links.",
        "Name one with --shared-cache or WHEELKILN_SHARED_CACHE.",
    )


def _orders(
    project: Project, host: Host, names: Sequence[str], refresh: bool, skipped: dict[str, str]
) -> list[Order]:
    sourced = settle_sources(project, host, names, refresh)
    project, orders = sourced.project, []
    for build in sorted(sourced.builds, key=lambda build: build.id):
        if build.builder in _NOT_SHARDED:
            skipped[build.id] = _NOT_SHARDED[build.builder]
        elif build.id in sourced.failures:  # without it, this shard would divide other work than the rest
            raise sourced.failures[build.id]
        else:
            recipe, pin = project.recipes[build.package], pin_of(project, build)
            orders.append(Order(build, recipe, pin, host.compilers, host.shared_store))
    if skipped and not orders:
        reasons = "\n".join(f"  {build}: {reason}" for build, reason in skipped.items())
        raise InputError(f"none of these builds can be sharded:\n{reasons}", "Build them without --shard.")
    return orders


class _Work:
    """The files of the builds whose wheels the shared cache lacks, each under the first build that has it."""

    def __init__(self, orders: Sequence[Order], store: Store) -> None:
        self._keys, self._store = [order.key for order in orders], store
        with _needed(store):
            self.linked = [order.build.id for order in orders if order.is_shared()]
        self.files: dict[str, Shardable] = {}
        for build in (Shardable(order) for order in orders if order.build.id not in self.linked):
            self.files |= {name: build for name in build.units if name not in self.files}

    def agree(self, count: int, host: Host) -> Partition:
        with _needed(self._store):
            return Partitions(self._store, host.cache).agree(self._keys, count, self._lacking)

    def _lacking(self) -> dict[str, float]:
        units = ((name, build, build.units[name]) for name, build in self.files.items())
        return {
            name: build.timings.shared(unit) or max(unit.seconds, 0.1)
            for name, build, unit in units
            if not build.objects.is_shared(unit.key)
        }


def _supply(
    build: Shardable, units: Mapping[str, Unit], partition: Partition, pool: JobPool, store: Store
) -> tuple[list[FileResult], KilnError | None]:
    """A file counts only once its object has been seen in the shared cache."""
    results: dict[str, Result] = {}
    error = None
    try:
        with _needed(store):
            results = {name: "cached" for name, unit in units.items() if build.objects.is_shared(unit.key)}
        lacking = {name: unit for name, unit in units.items() if name not in results}
        missing = {name: unit for name, unit in lacking.items() if not build.objects.find(unit.key)}
        if missing:
            with _needed(store):
                build.learn_timings(missing.values())
            try:
                build.compile(missing.values(), pool)
            except KilnError as failure:  # the files that were finished are still worth uploading
                error = failure
        for name, unit in lacking.items():
            if error and not build.objects.find(unit.key):
                continue
            with _needed(store, f"{build.build.id}: the object of {_file(unit)} was not uploaded to"):
                build.objects.share(unit.key)
            if name not in missing:
                build.timings.share(unit)
            results[name] = "compiled" if name in missing else "uploaded"
    except KilnError as failure:
        error = error or failure
    files = [
        FileResult(build.build.id, _file(unit), partition.seconds.get(name, 0), results.get(name, "failed"))
        for name, unit in units.items()
    ]
    return files, error


@contextlib.contextmanager
def _needed(store: Store, what: str = "this shard cannot use") -> Iterator[None]:
    """To other commands the shared cache only saves time. To a shard it is the whole result."""
    try:
        yield
    except (OSError, KilnError) as error:
        cause, fix = (error.message, error.fix) if isinstance(error, KilnError) else (str(error), "")
        raise KilnError(
            f"{what} the shared cache {store.location}: {cause}",
            fix or "Mend that, and run this shard again. What it has compiled is kept on this machine.",
        ) from None


def warn_of_missing_shares(order: Order, host: Host) -> None:
    """Before a build that had shards: which of them left work undone. The build then does that itself."""
    store = host.shared_store
    if not store or order.build.builder != "cmake":
        return
    try:
        partition = Partitions(store, host.cache).last_of(order.key)
    except (OSError, KilnError):  # the build reports a shared cache that fails
        return
    if not partition:
        return
    build, missing = Shardable(order), defaultdict(list)
    for name, unit in build.units.items():
        if not build.objects.find(unit.key):
            missing[Shard(partition.shard_of(name), partition.count)].append(_file(unit))
    for shard, files in sorted(missing.items()):
        host.reporter.warn(_missing_share(order.build, shard, files))


def _missing_share(build: Build, shard: Shard, files: Sequence[str]) -> str:
    return (
        f"{build.id}: the shared cache lacks what shard {shard} was to compile, so that is compiled here: "
        f"{few(files)}."
    )


def _file(unit: Unit) -> str:
    return unit.file.removeprefix("tree/")
