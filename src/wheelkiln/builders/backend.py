"""The backend builder: runs a project's own PEP 517 backend, inside the toolchain that we chose.

All that it needs beside its source is cached first, so the build can be offline.
"""

import contextlib
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from wheelkiln.builders.job import BuildJob, build_failure
from wheelkiln.builders.pool import JobPool
from wheelkiln.fetch import sources
from wheelkiln.model.axes import CudaVersion
from wheelkiln.system import children
from wheelkiln.system.errors import InputError, KilnError
from wheelkiln.system.files import digest_of, remove
from wheelkiln.system.terminal import Progress
from wheelkiln.toolchains.beside_torch import Site, install_beside
from wheelkiln.toolchains.environments import install_into, torch_environment
from wheelkiln.toolchains.pythons import python_to_compile_for
from wheelkiln.toolchains.windows.cuda import needs_tensor_map_overlay
from wheelkiln.toolchains.windows.msvc import for_standalone

if TYPE_CHECKING:
    from build import ProjectBuilder

# Kernel packages download a wheel from their releases unless NAME_FORCE_BUILD is set.
_SHORTCUTS = {
    rb"\b[A-Z][A-Z0-9_]*_FORCE_BUILD\b": "TRUE",
    rb"\b[A-Z][A-Z0-9_]*_SKIP_CUDA_BUILD\b": "FALSE",
    rb"\b[A-Z][A-Z0-9_]*_USE_PRECOMPILED\b": "0",
}
_ZIP_EPOCH = "315532800"

_SCCACHE_VERSION = "0.16.0"
_SCCACHE_BROKEN_FROM = CudaVersion(13, 3)  # up to 0.17 it cannot follow this nvcc's steps
_START_SECONDS = 20

_KILLED = re.compile(r"\bKilled\b|due to signal 9|out of memory|C1060")
_NINJA_STATUS = re.compile(r"\s*\[(\d+)/([1-9]\d*)\] ")
_UNSEEN_STEPS = 10  # stand for packing, and for runs of ninja that have not begun


def build(job: BuildJob, out: Path, pool: JobPool) -> Path:
    with pool.alone(job.recipe.backend.gigabytes_per_job) as jobs, _frontend_in_a_copy(job, jobs) as frontend:
        frontend.equip()
        with (
            sccache_running(job, frontend.env) as launchers,
            job.cache.reporter.step(f"Build {job.build.id} with its own backend") as progress,
        ):
            frontend.env.update(launchers)
            return frontend.build_wheel(out, progress)


def fetch(job: BuildJob) -> None:
    with _frontend_in_a_copy(job, jobs=1) as frontend:
        frontend.equip()
    provide_sccache(job)


def declared_requirements(job: BuildJob) -> list[str]:
    """Empty if the backend can say only by building the wheel."""
    with _frontend_in_a_copy(job, jobs=1) as frontend, job.cache.scratch() as scratch:
        frontend.equip()
        info = frontend.prepare_metadata(scratch)
        return (importlib.metadata.PathDistribution(Path(info)).requires or []) if info else []


@contextlib.contextmanager
def _frontend_in_a_copy(job: BuildJob, jobs: int) -> Iterator["_Frontend"]:
    """Backends write into their tree, so each gets a copy: always at one path, as sccache keys on paths."""
    key = digest_of([job.build.package, job.build.version, job.build.source])[:8]
    tree = (job.toolchain.build_root or job.cache.root / "tmp") / f"own-{key}"
    with job.cache.lock("backend", key):
        remove(tree)
        try:
            shutil.copytree(job.tree, tree)
            yield _Frontend(job, tree, jobs)
        finally:
            with contextlib.suppress(OSError):
                remove(tree)


