import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wheelkiln.config.matrix import Overrides, load_project
from wheelkiln.model import compat
from wheelkiln.plan.planner import make_plan, select
from wheelkiln.plan.recipes import address, pin_of, plan_modules
from wheelkiln.system.errors import InputError

DEFAULT = Path(__file__).parents[2] / "matrix.toml"
ONE_CELL = {"python": "3.12", "torch": "2.11", "cuda": "12.8", "sm": "89", "os": "linux"}


@pytest.fixture
def project(tmp_path):
    def project(package="sageattention", settings="", **axes):
        lines = [f"{axis} = {json.dumps(text.split())}" for axis, text in (ONE_CELL | axes).items()]
        (tmp_path / "matrix.toml").write_text("\n".join([*lines, f"[packages.{package}]", settings]))
        return load_project(tmp_path / "matrix.toml")

    return project


def ids(project):
    return [build.id for build in make_plan(project).builds]


def test_the_default_matrix_needs_one_sage_build_per_os():
    plan = select(make_plan(load_project(DEFAULT)), ["sageattention"])
    assert [build.id for build in plan.builds] == [
        "sageattention-stable-cu128-linux",
        "sageattention-stable-cu128-windows",
    ]
    assert [(len(build.cells), build.sms) for build in plan.builds] == [(128, (80, 86, 89, 90, 120))] * 2


@pytest.mark.slow
def test_the_json_joins_cells_to_builds(wheelkiln):
    plan = json.loads(wheelkiln("plan", "--json", "--matrix", DEFAULT).stdout)
    assert {cell["build"] for cell in plan["cells"]} == {build["id"] for build in plan["builds"]}
    assert plan["cells"][0] == {
        "package": "sageattention",
        "python": "3.12",
        "torch": "2.6.0",
        "cuda": "12.6",
        "sm": 80,
        "os": "linux",
        "abi": "stable",
        "build": "sageattention-stable-cu128-linux",
    }
    assert len(plan["cells"]) + len(plan["excluded"]) == 2 * 2 * 6 * 3 * 5 * 2


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"torch": "2.6", "cuda": "13.0"}, "torch 2.6.0 has no cu130 build"),
        ({"cuda": "12.6", "sm": "120"}, "CUDA 12.6 cannot target sm120"),
        ({"cuda": "13.0", "sm": "70"}, "12.9 or older"),
        ({"python": "3.9"}, "no build for Python 3.9"),
        ({"python": "3.13t"}, "does not run on Python 3.13t"),
        ({"torch": "2.7", "cuda": "11.8"}, "no toolkit is pinned for stable wheels on CUDA 11"),
        ({"sm": "75"}, "Turing"),
        ({"package": "triton", "sm": "121", "cuda": "13.0"}, 'use os = "linux-aarch64"'),
        ({"package": "canary", "sm": "87", "os": "windows"}, "sm87 (Jetson Orin) is only in aarch64"),
        (
            {"package": "canary", "torch": "2.8", "os": "arm64"},
            "no cu128 build for linux-aarch64; it has cu129",
        ),
        ({"package": "triton", "torch": "2.7", "os": "arm64"}, "ARM wheels on PyPI from 3.5"),
        ({"package": "triton", "settings": 'sources = "upstream"', "os": "arm64"}, "not pinned for ARM"),
        ({"sm": "100"}, "sm100"),
        ({"settings": 'version = "3"'}, "SageAttention 3"),
        ({"package": "sageattn3"}, "SageAttention 3"),
        ({"settings": 'abi = "exact"', "cuda": "12.6"}, "2.1.1"),
        ({"settings": 'sources = "windows-fork"', "torch": "2.9"}, "needs torch 2.10.0 or newer"),
        ({"package": "canary", "settings": 'sources = "libtorch"\nabi = "exact"'}, 'use abi = "stable"'),
        (
            {"package": "causal-conv1d", "settings": 'sources = "setuptools"\nabi = "stable"'},
            'use abi = "exact"',
        ),
        ({"package": "triton", "torch": "2.15", "cuda": "13.2", "os": "windows"}, "no release of Triton 3.9"),
    ],
)
def test_an_impossible_cell_is_excluded_with_its_reason(project, choice, reason):
    plan = make_plan(project(**choice))
    assert plan.builds == ()
    assert reason in plan.excluded[0].reason


def test_an_older_version_serves_what_the_newest_cannot(project):
    (build,) = make_plan(project(settings='abi = "exact"\nversion = "2.1.1"', cuda="12.6")).builds
    assert (build.version, str(build.cuda)) == ("2.1.1", "12.6")


def test_an_unverified_fact_warns_and_does_not_exclude(project):
    plan = make_plan(project(torch="2.16", cuda="13.0"))
    assert (len(plan.cells), len(plan.warnings)) == (1, 1)
    plan = make_plan(project("canary", torch="2.7", cuda="12.6 12.8", os="linux linux-aarch64"))
    assert len(plan.cells) == 4
    assert plan.warnings == (
        "it is not known whether torch 2.7.1 has a cu126 build for linux-aarch64; its cells are kept",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "settings", "place"),
    [
        ("canary", "", "An x86-64 Linux machine cross-builds these for windows"),
        ("triton", "", "An x86-64 Linux machine adopts these for windows"),
        ("canary", 'abi = "exact"', "need a windows machine, as an exact wheel links"),
        ("canary", 'sources = "libtorch"', "need a windows machine, as a wheel on the libtorch route"),
        ("triton", 'sources = "upstream"', "need a windows machine, as the project's own backend"),
        ("canary", "[toolchain]\ncross = false", "need a windows machine, as the matrix sets"),
    ],
)
def test_plan_says_where_a_build_can_be_made(project, wheelkiln, package, settings, place):
    linux, windows = make_plan(project(package, settings, os="linux windows")).builds
    heading, named = wheelkiln("plan").stdout.split("\n\n")[2].splitlines()
    assert place in heading
    assert named.strip() == windows.id
    assert (linux.to_json()["native_only"], bool(windows.to_json()["native_only"])) == (None, "need" in place)


