from dataclasses import replace

import pytest

from tests.gate.samples import write
from wheelkiln.gate.runner.checks import run_import_test

MODULES = {"demo": ["answer.real"], "demo.inner": []}
HIDING = "answer = 42\ntry:\n    from . import inner\nexcept ImportError:\n    pass\n"


def run(target, inner="", script=None, modules=MODULES, requires=()):
    write(target.root, {"demo/__init__.py": HIDING, "demo/inner.py": inner})
    path = write(target.scratch, {"script.py": script}) / "script.py" if script else None
    return run_import_test(target, modules, requires, path)


def test_a_sound_package_passes_and_names_its_environment(target):
    outcome = run(target, script="import demo, os; assert os.environ['WHEELKILN_SMS'] == '80,86'")
    assert outcome.result == "passed"
    assert outcome.details == {"modules": {"demo": "ok", "demo.inner": "ok"}, "script": "ok"}
    assert (outcome.environment["torch"], outcome.environment["cuda"]) == ("2.11.0", "13.0")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"inner": "raise ImportError('undefined symbol')"}, "demo.inner: ImportError: undefined symbol"),
        ({"inner": "import os; os._exit(0)"}, "demo: ended the process"),
        ({"inner": "import atexit, os; atexit.register(os._exit, 9)"}, "leaving Python: ended"),
        ({"modules": {"demo": ["_private"]}}, "demo: lacks _private"),
        ({"modules": {"json": []}}, "json: another copy was imported"),
        ({"modules": {}}, "the wheel holds no module"),
        ({"script": "import sys; sys.exit('no cubin')"}, "the recipe's script: no cubin"),
        ({"script": "assert False, 'accepted'"}, "the recipe's script: AssertionError: accepted"),
    ],
)
def test_each_fault_fails(target, fault, reason):
    outcome = run(target, **fault)
    assert outcome.result == "failed"
    assert outcome.reason.startswith(reason)


def test_what_the_machine_lacks_is_not_the_wheels_fault(target):
    assert (
        run(target, requires=["torch", "not-here"]).reason
        == "this Python lacks not-here, which the wheel needs"
    )
    assert run(replace(target, executable=target.scratch / "nothing")).result == "not run"
    write(target.root, {"torch.py": "raise OSError('a DLL is missing')"})
    outcome = run(target)
    assert (outcome.result, outcome.reason) == ("not run", "torch does not import: OSError: a DLL is missing")


def test_a_package_inside_a_dependencys_package_imports_as_if_installed(target, tmp_path_factory):
    extra = write(tmp_path_factory.mktemp("extra"), {"host/__init__.py": "answer = 42"})
    write(target.root, {"host/plugin/__init__.py": "from host import answer"})
    outcome = run_import_test(
        replace(target, path=(*target.path, extra)), {"host.plugin": ["answer"]}, (), None
    )
    assert (outcome.result, outcome.details["modules"]) == ("passed", {"host.plugin": "ok"})
