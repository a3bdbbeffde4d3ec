import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.gate.samples import GPU, make_wheel, write, write_project
from wheelkiln.config.matrix import find_recipe, load_project
from wheelkiln.config.recipe import Source
from wheelkiln.gate import examination, records
from wheelkiln.gate.candidate import Candidate, audience_of
from wheelkiln.gate.examination import examine
from wheelkiln.gate.records import describe
from wheelkiln.index.operations import Index
from wheelkiln.model.axes import THIS_PLATFORM, CudaVersion
from wheelkiln.model.evidence import Evidence, evidence_path
from wheelkiln.model.provenance import ModuleRecord
from wheelkiln.pipeline.publish import clear
from wheelkiln.pipeline.verify import Verification
from wheelkiln.plan.planner import make_plan
from wheelkiln.system.errors import InputError, Unreachable
from wheelkiln.system.files import sha256_file
from wheelkiln.toolchains import environments

NO_AXES = {"python": [], "torch": [], "cuda": []}


@pytest.fixture
def lab(tmp_path, host, fake_python, own_pytest, monkeypatch):
    """Every cell's environment is the stand-in Python, which then calls itself that torch."""
    lab = SimpleNamespace(gpus=[], asked=[], cuda=None, out_of_reach=False, lacks=None)

    def environment(python, torch, cuda, host, stand_in):
        if lab.out_of_reach or str(torch) == lab.lacks:
            raise Unreachable("cannot get https://user:secret@example.invalid/torch")
        lab.asked.append(f"{python} {torch} {cuda}")
        monkeypatch.setenv("WHEELKILN_TEST_TORCH", str(torch))
        monkeypatch.setenv("WHEELKILN_TEST_CUDA", str(lab.cuda or cuda))
        executable = fake_python.parent.joinpath(
            *["..", fake_python.parent.name] * torch.minor, fake_python.name
        )
        return environments.TorchEnvironment(executable, python, torch, lab.cuda or cuda, tmp_path / "torch")

    monkeypatch.setattr(environments, "torch_environment", environment)
    monkeypatch.setattr(examination, "find_gpus", lambda: lab.gpus)
    monkeypatch.setattr("wheelkiln.gate.environments.provide_pytest", lambda host: own_pytest)
    monkeypatch.chdir(write_project(tmp_path))
    lab.project = load_project(tmp_path / "matrix.toml")
    lab.cells = [cell for cell in make_plan(lab.project).cells if cell.os == THIS_PLATFORM]
    lab.examine = lambda wheel, **how: examine(
        wheel, lab.project.recipes["demo"], lab.cells, host.downloader, **how
    )
    return lab


def environments_of(checks):
    return [f"{check.python} {check.torch} {check.cuda}" for check in checks]


@pytest.mark.slow
def test_the_oldest_and_newest_are_tested_and_the_rest_are_on_record(lab, tmp_path):
    wheel = make_wheel(tmp_path)
    evidence = lab.examine(wheel)
    assert environments_of(evidence.select("import", "passed")) == ["3.12 2.10.0 12.8", "3.13 2.11.0 13.0"]
    assert len(evidence.select("import", "not run")) == 6
    assert "kernel test: not run, no GPU (sm86, sm90)" in describe(evidence)
    assert Evidence.read(evidence_path(wheel)) == evidence
    assert len(lab.examine(wheel, every_cell=True).select("import", "passed")) == 8


@pytest.mark.slow
def test_nothing_runs_again_until_the_wheel_or_its_test_changes(lab, tmp_path, monkeypatch):
    wheel, lab.gpus = make_wheel(tmp_path), [GPU]
    first = lab.examine(wheel)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", None)
        assert lab.examine(wheel) == first
    write(tmp_path, {"recipes/demo/kernel_test/test_demo.py": "def test_new(): assert False"})
    assert lab.examine(wheel).select("kernel", "failed")
    lab.gpus = []
    assert not lab.examine(make_wheel(tmp_path, {"demo/more.py": ""})).select("kernel", "failed")