@pytest.mark.parametrize(
    ("choice", "toolkits"),
    [
        ({"cuda": "12.6 12.8 13.0"}, ["cu128"]),
        ({"cuda": "13.0"}, ["cu130"]),
        ({"cuda": "12.8 13.0", "sm": "89 103"}, ["cu128", "cu130"]),
        ({"cuda": "13.0", "settings": '[toolchain]\ncuda = "13.2"'}, ["cu132"]),
    ],
)
def test_stable_takes_the_fewest_toolkits(project, choice, toolkits):
    assert ids(project("canary", **choice)) == [f"canary-stable-{toolkit}-linux" for toolkit in toolkits]


def test_a_second_variant_and_split_wheels_go_to_sub_channels(project):
    builds = make_plan(project("canary", 'abi = ["stable", "exact"]\nsplit = true', sm="86 90")).builds
    assert {build.id: build.subchannel for build in builds} == {
        "canary-stable-cu128-sm86-linux": "sm86",
        "canary-stable-cu128-sm90-linux": "sm90",
        "canary-exact-cp312-torch2.11.0-cu128-sm86-linux": "exact-sm86",
        "canary-exact-cp312-torch2.11.0-cu128-sm90-linux": "exact-sm90",
    }


def test_triton_follows_torch_and_ignores_cuda_and_sm(project):
    triton = project(
        "triton", 'sources = "pypi"', torch="2.7.0 2.7.1 2.10 2.11", cuda="12.6 12.8", sm="86 90"
    )
    assert ids(triton) == [f"triton-{version}-cp312-linux" for version in ("3.3.0", "3.3.1", "3.6.0")]


@pytest.mark.parametrize(
    ("sm", "code"),
    [
        ("86", {"_fused": "sm_80", "_prepass": "sm_80", "_qattn_sm80": "sm_80"}),
        ("89", {"_fused": "sm_89", "_prepass": "sm_89", "_qattn_sm80": "sm_80", "_qattn_sm89": "sm_89"}),
        (
            "90",
            {
                "_fused": "sm_90",
                "_prepass": "sm_90",
                "_qattn_sm80": "sm_90",
                "_qattn_sm89": "sm_90",
                "_qattn_sm90": "sm_90a",
                "_qattn_sm90a": "sm_90a",
            },
        ),
    ],
)
def test_a_module_holds_code_for_the_sms_that_can_call_it_and_no_more(project, sm, code):
    sage = project(sm=sm)
    modules = plan_modules(sage.recipes["sageattention"], make_plan(sage).builds[0])
    assert {m.module.name.split(".")[1]: " ".join(map(str, m.cubins)) for m in modules} == code


def test_an_unreachable_source_gives_way_only_to_one_with_the_same_version(project):
    for settings, source in (("", "telefuser"), ('version = "2.1.1"', "upstream")):
        sage = project(settings=f'sources = ["upstream", "telefuser"]\n{settings}')
        gone = {address(pin_of(sage, make_plan(sage).builds[0]))}
        assert make_plan(sage, gone).builds[0].source == source


def test_a_matrix_can_pin_a_commit_or_a_folder(project, tmp_path):
    sage = project(settings=f'commit = "{"a" * 40}"\nversion = "2.3.0"')
    pin = pin_of(sage, make_plan(sage).builds[0])
    assert (pin.commit, pin.version) == ("a" * 40, "2.3.0")
    sage = project(settings='folder = "checkout"')
    pin = pin_of(sage, make_plan(sage).builds[0])
    assert (pin.folder, pin.git) == ((tmp_path / "checkout").resolve(), None)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ('version = "2.1.0"', "Did you mean 2"),
        (f'sources = "telefuser"\ncommit = "{"a" * 40}"', "need a git source"),
    ],
)
def test_a_pin_that_no_source_can_honour_is_refused(project, settings, words):
    with pytest.raises(InputError, match=words):
        make_plan(project(settings=settings))


def some(values):
    return st.lists(st.sampled_from([str(value) for value in values]), min_size=1, max_size=4, unique=True)


@pytest.mark.slow
@given(
    python=some(["3.9", "3.12", "3.13t", "3.14"]),
    torch=some(compat.torch_releases()),
    cuda=some(compat.toolkits()),
    sm=some(compat.gpu_families()),
)
def test_every_cell_is_served_once_or_excluded_and_a_served_sm_has_code(**axes):
    sage = load_project(DEFAULT, Overrides(axes, ["stable", "exact"], ["sageattention"]))
    plan = make_plan(sage)
    seen = [*plan.cells, *(cell for cell, _ in plan.excluded)]
    assert len(seen) == len(set(seen)) == 4 * len(list(itertools.product(*axes.values())))
    assert len({build.id for build in plan.builds}) == len(plan.builds)
    for build in plan.builds:
        modules = plan_modules(sage.recipes["sageattention"], build)
        assert modules
        assert all(
            any(cubin.runs_on(sm) for cubin in module.cubins) for module in modules for sm in module.sms
        )
        assert all(cell.cuda.major >= build.cuda.major for cell in build.cells)
