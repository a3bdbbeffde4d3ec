"""`build --shard` on the canary, with a cache of its own for each machine."""

import json
import shutil
from pathlib import Path

import pytest

from tests.pipeline.conftest import Team
from wheelkiln.cli import main
from wheelkiln.store.shared import SharedFolder

FILES = ["bridge/src/bridge.cpp", "csrc/pybind.cpp", "csrc/scale.cu"]
BACKEND = '[sources.own]\nbuilder = "backend"\npins = [{ version = "1.0", folder = "." }]\n'


@pytest.fixture
def run(monkeypatch, capsys):
    def run(team, *args, status=0):
        monkeypatch.chdir(team.folder)
        monkeypatch.setenv("WHEELKILN_CACHE", str(team.cache))
        monkeypatch.delenv("WHEELKILN_SHARED_CACHE", raising=False)
        try:
            ended = main(["build", *map(str, args)])
        except SystemExit as refusal:
            ended = refusal.code
        out, said = capsys.readouterr()
        assert ended == status, said
        return {**(json.loads(out or "{}") if "--json" in args else {}), "out": out, "said": said}

    return run


def results(report):
    return {file["file"]: file["result"] for file in report["shard"]["files"]}


def with_own_backend(team):
    (team.folder / "recipes/own").mkdir(parents=True)
    (team.folder / "recipes/own/recipe.toml").write_text(f'name = "own"\n{BACKEND}')
    return '[packages.own]\nabi = "exact"\n'


@pytest.mark.parametrize("text", ["0/4", "5/4", "1/0", "1", "1/", "a/b", "-1/2", "1/2/3", "1.0/2", "²/4", ""])
def test_bad_numbers_are_refused(run, tmp_path, text):
    said = run(Team(tmp_path, tmp_path / "cache"), f"--shard={text}", status=2)["said"]
    assert f"{text!r} is not I/N with I from 1 to N" in said


@pytest.mark.linux
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--shard needs a shared cache"),
        (["--shared-cache", "https://cache.invalid/a", "--offline"], "on a server with --offline"),
        (["--shared-cache", "share", "--dry-run"], "cannot go with --dry-run"),
        (["--shared-cache", "share", "--driver", "cibuildwheel"], "caches no objects"),
        (["--shared-cache", "share"], "its own backend builds it in one piece"),
    ],
)
def test_a_shard_that_could_do_nothing_is_refused(run, tmp_path, flags, words):
    team = Team(tmp_path, tmp_path / "cache")
    team.matrix(with_own_backend(team))
    assert words in run(team, "--shard", "1/2", *flags, status=2)["said"]


