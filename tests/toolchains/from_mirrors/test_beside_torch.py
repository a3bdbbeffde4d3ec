"""What a wheel's tests get: dependencies of dependencies, and never a second torch."""

import os

import pytest
from packaging.requirements import Requirement

from tests.fetch import samples
from tests.fetch.samples import OTHER_CUDA, PYPI_CUDA, PYTHON, TORCH
from wheelkiln.gate.environments import Setting, provide_interpreter
from wheelkiln.model.axes import THIS_PLATFORM
from wheelkiln.pipeline.host import Host, Settings
from wheelkiln.system.children import child_env, run
from wheelkiln.toolchains.uv import NoSuchPackage

pytestmark = [pytest.mark.slow, pytest.mark.linux]


@pytest.fixture
def publish(server, use_mirrors):
    use_mirrors(server.url)
    samples.publish_torch(server)

    def publish(name, version, *requires, code="", index="simple", files=None):
        files = files or {f"{name}/__init__.py": f"{code}\nversion = {version!r}".encode()}
        file, content = samples.wheel(name, version, files, requires)
        server.put(f"{index}/{name}/{file}", content)

    return publish


def provided(host, *requirements, cuda=PYPI_CUDA):
    wanted = list(map(Requirement, requirements))
    setting = Setting(TORCH, PYTHON, cuda)
    return provide_interpreter(setting, THIS_PLATFORM, wanted, host.downloader, stand_in=False)


def printed(interpreter, code):
    env = child_env({"PYTHONPATH": os.pathsep.join(map(str, interpreter.extras))})
    return run([interpreter.executable, "-c", code], env=env).output


def added(interpreter):
    return sorted(info.stem for folder in interpreter.extras for info in folder.glob("*.dist-info"))


def test_dependencies_of_dependencies_are_there_and_stay_for_offline_runs(publish, host):
    publish(
        "hydra", "1.0", "omega", "numpy", "torch>=2", "absent; sys_platform == 'win32'", code="import omega"
    )
    publish("omega", "1.0", "antlr", code="import antlr")
    publish("antlr", "1.0", files={"antlr.pth": b"inner\n", "inner/antlr.py": b""})
    publish("numpy", "0.9")
    publish("torch", "2.12.0")
    found = provided(host, "hydra")
    assert printed(found, "import hydra, torch; print(torch.cuda)") == str(PYPI_CUDA)
    assert added(found) == ["antlr-1.0", "hydra-1.0", "omega-1.0"]
    assert provided(Host(host.cache, Settings(offline=True)), "hydra") == found


def test_torchvision_is_the_one_for_this_torch_and_its_cuda(publish, host):
    publish("pillow", "1.0")
    publish("timm", "1.0", "torchvision")
    publish("torchvision", "0.27.0", "torch==2.12.0", "pillow")
    publish("torchvision", "0.26.0", f"torch=={TORCH}", "pillow")
    publish("torchvision", "0.26.0+cu128", f"torch=={TORCH}", "pillow", index="whl/cu128")
    assert added(provided(host, "timm")) == ["pillow-1.0", "timm-1.0", "torchvision-0.26.0"]
    assert added(provided(host, "timm", cuda=OTHER_CUDA))[-1] == "torchvision-0.26.0+cu128"


def test_a_dependency_that_needs_another_torch_is_refused(publish, host):
    publish("torch", "2.12.0")
    publish("eager", "1.0", "torch>=2.12")
    with pytest.raises(NoSuchPackage, match=rf"eager \(for torch {TORCH}\)"):
        provided(host, "eager")


def test_the_environments_packages_are_used_where_their_versions_suit(publish, server, host):
    name, content = samples.wheel(
        "torch", str(TORCH), {"torch/version.py": b"__version__ = '2.11.0'\ncuda = '13.0'"}, ["triton==3.6.0"]
    )
    server.put(f"simple/torch/{name}", content)
    publish("triton", "3.6.0")
    assert not provided(host, "numpy>=1", "triton>=3.7").extras
    publish("triton", "3.7.0")
    publish("numpy", "0.9")
    publish("setuptools", "2.0")
    publish("kernels", "1.0", "triton>=3.7", "setuptools")
    assert added(provided(host, "kernels", "numpy<1")) == ["kernels-1.0", "numpy-0.9"]
