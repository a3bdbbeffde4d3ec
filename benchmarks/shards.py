"""python -m benchmarks.shards [PACKAGE] [options] [flags of `wheelkiln build`]

One cold build, which records each file's seconds. Then cold shards that have only those seconds, and a
last job. Each has its own folder and cache. Without a package, one with files of uneven cost is made up.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.builds import Figures, Machine
from wheelkiln.builders.pool import usable_cores
from wheelkiln.pipeline.host import Host
from wheelkiln.system.errors import KilnError
from wheelkiln.system.files import sha256_file, to_json, write_atomic

_MADE_UP = "uneven"
_CELL = 'python = "3.12"\ntorch = "2.11"\ncuda = "13.0"\nsm = 90\nos = "linux"\n'
_KERNELS = (48, 30, 30, 18, 12, 12, 8, 6, 4, 4, 2, 2, 1, 1, 1, 1)  # in each file
_RECIPE = f"""\
name = "{_MADE_UP}"
sources.here.pins = [{{ version = "1.0", folder = "source" }}]
modules = [{{ name = "{_MADE_UP}", files = ["module.cpp", "*.cu"] }}]
"""
_KERNEL = """\
__global__ void kernel{name}(float *data) {{
  float x = data[threadIdx.x];
#pragma unroll
  for (int i = 0; i < 24; ++i) x = sinf(x * data[i]) + {name}.0f;
  data[threadIdx.x] = x;
}}
"""


def arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--shards", type=int, default=4, metavar="N")
    parser.add_argument("--side-by-side", action="store_true", help="at once, each on its part of the cores")
    parser.add_argument("--guesses", action="store_true", help="give the shards no recorded seconds")
    parser.add_argument(
        "--matrix", type=Path, help="default: Python 3.12, torch 2.11, CUDA 13.0, sm90, Linux"
    )
    parser.add_argument(
        "--nvcc", type=Path, help="an installed nvcc; add --offline where there is no network"
    )
    parser.add_argument("--cxx", type=Path)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the figures as JSON, as they come")
    words = sys.argv[1:]
    package = words.pop(0) if words and not words[0].startswith("-") else _MADE_UP
    args, flags = parser.parse_known_args(words, argparse.Namespace(package=package))
    if args.shards < 1:
        parser.error("--shards counts from 1")
    return args, flags


def make_up(recipe: Path) -> None:
    files = {
        f"k{number:02}.cu": "".join(_KERNEL.format(name=1000 * number + each) for each in range(count))
        for number, count in enumerate(_KERNELS, 1)
    }
    files["module.cpp"] = "#include <torch/extension.h>\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}\n"
    for name, text in {**files, "LICENSE": "Made up for a benchmark.\n"}.items():
        write_atomic(recipe / "source" / name, text)
    write_atomic(recipe / "recipe.toml", _RECIPE)


def figures(args: argparse.Namespace, flags: Sequence[str], folder: Path) -> Figures:
    write_atomic(folder / "matrix.toml", f"{_CELL}[packages.{json.dumps(args.package)}]\n")
    if args.package == _MADE_UP:
        make_up(folder / "recipes" / _MADE_UP)
    paths = {"--matrix": args.matrix or folder / "matrix.toml", "--nvcc": args.nvcc, "--cxx": args.cxx}
    words = [
        args.package,
        *flags,
        *(w for f, path in paths.items() if path for w in (f, str(path.absolute()))),
    ]
    host, shared = Host.create(), ("--shared-cache", folder / "shared")
    yield "run", {"package": args.package, "flags": flags, "cores": usable_cores(), "guesses": args.guesses}

    one = Machine(folder / "one", host, words)
    whole = one.build("--shared-cache", folder / "first")
    yield "one_build", whole | {"longest_file": one.longest_file()}
    if not args.guesses:
        cache = host.cache.root.name
        shutil.copytree(folder / "first" / cache / "timings", folder / "shared" / cache / "timings")

    def shard(number: int) -> dict[str, Any]:
        jobs = ["--jobs", str(max(usable_cores() // args.shards, 1))] if args.side_by_side else []
        machine = Machine(folder / f"shard{number}", host, words)
        return machine.build(*shared, *jobs, "--shard", f"{number}/{args.shards}")

    with ThreadPoolExecutor(args.shards if args.side_by_side else 1) as threads:
        shards = list(threads.map(shard, range(1, args.shards + 1)))
    yield "shards", shards
    yield "last_job", Machine(folder / "last", host, words).build(*shared)

    seconds = [each["cpu_seconds"] for each in shards]
    yield "longest_over_even_share", round(max(seconds) / (sum(seconds) / args.shards), 3)
    yield "longest_over_share_of_one_build", round(max(seconds) / (whole["cpu_seconds"] / args.shards), 3)
    first, last = (
        {p.name: sha256_file(p) for p in (folder / m / "out").glob("*.whl")} for m in ("one", "last")
    )
    yield "wheels", last
    yield "same_bytes", bool(first) and first == last


def main() -> int:
    args, flags = arguments()
    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="shards-") as folder:
        try:
            for name, value in figures(args, flags, Path(folder)):
                found[name] = value
                print(f"{name}: {json.dumps(value)}", flush=True)
                if args.save:
                    write_atomic(args.save, to_json(found))
        except KilnError as error:
            print(f"error: {error}", file=sys.stderr)
            return error.exit_code
    if left := found["last_job"]["files_compiled"]:
        print(f"The last job compiled {left} files. Unless it is a cross build, the shards' inputs differed.")
    return 0 if found["same_bytes"] else 1


if __name__ == "__main__":
    sys.exit(main())