@pytest.mark.linux
@pytest.mark.network
class TestOnTheCanary:
    @pytest.fixture
    def whole(self, team):
        """The canary's wheel from one build, which leaves its objects in that machine's cache alone."""
        team.matrix("[packages.canary]")
        return Path(team.build("--out", "out")["wheels"][0]["path"])

    @pytest.fixture
    def share(self, tmp_path):
        return tmp_path / "share"

    @pytest.fixture
    def shard(self, run, share):
        def shard(team, which, *args, status=0):
            return run(team, "--json", "--shared-cache", share, "--shard", which, *args, status=status)

        return shard

    @pytest.fixture
    def machine(self, tmp_path, new_cache):
        def machine(name):
            team = Team(tmp_path / name, new_cache())
            team.matrix("[packages.canary]")
            return team

        return machine

    def test_shards_give_the_bytes_of_one_build(self, whole, team, machine, shard, run, share):
        cold, last = machine("cold"), machine("last")
        first = shard(cold, "1/2")
        assert results(first) == {"csrc/scale.cu": "compiled"}
        assert first["wheels"] == [] and sorted(path.name for path in cold.folder.iterdir()) == [
            "matrix.toml"
        ]
        assert not list(share.glob("*/wheels"))
        assert [float(file.read_text()) > 0 for file in share.glob("*/timings/*")] == [True]

        # By now the shared cache has an object and its time, and this machine has all, with other times.
        assert results(shard(team, "2/2")) == dict.fromkeys(FILES[:2], "uploaded")
        assert results(shard(last, "1/2")) == {"csrc/scale.cu": "cached"}

        linked = run(last, "--json", "--shared-cache", share, "--out", "out")
        assert "(0 of 3 files to compile)" in linked["said"] and "warning" not in linked["said"]
        assert Path(linked["wheels"][0]["path"]).read_bytes() == whole.read_bytes()

        again = shard(cold, "2/2")["shard"]
        assert not again["files"] and again["skipped"][0]["reason"] == "its wheel is in the shared cache"

    def test_recorded_seconds_decide_and_spare_shards_have_nothing_to_do(self, whole, team, shard, share):
        shard(team, "1/1")
        shutil.rmtree(share / "v1/objects")  # which this machine believes to be there
        seconds = iter(["700", "600", "nan"])
        for file in sorted((share / "v1/timings").iterdir()):
            file.write_text(next(seconds))
        shares = [shard(team, f"{number}/4")["shard"]["files"] for number in (4, 3, 2, 1)]
        assert [[file["seconds"] for file in files] for files in shares] in (
            [[], [guess], [600], [700]] for guess in (3, 10)
        )
        assert sorted((f["file"], f["result"]) for files in shares for f in files) == [
            (file, "uploaded") for file in FILES
        ]

    @pytest.mark.parametrize("lost", ["-manifest.zip", ".zip"])
    def test_a_shard_whose_upload_fails_has_failed(self, whole, team, shard, monkeypatch, lost):
        def put(self, name, source, put=SharedFolder.put):
            if "/objects/" in name and name.endswith(lost):
                raise OSError("the disk is full")
            put(self, name, source)

        with monkeypatch.context() as patch:
            patch.setattr(SharedFolder, "put", put)
            failed = shard(team, "1/2", status=1)
        assert results(failed) == {"csrc/scale.cu": "failed"}
        assert "scale.cu was not uploaded" in failed["failed"][0]["message"]
        assert "the disk is full" in failed["failed"][0]["message"]
        assert results(shard(team, "1/2")) == {"csrc/scale.cu": "uploaded"}

    def test_a_shared_cache_that_cannot_be_used_stops_it_before_any_compile(self, machine, shard, share):
        share.write_text("a file")
        cold = machine("cold")
        assert f"cannot use the shared cache {share}" in shard(cold, "1/2", status=1)["said"]
        assert not cold.objects()

    def test_the_last_job_names_a_missing_shard_and_does_its_work(
        self, whole, team, machine, shard, run, share
    ):
        shard(team, "2/2")
        linked = run(machine("last"), "--json", "--shared-cache", share, "--out", "out")
        assert (
            "lacks what shard 1/2 was to compile, so that is compiled here: csrc/scale.cu." in linked["said"]
        )
        assert Path(linked["wheels"][0]["path"]).read_bytes() == whole.read_bytes()

    def test_builds_share_their_gpu_code_and_other_builders_are_left(self, whole, team, shard, run, share):
        team.matrix(f"[packages.canary]\n{with_own_backend(team)}", os=["linux", "windows"])
        assert results(shard(team, "1/1", "canary", "--os", "windows")) == {"csrc/scale.cu": "uploaded"}
        both = shard(team, "1/1")["shard"]
        assert sorted(file["file"] for file in both["files"]) == FILES
        assert [each["build"][:4] for each in both["skipped"]] == ["own-"]
        printed = run(team, "--shared-cache", share, "--shard", "1/1")["out"]
        assert (
            "Shard 1/1 has 3 of the 3 files, and is done" in printed and "No shard compiles own-" in printed
        )

    def test_a_file_that_does_not_compile_fails_its_shard(self, team, shard):
        recipe = team.tiny(source="#error on purpose") / "recipe.toml"
        recipe.write_text(recipe.read_text().replace("files =", 'seconds = { "*.cpp" = 99 }\nfiles ='))
        team.matrix("[packages.tiny]")
        failed = shard(team, "1/2", status=1)
        assert results(failed) == {"native.cpp": "failed"}
        assert "native.cpp does not compile" in failed["failed"][0]["message"]
