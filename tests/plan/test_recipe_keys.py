"""What options, flags and libraries do to a plan and its commands."""

from pathlib import Path

import pytest

from wheelkiln.builders.cmake.flags import Externals, Flags
from wheelkiln.builders.cmake.project import units_of, write_project
from wheelkiln.builders.cmake.units import lay_out
from wheelkiln.cli.plan import commands_of, cross_commands_of
from wheelkiln.config.matrix import Overrides, load_project
from wheelkiln.model.axes import THIS_PLATFORM
from wheelkiln.plan.planner import make_plan
from wheelkiln.plan.recipes import plan_modules
from wheelkiln.system.errors import InputError
from wheelkiln.toolchains import Toolchain

MATRIX = 'python = "3.12"\ntorch = "2.11"\ncuda = "13.0"\nsm = [86, 90]\nos = "{os}"\n[packages.kit]\n'
RECIPE = """\
name = "kit"
sources.local.pins = [{ version = "1.0", folder = "source" }]
options.small.summary = "Forward only"

[[modules]]
name = "kit._a"
files = ["a.cpp", "common.cpp", "kernels/*.cu"]

[[modules]]
name = "kit._b"
options = ["full"]
files = ["a.cpp", "common.cpp", "kernels/*.cu"]
"""


@pytest.fixture
def project(tmp_path):
    def project(more="", settings="", os="linux", flag=""):
        (tmp_path / "recipes/kit").mkdir(parents=True, exist_ok=True)
        (tmp_path / "recipes/kit/recipe.toml").write_text(RECIPE + more)
        (tmp_path / "matrix.toml").write_text(MATRIX.format(os=os) + settings)
        return load_project(tmp_path / "matrix.toml", Overrides(option=flag))

    return project


@pytest.mark.parametrize(
    ("settings", "flag", "name", "subchannel", "modules"),
    [
        ("", "", "kit-stable-cu130-linux", "", 2),
        ('option = "small"', "full", "kit-stable-cu130-linux", "", 2),
        ('option = "Small"', "", "kit-small-stable-cu130-linux", "option-small", 1),
        ("split = true", "small", "kit-small-stable-cu130-sm86-linux", "option-small-sm86", 1),
    ],
)
def test_an_option_is_a_build_of_its_own(project, settings, flag, name, subchannel, modules):
    chosen = project(settings=settings, flag=flag)
    build = make_plan(chosen).builds[0]
    assert (build.id, build.subchannel) == (name, subchannel)
    assert len(plan_modules(chosen.recipes["kit"], build)) == modules


def test_an_exclusion_can_be_for_one_option(project):
    rule = '[[excludes]]\noptions = ["full"]\nsms = [86]\nreason = "too slow"\n'
    assert [make_plan(project(rule, flag=flag)).builds[0].sms for flag in ("", "small")] == [(90,), (86, 90)]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (
            {"settings": 'option = "smal"'},
            "packages.kit.option: there is no option 'smal'.*Did you mean small",
        ),
        ({"flag": "smal"}, "--option: no chosen package has an option 'smal'.*Did you mean small"),
        ({"more": '[[excludes]]\noptions = ["ful"]\nreason = "x"'}, "no option 'ful'. Did you mean full"),
        ({"more": '[options.sm90]\nsummary = "x"'}, "already means something in a wheel's version"),
        ({"more": '[options.full]\nsummary = "x"'}, "already means something in a wheel's version"),
        ({"more": '[[modules]]\nname = "c"\nfiles = ["csrc/*"]'}, "End a glob in an extension"),
        ({"more": 'cxx-flags = ["-DA=$(id)"]'}, "is not one plain word"),
        ({"more": 'cxx-flags = ["-march=native"]'}, "would crash on other processors"),
        ({"more": 'libraries = ["-lm"]'}, "with no folder and no -l"),
        ({"more": 'libraries = ["boost"]'}, "nor the driver supplies boost"),
        ({"more": '[compile]\npython-files = ["a/x.py", "b/x.py"]'}, "are the same name"),
        ({"more": '[compile]\npython-files = ["kit/__init__.py"]'}, "A folder belongs in `packages`"),
        ({"more": '[checks]\nfrom-source = { "t.py" = "u.py" }'}, "Add `kernel-test`"),
    ],
)
def test_a_mistake_is_named_before_anything_is_fetched(project, mistake, words):
    with pytest.raises(InputError, match=f"(?s){words}"):
        make_plan(project(**mistake))


