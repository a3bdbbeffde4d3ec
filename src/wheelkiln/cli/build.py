"""`build`: its options, and the summary with which it ends."""

import argparse
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from wheelkiln.cli.plan import add_selection, selected_project, show_commands
from wheelkiln.cli.shared import (
    add_index,
    add_json,
    add_offline,
    print_json,
    print_table,
)
from wheelkiln.config.matrix import Project
from wheelkiln.gate.records import describe
from wheelkiln.index.operations import Index
from wheelkiln.model.axes import THIS_PLATFORM, Platform
from wheelkiln.model.catalog import split_channel
from wheelkiln.model.wheelnames import parse_wheel_name
from wheelkiln.pipeline.build import BuildResult, Request, build_matrix
from wheelkiln.pipeline.host import Host, Settings
from wheelkiln.pipeline.partition import Shard
from wheelkiln.pipeline.shards import Result, ShardResult, build_shard
from wheelkiln.plan.planner import Plan
from wheelkiln.system.errors import InputError
from wheelkiln.system.files import write_atomic
from wheelkiln.system.secrets import clean_data
from wheelkiln.system.text import duration, size

Commands = dict[Platform, dict[str, str]]
"""Platform -> channel -> the pip command for what this run put there."""


def add_compilers(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--jobs",
        type=_positive,
        metavar="N",
        help="how many compilers run at once; default: as cores and free memory allow",
    )
    add("--nvcc", type=Path, metavar="PATH", help="use this nvcc in place of the pinned one")
    add("--cxx", type=Path, metavar="PATH", help="use this host compiler in place of the pinned one")


def build_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add_index(parser)
    add_json(parser)
    add_offline(parser)
    add = parser.add_argument
    add("--all", action="store_true", help="import-test every cell, not only the oldest and newest")
    add("--refresh", action="store_true", help="try the sources that were unreachable again")
    add("--dry-run", action="store_true", help="show the compiler commands, for any OS, and run nothing")
    add("--out", type=Path, metavar="DIR", help="only build, into DIR: no revision, checks or index")
    add("--report", type=Path, metavar="FILE", help="write what --json prints to FILE too")
    add_compilers(parser)
    add(
        "--driver",
        choices=("native", "cibuildwheel"),
        default="native",
        help="what runs the builds; default: native",
    )
    add(
        "--shared-cache",
        metavar="PLACE",
        default=os.environ.get("WHEELKILN_SHARED_CACHE") or None,
        help="a folder, s3:// or https:// address through which machines share objects and wheels",
    )
    add(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="only compile share I of N, counted from 1, into the shared cache; a last plain build links",
    )


