"""sageattn3's plan, and its Python files and kernel test around an emulation of FP4. Nothing is compiled."""

import json
import runpy
import subprocess
from pathlib import Path

import pytest

from wheelkiln.config.matrix import find_recipe, load_project
from wheelkiln.fetch import sources
from wheelkiln.gate.environments import provide_pytest
from wheelkiln.model import compat
from wheelkiln.model.axes import CudaVersion, PythonVersion, TorchVersion
from wheelkiln.plan.planner import make_plan
from wheelkiln.plan.recipes import plan_modules
from wheelkiln.system.children import child_env
from wheelkiln.toolchains.environments import torch_environment

RECIPE = find_recipe("sageattn3")


@pytest.mark.parametrize(("os", "sm"), [("linux", 120), ("windows", 120), ("linux-aarch64", 121)])
def test_each_gpu_gets_its_own_code_and_no_other_gpu_a_wheel(tmp_path, os, sm):
    matrix = tmp_path / "matrix.toml"
    axes = f'python = "3.12"\ntorch = "2.11"\ncuda = "13.0"\nsm = [90, 100, {sm}]\nos = "{os}"\n'
    matrix.write_text(f"{axes}[packages.sageattn3]\n", encoding="utf-8")
    plan = make_plan(load_project(matrix))
    (build,) = plan.builds
    cubins = {each.module.name: list(map(str, each.cubins)) for each in plan_modules(RECIPE, build)}
    assert cubins == {"fp4attn_cuda": [f"sm_{sm}a"], "fp4quant_cuda": [f"sm_{sm}a"]}
    assert ["only sm120" in excluded.reason for excluded in plan.excluded] == [True, True]


def test_the_exclusion_names_every_other_known_gpu():
    (rule,) = RECIPE.excludes
    assert set(rule.sms) == set(compat.gpu_families()) - {120, 121}


@pytest.fixture(scope="module")
def emulated(shared_host):
    """By the fault that the emulated kernel was given, each case's result."""
    downloader = shared_host.downloader
    tree = sources.prepare(RECIPE, "telefuser", RECIPE.sources["telefuser"].pins[0], downloader).tree
    setting = PythonVersion.parse("3.12"), TorchVersion.parse("2.11.0"), CudaVersion.parse("13.0")
    script = Path(__file__).with_name("sageattn3_on_cpu.py")
    result = subprocess.run(
        [torch_environment(*setting, downloader).executable, "-B", script, tree, RECIPE.folder / "checks"],
        env=child_env({"PYTHONPATH": str(provide_pytest(downloader))}),
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.network
@pytest.mark.slow
def test_the_kernel_test_passes_on_the_emulation_with_limits_that_are_near(emulated):
    cases = emulated["none"]
    assert len(cases) > 20
    assert [name for name, case in cases.items() if not case["passed"]] == []
    limit = runpy.run_path(RECIPE.folder / "doctor.py")["HIGHEST_RELATIVE_L1"]
    assert 0.75 * limit < max(case.get("relative_l1", 0) for case in cases.values()) < 0.9 * limit


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("padding", "test_equal_scores_give_the_mean_of_the_real_keys"),
        ("scales", "test_each_query_finds_its_key"),
        ("tile", "test_each_query_finds_its_key"),
        ("correction", "test_offsets_in_q_and_k_cost_no_accuracy"),
    ],
)
def test_the_kernel_test_notices_a_fault(emulated, fault, case):
    assert any(name.startswith(case) and not result["passed"] for name, result in emulated[fault].items())
