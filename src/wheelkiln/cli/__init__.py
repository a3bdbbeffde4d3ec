"""The entry point of both `wheelkiln` and wheelkiln.pyz. This package only reads arguments and prints."""

from __future__ import annotations

import argparse
import errno
import gc
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from wheelkiln import __version__
from wheelkiln.system import secrets, terminal
from wheelkiln.system.errors import KilnError

# Module -> command -> summary. The module has NAME_arguments(parser) and run_NAME(args) for each.
# Only the module of the command that was asked for is imported.
COMMANDS = {
    "init": {"init": "write a matrix and a noxfile, from this machine or from teammates' profiles"},
    "new": {"new": "write a recipe for an sdist, a git repository or a folder, by running its setup.py"},
    "check": {"check": "say whether a package goes through the bridge, without building it"},
    "plan": {"plan": "show cells, builds and exclusions, without the network"},
    "build": {"build": "build, check and publish the matrix's wheels"},
    "checking": {
        "launches": "compare a cross-built wheel's kernel launches with Linux's, without a GPU",
        "audit": "check any wheel without running it",
        "verify": "run a wheel's import and kernel tests, and write its evidence",
        "recheck": "test the published stable wheels on a torch that they have not met",
    },
    "publishing": {
        "publish": "put verified wheels into the index",
        "yank": "withdraw a wheel from the index",
        "retire": "delete old wheels from the index",
        "clear": "take back a failure for which the wheel was not to blame",
        "serve": "serve the index over HTTP",
    },
    "ci": {"ci": "run one job of the pipeline that `init --ci` writes"},
    "cache": {"fetch": "fill the cache for offline builds", "cache": "show or prune the cache"},
    "teammate": {
        "doctor": "say what is wrong with an environment, and the fix",
        "fits": "say whether a wheel suits an environment",
        "explain": "find the cause of an error in a log",
        "install": "install the matching wheels from an index, with undo",
        "prove": "test an index's wheels on this machine, and send back the evidence that they lack",
        "watch": "run a program and report which attention kernels it really ran",
    },
}


def _import_command(name: str) -> ModuleType:
    """Searching the imported modules for garbage, now and at exit, would be a fifth of a short command."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="wheelkiln",
        description="Build, prove, publish and install CUDA wheels for torch.",
        epilog="Exit status: 0 fine, 1 a build or check failed, 2 bad input.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"wheelkiln {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for group, summaries in COMMANDS.items():
        if importlib.util.find_spec(f"{__name__}.{group}") is None:  # the .pyz holds the teammate's only
            continue
        for name, summary in summaries.items():
            command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
            if argv and argv[0] == name:
                module = _import_command(f"{__name__}.{group}")
                getattr(module, f"{name}_arguments")(command)
                command.set_defaults(run=getattr(module, f"run_{name}"))
    return parser


def _fail(text: str, code: int) -> int:
    print(f"error: {text}", file=sys.stderr)
    return code


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a legacy code page must not turn a report into a crash
            stream.reconfigure(errors="backslashreplace")
    secrets.learn_surroundings(argv, os.environ)
    with terminal.guarded():
        return _run(argv)


def _run(argv: Sequence[str]) -> int:
    try:
        args = _parser(argv).parse_args(argv)
        return int(args.run(args))
    except KilnError as error:
        return _fail(str(error), error.exit_code)
    except KeyboardInterrupt:
        return _fail("interrupted. Finished work is kept.", 130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        full = error.errno == errno.ENOSPC
        fix = "Free some space and run it again." if full else "Check the path and its permissions."
        return _fail(f"{error.filename or 'the system'}: {error.strerror or error}.\n{fix}", 1)