@pytest.mark.slow
def test_a_gpu_speaks_for_its_own_sm_in_the_newest_cell_that_its_driver_runs(lab, tmp_path):
    wheel = make_wheel(tmp_path)
    lab.examine(wheel)
    lab.gpus = [replace(GPU, newest_cuda_major=12), replace(GPU, sm=120)]
    ran, untested = sorted(lab.examine(wheel).select("kernel"), key=lambda check: check.sm)
    assert (ran.result, ran.sm, ran.gpu, ran.driver) == ("passed", 86, "Test GPU", "580.1")
    assert environments_of([ran]) == ["3.13 2.11.0 12.8"]
    assert ran.details["cases"][0]["figures"] == {"cosine": 1.0}
    assert (untested.result, untested.sm, untested.reason) == ("not run", 90, "no GPU of this SM")


@pytest.mark.slow
def test_the_oldest_cell_serves_the_kernel_test_when_the_newest_cannot_be_had(lab, tmp_path):
    lab.gpus, lab.lacks = [GPU], "2.11.0"
    assert environments_of(lab.examine(make_wheel(tmp_path)).select("kernel", "passed")) == [
        "3.12 2.10.0 12.8"
    ]


def test_without_pytest_the_kernel_test_is_not_run_and_the_build_goes_on(lab, tmp_path, monkeypatch):
    def out_of_reach(host):
        raise Unreachable("cannot get pytest")

    monkeypatch.setattr("wheelkiln.gate.environments.provide_pytest", out_of_reach)
    lab.gpus = [GPU]
    checks = lab.examine(make_wheel(tmp_path)).select("kernel")
    assert {(check.result, check.reason) for check in checks if check.gpu} == {
        ("not run", "cannot get pytest")
    }


@pytest.mark.linux
@pytest.mark.parametrize(
    ("compiles", "compiler", "result"),
    [("true", "", "not run"), ("true", "cc", "passed"), ("false", "", "passed")],
)
@pytest.mark.slow
def test_a_machine_that_cannot_compile_does_not_judge_kernels_that_need_it(
    lab, tmp_path, monkeypatch, compiles, compiler, result
):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("CPATH", str(write(tmp_path / "include", {"Python.h": ""})))
    with (tmp_path / "recipes/demo/recipe.toml").open("a", encoding="utf-8") as recipe:
        recipe.write(f"compiles-at-run-time = {compiles}\n")
    lab.gpus, lab.project = [GPU], load_project(tmp_path / "matrix.toml")
    check = lab.examine(make_wheel(tmp_path)).select("kernel")[0]
    assert (check.result, "install gcc" in check.reason) == (result, result == "not run")


@pytest.mark.parametrize(
    ("requirement", "compiles"),
    [("Triton>=3", True), ('triton; extra == "with-torch"', True), ("numpy", False)],
)
def test_a_wheel_compiles_if_a_package_that_it_requires_does(tmp_path, requirement, compiles):
    recipe = load_project(write_project(tmp_path) / "matrix.toml").recipes["demo"]
    candidate = Candidate(make_wheel(tmp_path, requires=[requirement]), "", recipe, ())
    assert candidate.assign(tmp_path / "site").compiles == compiles


@pytest.mark.parametrize(("module", "needs"), [("_prepass", []), ("_fused", ["triton"])])
def test_only_an_earlier_build_of_sage_is_tested_with_triton(tmp_path, module, needs):
    wheel = make_wheel(tmp_path, modules={f"sageattention.{module}": ModuleRecord([], [])})
    assignment = Candidate(wheel, "", find_recipe("sageattention"), ()).assign(tmp_path / "site")
    assert (assignment.requires, assignment.compiles) == (needs, False)


def test_a_stand_in_is_named(lab, tmp_path):
    lab.cuda = CudaVersion(12, 8)
    passed = lab.examine(make_wheel(tmp_path, abi="stable", cuda="13.0")).select("import", "passed")
    assert [(check.cuda, check.stand_in) for check in passed] == [("12.8", None), ("13.0", "2.11.0+cu128")]


def test_a_torch_out_of_reach_is_not_run_and_its_password_is_not_kept(lab, tmp_path):
    lab.out_of_reach, wheel = True, make_wheel(tmp_path)
    assert {check.result for check in lab.examine(wheel).select("import")} == {"not run"}
    text = evidence_path(wheel).read_text(encoding="utf-8")
    assert "example.invalid" in text and "secret" not in text


