"""The builder's parts that need no compiler."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from wheelkiln.builders.cmake.flags import Externals, Flags
from wheelkiln.builders.cmake.includes import PYTHON_API
from wheelkiln.builders.cmake.objects import read_depfile, read_source_dependencies
from wheelkiln.builders.cmake.project import literal, units_of
from wheelkiln.builders.cmake.units import TEMPLATE, ProjectFiles, lay_out, probes_in
from wheelkiln.builders.finish import guard_files
from wheelkiln.builders.job import first_error
from wheelkiln.builders.pool import JobPool, Ticket
from wheelkiln.config.matrix import Overrides, bundled, load_project
from wheelkiln.model.provenance import Provenance
from wheelkiln.plan.planner import make_plan
from wheelkiln.system.errors import InputError
from wheelkiln.toolchains import Toolchain

MATRIX = Path(__file__).parents[2] / "matrix.toml"


def test_the_pool_starts_the_longest_jobs_that_fit_its_cores_and_memory():
    short, long, large = Ticket(1, 1), Ticket(9, 1), Ticket(5, 3)
    for pool, started in ((JobPool(2, 64), [long, large]), (JobPool(8, 3), [long]), (JobPool(8, 0), [long])):
        pool.enqueue([short, long, large])
        assert pool._running == started
    pool.release([long, short])
    assert (pool.wait(large), pool.wait(short)) == (True, False)


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ('#include "inc/a.h"', True),
        ("#if 0\n  #  include <b.h>\n#endif", True),
        ('\ufeff#include "INC\\B.h"\r', True),
        ('/* first */ #include /* then */ \\\n "inc/b.h"', True),
        ("#include <vector>", False),
        ("// as PyTorch does", False),
        ("#include GIVEN", True),
        ("#ifdef PLUG_IN\n#include PLUG_IN\n#endif", False),
        ('#define A B\n#define B "inc/a.h"\n#include A // why', True),
        ("#define STD(name) <cuda/std/name>\n#include STD(array)", False),
        ("#define OWN(stem, end) <stem.end>\n#include OWN(b, h)", True),
        ("#define QUOTED(name) #name\n#include QUOTED(vector)", True),
        ("#define A A\n#include A", True),
    ],
)
def test_a_kernel_file_gets_python_if_any_header_may_need_it(tmp_path, line, needed):
    (tmp_path / "inc").mkdir()
    for name, text in {"k.cu": line, "inc/a.h": '#include "../inc/b.h"', "inc/b.h": "PyObject* p;"}.items():
        (tmp_path / name).write_bytes(text.encode() + b"\n")
    includes = ProjectFiles({"tree": tmp_path}).includes
    assert includes.may_use(PYTHON_API, ["tree/k.cu"], ["tree/inc"], ["GIVEN=<b.h>"]) == needed


def test_reports_in_the_forms_of_windows_are_read(tmp_path):
    """The JSON has the shape that Microsoft's page on /sourceDependencies gives."""
    source, header = r"C:\b\tree\k.cpp", r"C:\Program Files\VC\include\vector"
    report = tmp_path / "report"
    report.write_text(json.dumps({"Version": "1.0", "Data": {"Source": source, "Includes": [header]}}))
    assert read_source_dependencies(report) == [source, header]
    report.write_bytes("C:/b/k.obj : {} \\\r\n    {}\r\n".format(source, header.replace(" ", "\\ ")).encode())
    assert read_depfile(report, by_nvcc=True) == [source, header]


@pytest.mark.parametrize(
    ("text", "names", "by_macro"),
    [
        (
            "#if defined(__has_include) && __has_include( \\\n <a/b.h>)\n#endif // __has_include",
            {"a/b.h"},
            False,
        ),
        (
            '#ifdef __has_include\n#if _CCCL_HAS_INCLUDE("a.h") || __has_include_next(<b>)',
            {"a.h", "b"},
            False,
        ),
        ("#if __has_include(NAME)", set(), True),
        ("#define HAS __has_include", set(), True),
    ],
)
def test_what_a_file_looks_for(text, names, by_macro):
    assert probes_in(text.encode()) == (names, by_macro)


def keys(abi, compiler="13", **axes):
    cell = {"python": "3.12", "torch": "2.10", "cuda": "12.8", "sm": "86", "os": "linux"} | axes
    project = load_project(
        MATRIX, Overrides({axis: [value] for axis, value in cell.items()}, [abi], ["canary"])
    )
    toolchain = Toolchain("linux", "gcc", Path("gcc"), Path("g++"), "", {"gcc": compiler})
    flags = Flags(
        project.recipes["canary"], make_plan(project).builds[0], toolchain, Externals(Path("py"), None)
    )
    return {
        Path(unit.file).name: unit.key
        for unit in units_of(lay_out(flags, bundled("recipes") / "canary/source"))
    }


@pytest.mark.parametrize(
    ("abi", "change", "compiled"),
    [
        ("stable", {"python": "3.13", "torch": "2.8"}, set()),
        ("stable", {"sm": "90"}, {"scale.cu"}),
        ("stable", {"compiler": "14"}, {"scale.cu", "pybind.cpp", "bridge.cpp"}),
        ("exact", {"python": "3.13"}, {"pybind.cpp"}),
        ("exact", {"torch": "2.11"}, {"scale.cu", "pybind.cpp"}),
    ],
)
def test_a_change_compiles_what_it_reaches_and_no_more(abi, change, compiled):
    assert {name for name, _ in keys(abi, **change).items() - keys(abi).items()} == compiled


