"""Files from a second download on the package index."""

import shutil
import zipfile

import pytest

from wheelkiln.config.matrix import load_recipe
from wheelkiln.fetch import sources
from wheelkiln.system.errors import KilnError
from wheelkiln.system.files import sha256_file

RECIPE = """\
name = "thing"
modules = [{{ name = "thing._k", files = ["k.cu"] }}]
edits = [{{ file = "third/lib.h", find = "//", replace = "// edited,", kind = "fix", reason = "why" }}]
[sources.own]
pins = [{{ version = "1.0", folder = "code" }}]
[sources.own.inputs.lib]
{kind} = "Some.Lib == 4.2"
sha256 = "{sha256}"
layout = {{ "{inside}" = "third" }}
"""
FILES = {
    "some_lib-4.2.0-py3-none-linux_x86_64.whl": {"lib/include/lib.h": "// linux", "x.dist-info/RECORD": ""},
    "some_lib-4.2.0-py3-none-win_amd64.whl": {"lib/include/lib.h": "// windows", "x.dist-info/RECORD": ""},
    "some_lib-4.2.zip": {"some_lib-4.2/lib/include/lib.h": "// sdist", "some_lib-4.2/setup.py": ""},
}


@pytest.fixture
def prepare(tmp_path, host, monkeypatch):
    listed = tmp_path / "simple/some-lib"
    listed.mkdir(parents=True)
    monkeypatch.setenv("PIP_INDEX_URL", listed.parent.as_uri())
    for name, members in FILES.items():
        with zipfile.ZipFile(listed / name, "w") as archive:
            for member, text in members.items():
                archive.writestr(member, text)
    hashes = {name: sha256_file(listed / name) for name in FILES}
    (tmp_path / "thing/code").mkdir(parents=True)
    (tmp_path / "thing/code/k.cu").write_text("")

    def prepare(name, inside="lib/include"):
        kind = "wheel" if name.endswith(".whl") else "sdist"
        text = RECIPE.format(kind=kind, sha256=hashes.get(name, "0" * 64), inside=inside)
        (tmp_path / "thing/recipe.toml").write_text(text)
        recipe = load_recipe(tmp_path / "thing/recipe.toml")
        return sources.prepare(recipe, "own", recipe.sources["own"].pins[0], host.downloader).tree

    return prepare


def test_the_hash_chooses_the_file_and_edits_reach_it(prepare, tmp_path):
    texts = [(prepare(name) / "third/lib.h").read_text() for name in FILES]
    assert texts == ["// edited, linux", "// edited, windows", "// edited, sdist"]
    shutil.rmtree(tmp_path / "simple")
    (tmp_path / "thing/code/k.cu").write_text("// a change needs no second download")
    assert sorted(path.name for path in prepare("some_lib-4.2.zip").rglob("*")) == ["k.cu", "lib.h", "third"]


def test_other_bytes_and_a_wrong_layout_are_refused(prepare):
    with pytest.raises(KilnError, match="not the pinned 0000"):
        prepare("another.whl")
    with pytest.raises(KilnError, match=r"inputs\.lib: layout: the source has no headers"):
        prepare("some_lib-4.2.zip", inside="headers")
