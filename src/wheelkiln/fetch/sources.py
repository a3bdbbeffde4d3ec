"""Each kind of source, from its pin to the tree that is compiled."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from wheelkiln.config.recipe import Download, Input, Pin, Recipe
from wheelkiln.fetch import folders, git
from wheelkiln.fetch.download import Downloader, download, from_index, sha256_served
from wheelkiln.fetch.edits import Editor
from wheelkiln.model.axes import Platform, PythonVersion
from wheelkiln.model.provenance import EditRecord
from wheelkiln.model.wheelnames import PlatformTag
from wheelkiln.store.cache import Cache, Facts, TreeSlot
from wheelkiln.system.errors import InputError, KilnError
from wheelkiln.system.files import digest_of, file_name, replace, sha256_file, sha256_tree

FETCHED_KIND = "sources"

PREPARED_KIND = "prepared"


@dataclass(frozen=True)
class PreparedSource:
    tree: Path  # shared: copy it before writing
    digest: str  # of names and content; the same in any folder and on any OS
    exact: str  # of the very bytes, line ends too
    edits: tuple[EditRecord, ...]


def prepare(recipe: Recipe, source: str, pin: Pin, downloader: Downloader) -> PreparedSource:
    """Layout, inputs, overlay, edits, then the stream rewrite. Nothing is fetched when this is cached."""
    table = recipe.sources[source]
    origin = f"{recipe.name} ({source})"
    edits = recipe.edits_of(source, pin.version)
    # Only our own builder supplies the header that a rewritten launch includes.
    streams = recipe.compile.current_stream and table.builder == "cmake"
    overlay: dict[str, Path] = {}
    for folder in table.overlay:
        overlay |= folders.committable_files(recipe.folder / folder, downloader)

    @functools.cache
    def laid_out() -> dict[str, Path]:
        root = fetch(pin, downloader)
        if not pin.folder:
            return _arranged(folders.list_files(root), table.layout, origin)
        pristine = folders.committable_files(root, downloader, used=table.layout)
        for name in table.layout:
            _refuse_if_left_out(name, pristine, [root / name], origin)
        return _arranged(pristine, table.layout, origin)

    def make(tree: Path) -> Facts:
        taken = dict(laid_out())
        for name, each in table.inputs.items():
            pristine = folders.list_files(_fetch_input(each, downloader))
            taken |= _arranged(pristine, each.layout, f"{origin}: inputs.{name}")
        taken |= overlay
        for name in _named(recipe, source, pin):
            places = [recipe.folder / folder / name for folder in table.overlay]
            if pin.folder:
                places += [pin.folder / old for old in _before_layout(name, table.layout)]
            _refuse_if_left_out(name, taken, places, origin)
        _copy(taken, tree)
        editor = Editor(tree, origin)
        for edit in edits:
            editor.apply(edit)
        if streams:
            editor.give_launches_the_current_stream()
        records = [asdict(record) for record in editor.records]
        return {
            "digest": folders.digest(folders.list_files(tree)),
            "exact": sha256_tree(tree),
            "edits": records,
        }

    inputs = [
        origin,
        _exactly(laid_out()) if pin.folder else [pin_key(pin), list(table.layout.items())],
        [[each.sha256, list(each.layout.items())] for each in table.inputs.values()],
        _exactly(overlay),
        [edit.model_dump() for edit in edits],
        streams,
        _own_code(),
    ]
    entry = TreeSlot(downloader.cache, PREPARED_KIND, digest_of(inputs)[:16], closed=True).get(make)
    records = tuple(EditRecord(**record) for record in entry.facts["edits"])
    return PreparedSource(entry.tree, entry.facts["digest"], entry.facts["exact"], records)


def fetch(pin: Pin, downloader: Downloader) -> Path:
    """The pristine tree, which is shared: do not write to it. Raises `Unreachable` only when it is."""
    if pin.folder:
        if not pin.folder.is_dir():
            raise InputError(f"{pin.folder}: there is no such source folder.", "Correct `folder`.")
        return pin.folder
    if pin.git:
        require_hashes(pin, {}, downloader)
        return _checkout(pin.git, pin, downloader)
    if pin.archive and pin.sha256:
        return fetch_archive(pin.archive, pin.sha256, downloader)
    if pin.sdist and pin.sha256:
        requirement, sha256 = pin.sdist, pin.sha256
        return _unpacked(sha256, lambda: _sdist(requirement, sha256, downloader), downloader.cache)
    raise InputError(f"Version {pin.version} is pinned to finished wheels.", 'Use builder = "adopt".')


def fetch_archive(url: str, sha256: str, downloader: Downloader) -> Path:
    """An archive's files, without the one folder that may wrap them."""
    return _unpacked(sha256, lambda: download(url, sha256, downloader), downloader.cache)


