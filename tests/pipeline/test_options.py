"""One index with a full wheel and a smaller one, whose recipe also takes its kernel test from the source."""

import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

from tests.index.samples import tool
from tests.pipeline.conftest import Team
from wheelkiln.binary.archive import code_of
from wheelkiln.client.choice import merit
from wheelkiln.index.grid import awaiting
from wheelkiln.index.ledger import Ledger
from wheelkiln.model.axes import TorchVersion
from wheelkiln.model.catalog import Channel

pytestmark = [pytest.mark.linux, pytest.mark.network, pytest.mark.slow]

CHANNEL = "index/cu130-torch2.11.0"
# "zero" sorts above "stable" and "sm86", so only its place in the version can keep it below.
MORE = """
[options.zero]
summary = "It greets briefly."

[[edits]]
options = ["zero"]
file = "native.cpp"
find = '"hello"'
replace = '"hi"'
kind = "fix"
reason = "the option"

[checks]
kernel-test = "checks/test_kernel.py"
from-source = { "tests/test_theirs.py" = "theirs.py" }
"""
THEIRS = "EXPECTED = 'hello'\n"
FULL, SMALL = "1.0+stable.1", "1.0+stable.zero.1"


def run(team, *args, status=0):
    command = [sys.executable, "-m", "wheelkiln", *map(str, args)]
    done = subprocess.run(command, cwd=team.folder, env=team.env, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def wheel_of(team, version):
    return next((team.folder / "index/files/tiny").glob(f"tiny-{version}-*.whl"))


@pytest.fixture(scope="module")
def both(tmp_path_factory, warm_cache):
    team = Team(tmp_path_factory.mktemp("options"), warm_cache)
    recipe = team.tiny(more=MORE)
    for name, text in {
        "checks/test_kernel.py": "import theirs\n",
        "source/tests/test_theirs.py": THEIRS,
    }.items():
        (recipe / name).parent.mkdir()
        (recipe / name).write_text(text)
    team.matrix("[packages.tiny]")
    team.build()
    team.build("--option", "Zero")
    return team


@pytest.mark.parametrize(
    ("places", "version", "greeting"),
    [([""], FULL, "hello"), (["option-zero"], SMALL, "hi"), (["option-zero", ""], FULL, "hello")],
)
def test_pip_takes_the_smaller_wheel_only_from_its_own_address(both, tmp_path, places, version, greeting):
    first, *more = ((both.folder / CHANNEL / place / "simple").as_uri() for place in places)
    extra = [f"--extra-index-url={url}" for url in more]
    tool("pip", "install", "--no-deps", "--target", tmp_path, "--index-url", first, *extra, "tiny")
    assert (tmp_path / f"tiny-{version}.dist-info").is_dir()
    asked = [sys.executable, "-c", "import tiny; print(tiny.greeting())"]
    assert subprocess.check_output(asked, cwd=tmp_path, text=True).strip() == greeting
    metadata = (tmp_path / f"tiny-{version}.dist-info/METADATA").read_text()
    assert ("(option zero: It greets briefly.)" in metadata) == (version == SMALL)


def test_the_client_prefers_the_full_wheel_though_the_other_was_built_later(both):
    wheels = Channel.loads((both.folder / CHANNEL / "catalog.json").read_bytes(), "catalog").wheels
    assert {str(w.version): (w.subchannel, w.preferred, w.yanked) for w in wheels} == {
        FULL: ("", False, None),
        SMALL: ("option-zero", False, None),
    }
    full, small = sorted(wheels, key=lambda wheel: wheel.subchannel)
    newer = replace(small, path=small.path.replace("1.0+", "2.0+"))
    assert merit(replace(full, subchannel="sm86"), [86]) > merit(newer, [86])


def test_neither_retires_the_other_or_shares_its_failures(both):
    assert "tiny-1.0" not in run(both, "retire", "--keep", "1")
    assert not code_of(wheel_of(both, SMALL)).reaches(code_of(wheel_of(both, FULL)), 86)


def test_a_new_torch_is_tried_with_both(both):
    ledger = Ledger.parse((both.folder / "index/ledger.json").read_bytes(), "ledger")
    assert {str(entry.version) for entry in awaiting(ledger, TorchVersion.parse("2.12.0"))} == {FULL, SMALL}


def test_it_is_not_published_for_a_matrix_that_asks_for_the_full_wheel(both):
    said = run(both, "publish", wheel_of(both, SMALL), "--index", "other", status=1)
    assert "its option is zero, and matrix.toml asks for full" in said


def test_a_bundle_has_the_test_from_the_source_without_the_source(both, tmp_path):
    source = both.folder / "recipes/tiny/source"
    source.rename(tmp_path / "away")
    try:
        run(both, "verify", wheel_of(both, SMALL), "--bundle", "--out", tmp_path)
    finally:
        (tmp_path / "away").rename(source)
    for bundle in (*tmp_path.glob("*.pyz"), *(both.folder / "index/tests").glob("tiny-*")):
        assert zipfile.ZipFile(bundle).read("recipe/checks/theirs.py").decode() == THEIRS
    assert list(tmp_path.glob("*.pyz"))
    assert list((both.folder / "index/tests").glob("tiny-*"))
