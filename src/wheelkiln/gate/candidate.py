"""A wheel under test: what it claims, its unpacked files, and which of its recipe's files test it."""

import functools
import hashlib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from wheelkiln.binary.archive import WheelFile, read_provenance, write_file
from wheelkiln.config.matrix import bundled_recipes
from wheelkiln.config.recipe import Recipe
from wheelkiln.gate.runner.checks import Assignment
from wheelkiln.model.cells import Audience, Cell
from wheelkiln.model.provenance import member_for_tests
from wheelkiln.model.torch_family import TORCH_EXTRA
from wheelkiln.model.wheelnames import parse_wheel_name
from wheelkiln.system import children
from wheelkiln.system.errors import InputError, KilnError
from wheelkiln.system.files import digest_of
from wheelkiln.system.text import decode_output

_NEVER = re.compile(
    r"\..*|__pycache__|recipe\.toml|matrix\.toml|wheelhouse|Thumbs\.db|desktop\.ini|.*\.(whl|pyz|evidence\.json)"
)
_MARKS_OF_OUTPUT = ("pyvenv.cfg", "CACHEDIR.TAG", "wheelkiln.pyz")  # an environment, a cache, an index
_PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Candidate:
    wheel: Path
    sha256: str
    recipe: Recipe
    sms: tuple[int, ...]

    @property
    def is_adopted(self) -> bool:
        pins = (pin for source in self.recipe.sources.values() for pin in source.pins)
        return any(pin.wheels.get(self.wheel.name) == self.sha256 for pin in pins)

    @functools.cached_property
    def needs_cuda_torch(self) -> bool:
        """Whether it is linked to a library that torch's CPU build lacks."""
        from wheelkiln.binary.linking import kind_of
        from wheelkiln.binary.wheel import open_wheel

        if self.recipe.standalone:
            return False
        wheel = open_wheel(self.wheel)
        needed = {name.lower() for binary in wheel.binaries.values() for name in binary.needed}
        kinds = {name: kind_of(name) for name in needed - wheel.bundled}
        return any(kind == "cuda" or (kind == "torch" and "cuda" in name) for name, kind in kinds.items())

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """By check, a digest of all that its verdict rests on besides the wheel and the environment."""
        files = self._file_digests
        return {"import": digest_of([*self._import_inputs, files])[:16], "kernel": digest_of(files)[:16]}

    @functools.cached_property
    def former_import_digest(self) -> str | None:
        """Stored evidence may name the import test without its helpers. That holds if it can have none."""
        script = self.recipe.checks.import_test
        text = self.test_files[script].read_text(errors="replace") if script in self.test_files else ""
        others = {Path(part).stem for name in self.test_files if name != script for part in name.split("/")}
        if others and set(re.findall(r"\w+", text)) & {*others, "__file__"}:
            return None
        return digest_of([*self._import_inputs, self.sms if self.recipe.standalone else ()])[:16]

    @property
    def _import_inputs(self) -> list[object]:
        checks = self.recipe.checks
        return [checks.names, self._file_digests.get(checks.import_test or "")]

    @functools.cached_property
    def _file_digests(self) -> dict[str, str]:
        """The same in a checkout on Windows, so that its results count for a publisher on Linux."""
        contents = {name: path.read_bytes() for name, path in self.test_files.items()}
        as_committed = {
            n: data if b"\0" in data else data.replace(b"\r\n", b"\n") for n, data in contents.items()
        }
        return {name: hashlib.sha256(data).hexdigest() for name, data in as_committed.items()}

    @functools.cached_property
    def test_files(self) -> dict[str, Path]:
        return files_of_tests(self.recipe) | self._files_from_source()

    def _files_from_source(self) -> dict[str, Path]:
        """A wheel that was built before the recipe named one lacks it, and the test then fails to load."""
        places = self.recipe.checks.places_from_source
        if not places:
            return {}
        folder = Path(tempfile.mkdtemp(prefix="wheelkiln-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        found = {}
        with WheelFile(self.wheel) as wheel:
            for file, place in places.items():
                if member := wheel.files.get(f"{wheel.dist_info}/{member_for_tests(file)}"):
                    found[place] = folder / place
                    write_file(found[place], wheel.blocks(member))
        return found

    def requirements(self) -> list[Requirement]:
        with WheelFile(self.wheel) as wheel:
            declared = wheel.headers("METADATA").get_all("Requires-Dist", ())
        return requirements_of(self.recipe, [*declared, *former_needs(self.recipe, self.wheel)])

    def assign(self, root: Path) -> Assignment:
        """Unpack the wheel into `root`, and say what is to be tested."""
        provenance = read_provenance(self.wheel)
        with WheelFile(self.wheel) as wheel:
            wheel.unpack(root)
        names = [*_modules_under(root), *(provenance.modules if provenance else ())]
        libraries = {name: _file_of(name, root) for name in (provenance.libraries if provenance else ())}
        listed = {name: list(attributes) for name, attributes in self.recipe.checks.names.items()}
        requirements = self.requirements()
        requires = [requirement.name for requirement in requirements if not requirement.marker]
        with_torch = [each.name for each in requirements if TORCH_EXTRA in str(each.marker)]
        return Assignment(
            filename=self.wheel.name,
            sha256=self.sha256,
            modules={
                name: listed.get(name, []) for name in sorted({*names, *listed}) if name not in libraries
            },
            requires=requires,
            import_test=self.recipe.checks.import_test,
            kernel_test=self.recipe.checks.kernel_test,
            digests=self.digests,
            sms=list(self.sms),
            audience=audience_of(self.wheel),
            declared=_floors(requirements),
            compiles=self._compiles([*requires, *with_torch]),
            libraries=libraries,
        )

    def _compiles(self, requires: Collection[str]) -> bool:
        """A package's own backend can declare requirements that its recipe does not list."""
        checks = self.recipe.checks
        if "compiles_at_run_time" in checks.model_fields_set or not checks.kernel_test:
            return checks.compiles_at_run_time
        names = set(map(canonicalize_name, requires))
        return any(other.checks.compiles_at_run_time for other in bundled_recipes() if other.name in names)


def former_needs(recipe: Recipe, wheel: Path) -> tuple[str, ...]:
    """Those of the recipe's optional needs that this wheel imports, as it is of an earlier build."""
    if not (recipe.client and recipe.optional_needs):
        return ()
    provenance = read_provenance(wheel)
    return () if provenance and recipe.client.needs_unless in provenance.modules else recipe.optional_needs


def requirements_of(recipe: Recipe, declared: Iterable[str]) -> list[Requirement]:
    """What the wheel declares and what its tests need, torch aside."""
    try:
        found = [Requirement(text) for text in (*declared, *recipe.checks.requires)]
    except InvalidRequirement as error:
        raise InputError(f"{recipe.name}: {error}", "Correct the recipe's `requires`.") from None
    return [requirement for requirement in found if canonicalize_name(requirement.name) != "torch"]


def _floors(requirements: Iterable[Requirement]) -> dict[str, str]:
    """The oldest version of each, if it names one and no marker may set it aside. Extras are left out."""
    floors: dict[str, str] = {}
    for requirement in requirements:
        bounds = [s.version for s in requirement.specifier if s.operator in (">=", ">", "==", "~=")]
        if not re.search(r"\bextra\b", str(requirement.marker)):
            floor = bounds[0].removesuffix(".*") if bounds and not requirement.marker else ""
            floors[requirement.name] = floors.get(requirement.name) or floor
    return floors


def claimed_sms(wheel: Path, cells: Sequence[Cell]) -> tuple[int, ...]:
    """The wheel's own, or for a wheel that names none, those of its cells."""
    provenance = read_provenance(wheel)
    return tuple(provenance.sms if provenance and provenance.sms else sorted({cell.sm for cell in cells}))


def audience_of(wheel: Path) -> Audience:
    return Audience.of(parse_wheel_name(wheel.name), read_provenance(wheel))


def _modules_under(root: Path) -> Iterable[str]:
    """Each top-level package and each compiled module. A package can hide a module that fails."""
    from wheelkiln.binary.linking import read_binary

    yield from (path.parent.name for path in root.glob("*/__init__.py"))
    yield from (path.stem for path in root.glob("*.py"))
    for path in (*root.rglob("*.so"), *root.rglob("*.pyd")):
        name, _, suffix = path.name.partition(".")
        parts = (*path.parent.relative_to(root).parts, name)
        # Only a bare .so can be a plain library.
        if all(map(str.isidentifier, parts)) and (suffix != "so" or name in read_binary(path).python_modules):
            yield ".".join(parts)


def _file_of(library: str, root: Path) -> str:
    """Its path in the wheel. If the wheel lacks it, the load fails under that name."""
    stem = library.replace(".", "/")
    found = (path for suffix in ("so", "pyd") for path in root.glob(f"{stem}.*{suffix}"))
    return next((path.relative_to(root).as_posix() for path in found), stem)


def files_of_tests(recipe: Recipe) -> dict[str, Path]:
    """By their names in the recipe: each test's folder, less what is there for another purpose.

    They go into bundles and the index, for all to read.
    """
    top, checks = recipe.folder.resolve(), recipe.checks
    tests = [top / name for name in (checks.import_test, checks.kernel_test) if name]
    folders = {test.parent for test in tests}
    sources = _sources(recipe, top)
    withheld = set(sources)
    if checks.launches and (top / checks.launches).parent not in folders:
        withheld.add(top / checks.launches)
    if recipe.client and recipe.client.script:
        withheld.add(top / recipe.client.script)
    found = {test for test in tests if test.is_file()}
    for folder in folders:
        beside = {path for path in _walk(folder, withheld) if _is_no_detour(path, folder, top, withheld)}
        found |= _named_by(tests, beside, folder, recipe) if folder in sources else beside
    found -= _ignored(found, tests, top)
    return {path.relative_to(top).as_posix(): path for path in sorted(found)}


def _sources(recipe: Recipe, top: Path) -> set[Path]:
    places: list[str | Path | None] = []
    for source in recipe.sources.values():
        places += [*source.overlay, *(pin.folder or pin.archive for pin in source.pins)]
    return {(top / place).resolve() for place in places if place and "://" not in str(place)}


def _walk(folder: Path, withheld: Collection[Path]) -> Iterator[Path]:
    for path in folder.glob("*"):
        if path in withheld or _NEVER.fullmatch(path.name):
            continue
        if path.is_file():
            yield path
        elif not path.is_symlink() and not any((path / mark).exists() for mark in _MARKS_OF_OUTPUT):
            yield from _walk(path, withheld)


def _is_no_detour(path: Path, folder: Path, top: Path, withheld: Collection[Path]) -> bool:
    """A link may share a helper between recipes. It must not bring in a file that is kept out otherwise."""
    if not path.is_symlink():
        return True
    target = path.resolve()
    if target.suffix == ".py" or not target.is_relative_to(top):
        return target.suffix == ".py"
    hidden = any(map(_NEVER.fullmatch, target.relative_to(top).parts))
    return not hidden and not any(target.is_relative_to(p) for p in withheld if not folder.is_relative_to(p))


def _named_by(tests: Collection[Path], beside: set[Path], folder: Path, recipe: Recipe) -> set[Path]:
    """Where a test lies among the source, only what it or a helper names is the test's."""
    own = {recipe.name.replace("-", "_"), *recipe.compile.packages}
    own |= {Path(file).stem for file in recipe.compile.python_files}
    own |= {module.partition(".")[0] for module in recipe.checks.names}
    entries = {path: path.relative_to(folder).parts[0].removesuffix(".py") for path in beside}
    found: set[Path] = set()
    new = beside & {*tests, folder / "conftest.py"}
    while new:
        found |= new
        text = "\n".join(path.read_text("utf-8", "replace") for path in new if path.suffix == ".py")
        names = {
            *re.findall(r"(?m)^\s*(?:from|import)\s+(\w+)", text),
            *re.findall(r"[\"']([\w.-]+)[\"'/]", text),
        }
        new = {path for path, entry in entries.items() if entry in names - own} - found
    return found


def _ignored(files: Collection[Path], tests: Collection[Path], top: Path) -> set[Path]:
    """What git ignores. A rule that covers a test too is about the recipe's place, such as a .venv."""
    root = next((folder for folder in (top, *top.parents) if (folder / ".git").exists()), None)
    if not root or top.is_relative_to(_PACKAGE):
        return set()
    index = root / ".git" / "index"
    listed = index.read_bytes() if index.is_file() and os.access(index, os.R_OK) else b""
    names = {os.fsencode(path.relative_to(root).as_posix()): path for path in files}
    # An entry of git's index ends in its name's length and its name. A tracked file is never ignored.
    doubtful = [name for name in names if bytes([len(name) & 0xFF]) + name + b"\0" not in listed]
    if all(names[name] in tests for name in doubtful):
        return set()
    fields = _check_ignore(root, doubtful)
    rules = {names[fields[at + 3]]: tuple(fields[at : at + 3]) for at in range(0, len(fields) - 3, 4)}
    void = {rules.get(test) for test in tests}
    return {path for path, rule in rules.items() if rule not in void and not rule[2].startswith(b"!")}


def _check_ignore(root: Path, names: Collection[bytes]) -> list[bytes]:
    """Four fields for each name that a rule matches: the rule's file, line and pattern, and the name."""
    command = ["git", "check-ignore", "--verbose", "-z", "--stdin"]
    variables = {
        k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    try:
        done = children.capture(command, cwd=root, env=variables, feed=b"\0".join(names))
    except children.CannotStart as error:
        cause = f"it cannot be started: {error.cause}"
    else:
        if done.returncode in (0, 1):
            return done.stdout.split(b"\0")
        cause = decode_output(done.stderr).strip().partition("\n")[0]
    raise KilnError(
        f"{root}: git cannot say which files beside the recipe's tests it ignores: {cause}.",
        "Make `git status` work there, or remove the untracked files beside the tests.",
    )