def _fetch_input(taken: Input, downloader: Downloader) -> Path:
    get = _wheel if taken.wheel else _sdist
    return _unpacked(taken.sha256, lambda: get(taken.release, taken.sha256, downloader), downloader.cache)


def fetch_wheel(pin: Pin, python: PythonVersion, os: Platform, downloader: Downloader) -> Path:
    """The makers' own wheel, from the user's index."""
    name = wheel_name(pin, python, os)
    return from_index(
        name.partition("-")[0], lambda listed: listed == name, name, pin.wheels[name], downloader
    )


def wheel_name(pin: Pin, python: PythonVersion, os: Platform) -> str:
    from packaging import tags, utils

    try:
        offered = {name: utils.parse_wheel_filename(name)[3] for name in pin.wheels}
    except utils.InvalidWheelFilename as error:
        raise InputError(f"wheels: {error}.", "Write each wheel's whole file name.") from None
    named = {tag.platform for each in offered.values() for tag in each}
    platforms = [name for name in sorted(named) if PlatformTag.parse(name).suits(os)]
    platforms = platforms or ["none"]  # an empty list would mean this machine's
    for tag in (
        *tags.cpython_tags(python[:2], [python.tag], platforms),
        *tags.compatible_tags(python[:2], python.tag, platforms),
    ):
        for name, wheel_tags in offered.items():
            if tag in wheel_tags:
                return name
    raise InputError(
        f"Version {pin.version} has no pinned wheel for Python {python} on {os}.",
        "Add its file name and sha256 to the pin's `wheels`, or use a source that is compiled.",
    )


def require_hashes(
    pin: Pin, inputs: Mapping[str, Download], downloader: Downloader, package: str = "NAME"
) -> None:
    """Refuses a tag or a download with no hash, and gives all the lines that pin them at once."""
    missing, lines = [], []
    if pin.git and not pin.commit:
        missing.append(f"the tag {pin.tag} has no commit")
        lines.append(f'commits."{pin.tag}" = "{git.commit_of_tag(pin.git, str(pin.tag), downloader)}"')
    for each in inputs.values():
        if not each.sha256:
            name = file_name(each.url)
            missing.append(f"{name} has no sha256")
            try:
                lines.append(f'sha256."{name}" = "{sha256_served(each.url, downloader)}"')
            except KilnError as error:
                lines.append(f'sha256."{name}" = "..."  # not seen: {error.message}')
    if missing:
        raise KilnError(
            f"Version {pin.version} is not pinned, so it could change under you: {', and '.join(missing)}.",
            f"This is what is served now. If you trust it, add it under [packages.{package}] in the matrix:\n"
            + "\n".join(lines),
        )


def pin_key(pin: Pin) -> str:
    """What decides the files. Any copy of a commit or an archive is the same, so its address does not."""
    return digest_of([pin.commit or pin.sha256, pin.submodules])[:16]


def _checkout(url: str, pin: Pin, downloader: Downloader) -> Path:
    def make(tree: Path) -> None:
        git.export(url, str(pin.commit), tree, downloader, submodules=pin.submodules)

    return TreeSlot(downloader.cache, FETCHED_KIND, pin_key(pin), closed=True).get(make).tree


def _unpacked(digest: str, get: Callable[[], Path], cache: Cache) -> Path:
    def make(tree: Path) -> None:
        from wheelkiln.fetch.archives import single_root, unpack

        archive = get()
        with cache.scratch() as scratch:
            unpack(archive, scratch / "t")
            tree.rmdir()
            replace(single_root(scratch / "t"), tree)

    return TreeSlot(cache, FETCHED_KIND, digest[:20], closed=True).get(make).tree


