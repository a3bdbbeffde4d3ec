"""nox -s bench -- [BENCHMARK] [PACKAGE] [options], attention WHEEL [NAME=WHEEL]..., or flash WHEEL"""

import argparse
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import builds
from wheelkiln.builders.pool import usable_cores
from wheelkiln.config.matrix import Overrides, load_project
from wheelkiln.model.axes import CudaVersion, PythonVersion, TorchVersion
from wheelkiln.pipeline.host import Host, Settings
from wheelkiln.system.errors import KilnError
from wheelkiln.system.files import to_json, write_atomic
from wheelkiln.toolchains.environments import torch_environment

MATRIX = Path(__file__).parents[1] / "matrix.toml"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nox -s bench --")
    parser.add_argument(
        "benchmark", nargs="?", default="stable", choices=("stable", "exact", "latency", "plot")
    )
    parser.add_argument("package", nargs="?", default="causal-conv1d")
    parser.add_argument("--cuda", default="12.8", help="the toolkit, and torch's CUDA")
    parser.add_argument("--torch", default="2.10")
    parser.add_argument("--sm", default="80,86,89,90,120")
    parser.add_argument("--source")
    parser.add_argument("--nvcc", type=Path, help="an installed nvcc, for a machine without a network")
    parser.add_argument(
        "--baseline",
        choices=("after", "beneath", "none"),
        default="after",
        help="beneath: at the same time as ours, at the lowest priority",
    )
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the figures as JSON, as they come")
    return parser.parse_args()


def figures(args: argparse.Namespace, folder: Path) -> builds.Figures:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    yield "machine", {"cpu": cpu[1] if cpu else "", "cores": usable_cores()}
    if args.benchmark == "latency":
        yield from builds.latency(MATRIX, folder)
        return
    cell = {
        "python": ["3.12"],
        "torch": [args.torch],
        "cuda": [args.cuda],
        "sm": args.sm.split(","),
        "os": ["linux"],
    }
    yield "cell", {"package": args.package, **cell}
    (folder / "matrix.toml").write_text(
        "".join(f"{axis} = {json.dumps(values)}\n" for axis, values in cell.items())
        + f"[packages.{args.package}]\nsources = {json.dumps(allowed_sources(args))}\n"
    )
    project = load_project(folder / "matrix.toml")
    words = ["--matrix", str(project.path), *(["--nvcc", str(args.nvcc)] if args.nvcc else [])]
    host = Host.create(Settings(nvcc=args.nvcc))
    if args.benchmark == "exact":
        yield from builds.exact(project, host, words, folder)
    else:
        yield from builds.stable(project, host, words, folder, args.baseline)


def allowed_sources(args: argparse.Namespace) -> tuple[str, ...]:
    chosen = Overrides(packages=[args.package], sources=[args.source] if args.source else [])
    return load_project(MATRIX, chosen).matrix.packages[args.package].sources


def on_the_gpu(script: str, *wheels: str) -> int:
    """On this machine's GPU, with this Python's torch, or else with the one that wheelkiln tests with."""
    python = Path(sys.executable)
    if not importlib.util.find_spec("torch"):
        setting = PythonVersion.parse("3.12"), TorchVersion.parse("2.11.0"), CudaVersion.parse("13.0")
        python = torch_environment(*setting, Host.create().downloader).executable
    return subprocess.call([python, Path(__file__).with_name(f"{script}.py"), *wheels])


def main() -> None:
    if sys.argv[1:2] in (["attention"], ["flash"]):
        sys.exit(on_the_gpu(*sys.argv[1:]))
    args = arguments()
    if args.benchmark == "plot":
        from benchmarks.plot import draw

        draw()
        return
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, value in figures(args, Path(folder)):
            print(f"{name}: {json.dumps(value)}", flush=True)
            results[name] = value
            if args.save:
                write_atomic(args.save, to_json(results))
    if "baseline" in results:
        for key, theirs in results["baseline"].items():
            print(f"baseline / wheelkiln, {key}: {theirs / results['cold'][key]:.1f}")


try:
    main()
except KilnError as error:
    sys.exit(f"error: {error}")
