"""The small build that tries a toolchain before a long one."""

from types import SimpleNamespace

import pytest

from wheelkiln.config.matrix import find_recipe, load_project
from wheelkiln.pipeline import build
from wheelkiln.plan.planner import make_plan

MATRIX = """
python = "3.12"
torch = "2.11"
cuda = "13.0"
sm = 90
os = "linux"
packages.flash-attn.option = "inference"
"""


class Ordered(Exception):
    pass


def test_it_has_none_of_the_long_builds_option(tmp_path, host, monkeypatch):
    def order(trial, *rest):
        raise Ordered(trial.package, trial.option, trial.subchannel)

    (tmp_path / "matrix.toml").write_text(MATRIX)
    project = load_project(tmp_path / "matrix.toml")
    (long,) = make_plan(project).builds
    assert long.option == "inference"
    monkeypatch.setattr(build, "Order", order)
    with pytest.raises(Ordered) as ordered:
        build._Factory._try_toolchain(
            SimpleNamespace(_host=host, _project=project), long, find_recipe("canary")
        )
    assert ordered.value.args == ("canary", "", "")