class _Frontend:
    """Calls the backend's hooks in `tree`."""

    def __init__(self, job: BuildJob, tree: Path, jobs: int) -> None:
        from pyproject_hooks import BuildBackendWarning

        # The hooks repeat a backend's warnings in this process, and they are its authors' business.
        warnings.simplefilter("ignore", BuildBackendWarning)
        self._job, self._tree = job, tree
        self._python = build_python(job)
        self._on_line: Callable[[str], None] | None = None
        self._jobs = jobs
        self._output = ""
        self.env: dict[str, str] = {}
        self._project = project_in(tree, job, python_executable=str(self._python), runner=self._run)

    def equip(self) -> None:
        """Provide the inputs and the build requirements, those that the backend names when asked too."""
        job = self._job
        inputs = pinned_archives(job)
        borrow(job, self._tree)
        declared = self._project.build_system_requires

        def equip_with(requirements: set[str]) -> None:
            tools = build_tools(build_requirements(job, requirements), self._python, job)
            self.env = children.backend_env(
                {**job.toolchain.env, **variables(job, self._tree, self._jobs), **inputs}
            )
            path = os.pathsep.join(
                map(str, (tools / "bin", tools / "Scripts", self.env.get("PATH", os.defpath)))
            )
            self.env.update(PATH=path, PYTHONPATH=str(tools), PIP_NO_INDEX="1")

        equip_with(declared)
        with self._explained():
            asked = self._project.get_requires_for_build("wheel", job.recipe.backend.config_settings)
        equip_with(declared | asked)

    def prepare_metadata(self, out: Path) -> str | None:
        with self._explained():
            return self._project.prepare("wheel", out, self._job.recipe.backend.config_settings)

    def build_wheel(self, out: Path, progress: Progress) -> Path:
        self._on_line = NinjaProgress(progress).read
        while True:
            try:
                with self._explained():
                    return Path(self._project.build("wheel", out, self._job.recipe.backend.config_settings))
            except KilnError:
                if self._jobs == 1 or not _KILLED.search(self._output):
                    raise
            self._jobs //= 2
            self._job.cache.reporter.warn(
                f"the compiler ran out of memory. Going on with {self._jobs} at a time."
            )
            self.env.update(job_limits(self._jobs))

    def _run(
        self, cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        env = {**self.env, **(extra_environ or {})}
        result = children.run(
            cmd, cwd=Path(cwd or os.curdir), env=env, log=self._job.log, on_line=self._on_line
        )
        self._output = result.output
        if result.returncode:
            raise subprocess.CalledProcessError(result.returncode, cmd)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        from build import BuildBackendException

        try:
            yield
        except BuildBackendException as error:
            what = f"{self._job.build.id}: the project's own build failed"
            raise build_failure(what, self._output or str(error), self._job.log) from None


class NinjaProgress:
    """A backend may run ninja any number of times, so each step takes its share of what is left."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._fraction = progress, 0.0

    def read(self, line: str) -> None:
        if status := _NINJA_STATUS.match(line):
            left = max(int(status[2]) - int(status[1]), 0) + _UNSEEN_STEPS
            self._fraction += (1 - self._fraction) / (1 + left)
            self._progress(self._fraction, f"step {status[1]} of {status[2]}")


def project_in(tree: Path, job: BuildJob, **how: Any) -> "ProjectBuilder":
    from build import BuildException, ProjectBuilder

    try:
        return ProjectBuilder(tree / job.pin.project, **how)
    except BuildException as error:
        raise InputError(
            f"{job.build.id}: the source has no usable project in {job.pin.project!r}: {error}",
            "Set the pin's `project` to the folder of its setup.py or pyproject.toml.",
        ) from None


def build_python(job: BuildJob) -> Path:
    """The build's Python, with the build's torch in it if it has one."""
    build = job.build
    if build.torch:
        return torch_environment(build.python, build.torch, build.cuda, job.downloader).executable
    return python_to_compile_for(build.python, job.downloader).executable


def build_requirements(job: BuildJob, own: Iterable[str]) -> list[str]:
    """The project's `own` and the recipe's. torch is left out: the cell decides which it is."""
    requirements = {*own, *job.recipe.backend.requires, *job.pin.requires}
    if job.build.torch:
        requirements.add("ninja")  # without it torch compiles one file at a time
    try:
        return sorted(text for text in requirements if canonicalize_name(Requirement(text).name) != "torch")
    except InvalidRequirement as error:
        raise InputError(
            f"{job.build.id}: a build requirement cannot be read: {error}", 'Write it like "name>=1.0".'
        ) from None


def build_tools(requirements: list[str], python: Path, job: BuildJob) -> Path:
    """A folder with these packages, for PYTHONPATH. One that needs torch gets the build's."""
    build, downloader = job.build, job.downloader

    def install(folder: Path) -> None:
        if not build.torch:
            install_into(folder, requirements, python, downloader, deps=True)
            return
        site = Site(torch_environment(build.python, build.torch, build.cuda, downloader).torch_dir.parent)
        install_beside(site, folder, requirements, python, downloader, use_present=False)

    key = digest_of([requirements, python, *([build.torch] if build.torch else [])])[:16]
    return job.cache.entry("build-tools", key, install)


def pinned_archives(job: BuildJob) -> dict[str, str]:
    """Each input's variable, set to the folder that it is unpacked in."""
    inputs = job.recipe.inputs_of(job.build.source, job.pin)
    sources.require_hashes(job.pin, inputs, job.downloader, job.recipe.name)
    return {
        name: sources.fetch_archive(each.url, str(each.sha256), job.downloader).as_posix()
        for name, each in inputs.items()
    }


def borrow(job: BuildJob, tree: Path) -> None:
    """Copy into `tree` those of the recipe's borrowed folders that the makers' wheel has."""
    from wheelkiln.fetch.archives import unpack

    borrowed, build = job.recipe.backend.borrow, job.build
    if not borrowed:
        return
    source = job.recipe.sources.get(borrowed.source)
    pins = [p for p in (source.pins if source else ()) if p.version == job.pin.version and build.os in p.os]
    if not pins or not pins[0].wheels:
        raise InputError(
            f"{build.id} borrows files from the makers' wheel, and none is pinned for {job.pin.version}.",
            f"Add that version's wheels to [sources.{borrowed.source}].",
        )
    wheel = sources.fetch_wheel(pins[0], build.python, build.os, job.downloader)
    prefixes = tuple(f"{folder}/" for folder in borrowed.paths)
    with job.cache.scratch() as scratch:
        unpack(wheel, scratch, keep=lambda name: name.startswith(prefixes))
        found = {inner: target for inner, target in borrowed.paths.items() if (scratch / inner).is_dir()}
        if not found:
            raise InputError(f"{wheel.name} has none of the folders to borrow.", "Correct [backend.borrow].")
        for inner, target in found.items():
            shutil.copytree(scratch / inner, tree / target, dirs_exist_ok=True)


def variables(job: BuildJob, tree: Path, jobs: int) -> dict[str, str]:
    """What steers a backend that we do not control, on top of the toolchain's own."""
    return {
        "PYTHONUTF8": "1",
        "SOURCE_DATE_EPOCH": _ZIP_EPOCH,
        "GIT_CEILING_DIRECTORIES": str(tree.parent),  # or a repository around the cache names the version
        "TORCH_NO_COMPILER_WRAPPER": "1",
        **job_limits(jobs),
        **_host_compiler(job, tree),
        **_cuda(job),
        **_shortcuts_off(tree / job.pin.project / "setup.py"),
        **_from_recipe(job, tree),
    }


def job_limits(jobs: int) -> dict[str, str]:
    multipliers = {"EXT_PARALLEL": "1", "NVCC_THREADS": "1"}
    return {"MAX_JOBS": str(jobs), "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs), **multipliers}


def _host_compiler(job: BuildJob, tree: Path) -> dict[str, str]:
    toolchain = job.toolchain
    flags = [*toolchain.cxx_flags, *(toolchain.torch_cxx_flags if job.build.torch else ())]
    includes = [str(folder) for folder in toolchain.cuda_include_dirs]
    if toolchain.family == "msvc":
        if job.recipe.standalone:
            flags = for_standalone(flags)
        elif includes and toolchain.cuda and needs_tensor_map_overlay(toolchain.cuda.major):
            flags.append(f"/I{includes[0]}")  # INCLUDE is searched after the toolkit, which torch names
        return {
            "CC": "cl",  # or CMake takes any gcc or clang that is on PATH
            "CXX": "cl",
            "DISTUTILS_USE_SDK": "1",  # or setuptools picks a toolset of its own
            "CL": subprocess.list2cmdline(flags),  # cl.exe reads this itself, behind nvcc too
            "INCLUDE": ";".join([*includes, toolchain.env.get("INCLUDE", "")]),
        }
    compiling = shlex.join([*flags, f"-ffile-prefix-map={tree}=."])
    return {
        "CC": _command(toolchain.cc),
        "CXX": _command(toolchain.cxx),
        # Python's own link command names the folders of the machine that built that Python.
        "LDSHARED": f"{_command(toolchain.cc)} -shared",
        "LDCXXSHARED": f"{_command(toolchain.cxx)} -shared",
        "CFLAGS": compiling,
        "CXXFLAGS": compiling,
        # GCC looks here for zlib; CMake does not.
        "CMAKE_LIBRARY_PATH": str(toolchain.cxx.parents[1] / "lib"),
        "LDFLAGS": shlex.join([*toolchain.link_flags, "-s"]),
        **({"CPATH": os.pathsep.join(includes)} if includes else {}),
    }


def _command(program: Path) -> str:
    """By name, where PATH leads to it: backends disagree on how a space in CC is quoted."""
    return program.name if re.search(r"[\s'\"]", str(program)) else program.as_posix()


def _cuda(job: BuildJob) -> dict[str, str]:
    toolchain = job.toolchain
    if not toolchain.nvcc or not toolchain.cuda_home:
        return {}
    return {
        "CUDA_HOME": str(toolchain.cuda_home),
        "CUDA_PATH": str(toolchain.cuda_home),
        "CUDACXX": str(toolchain.nvcc),
        **({"CUDAHOSTCXX": str(toolchain.ccbin)} if toolchain.ccbin else {}),
        "NVCC_PREPEND_FLAGS": " ".join(toolchain.nvcc_flags),
        "TORCH_CUDA_ARCH_LIST": _dotted(job.build.sms),
        "CUDAARCHS": ";".join(f"{sm}-real" for sm in job.build.sms),
    }


def _dotted(sms: Sequence[int]) -> str:
    return ";".join(f"{sm // 10}.{sm % 10}" for sm in sms)


def _shortcuts_off(setup: Path) -> dict[str, str]:
    code = setup.read_bytes() if setup.is_file() else b""
    return {name.decode(): off for pattern, off in _SHORTCUTS.items() for name in re.findall(pattern, code)}


def _from_recipe(job: BuildJob, tree: Path) -> dict[str, str]:
    known = {
        "tree": tree.as_posix(),
        "distribution": job.pin.distribution or job.recipe.name,
        "abi3": str(int(job.build.abi3)),
        "sms": ";".join(map(str, job.build.sms)),
    }
    return {
        name: re.sub(r"\{(\w+)\}", lambda match: known.get(match[1], match[0]), value)
        for name, value in (job.recipe.backend.env | job.pin.env).items()
    }


def provide_sccache(job: BuildJob) -> Path | None:
    """None where it is untried (Windows) or cannot be had: a build without it is only slower."""
    if job.toolchain.os != "linux":
        return None
    try:
        folder = job.cache.entry(
            "build-tools",
            f"sccache-{_SCCACHE_VERSION}",
            lambda target: install_into(
                target, [f"sccache=={_SCCACHE_VERSION}"], Path(sys.executable), job.downloader
            ),
        )
    except KilnError as error:
        job.cache.reporter.warn(f"building without sccache: {error.message}")
        return None
    return folder / "bin" / "sccache"


@contextlib.contextmanager
def sccache_running(job: BuildJob, env: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """The variables that send compiles to a server of our own.

    Compilers are the server's children, so it is ours too and not a daemon: ending it ends them.
    """
    program = provide_sccache(job)
    if not program:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="wk") as folder:  # a socket's path must be short
        socket = Path(folder, "s")
        address = {"SCCACHE_SERVER_UDS": str(socket), "SCCACHE_DIR": str(job.cache.root / "sccache")}
        own = {"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1", "SCCACHE_IDLE_TIMEOUT": "3600"}
        quiet = subprocess.DEVNULL
        with subprocess.Popen([program], env={**env, **address, **own}, stdout=quiet, stderr=quiet) as server:
            try:
                started = _wait_for(socket, server)
                yield address | _launchers(program, job) if started else {}
                if started:
                    children.run([program, "--show-stats"], env={**env, **address}, log=job.log)
            finally:
                children.kill_tree(server.pid)


def _wait_for(socket: Path, server: "subprocess.Popen[bytes]") -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while not socket.exists() and server.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
    return socket.exists()


def _launchers(program: Path, job: BuildJob) -> dict[str, str]:
    launchers = {f"CMAKE_{language}_COMPILER_LAUNCHER": str(program) for language in ("C", "CXX")}
    nvcc, cuda = job.toolchain.nvcc, job.toolchain.cuda
    if nvcc and cuda and cuda < _SCCACHE_BROKEN_FROM:
        launchers["CMAKE_CUDA_COMPILER_LAUNCHER"] = str(program)
        launchers["PYTORCH_NVCC"] = children.quoted([program, nvcc])
        launchers["TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES"] = "1"  # sccache refuses that flag
    return launchers
