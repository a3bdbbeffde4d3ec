"""What the SageAttention recipe builds for a matrix, and what it refuses."""

import pytest

from wheelkiln.config.matrix import load_project
from wheelkiln.plan.planner import make_plan
from wheelkiln.plan.recipes import plan_modules


@pytest.fixture
def plan(tmp_path):
    def make(sm, package="", *, name="sageattention", torch="2.10", cuda="12.8", os="linux"):
        matrix = tmp_path / "matrix.toml"
        matrix.write_text(
            f'python = ["3.12"]\ntorch = ["{torch}"]\ncuda = ["{cuda}"]\nsm = {sm}\nos = ["{os}"]\n'
            f"[packages.{name}]\n{package}\n",
            encoding="utf-8",
        )
        project = load_project(matrix)
        result = make_plan(project)
        modules = {
            planned.module.name.removeprefix("sageattention."): {
                str(front): " ".join(map(str, cubins)) for front, cubins in planned.passes.items()
            }
            for build in result.builds
            for planned in plan_modules(project.recipes[name], build)
        }
        return modules, " ".join(excluded.reason for excluded in result.excluded)

    return make


@pytest.mark.parametrize("source", ["upstream", "telefuser", "windows-fork"])
def test_each_module_holds_code_for_the_sms_that_can_call_it(plan, source):
    modules, reasons = plan([80, 86, 89, 90, 120], f'sources = ["{source}"]')
    assert not reasons
    assert modules == {
        "_fused": {"compute_80": "sm_80", "compute_89": "sm_89 sm_90 sm_120"},
        "_prepass": {"compute_80": "sm_80", "compute_89": "sm_89 sm_90 sm_120"},
        "_qattn_sm80": {"compute_80": "sm_80 sm_90 sm_120"},
        "_qattn_sm89": {"compute_89": "sm_89 sm_90 sm_120"},
        "_qattn_sm90": {"compute_90a": "sm_90a"},
        "_qattn_sm90a": {"compute_90a": "sm_90a"},
    }


def test_ampere_alone_compiles_no_fp8_kernel(plan):
    modules, _ = plan([86])
    assert modules == {name: {"compute_80": "sm_80"} for name in ("_fused", "_prepass", "_qattn_sm80")}


def test_exact_on_cuda_126_sends_ada_to_the_older_version(plan):
    modules, reasons = plan([89], 'abi = ["exact"]', cuda="12.6")
    assert not modules
    assert "needs CUDA 12.8" in reasons
    assert "2.1.1" in reasons

    modules, reasons = plan([89], 'abi = ["exact"]\nversion = "2.1.1"', cuda="12.6")
    assert not reasons
    assert modules["_qattn_sm89"] == {"compute_89": "sm_89"}


def test_hopper_on_cuda_126_does_without_the_module_that_would_trap(plan):
    modules, reasons = plan([90], 'abi = ["exact"]', cuda="12.6")
    assert not reasons
    assert set(modules) == {"_fused", "_prepass", "_qattn_sm80", "_qattn_sm90", "_qattn_sm90a"}


@pytest.mark.parametrize(
    ("sm", "package", "options", "explanation"),
    [
        (75, "", {}, "Turing"),
        (100, "", {}, "no kernel for sm100"),
        (120, 'version = "3.0.0"', {}, "separate FP4 package"),
        (120, 'sources = ["windows-fork"]', {"torch": "2.9"}, "needs torch 2.10"),
    ],
)
def test_an_exclusion_explains_itself(plan, sm, package, options, explanation):
    modules, reasons = plan([sm], package, **options)
    assert not modules
    assert explanation in reasons


@pytest.mark.parametrize(
    ("os", "torch", "cuda"), [("windows", "2.15", "13.2"), ("linux-aarch64", "2.8", "12.9")]
)
def test_it_is_built_where_there_is_no_triton(plan, os, torch, cuda):
    assert "Triton" in plan([120], name="triton", os=os, torch=torch, cuda=cuda)[1]
    modules, reasons = plan([120], os=os, torch=torch, cuda=cuda)
    assert "_prepass" in modules
    assert not reasons


def test_a_spark_runs_sm120s_code(plan):
    spark = plan([121], cuda="13.0", os="linux-aarch64")
    assert spark == plan([120], cuda="13.0")
    assert spark[0]["_qattn_sm89"] == {"compute_89": "sm_120"}