def test_a_wheel_that_fails_the_audit_is_never_run(lab, tmp_path):
    wheel = make_wheel(tmp_path)
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("demo/unrecorded.py", "")
    evidence = lab.examine(wheel)
    assert evidence.select("audit", "failed") and not lab.asked
    assert {check.reason for check in evidence.select(result="not run")} == {"the audit failed"}


def test_only_a_pinned_hash_excuses_a_stale_record(lab, tmp_path, host):
    wheel = make_wheel(tmp_path)
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("demo/unrecorded.py", "")
    source = Source(builder="adopt", pins=[{"version": "1.0", "wheels": {wheel.name: sha256_file(wheel)}}])
    recipe = lab.project.recipes["demo"].model_copy(update={"sources": {"makers": source}})
    (audit,) = examine(wheel, recipe, lab.cells, host.downloader).select("audit", "passed")
    assert ("record", "warning") in [(found["check"], found["level"]) for found in audit.details["findings"]]


@pytest.mark.linux
@pytest.mark.slow
def test_a_compiled_module_is_imported_though_nothing_names_it(lab, tmp_path):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    built = {}
    for name, code in {"_hidden": "void *PyInit__hidden(void) { return 0; }", "libplain": "int x;"}.items():
        subprocess.run(
            [compiler, "-shared", "-fPIC", "-xc", "-", "-o", name], input=code.encode(), check=True
        )
        built[f"demo/{name}.so"] = (tmp_path / name).read_bytes()
    tag = "cp{0}{1}-cp{0}{1}-linux_x86_64".format(*sys.version_info)
    check = lab.examine(make_wheel(tmp_path, built, tag=tag)).select("import", "failed")[0]
    assert list(check.details["modules"]) == ["demo", "demo._hidden"]
    assert check.reason.startswith("demo._hidden: SystemError")


@pytest.mark.slow
def test_a_failure_names_no_folder_of_this_machine(lab, tmp_path):
    evidence = lab.examine(make_wheel(tmp_path, {"demo/__init__.py": "raise ImportError(__file__)"}))
    assert (
        evidence.select("import", "failed")[0].reason.replace("\\", "/")
        == "demo: ImportError: ./demo/__init__.py"
    )


def test_damaged_evidence_is_set_aside(lab, tmp_path):
    wheel = make_wheel(tmp_path)
    evidence_path(wheel).write_text("{", encoding="utf-8")
    assert lab.examine(wheel).select("import", "passed")
    assert evidence_path(wheel).with_suffix(".unread").read_text(encoding="utf-8") == "{"


def verify(wheel, host, tmp_path, **axes):
    verification = Verification(wheel, tmp_path / "matrix.toml", tmp_path / "index", NO_AXES | axes, host)
    return verification.test(every_cell=False, interpreter=None)


@pytest.mark.slow
def test_a_failed_recheck_delists_only_its_own_channel(lab, tmp_path, host, monkeypatch):
    moody = (
        "import os, torch\nassert os.environ.get('WHEELKILN_TEST_BROKEN') != torch.__version__\nanswer = 42"
    )
    wheel = make_wheel(tmp_path / "built", {"demo/__init__.py": moody})
    index = Index(tmp_path / "index", host.reporter)
    before = index.publish(wheel, lab.examine(wheel), lab.cells, lab.project.matrix.publish).channels
    stored = index.locate(wheel.name)

    monkeypatch.setenv("WHEELKILN_TEST_BROKEN", "2.11.0+cu130")
    verdict = verify(stored, host, tmp_path, torch=["2.11.0+cu130"])
    assert not verdict.passed
    assert set(before) - set(verdict.channels) == {"cu130-torch2.11.0"}
    assert not verdict.record.resolve().is_relative_to(tmp_path / "index")

    verdict = verify(wheel, host, tmp_path, torch=["2.99"])  # its own older pass does not undo the failure
    assert verdict.passed and "3.13 2.99.0 13.2" in lab.asked
    assert "cu130-torch2.11.0" not in verdict.channels

    monkeypatch.delenv("WHEELKILN_TEST_BROKEN")
    verdict = verify(stored, host, tmp_path, torch=["2.11.0+cu130"])
    assert not verdict.passed and "cu130-torch2.11.0" not in verdict.channels
    (cleared,) = clear([wheel.name], "a variable was set", (), index, host)
    assert set(cleared.channels) == set(before)
    assert verify(stored, host, tmp_path, torch=["2.11.0+cu130"]).passed


