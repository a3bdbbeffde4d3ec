"""Writes the scikit-build-core project that makes a wheel, and shows the commands that it would run."""

import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

import tomli_w

from wheelkiln.builders.cmake.flags import Externals, Flags
from wheelkiln.builders.cmake.units import (
    TEMPLATE,
    LinkedModule,
    Unit,
    lay_out,
    prelude_path,
    project_folders,
)
from wheelkiln.config.recipe import Recipe
from wheelkiln.model import compat
from wheelkiln.model.cells import Build
from wheelkiln.plan import libraries
from wheelkiln.system.errors import InputError
from wheelkiln.system.files import write_atomic
from wheelkiln.system.secrets import without_credentials
from wheelkiln.toolchains import Toolchain

_HOLDS_A_PATH = re.compile(r"^(-I|-isystem|-B|-L|--sysroot)|[=,]([A-Za-z]:)?[/\\][^/\\]+[/\\]")


def units_of(modules: Iterable[LinkedModule]) -> list[Unit]:
    return list({unit.key: unit for module in modules for unit in module.units}.values())


def write_project(
    folder: Path,
    tree: Path,
    flags: Flags,
    modules: Sequence[LinkedModule],
    cached: Collection[str] = (),
    link: bool = True,
) -> None:
    """`cached` holds the keys of the units whose objects the caller puts into build/objects."""
    for package in flags.recipe.compile.packages:
        if not (tree / package).is_dir():
            raise InputError(
                f"{flags.recipe.path}: compile.packages: {package} is not a folder of the source.",
                "Correct it, or the source's `layout`.",
            )
    for file in flags.recipe.compile.python_files:
        if not (tree / file).is_file():
            raise InputError(
                f"{flags.recipe.path}: compile.python-files: {file} is not in the source.",
                "Correct it, or the source's `layout`.",
            )
    _require_libraries(flags, modules)
    units = [unit for unit in units_of(modules) if unit.key not in cached]
    write_sources(folder, tree, units)
    write_atomic(
        folder / "CMakeLists.txt",
        _cmake_lists(units, modules if link else (), flags.recipe.compile.python_files),
    )
    write_atomic(folder / "pyproject.toml", _pyproject(flags))


def _require_libraries(flags: Flags, modules: Sequence[LinkedModule]) -> None:
    """Before the compile, where the toolkit is laid out as NVIDIA does it. A distribution's may not be."""

    def has(name: str) -> bool:
        return any((folder / f"lib{name}.so").exists() for folder in flags.stub_folders())

    for module in modules if has("cublas") else ():
        for name in libraries.of_toolkit(libraries.named_for(flags.recipe, module.plan.module)):
            if not (has(name) or any(Path(at, f"lib{name}.so").exists() for at in flags.externals.cuda_libs)):
                raise InputError(
                    f"{flags.recipe.path}: libraries: the CUDA toolkit has no {name}.",
                    "The pinned toolkits have cublas, cublasLt, cusparse and cusolver. "
                    "For another, install a toolkit that has it and pass --nvcc.",
                )


def write_sources(folder: Path, tree: Path, units: Iterable[Unit]) -> None:
    for name, origin in project_folders(tree).items():
        shutil.copytree(origin, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".gitignore"))
    for name in ("wheelkiln.cmake", "exports.map", "library.map", "launcher.py"):
        shutil.copyfile(TEMPLATE / name, folder / name)
    for unit in units:
        if unit.prelude:
            write_atomic(folder / str(prelude_path(unit.prelude)), unit.prelude)


def literal(text: str) -> str:
    """One CMake argument in which nothing is expanded."""
    if re.search(r"[;\n]|\$<", text) or text.count("[") != text.count("]"):
        raise InputError(
            f"{text!r} cannot be passed through CMake, which gives `;`, `$<` and a lone bracket a meaning.",
            "Rename the file or folder. In a recipe, `defines` takes any text.",
        )
    fence = "=" * (max(map(len, re.findall("=+", text)), default=0) + 1)
    return f"[{fence}[{text}]{fence}]"


def _call(function: str, *arguments: str) -> str:
    return f"{function}(\n" + "".join(f"  {argument}\n" for argument in arguments) + ")"


def _options(flags: Sequence[str]) -> list[str]:
    """CMake drops a repeated option, even the second `-Xptxas` of two, unless they come as one line."""
    if len(set(flags)) == len(flags):
        return list(map(literal, flags))
    for flag in flags:
        literal(flag)
    return [literal("SHELL:" + " ".join(re.sub(r"""([\s\\"'])""", r"\\\1", flag) for flag in flags))]


