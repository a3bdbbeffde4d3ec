"""`new`: a recipe for a project, from its own setup.py."""

import argparse
import re

from wheelkiln.cli.shared import add_json, add_offline, comma_list, print_json
from wheelkiln.model import compat
from wheelkiln.model.findings import few
from wheelkiln.pipeline.host import Host, Settings
from wheelkiln.pipeline.new import Written, write_recipe
from wheelkiln.pipeline.new.switches import Switches


def new_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="NAME or NAME==VERSION on your package index, an sdist's path or URL, a git URL[@REF], or a "
        "folder",
    )
    add("--subdirectory", default="", metavar="DIR", help="the folder of setup.py, if not the source's top")
    add(
        "--env",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set this for setup.py",
    )
    add(
        "--arg",
        action="append",
        default=[],
        metavar="ARGUMENT",
        help="pass this to setup.py, as in --arg=--cuda_ext",
    )
    add(
        "--sm",
        type=comma_list,
        action="extend",
        default=[],
        help="the GPUs that setup.py is told of; default: the matrix's",
    )
    add_offline(parser)
    add_json(parser)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"\w+", name.strip()):
        raise argparse.ArgumentTypeError("write it as NAME=VALUE")
    return name.strip(), value


def run_new(args: argparse.Namespace) -> int:
    written = write_recipe(
        args.source,
        Host.create(Settings(offline=args.offline)),
        Switches(dict(args.env), tuple(args.arg)),
        [compat.parse_sm(text) for text in args.sm],
        args.subdirectory,
    )
    if args.json:
        print_json(
            {
                "name": written.name,
                "version": written.version,
                "recipe": str(written.recipe),
                "modules": written.modules,
                "to_fill_in": written.to_fill_in,
                "excluded": written.obstacles,
                "new_matrix": written.new_matrix and str(written.new_matrix),
            }
        )
    else:
        _print(written)
    return 0


def _print(written: Written) -> None:
    name = written.name
    modules = f", with {few(written.modules)}" if written.modules else ""
    print(f"Wrote {written.recipe} for {name} {written.version}{modules}.")
    if written.hides_bundled:
        print(f"In this folder it hides the recipe for {name} that comes with wheelkiln.")
    if written.new_matrix:
        print(f"Wrote {written.new_matrix}, as there was none. Check its Python, torch and GPUs.")
    if written.to_fill_in:
        print("\nFill these in first:")
        print("\n".join(f"  - {line}" for line in written.to_fill_in))
    for reason in written.obstacles:
        print(f"\nNot built by default: {reason}")
    print("\nNext:")
    if written.modules and not written.needs_exact:
        print(f"  wheelkiln check {name}    says whether it goes through the bridge")
    variant = " --abi exact" if written.needs_exact else ""
    print(f"  wheelkiln build {name}{variant}    builds, tests and publishes the wheel")
    if not written.is_in_matrix:
        print(f"To have it in every build, add this to matrix.toml:\n  [packages.{name}]")
        if written.needs_exact:
            print('  abi = "exact"')