def _shard(text: str) -> Shard:
    numbers = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not numbers or not 1 <= int(numbers[1]) <= int(numbers[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 1/4 to 4/4")
    return Shard(int(numbers[1]), int(numbers[2]))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def run_build(args: argparse.Namespace) -> int:
    project = selected_project(args)
    host = Host.create(Settings(args.offline, args.jobs, args.nvcc, args.cxx, args.shared_cache))
    if args.shard:
        return _run_shard(args, project, host)
    if args.dry_run:
        show_commands(project, host, args.names, as_json=args.json)
        return 0
    where = args.index.absolute() if isinstance(args.index, Path) else args.index
    index, url = None if args.out else Index(where, host.reporter, host.cache), project.matrix.publish.url
    request = Request(
        index=index,
        names=args.names,
        wheelhouse=(args.out or Path("wheelhouse")).absolute(),
        every_cell=args.all,
        refresh=args.refresh,
        driver=args.driver,
    )
    plan, outcomes = build_matrix(project, host, request)
    for outcome in outcomes:
        if outcome.error:
            host.reporter.note(f"error: {outcome.error}")
    commands = install_commands(outcomes, index, url) if index else {}
    if args.report:
        write_atomic(args.report, json.dumps(clean_data(summary_json(outcomes, commands)), indent=1))
    if args.json:
        print_json(summary_json(outcomes, commands))
    else:
        print_summary(plan, outcomes, published=bool(index))
        if index and commands:
            _print_commands(commands, index.front_page(url))
    return min((outcome.error.exit_code for outcome in outcomes if outcome.error), default=0)


def _run_shard(args: argparse.Namespace, project: Project, host: Host) -> int:
    """It takes the last job's flags too, such as --index and --out, and has no use for them."""
    if args.dry_run:
        raise InputError("--shard cannot go with --dry-run, which fetches no source to divide.", "Drop one.")
    outcome = build_shard(project, host, args.shard, args.names, refresh=args.refresh, driver=args.driver)
    for error in outcome.errors.values():
        host.reporter.note(f"error: {error}")
    if args.report:
        write_atomic(args.report, json.dumps(clean_data(_shard_json(outcome)), indent=1))
    if args.json:
        print_json(_shard_json(outcome))
    else:
        _print_shard(outcome)
    return min((error.exit_code for error in outcome.errors.values()), default=0)


def _shard_json(outcome: ShardResult) -> dict[str, Any]:
    return summary_json([], {}) | {
        "failed": [{"build": id, "message": e.message, "fix": e.fix} for id, e in outcome.errors.items()],
        "shard": {
            "number": outcome.shard.number,
            "of": outcome.shard.of,
            "total_files": outcome.total,
            "files": [file._asdict() for file in outcome.files],
            "skipped": [{"build": id, "reason": reason} for id, reason in outcome.skipped.items()],
        },
    }


def _print_shard(outcome: ShardResult) -> None:
    print()
    counts = Counter((file.build, file.result) for file in outcome.files)
    if counts:
        results = get_args(Result)
        builds = dict.fromkeys(build for build, _ in counts)
        print_table(("build", *results), ([b, *(counts[b, result] for result in results)] for b in builds))
        print()
    for build, reason in outcome.skipped.items():
        print(f"No shard compiles {build}: {reason}.")
    share = f"Shard {outcome.shard} has {len(outcome.files)} of the {outcome.total} files"
    if outcome.errors:
        print(f"{share}, and has failed.")
    else:
        print(f"{share}, and is done. When all shards are, run this without --shard to link.")


def summary_json(outcomes: Sequence[BuildResult], commands: Commands) -> dict[str, Any]:
    return {
        "wheels": [
            {
                "path": str(outcome.wheel),
                "cached": outcome.cached,
                "build": outcome.build.id,
                "package": outcome.build.package,
                "os": outcome.build.os,
                "source": outcome.build.source,
                "adopted": outcome.build.builder == "adopt",
                "channels": list(outcome.publication.channels) if outcome.publication else [],
                "evidence": outcome.evidence.to_json() if outcome.evidence else None,
            }
            for outcome in outcomes
            if outcome.wheel
        ],
        "failed": [
            {"build": o.build.id, "message": o.error.message, "fix": o.error.fix} for o in outcomes if o.error
        ],
        "waiting": [
            {"build": o.build.id, "os": o.build.os, "path": str(o.wheel), "reason": o.waiting}
            for o in outcomes
            if o.waiting
        ],
        "install": commands.get(THIS_PLATFORM, {}),
        "install_by_os": commands,
    }


def print_summary(plan: Plan, outcomes: Sequence[BuildResult], *, published: bool) -> None:
    print()
    print_table(("build", "result", "SMs", "cells", "size", "time", "published"), map(_result_row, outcomes))
    for outcome in outcomes:
        if outcome.wheel:
            print(f"\n{outcome.wheel.name if published else outcome.wheel}")
            lines = describe(outcome.evidence) if outcome.evidence else []
            for line in (*lines, *(outcome.publication.warnings if outcome.publication else ())):
                print(f"  {line}")
    for platform in Platform:
        _print_waiting([o for o in outcomes if o.waiting and o.build.os == platform], platform)
        left = [b for b in plan.builds if b.os == platform and not b.can_be_made_on(THIS_PLATFORM)]
        if left:
            print(f"\nBuilds left for {platform}: {len(left)}. Run the same command there.")
            for reason in dict.fromkeys(build.native_only for build in left if build.native_only):
                print(f"  {reason}")
    if plan.excluded:
        print(f"\n{len(plan.excluded)} cells are excluded; `wheelkiln plan` says why.")


def _print_commands(commands: Commands, front_page: str) -> None:
    print(f"\nThe index's front page is {front_page}. To install, by CUDA and torch:")
    for platform, by_channel in commands.items():
        where = "" if list(commands) == [THIS_PLATFORM] else f", {platform.label}"
        for channel, command in by_channel.items():
            print(f"\n# {channel}{where}\n{command}")


def _print_waiting(waiting: Sequence[BuildResult], platform: Platform) -> None:
    if not waiting:
        return
    print(f"\nThese wheels wait for a {platform} machine to test them:")
    for outcome in waiting:
        print(f"  {outcome.wheel}: {outcome.waiting}")
    print(
        "There, run `python wheelkiln.pyz prove --index INDEX`, with the wheelkiln.pyz from the index.\n"
        "Or run `wheelkiln verify WHEEL` there, and copy WHEEL.evidence.json back beside the wheel.\n"
        "Or run `wheelkiln verify WHEEL --bundle` here, run the file that it writes there, and take in the\n"
        "result with `wheelkiln verify WHEEL --merge FILE`. Then repeat this command, which publishes them."
    )


def _result_row(outcome: BuildResult) -> list[object]:
    build, wheel = outcome.build, outcome.wheel
    made = "adopted" if build.builder == "adopt" else "cached" if outcome.cached else "built"
    return [
        build.id,
        "FAILED" if outcome.error else made,
        " ".join(map(str, build.sms)),
        len(build.cells),
        size(wheel.stat().st_size) if wheel else "",
        duration(outcome.seconds),
        _published(outcome),
    ]


def _published(outcome: BuildResult) -> str:
    places = outcome.publication.channels if outcome.publication else ()
    wanted = {cell.channel for cell in outcome.build.cells}
    if listed := wanted.intersection(place.partition("/")[0] for place in places):
        return "yes" if listed == wanted else "partly"
    return "waits" if outcome.waiting and not outcome.error else "no"


def install_commands(outcomes: Sequence[BuildResult], index: Index, url: str | None) -> Commands:
    found = {os: _by_channel([o for o in outcomes if o.build.os == os], index, url) for os in Platform}
    return {platform: commands for platform, commands in found.items() if commands}


def _by_channel(outcomes: Sequence[BuildResult], index: Index, url: str | None) -> dict[str, str]:
    pins: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for outcome in outcomes:
        if outcome.wheel and outcome.publication:
            name = parse_wheel_name(outcome.wheel.name)
            for channel in outcome.publication.channels:
                pins[channel][f"{name.distribution}=={name.version}"] = None
    ordered = sorted(pins, key=lambda channel: (split_channel(channel.partition("/")[0]), channel))
    return {channel: index.pip_command(channel, pins[channel], url) for channel in ordered}