@pytest.mark.slow
def test_a_first_gpu_run_of_a_published_wheel_ends_the_note_that_it_met_none(lab, tmp_path, host):
    wheel, index = make_wheel(tmp_path), Index(tmp_path / "index")
    index.publish(wheel, lab.examine(wheel), lab.cells, lab.project.matrix.publish)
    lab.gpus = [GPU]
    assert verify(wheel, host, tmp_path).passed
    kernels = index.evidence(wheel.name).select("kernel")
    assert sorted((check.sm, check.result) for check in kernels) == [(86, "passed"), (90, "not run")]


@pytest.mark.slow
def test_a_recheck_that_could_not_run_is_no_pass(lab, tmp_path, host):
    wheel = make_wheel(tmp_path)
    assert verify(wheel, host, tmp_path).passed
    lab.out_of_reach = True
    assert not verify(wheel, host, tmp_path).passed  # though the earlier passes are on record
    assert not verify(wheel, host, tmp_path, torch=["2.12"]).passed
    with pytest.raises(InputError, match="has no cu130 build"):
        verify(wheel, host, tmp_path, torch=["2.6"], cuda=["13.0"])


@pytest.mark.slow
def test_an_emulated_pass_does_not_spare_a_real_machine_the_test(lab, tmp_path):
    wheel = make_wheel(tmp_path)
    real = lab.examine(wheel)
    emulated = (
        replace(check, details={**check.details, "emulator": "Wine 10.0"}) if check.python else check
        for check in real.checks
    )
    replace(real, checks=tuple(emulated)).write(evidence_path(wheel))
    assert [check.emulator for check in lab.examine(wheel).select("import", "passed")] == [None, None]


def test_a_wheel_for_a_platform_that_is_not_ours_is_never_run(lab, tmp_path):
    evidence = lab.examine(make_wheel(tmp_path, tag="py3-none-win_arm64"))
    assert {check.reason for check in evidence.select("import")} == {"it needs a windows-aarch64 machine"}
    assert not lab.asked


def test_a_python_for_another_machine_is_a_misfit(tmp_path):
    audience = audience_of(make_wheel(tmp_path, tag="py3-none-manylinux_2_28_x86_64"))
    assert not audience.misfit("3.12", "2.11.0", "13.0", "linux")
    assert "this Python is for linux-aarch64" in audience.misfit("3.12", "2.11.0", "13.0", "linux-aarch64")


@pytest.mark.slow
def test_a_kernel_result_from_under_an_emulator_is_not_taken_in(lab, tmp_path):
    wheel, lab.gpus = make_wheel(tmp_path), [GPU]
    evidence = lab.examine(wheel)
    (real,) = evidence.select("kernel", "passed")
    emulated = replace(real, details={**real.details, "emulator": "Wine 10.0"})
    with pytest.raises(InputError, match="under an emulator"):
        records.returned(replace(evidence, checks=(emulated,)), tmp_path / "back.json", None)


@pytest.mark.linux
@pytest.mark.parametrize(
    ("library", "needed"), [("libtorch_cuda.so", True), ("libcudart.so.13", True), ("libtorch_cpu.so", False)]
)
@pytest.mark.slow
def test_only_a_wheel_that_links_cudas_libraries_needs_them_under_an_emulator(lab, tmp_path, library, needed):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    shared = [compiler, "-shared", "-xc", "/dev/null", "-Wl,--no-as-needed"]
    subprocess.run([*shared, "-o", library], check=True)
    subprocess.run([*shared, "-L.", f"-l:{library}", "-o", "module.so"], check=True)
    wheel = make_wheel(tmp_path, {"demo/module.so": (tmp_path / "module.so").read_bytes()})
    recipe = lab.project.recipes["demo"].model_copy(update={"standalone": False})
    assert Candidate(wheel, "", recipe, ()).needs_cuda_torch == needed
