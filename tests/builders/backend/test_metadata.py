"""What a wheel from a project's own backend requires, which variant it is, and what builds it again."""

import os
from dataclasses import replace

import pytest

from tests.fetch import samples
from tests.gate.samples import write
from wheelkiln.binary.archive import WheelFile
from wheelkiln.builders import backend
from wheelkiln.builders.pool import JobPool
from wheelkiln.builders.requirements import requirements_for
from wheelkiln.config.matrix import Overrides, load_project
from wheelkiln.gate.audit import audit_wheel
from wheelkiln.pipeline.host import Settings
from wheelkiln.plan.planner import make_plan
from wheelkiln.system.errors import InputError

MATRIX = 'python = "3.12"\ntorch = "2.11"\ncuda = "13.0"\nsm = 90\nos = "linux"\n[packages.demo]\n'
RECIPE = """
name = "demo"
{top}
[sources.here]
builder = "backend"
licenses = ["{licence}"]
pins = [{{ version = "1.0", folder = "source" }}]
[backend]
env.RUNS = "{runs}"
env.FRESH = "{fresh}"
{backend}
[[edits]]
file = "demo/__init__.py"
find = "41"
replace = "42"
kind = "fix"
reason = "{reason}"
"""
SETUP = """
import os, sys
from setuptools import setup
if "bdist_wheel" in sys.argv:
    open(os.environ["RUNS"], "a").write("x")
setup(
    name="demo",
    version="1.0",
    packages=["demo"],
    install_requires=["Torch>=2.0", "torchvision>=0.20", "einops", "Hydra_Core>=1", "six; os_name == 'nt'"],
    extras_require={"dev": ["pytest", "torch==2.1"]},
)
"""


@pytest.fixture
def project(tmp_path):
    fresh = os.urandom(8).hex()  # the cache outlives the test

    def project(matrix="", top="", licence="LICENSE", backend="", reason="It is wrong."):
        recipe = RECIPE.format(
            top=top, fresh=fresh, licence=licence, runs=tmp_path / "runs", backend=backend, reason=reason
        )
        source = {"setup.py": SETUP, "demo/__init__.py": "answer = 41", "LICENSE": "MIT", "NOTICE": "Ours"}
        files = {f"recipes/demo/source/{name}": text for name, text in source.items()}
        write(tmp_path, {"matrix.toml": MATRIX + matrix, "recipes/demo/recipe.toml": recipe, **files})
        return tmp_path / "matrix.toml"

    return project


def requirements(wheel):
    with WheelFile(wheel) as file:
        return sorted(file.headers("METADATA").get_all("Requires-Dist", ()))


def test_only_what_goes_with_torch_moves_to_the_extra(project):
    recipe = load_project(project()).recipes["demo"]
    moved = ["triton==3.1.0", "nvidia-cublas-cu12", "nvidia-cuda-runtime", "nvidia-cusparselt-cu13"]
    kept = ["nvidia-cutlass", "nvidia-cutlass-dsl>=4", "nvidia-cudnn-frontend"]
    expected = [*(f'{each}; extra == "with-torch"' for each in moved), *kept]
    assert requirements_for(recipe, [*moved, *kept]) == expected


def test_without_an_abi_it_gets_the_variant_that_it_can_have(project):
    plan = make_plan(load_project(project()))
    assert [(build.abi, build.subchannel) for build in plan.builds] == [("exact", "")]
    assert not plan.excluded
    for asked in (
        load_project(project('abi = "stable"')),
        load_project(project(), Overrides(abi=["stable"])),
    ):
        ((_, reason),) = make_plan(asked).excluded
        assert 'use abi = "exact"' in reason


@pytest.mark.linux
@pytest.mark.network
def test_it_keeps_its_requirements_and_new_metadata_does_not_build_it_again(
    project, order_of, shared_host, tmp_path
):
    def make(host=shared_host, **changes):
        return order_of(project('abi = "exact"', **changes), host).make(JobPool(1, 8)).wheel

    with pytest.raises(InputError, match="COPYING is not in the source"):
        make(licence="COPYING")
    first = make()
    assert requirements(first) == [
        "Hydra_Core>=1",
        "einops",
        'pytest; extra == "dev"',
        'six; os_name == "nt"',
        'torchvision>=0.20; extra == "with-torch"',
    ]
    assert not [finding for finding in audit_wheel(first).findings if finding.check == "dependencies"]

    top = 'summary = "New"\nlicense = "MIT"\nrequires = ["hydra-core>=1.3", "tqdm"]'
    second = make(top=top, licence="NOTICE", backend="gigabytes-per-job = 1", reason="Off by one.")
    assert set(requirements(second)) ^ set(requirements(first)) == {
        "Hydra_Core>=1",
        "hydra-core>=1.3",
        "tqdm",
    }
    with WheelFile(second) as file:
        assert file.info("licenses/NOTICE") == b"Ours"
    assert (tmp_path / "runs").read_text() == "x"

    make(backend='env.FAST = "1"')
    assert (tmp_path / "runs").read_text() == "xx"


@pytest.mark.linux
@pytest.mark.network
def test_fetch_learns_the_requirements_without_a_build(project, order_of, shared_host, tmp_path):
    order = order_of(project('abi = "exact"', top='requires = ["tqdm"]'), shared_host)
    assert {"einops", "tqdm", 'torchvision>=0.20; extra == "with-torch"'} < set(order.requirements())
    assert not (tmp_path / "runs").exists()


@pytest.mark.linux
@pytest.mark.network
def test_a_build_requirement_that_needs_torch_brings_no_second_one(project, order_of, shared_host, tmp_path):
    name, content = samples.wheel("helper", "1.0", requires=["torch"])
    (tmp_path / name).write_bytes(content)
    job = order_of(project(), shared_host).job()
    tools = backend.build_tools([f"helper @ {(tmp_path / name).as_uri()}"], backend.build_python(job), job)
    assert [info.stem for info in tools.glob("*.dist-info")] == ["helper-1.0"]


@pytest.mark.linux
@pytest.mark.network
def test_a_wheel_with_credentials_is_not_kept_as_the_backend_made_it(
    project, order_of, shared_host, tmp_path
):
    matrix = project()
    setup = tmp_path / "recipes/demo/source/setup.py"
    setup.write_text(SETUP.replace('"einops"', '"einops @ https://me:s3cret-word@files.invalid/einops.zip"'))
    host = replace(shared_host, settings=Settings(shared_cache=str(tmp_path / "share")))
    wheel = order_of(matrix, host).make(JobPool(1, 8)).wheel
    assert any(text.endswith("https://files.invalid/einops.zip") for text in requirements(wheel))
    assert [path.name for path in (tmp_path / "share").glob("v*/*")] == ["wheels"]