def _cmake_lists(
    units: Sequence[Unit], modules: Sequence[LinkedModule], python_files: Sequence[str] = ()
) -> str:
    lines = [
        "cmake_minimum_required(VERSION 3.26...4.0)",
        f"project(wheel LANGUAGES CXX{' CUDA' if any(unit.is_cuda for unit in units) else ''})",
        "include(wheelkiln.cmake)",
        *(
            _call("wheelkiln_object", unit.target, literal(unit.file), *_options(unit.flags))
            for unit in units
        ),
        *(_call("install", "FILES", literal(f"tree/{file}"), "DESTINATION .") for file in python_files),
    ]
    for number, module in enumerate(modules):
        objects = ["OBJECTS", *(unit.target for unit in module.units)]
        link = ["LINK", *map(literal, module.link)]
        lines.append(_call("wheelkiln_module", f"m{number}", literal(module.file), *objects, *link))
    return "\n".join(lines) + "\n"


def _pyproject(flags: Flags) -> str:
    recipe, build = flags.recipe, flags.build
    project = {
        "name": recipe.name,
        "version": build.version,
        "description": without_credentials(" ".join(recipe.summary.split())),
        "license": recipe.license,
        "dependencies": [without_credentials(text) for text in recipe.requires],
        "urls": {"Homepage": without_credentials(recipe.homepage)} if recipe.homepage else {},
    }
    settings = {
        "build-dir": "build",
        "cmake": {"args": ["-GNinja"]},
        "install": {"strip": False},
        "wheel": {
            "packages": [f"tree/{package}" for package in recipe.compile.packages],
            "py-api": build.python.tag if build.abi3 else "",
        },
    }
    backend = {"requires": ["scikit-build-core>=1.2,<2"], "build-backend": "scikit_build_core.build"}
    stated = {key: value for key, value in project.items() if value != ""}
    return tomli_w.dumps({"build-system": backend, "project": stated, "tool": {"scikit-build": settings}})


def _placeholders(build: Build, toolchain: Toolchain) -> Externals:
    torch = PurePosixPath("TORCH") if build.torch else None
    old_abi = compat.release_of_torch(build.torch).old_cxx_abi if build.torch else ()
    home = toolchain.cuda_home if build.os == "windows" else None
    return Externals(
        python_include=PurePosixPath("PYTHON/include"),
        python_libs=PurePosixPath("PYTHON/libs"),
        cuda_include=toolchain.cuda_include_dirs if home else (PurePosixPath("CUDA/include"),),
        cuda_libs=(home / "lib/x64" if home else PurePosixPath("CUDA/lib"),),
        torch_include=(torch / "include", torch / "include/torch/csrc/api/include") if torch else (),
        torch_libs=torch / "lib" if torch else None,
        cxx11_abi=build.cuda not in old_abi,
    )


def flags_by_file(recipe: Recipe, build: Build, toolchain: Toolchain, tree: Path) -> dict[str, list[str]]:
    """For provenance, so without the flags that name this machine's folders."""
    units = units_of(lay_out(Flags(recipe, build, toolchain, _placeholders(build, toolchain)), tree))
    return {
        unit.file.removeprefix("tree/"): [
            *(flag for flag in unit.flags if not _HOLDS_A_PATH.search(flag)),
            *(unit.prelude or "").splitlines(),
        ]
        for unit in units
    }


def commands(recipe: Recipe, build: Build, toolchain: Toolchain) -> list[list[str]]:
    """What ninja runs, less its options for tracking headers. PYTHON, CUDA and TORCH stand for folders."""
    modules = lay_out(Flags(recipe, build, toolchain, _placeholders(build, toolchain)), None)
    suffix = ".obj" if build.os == "windows" else ".o"
    lines = [_compile(unit, toolchain, unit.target + suffix) for unit in units_of(modules)]
    for module in modules:
        objects = [unit.target + suffix for unit in module.units]
        if toolchain.family == "msvc":
            lines.append(["link.exe", "/nologo", "/DLL", *objects, f"/OUT:{module.file}", *module.link])
        else:
            lines.append([str(toolchain.cxx), "-shared", "-o", module.file, *objects, *module.link])
    return lines


def _compile(unit: Unit, toolchain: Toolchain, output: str) -> list[str]:
    source = f"../{unit.file}"
    if unit.is_cuda and toolchain.family == "clang":  # in several steps, with checks between them
        own = [
            *toolchain.cxx_flags,
            *(flag for flag in unit.flags if flag.startswith(("-std", "-D", "-U", "-I"))),
        ]
        return [str(toolchain.cxx), *own, "-x", "cuda", "--cuda-host-only", "-c", source, "-o", output]
    if toolchain.family == "msvc" and not unit.is_cuda:
        return [str(toolchain.cxx), "/nologo", *unit.flags, f"/Fo{output}", "-c", source]
    return [*compiler_of(unit, toolchain), *unit.flags, "-c", source, "-o", output]


def compiler_of(unit: Unit, toolchain: Toolchain) -> list[str]:
    if not unit.is_cuda:
        return [str(toolchain.cxx)]
    return [str(toolchain.nvcc), *([f"-ccbin={toolchain.ccbin}"] if toolchain.ccbin else [])]