def test_a_library_of_the_toolkit_needs_an_exact_wheel(project):
    chosen = project('libraries = ["cusparse"]', 'abi = ["stable", "exact"]')
    plan = make_plan(chosen)
    assert "kit._b links cusparse, which each CUDA has its own version of" in plan.excluded[0].reason
    (build,) = plan.builds
    assert ["-lcusparse" in line for line in commands_of(chosen, build)[-2:]] == [False, True]


def test_a_stable_wheel_reaches_cublas_through_the_bridge(project):
    chosen = project('libraries = ["cublas"]', 'abi = ["stable", "exact"]')
    words = {build.abi: str(commands_of(chosen, build)) for build in make_plan(chosen).builds}
    assert {abi: ("blas.cpp" in text, "-lcublas" in text) for abi, text in words.items()} == {
        "stable": (True, False),
        "exact": (False, True),
    }


def test_a_library_that_the_toolkit_lacks_stops_the_build_before_it_compiles(project, tmp_path):
    (tmp_path / "cuda/lib/stubs").mkdir(parents=True)
    (tmp_path / "cuda/lib/stubs/libcublas.so").touch()
    chosen = project('libraries = ["cublas", "cufft"]', 'abi = "exact"')
    build = make_plan(chosen).builds[0]
    toolchain = Toolchain(
        build.os, "gcc", Path(), Path(), "", {}, cuda_include_dirs=(tmp_path / "cuda/include",)
    )
    flags = Flags(chosen.recipes["kit"], build, toolchain, Externals(Path(), None))
    with pytest.raises(InputError, match="the CUDA toolkit has no cufft"):
        write_project(tmp_path / "project", tmp_path, flags, lay_out(flags, None))


def test_each_compiler_gets_its_own_flags_and_each_system_its_own_libraries(project):
    more = '[compile]\ncxx-flags = ["-Wa,-g", "-fopenmp"]\nmsvc-flags = ["/bigobj2"]\n'
    more += 'libraries = ["m", "ws2_32"]'
    given = {
        "-Wa,-g",
        r"-Xcompiler=-Wa\,-g",
        "-fopenmp",
        "-Xcompiler=-fopenmp",
        "/bigobj2",
        "-Xcompiler=/bigobj2",
    }
    given |= {"-lm", "-lgomp", "-lws2_32", "m.lib", "ws2_32.lib"}

    def used(os, commands):
        chosen = project(more, os=os)
        return {word for line in commands(chosen, make_plan(chosen).builds[0]) for word in line} & given

    assert used("linux", commands_of) == {"-Wa,-g", r"-Xcompiler=-Wa\,-g", "-fopenmp", "-lm", "-lgomp"}
    assert used("windows", commands_of) == {"/bigobj2", "-Xcompiler=/bigobj2", "ws2_32.lib"}
    if THIS_PLATFORM == "linux":
        assert used("windows", cross_commands_of) == {"-Wa,-g", r"-Xcompiler=-Wa\,-g", "-lws2_32"}


def test_modules_share_the_object_of_a_file_that_does_not_ask_for_their_name(project, tmp_path):
    tree = tmp_path / "tree"
    (tree / "kernels").mkdir(parents=True)
    texts = {"a.cpp": '#include "name.h"', "name.h": "TORCH_EXTENSION_NAME", "common.cpp": ""}
    for name, text in (texts | {"kernels/z.cu": "", "kernels/k.cu": ""}).items():
        (tree / name).write_text(text)
    chosen = project()
    build = make_plan(chosen).builds[0]
    toolchain = Toolchain(build.os, "gcc", Path("gcc"), Path("g++"), "", {})
    units = units_of(lay_out(Flags(chosen.recipes["kit"], build, toolchain, Externals(Path(), None)), tree))
    own = [unit.file.removeprefix("tree/") for unit in units if unit.file.startswith("tree/")]
    assert own == ["a.cpp", "common.cpp", "kernels/k.cu", "kernels/z.cu", "a.cpp"]