def sage_units(sms):
    cell = {"python": ["3.12"], "torch": ["2.10"], "cuda": ["12.8"], "sm": sms.split(), "os": ["linux"]}
    project = load_project(MATRIX, Overrides(cell, packages=["sageattention"]))
    toolchain = Toolchain("linux", "gcc", Path("gcc"), Path("g++"), "", {})
    flags = Flags(
        project.recipes["sageattention"], make_plan(project).builds[0], toolchain, Externals(Path(), None)
    )
    return {(module.plan.module.name, unit.key) for module in lay_out(flags, None) for unit in module.units}


@pytest.mark.parametrize(
    ("before", "added", "modules"),
    [("80", "86", set()), ("86 90", "89", {"_fused", "_prepass", "_qattn_sm89"})],
)
def test_a_new_sm_compiles_only_the_modules_that_gain_code(before, added, modules):
    changed = sage_units(f"{before} {added}") - sage_units(before)
    assert {name.removeprefix("sageattention.") for name, _ in changed} == modules


@pytest.mark.parametrize("text", ["a;b.cu", "$<CONFIG>.cu", "a[.cu"])
def test_text_that_cmake_would_misread_is_refused(text):
    with pytest.raises(InputError, match="cannot be passed through CMake"):
        literal(text)


@pytest.mark.parametrize(
    ("abi", "torch", "cuda", "refusal"),
    [
        ("exact", "2.10.0+cu126", "12.6", None),
        ("exact", "2.10.1+cu128", "12.8", "needs torch 2.10.0 with CUDA 12.8, but found torch 2.10.1+cu128"),
        ("exact", "2.10.0+cu130", "13.0", "with CUDA 13.0"),
        ("exact", "2.10.0+cpu", None, "without CUDA"),
        ("stable", "2.11.0.dev20260101", "13.0", None),
        ("stable", "2.10.0.dev20251101", "12.8", "needs torch 2.10.0 or newer"),
        ("stable", "2.9.1", "12.8", "needs torch 2.10.0 or newer"),
    ],
)
def test_the_torch_check_runs_before_anything_else_in_the_package(tmp_path, abi, torch, cuda, refusal):
    init = b'"""Kept."""\nfrom __future__ import annotations\n@staticmethod\ndef f(): ...\nprint(__doc__)'
    provenance = Provenance("demo", "1", "s", {}, "cmake", abi, torch="2.10.0", cuda="12.8")
    (tmp_path / "demo").mkdir()
    for name, content in guard_files(provenance, ["demo/__init__.py"], lambda _: init).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "torch.py").write_text(f"__version__ = {torch!r}\nclass version: cuda = {cuda!r}")
    result = subprocess.run(
        [sys.executable, "-c", "import demo"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert result.stdout.strip() == ("" if refusal else "Kept.")
    assert (refusal or "") in result.stderr


def test_the_torch_check_gets_into_a_package_with_newer_syntax_than_this_python_reads():
    head, rest = b'"""Two\nlines."""\nfrom __future__ import annotations\n', b"def f(\n  x ?= 1,\n): ...\n"
    provenance = Provenance("demo", "1", "s", {}, "cmake", "exact", torch="2.10.0", cuda="12.8")
    changed = guard_files(provenance, ["demo/__init__.py"], lambda _: head + rest)
    assert changed["demo/__init__.py"] == head + b"from . import _wheelkiln_guard\n" + rest


def test_msvcs_list_of_headers_is_no_part_of_the_first_error():
    errors = ["a.cpp(3): error C2065: 'x': undeclared identifier", "a.cpp(9): note: see 'f'"]
    headers = ["Note: including file:  C:\\include\\fatal.h"] * 9
    output = "\n".join(["a.cpp", *headers, errors[0], *headers, errors[1]])
    assert first_error(output).splitlines() == [f"  {line}" for line in errors]


def test_an_error_after_a_megabyte_of_header_notes_reaches_the_pool():
    launcher = runpy.run_path(str(TEMPLATE / "launcher.py"))
    notes = b"Note: including file:  C:\\torch\\include\\ATen\\ops\\abs.h\r\n" * 20_000
    assert launcher["messages"](notes + b"a.cpp(3): error C2065\r\n") == "a.cpp(3): error C2065\r\n"


@pytest.mark.parametrize(("torch", "cuda", "standard"), [("2.11", "13.0", "17"), ("2.13", "13.2", "20")])
@pytest.mark.slow
def test_a_dry_run_shows_the_commands_of_windows_on_any_os(wheelkiln, torch, cuda, standard):
    arguments = [
        "canary",
        "--matrix",
        MATRIX,
        "--os",
        "windows",
        "--python",
        "3.12",
        "--torch",
        torch,
        "--cuda",
        cuda,
    ]
    result = wheelkiln("build", "--dry-run", "--json", "--abi", "exact", *arguments)
    cl, nvcc, link = json.loads(result.stdout)["builds"][0]["commands"]
    assert cl[0].endswith("cl.exe")
    assert {f"/std:c++{standard}", "/MD"} <= set(cl)
    assert {f"-std=c++{standard}", "-Xcompiler=/MD"} <= set(nvcc)
    assert {"python312.lib", "torch_cuda.lib"} <= set(link)


def test_a_top_level_module_checks_torch_before_it_loads():
    made = Provenance("kit", "1.0", "own", {}, "cmake", "exact", torch="2.11.0", cuda="13.0")
    changes = guard_files(
        made, ["kit.py", "kit_native.so"], lambda name: b'"""Words."""\nimport kit_native\n'
    )
    assert changes["kit.py"] == b'"""Words."""\nimport _wheelkiln_guard_kit\nimport kit_native\n'
    assert changes["_wheelkiln_guard_kit.py"].endswith(b"check_torch('kit', '2.11.0', '13.0')\n")
