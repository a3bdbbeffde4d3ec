"""Which of the tree's files go into the wheel, and where they must lie for that."""

import contextlib
import importlib.util
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from wheelkiln.fetch import folders
from wheelkiln.gate.audit.python import syntax_errors
from wheelkiln.model import compat
from wheelkiln.pipeline.new.declaration import Declared
from wheelkiln.pipeline.new.native import Tree

# find_packages() picks these up by accident, and they would collide with every other wheel that has them.
_STRAYS = re.compile(r"tests?|testing|examples?|benchmarks?|docs?|demos?|build")
_BUILT = re.compile(r".*\.(so(\.\d+)*|pyd|dll|dylib|o|obj|pyc)")
_MOVED = "_packages"
_NEWEST_MINOR = 15  # that the audit's parser knows


@dataclass
class Contents:
    packages: dict[str, str] = field(default_factory=dict)  # top-level name -> folder, after the layout
    python_files: dict[str, str] = field(default_factory=dict)
    moves: dict[str, str] = field(default_factory=dict)  # the source's path -> the tree's
    shipped: dict[str, str] = field(default_factory=dict)  # the wheel's path -> the source's
    strays: list[str] = field(default_factory=list)
    unfit: list[str] = field(
        default_factory=list
    )  # somebody's old binaries, and Python that does not compile
    newer: dict[str, int] = field(default_factory=dict)  # file -> the first Python 3.N that has its syntax

    def modules(self, tree: Tree) -> dict[str, Path]:
        return {
            name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): tree.files[file]
            for name, file in self.shipped.items()
            if name.endswith(".py")
        }

    def layout(self, files: Collection[str], without: Collection[str]) -> dict[str, str]:
        """`files` are the source's own, without those that setup.py writes."""
        if not self.moves and not without:
            return {}
        in_place = [name for name in without if not self.copies_of(name)]
        kept = {name: name for name in _covering(".", files, in_place)}
        for old, new in self.moves.items():
            # A path can be a key only once, so a folder that also stays is moved by its children.
            whole = _covering(old, files, without)
            parts = [part for name in whole for part in (name in kept and _children(name, files)) or [name]]
            kept |= {name: _moved(name, old, new) for name in parts}
        return kept

    def copies_of(self, path: str) -> list[str]:
        """Where the layout puts it besides."""
        return [
            _moved(path, old, new)
            for old, new in self.moves.items()
            if PurePosixPath(path).is_relative_to(old)
        ]


def find_contents(declared: Declared, tree: Tree) -> Contents:
    """A package's folder is taken whole, which brings its data and its subpackages."""
    found = Contents()
    places = {
        name: at
        for name, at in (declared.packages | declared.py_modules).items()
        if name and (at in tree.folders or at in tree.files)
    }
    for name, place in sorted(places.items()):
        top, *rest = name.split(".")
        if _STRAYS.fullmatch(top) and top != declared.name:
            found.strays += [top] * (top not in found.strays)
            continue
        in_wheel = "/".join([top, *rest]) + (".py" if name in declared.py_modules else "")
        if in_wheel == f"{top}.py":
            found.python_files[top] = found.shipped[in_wheel] = place
            continue
        is_in_place = f"/{place}".endswith(f"/{in_wheel}")
        home = found.packages.setdefault(
            top, place.removesuffix(in_wheel) + top if is_in_place else f"{_MOVED}/{top}"
        )
        expected = home.removesuffix(top) + in_wheel
        if expected not in (place, *found.copies_of(place)):
            found.moves[place] = expected
    in_packages = []
    for file in tree.files:
        paths = [file, *found.copies_of(file)]
        for top, home in found.packages.items():
            in_packages += [(top + path[len(home) :], file) for path in paths if path.startswith(f"{home}/")]
    scripts = {*found.python_files.values(), *(file for _, file in in_packages if file.endswith(".py"))}
    first = _first_pythons(sorted(scripts), tree)
    found.newer = {file: minor for file, minor in first.items() if minor > compat.stable_python()[1]}
    for in_wheel, file in in_packages:
        if _BUILT.fullmatch(file) or (file in scripts and file not in first):
            found.unfit.append(file)
        else:
            found.shipped[in_wheel] = file
    return found


def _moved(path: str, old: str, new: str) -> str:
    return str(new / PurePosixPath(path).relative_to(old))


def _children(folder: str, files: Collection[str]) -> list[str]:
    prefix = "" if folder == "." else f"{folder}/"
    return sorted(
        {prefix + name.removeprefix(prefix).partition("/")[0] for name in files if name.startswith(prefix)}
    )


def _first_pythons(names: Sequence[str], tree: Tree) -> dict[str, int]:
    """The first Python 3.N that can read each file, if any can. The one that runs wheelkiln has no say."""
    first: dict[str, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        waiting = set()
        for number, name in enumerate(names):
            with contextlib.suppress(SyntaxError, ValueError, LookupError):
                text = importlib.util.decode_source(folders.content(tree.files[name]))
                if "\0" not in text:
                    Path(folder, f"{number}.py").write_bytes(text.encode())
                    waiting.add(number)
        for minor in range(compat.stable_python()[1], _NEWEST_MINOR + 1):
            faulty = {number for number, _, _ in syntax_errors(folder, minor)} if waiting else set()
            first |= {names[number]: minor for number in sorted(waiting - faulty)}
            waiting &= faulty
    return first


def _covering(path: str, files: Collection[str], without: Collection[str]) -> Iterator[str]:
    """The fewest files and folders that hold all that is under `path`, but for `without`."""
    prefix = "" if path == "." else f"{path}/"
    if not any(name.startswith(prefix) for name in without):
        yield from [path] * (path not in without)
        return
    for child in _children(path, files):
        yield from _covering(child, files, without)
