"""Puts all that was learned about a project into the tables of its recipe."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelkiln.fetch import folders
from wheelkiln.model import compat
from wheelkiln.model.findings import few
from wheelkiln.model.torch_family import goes_with_torch
from wheelkiln.pipeline.new import imports, licences
from wheelkiln.pipeline.new.contents import Contents, find_contents
from wheelkiln.pipeline.new.declaration import Run, Runner, recorded_metadata
from wheelkiln.pipeline.new.draft import Table
from wheelkiln.pipeline.new.native import COMPILED, Native, Tree
from wheelkiln.pipeline.new.switches import SetupText, Switches
from wheelkiln.system.errors import InputError
from wheelkiln.system.secrets import without_credentials

OVERLAY = "generated"
_NOTICE = "LICENSE-STATEMENT"
_LITTER = re.compile(r"(^|/)(__pycache__|[^/]*\.egg-info|\.eggs)/")
_FIRST_STABLE_LIBTORCH = "2.10"


class Writer:
    """`tables` is the recipe, and `overlay` the files that go beside it."""

    def __init__(self, runner: Runner, run: Run, recipes: Path) -> None:
        assert run.declared
        self.runner, self.run, self.declared, self.origin = runner, run, run.declared, runner.origin
        self.recorded = recorded_metadata(self.origin.files)
        self.script = SetupText(runner.file("setup.py"))
        after = folders.list_files(run.tree)
        self.tree = Tree(
            {
                name: path
                for name, path in after.items()
                if name not in run.blanks and not _LITTER.search(name)
            }
        )
        self.name = self._name()
        self.overlay: dict[str, bytes] = {}
        self.top, self.source = Table(), Table(f"[sources.{self.origin.source}]")
        self.pin = Table(f"[[sources.{self.origin.source}.pins]]")
        self.settings, self.checks = Table("[compile]"), Table("[checks]")
        self.backend = Table("[backend]")
        self._describe()
        self._pin(recipes / self.name)
        contents = find_contents(self.declared, self.tree)
        native = self._compiled(contents)
        used = [*contents.shipped.values(), *(native.reached if native else ()), f"{runner.project}/setup.py"]
        if native:
            self._generated(used, contents)
        self._licence(used)
        self._dependencies(contents)
        self._caveats()
        self.tables = [
            self.top,
            self.source,
            self.pin,
            *(native.modules if native else ()),
            self.settings,
            self.backend,
            self.checks,
        ]

    def _name(self) -> str:
        name = canonicalize_name(self.declared.name or self.recorded.get("Name", ""))
        if not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", name) or name == "unknown":
            raise InputError(
                f"The project's name, {name!r}, cannot be a wheel's.",
                "Give it one in setup.py or pyproject.toml.",
            )
        return name

    def _describe(self) -> None:
        machine, top = self.runner.machine, self.top
        switched = f", and with {self.run.switches}" if self.run.switches else ""
        top.note(
            "name",
            f"Written by `wheelkiln new`, from what setup.py declares for torch {machine.environment.torch} "
            f"and CUDA {machine.cuda}{switched}.",
        )
        top.put("name", self.name)
        top.put("summary", " ".join(self.declared.summary.split()))
        top.put("homepage", without_credentials(next(iter(self.declared.urls), "")))

    def _pin(self, folder: Path) -> None:
        self.version = ""
        for text in (
            self.origin.version if self.origin.source == "pypi" else "",
            self.recorded.get("Version", ""),
            self.declared.version,
            self.origin.version,
        ):
            try:
                version = Version(text)
            except InvalidVersion:
                continue
            if any(version.release):
                self.version = version.public.rpartition("!")[2]
                break
        if not self.version:
            self.version = "0.0.0"
            self.pin.ask("version", "The project states no version. Give it one.")
        self.pin.put("version", self.version)
        for note in self.origin.notes:
            self.pin.note("version", note)
        for key, value in self.origin.pin.items():
            self.pin.put(key, _from(folder, value) if isinstance(value, Path) else value)
        self.pin.put("python", _pythons(self.declared.python))

    def _compiled(self, contents: Contents) -> Native | None:
        extensions = [
            each for each in self.declared.extensions if any(name.endswith(COMPILED) for name in each.sources)
        ]
        extensions.sort(key=lambda each: each.name)  # setup.py may list them as the disk does
        if not extensions:
            self.source.ask(
                "builder",
                "The project declares no extension with C++ or CUDA files, so its own build is used, for "
                "each torch apart. For a `stable` wheel, remove this line and list its files in "
                "[[modules]] tables.",
            )
            self.source.put("builder", "backend")
            self.pin.put("project", self.runner.project != "." and self.runner.project)
            self._backend()
            return None
        if others := [each.name for each in self.declared.extensions if each not in extensions]:
            self.source.ask(
                "builder",
                f"{few(others)} has no C++ or CUDA files, and is left out. If the package needs it, set "
                'builder = "backend".',
            )
        if contents.strays:
            self.settings.note(
                "packages", f"setup.py would also install {few(contents.strays)}, at the top level."
            )
        self.settings.put("packages", list(contents.packages.values()))
        self.settings.put("python-files", list(contents.python_files.values()))
        self._layout(contents)
        self._syntax(contents)
        # setup.py defines these on Windows alone, and they do no harm elsewhere.
        exports = [text for text in self.script.texts if re.fullmatch(r"[A-Za-z]\w*_EXPORTS", text)]
        for extension in extensions:
            extension.defines += exports
        native = Native(extensions, self.tree, self.runner.project, self.settings)
        if native.is_for_stable_libtorch:
            self.source.put("route", "libtorch")
            self.source.put("torch-floor", _FIRST_STABLE_LIBTORCH)
        return native

    def _layout(self, contents: Contents) -> None:
        """A layout leaves a file out by listing all others, which would lose those that a folder gains."""
        is_folder, unfit = "folder" in self.origin.pin, few(contents.unfit)
        if contents.unfit and is_folder:
            self.source.ask(
                "layout",
                f"The wheel must not have {unfit}: old binaries, or not Python 3. Delete or mend them, or "
                "list them in the folder's .gitignore.",
            )
        elif contents.unfit:
            self.source.ask(
                "layout",
                f"The layout leaves out {unfit}: old binaries, or not Python 3. Check that the package does "
                "without them.",
            )
        if is_folder and "." in contents.moves:
            self.source.ask(
                "layout",
                "The package is the folder's top, so the layout lists what is there today. Add each file "
                "that you put there later.",
            )
        self.source.put("layout", contents.layout(self.origin.files, () if is_folder else contents.unfit))

    def _syntax(self, contents: Contents) -> None:
        minor = max(contents.newer.values(), default=0)
        stated = self.pin.values.get("python")
        if minor and (not stated or f"3.{minor - 1}" in SpecifierSet(stated)):
            files = few(name for name, first in contents.newer.items() if first == minor)
            self.pin.ask(
                "python",
                f"The syntax of {files} needs Python 3.{minor}, so no older one is served. Rewrite that if "
                "you need one.",
            )
            self.pin.put("python", f">=3.{minor}")

    def _backend(self) -> None:
        """Its build must see what setup.py saw here."""
        switches, table = self.run.switches, self.backend
        secrets = switches.secrets()
        table.put("env", {name: value for name, value in switches.variables.items() if value not in secrets})
        if hidden := [name for name, value in switches.variables.items() if value in secrets]:
            table.ask(
                "env", f"setup.py was also given {few(hidden)}, left out as secret. Set it for each build."
            )
        if switches.arguments:
            table.ask(
                "config-settings",
                f"setup.py was given {Switches(arguments=switches.arguments)}, which its build does not get. "
                "Pass that with `config-settings`, or with an edit of setup.py.",
            )

    def _generated(self, used: Sequence[str], contents: Contents) -> None:
        for name in sorted(set(used).intersection(self.tree.files)):
            content, before = self.tree.files[name].read_bytes(), self.origin.files.get(name)
            if not before or folders.content(before) != content:
                self.overlay |= dict.fromkeys([name, *contents.copies_of(name)], content)
        if self.overlay:
            self.source.note(
                "overlay", f"setup.py writes {few(self.overlay)}. The overlay has what it wrote for this pin."
            )
            self.source.put("overlay", [OVERLAY])

    def _licence(self, used: Sequence[str]) -> None:
        files = licences.licence_files(self.tree, used)
        said = licences.stated(self.declared.licence, self.declared.classifiers)
        shown = {name: licences.in_text(self.tree.text(name)) for name in files}
        expression = licences.expression(said, list(shown.values()))
        at_top = [each for name, each in shown.items() if each and "/" not in name]
        if said and at_top and not any(each.removesuffix("-only") in said for each in at_top):
            self.top.note("license", f"The metadata says {said}, and the licence file is {few(at_top)}.")
        statements = [
            each
            for each in (self.declared.licence, *self.declared.classifiers)
            if each and (each == self.declared.licence or each.startswith("License ::"))
        ]
        if not expression and (files or statements):
            expression = f"LicenseRef-{self.name}"
            self.top.note(
                "license",
                f"It is no licence that wheelkiln knows. Read {few(files) or 'the metadata'} before you "
                "share the wheel.",
            )
        self.top.put("license", expression)
        if not files and statements:
            lines = [
                f"The source of {self.name} {self.version} has no licence file. Its metadata states:",
                "",
                *statements,
            ]
            self.overlay[_NOTICE] = "\n".join([*lines, ""]).encode()
            self.source.put("overlay", [OVERLAY])
            self.source.note(
                "licenses", "The source has no licence file, so the overlay has one that quotes its metadata."
            )
            files = [_NOTICE]
        elif not files:
            self.source.ask(
                "licenses",
                "The source states no licence, and the audit passes no wheel without one. Get its terms "
                "from the makers, put them in an overlay and name the file here.",
            )
        self.source.values["licenses"] = files

    def _requirements(self) -> list[Requirement]:
        declared = self.declared
        found = imports.parsed(declared.requires)
        for extra, lines in declared.extras.items():
            if extra.startswith(":"):  # an old way to write a marker
                found += imports.parsed(f"{line}; {extra[1:]}" for line in lines)
        if lacking := [name for name in self.run.blanks if "requirements" in name.lower()]:
            records = (
                path for name, path in self.origin.files.items() if name.endswith(".egg-info/requires.txt")
            )
            kept = [re.split(r"(?m)^\[", folders.plain(path).decode(errors="replace"))[0] for path in records]
            recorded = imports.parsed(self.recorded.get_all("Requires-Dist") or kept)
            found += [each for each in recorded if "extra" not in str(each.marker)]
            if not recorded:
                self.top.ask(
                    "requires",
                    f"setup.py reads {few(lacking)}, which the source lacks. Add what the package needs.",
                )
        return list(dict.fromkeys(found))

    def _dependencies(self, contents: Contents) -> None:
        declared = self._requirements()
        requires = [each for each in declared if not goes_with_torch(each)]
        if left := [each.name for each in declared if each not in requires and each.name.lower() != "torch"]:
            self.top.note(
                "requires",
                f"It also needs {few(left)}, left out like torch so that no installer replaces the user's.",
            )
        self.top.put("requires", [without_credentials(str(each)) for each in requires])
        modules = contents.modules(self.tree)
        tops = [name for name in (*contents.packages, *contents.python_files) if name in modules]
        # A namespace, which has no __init__.py, is imported through the packages in it.
        tops += [
            name
            for name in self.declared.packages
            if name in modules and name.count(".") == 1 and name.partition(".")[0] not in modules
        ]
        built = [each.name for each in self.declared.extensions]
        # Where one package has the project's name, the others are its tools, with needs of their own.
        names = [name for name in tops if canonicalize_name(name) == self.name] or tops
        self.checks.put("names", {name: [] for name in names})
        own = {name.partition(".")[0] for name in (*modules, *built)}
        parents = [
            ".".join(parts[:count])
            for parts in (name.split(".") for name in built)
            for count in range(1, len(parts))
        ]
        listed = (
            self.tree.text(name) for name in self.tree.files if re.search(r"requirements[^.]*\.txt$", name)
        )
        mentioned = [
            *declared,
            *imports.parsed([*(line for lines in self.declared.extras.values() for line in lines), *listed]),
        ]
        needed: list[str] = []
        unknown: list[str] = []
        for module in sorted(imports.imported_from_outside([*names, *parents], modules, own)):
            if not imports.provider(module, requires):
                known = imports.provider(module, mentioned)
                name = imports.well_known(module) or (known.name if known else "")
                (needed if name else unknown).append(name or module)
        if needed:
            self.checks.note(
                "requires", "Importing the package needs these too, so its users must have them."
            )
        self.checks.put("requires", needed)
        if unknown:
            self.checks.ask(
                "requires",
                f"The package imports {few(unknown)}. Unless a dependency brings that, add its distribution "
                "here.",
            )
        self.checks.note(
            "kernel-test",
            'Nothing tests its kernels yet. Add a pytest file, as kernel-test = "test_kernels.py".',
        )

    def _caveats(self) -> None:
        run, top = self.run, self.top
        if run.stand_ins:
            top.note("name", f"setup.py imports {few(run.stand_ins)}, for which it was given a dummy.")
        if run.seen("asked-gpu") or any(event["command"][0] == "nvidia-smi" for event in run.seen("tool")):
            top.note("name", f"setup.py asked for the GPU, and was told sm{min(self.runner.machine.sms)}.")
        unset = [name for name in self.script.variables if name not in run.switches.variables]
        unset += [
            word
            for word in self.script.arguments
            if word.startswith("--") and word not in run.switches.arguments
        ]
        if unset:
            top.note(
                "name", f"It also looks at {', '.join(dict.fromkeys(unset))}, which --env and --arg can set."
            )
        for event in run.seen("command-failed"):
            self.source.ask(
                "",
                f"The project's own {event['command']} step stopped with {event['error']}. Add what it "
                "would have made.",
            )
        if wanted := [event["what"] for event in run.seen("download")]:
            self.source.note(
                "", f"setup.py was not let download {few(dict.fromkeys(map(without_credentials, wanted)))}."
            )
        if self.declared.unsupported and self.source.values.get("builder") != "backend":
            self.settings.note(
                "packages", f"The wheel goes without the project's {few(self.declared.unsupported)}."
            )


def _from(folder: Path, place: Path) -> str:
    """Relative where that is likely to hold on a teammate's machine too."""
    here = folder.resolve()
    near = place.is_relative_to(here.parents[min(2, len(here.parents) - 1)])
    return str(PurePosixPath(Path(os.path.relpath(place, here)).as_posix())) if near else place.as_posix()


def _pythons(requires_python: str) -> str:
    """Its lower bound, if that rules out a Python that wheelkiln builds for."""
    try:
        bounds = [
            Version(each.version) for each in SpecifierSet(requires_python) if each.operator in (">=", "~=")
        ]
    except (InvalidSpecifier, InvalidVersion):
        return ""
    floor = max(bounds, default=None)
    return (
        f">={floor.major}.{floor.minor}" if floor and floor.release[:2] > compat.stable_python()[:2] else ""
    )