def _sdist(requirement: str, sha256: str, downloader: Downloader) -> Path:
    from packaging.utils import canonicalize_name, canonicalize_version

    match = re.fullmatch(r"\s*([\w.-]+)\s*==\s*([\w.+!]+)\s*", requirement)
    if not match:
        raise InputError(f"sdist: {requirement!r} is not a name and a version.", 'Write it like "name==1.0".')

    release = canonicalize_name(match[1]), canonicalize_version(match[2])

    def is_it(file: str) -> bool:
        parts = re.fullmatch(r"(.+)-([^-]+?)\.(tar\.gz|tar\.bz2|zip)", file)
        return parts is not None and (canonicalize_name(parts[1]), canonicalize_version(parts[2])) == release

    return from_index(match[1], is_it, f"the sdist of {requirement}", sha256, downloader)


def _wheel(requirement: str, sha256: str, downloader: Downloader) -> Path:
    from packaging.utils import canonicalize_version

    name, _, version = requirement.partition("==")

    def is_it(file: str) -> bool:
        parts = re.fullmatch(r"[^-]+-([^-]+)-.+\.whl", file)
        return parts is not None and canonicalize_version(parts[1]) == canonicalize_version(version)

    return from_index(name, is_it, f"a wheel of {requirement}", sha256, downloader)


@functools.cache
def _own_code() -> str:
    """A release that prepares differently must not take an older one's trees."""
    return sha256_tree(Path(__file__).parent)


def _exactly(found: dict[str, Path]) -> str:
    return digest_of({name: [sha256_file(path), _is_program(path)] for name, path in found.items()})


def _named(recipe: Recipe, source: str, pin: Pin) -> Iterator[str]:
    """The paths in the tree that the recipe asks for by name."""
    table = recipe.sources[source]
    yield from (*table.licenses, *recipe.checks.from_source)
    for edit in recipe.edits_of(source, pin.version):
        yield from edit.file
    if table.builder == "cmake":
        yield from (*recipe.compile.packages, *recipe.compile.python_files, *recipe.compile.include)
        for module in recipe.modules_of(source, pin.version):
            yield from (*module.files, *module.include)
    else:
        yield from (str(PurePosixPath(pin.project, name)) for name in ("setup.py", "pyproject.toml"))


def _before_layout(name: str, layout: dict[str, str]) -> Iterator[PurePosixPath]:
    for old, new in (layout or {".": "."}).items():
        if PurePosixPath(name).is_relative_to(new):
            yield old / PurePosixPath(name).relative_to(new)


def _refuse_if_left_out(name: str, taken: dict[str, Path], places: list[Path], origin: str) -> None:
    """Otherwise a later step would say that a file is missing, which the user can see is there."""
    if name == "." or name in taken or any(other.startswith(f"{name}/") for other in taken):
        return
    for place in places:
        if os.path.isfile(place) or (os.path.isdir(place) and any(place.iterdir())):
            raise InputError(
                f"{origin}: the recipe needs {place}, which is left out: "
                "git ignores it, or it is a tool's output or a file of passwords.",
                "Commit it with `git add --force`, take it out of .gitignore, or move it.",
            )


def _arranged(pristine: dict[str, Path], layout: dict[str, str], origin: str) -> dict[str, Path]:
    arranged = {} if layout else pristine
    for old, new in layout.items():
        prefix = "" if old == "." else f"{old}/"
        inside = {
            name.removeprefix(prefix): path for name, path in pristine.items() if name.startswith(prefix)
        }
        if old in pristine:
            arranged[PurePosixPath(old).name if new == "." else new] = pristine[old]
        elif inside:
            arranged |= {str(PurePosixPath(new, name)): path for name, path in inside.items()}
        else:
            top = sorted({name.partition("/")[0] for name in pristine})
            raise KilnError(
                f"{origin}: layout: the source has no {old}.",
                f"Correct `layout`. At its top the source has: {', '.join(top[:30])}.",
            )
    return arranged


def _copy(tree_files: dict[str, Path], tree: Path) -> None:
    for name, path in tree_files.items():
        target = tree / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(folders.content(path))
        if _is_program(path):
            target.chmod(0o755)


def _is_program(path: Path) -> bool:
    return os.name != "nt" and os.access(path, os.X_OK)
