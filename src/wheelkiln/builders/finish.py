"""A builder's wheel -> ours: its version, tag, metadata, licences and torch check, and later its revision."""

import ast
import contextlib
import email.parser
import email.policy
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from email.message import Message
from pathlib import Path

from wheelkiln.binary.archive import DIST_INFO, WheelFile, read_provenance, repack
from wheelkiln.builders.job import BuildJob
from wheelkiln.builders.provenance import SBOM_FILE, sbom
from wheelkiln.builders.requirements import rewrite_requirements
from wheelkiln.config.recipe import Source
from wheelkiln.model.cells import Build
from wheelkiln.model.provenance import FILE_NAME, Provenance, member_for_tests
from wheelkiln.model.wheelnames import WheelName, parse_wheel_name
from wheelkiln.system.errors import InputError, KilnError
from wheelkiln.system.files import to_json
from wheelkiln.system.secrets import secret_in, without_credentials
from wheelkiln.toolchains import Linked

_GUARD_MODULE = "_wheelkiln_guard"
_CHECK = Path(__file__).with_name("torch_check.py")

Revision = Callable[[Path], int]
"""A wheel of ours -> the number that ends its version."""

_METADATA = f"{DIST_INFO}/METADATA"
_WHEEL = "Wheel-Version: 1.0\nGenerator: wheelkiln\nRoot-Is-Purelib: false\nTag: {tag}\n"
_LINKS = ("Requires-Dist", "Project-URL", "Home-page", "Download-URL")
_OVERLAP = 64 << 10  # a secret can lie across two blocks
_POLICY = email.policy.EmailPolicy(utf8=True, max_line_length=0, mangle_from_=False, refold_source="none")


def stamp(raw: Path, job: BuildJob, provenance: Provenance, folder: Path) -> Path:
    """A builder's wheel as ours, with revision 0: an index gives it its real one."""
    build = job.build
    python = build.python.tag.removesuffix("t")
    tag = f"{python}-{'abi3' if build.abi3 else build.python.tag}-{job.toolchain.platform_tag}"
    name = WheelName(parse_wheel_name(raw.name).spelling.lower(), f"{version_stem(build, job.source)}.0", tag)
    with WheelFile(raw) as built:
        metadata = _parse(built.info("METADATA"))
        changes = guard_files(provenance, built.files, lambda member: built.read(built.files[member]))
    licences = _licences(job)
    _describe(metadata, job, name.version, licences)
    _name_option(metadata, provenance)
    _strip_credentials(metadata, job)
    changes |= {f"{DIST_INFO}/licenses/{file}": text for file, text in licences.items()}
    changes |= {
        f"{DIST_INFO}/{member_for_tests(file)}": (job.tree / file).read_bytes()
        for file in provenance.for_tests
    }
    changes |= {
        _METADATA: metadata.as_string(policy=_POLICY).encode(),
        f"{DIST_INFO}/WHEEL": _WHEEL.format(tag=tag).encode(),
        f"{DIST_INFO}/{FILE_NAME}": to_json(provenance.to_json()).encode(),
        f"{DIST_INFO}/{SBOM_FILE}": to_json(sbom(job.recipe, provenance, _linked(job))).encode(),
    }
    wheel = repack(raw, folder, name, changes)
    refuse_secrets(wheel, job)
    return wheel


def version_stem(build: Build, source: Source) -> str:
    """The version without its revision. A copy's sorts below the makers' own.

    A `stable` wheel's leaves out the toolkit, so that a rebuild with another still sorts above it.
    An option's name stands where the full wheel has its revision, and a word sorts below any number.
    """
    variant = {
        "stable": "stable",
        "exact": f"{build.cuda.tag if build.cuda else ''}torch{build.torch}",
        "standalone": "kiln",
    }[build.abi]
    only_sm = [part for part in build.subchannel.split("-") if re.fullmatch(r"sm\d+", part)]
    parts = [variant, *only_sm, *filter(None, [build.option])]
    if source.third_party:
        name = re.sub(r"[-_]+", ".", build.source)
        lowered = build.version if ".dev" in build.version else f"{build.version}.dev0"
        return f"{lowered}+{'.'.join([name, *parts])}"
    return f"{build.version}+{'.'.join(parts)}"


def _parse(metadata: bytes) -> Message:
    return email.parser.Parser(policy=_POLICY).parsestr(metadata.decode().replace("\r\n", "\n"))


def _describe(metadata: Message, job: BuildJob, version: str, licences: dict[str, bytes]) -> None:
    metadata.replace_header("Version", version)
    if job.build.builder == "cmake":
        metadata.replace_header("Metadata-Version", "2.4")
        python = job.build.python
        bounds = [f">={python.major}.{python.minor}", *([job.pin.python] if job.pin.python else [])]
        metadata["Requires-Python"] = ",".join(bounds).replace(" ", "")
        for file in licences:
            metadata["License-File"] = file
    elif not job.recipe.standalone:
        rewrite_requirements(metadata, job.recipe)


def _name_option(metadata: Message, made: Provenance) -> None:
    """In the line that `pip show` prints."""
    if made.option:
        summary = f"{metadata['Summary'] or made.package} (option {made.option}: {made.option_summary})"
        del metadata["Summary"]
        metadata["Summary"] = summary


def _licences(job: BuildJob) -> dict[str, bytes]:
    for file in job.source.licenses:
        if not (job.tree / file).is_file():
            raise InputError(
                f"{job.recipe.path}: the licence file {file} is not in the source {job.build.source}.",
                "A wheel must carry its licence: name the right file in the source's `licenses`.",
            )
    own = {file: job.tree / file for file in job.source.licenses}
    others = {f"linked/{part.name}/{text.name}": text for part in _linked(job) for text in part.texts}
    return {name: path.read_bytes() for name, path in (own | others).items()}


def _linked(job: BuildJob) -> tuple[Linked, ...]:
    return job.toolchain.cross.linked if job.toolchain.cross else ()


def _strip_credentials(metadata: Message, job: BuildJob) -> None:
    """pip and uv take each teammate's own from ~/.netrc."""
    for field in _LINKS:
        written = [str(value) for value in metadata.get_all(field, ())]
        if (public := list(map(without_credentials, written))) != written:
            del metadata[field]
            for value in public:
                metadata[field] = value
    for requirement in job.recipe.requires:
        if (stripped := without_credentials(requirement)) != requirement:
            job.cache.reporter.note(
                f"{job.recipe.name} requires {stripped}, without your credentials. Teammates need their own."
            )


def refuse_secrets(wheel: Path, job: BuildJob) -> None:
    """A backend can write its environment into any file, and only its owner can take that out."""
    with WheelFile(wheel) as made:
        for name, member in made.files.items():
            seen = b""
            for block in made.blocks(member):
                seen = seen[-_OVERLAP:] + block
                if origin := secret_in(seen):
                    raise KilnError(
                        f"{job.build.id}: {name} in the wheel holds the secret from {origin}.",
                        "The wheel is not kept. Take it out of the source, or stop the build from "
                        "writing it there with an edit in the recipe.",
                    )


def guard_files(
    provenance: Provenance, names: Collection[str], read: Callable[[str], bytes]
) -> dict[str, bytes]:
    """New and changed members, so that each top-level package says which torch it needs before it loads."""
    if not provenance.torch:
        return {}
    cuda = provenance.cuda if provenance.abi == "exact" else None
    call = f"\n\ncheck_torch({provenance.package!r}, {provenance.torch!r}, {cuda!r})\n"
    changes = {}
    for name in names:
        package, _, rest = name.partition("/")
        if rest == "__init__.py":
            changes[name] = _importing_guard(read(name))
            changes[f"{package}/{_GUARD_MODULE}.py"] = (
                _CHECK.read_text(encoding="utf-8").encode() + call.encode()
            )
        elif name.endswith(".py") and not rest and provenance.builder == "cmake":  # of `python-files`
            guard = f"{_GUARD_MODULE}_{name.removesuffix('.py')}"
            changes[name] = _importing_guard(read(name), f"import {guard}")
            changes[f"{guard}.py"] = _CHECK.read_text(encoding="utf-8").encode() + call.encode()
    return changes


def _importing_guard(source: bytes, statement: str = f"from . import {_GUARD_MODULE}") -> bytes:
    """The import goes before the first statement that does anything."""
    lines = source.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
    statements, readable = _readable_start(lines)
    first = next((node for node in statements if not _must_come_first(node)), None)
    decorators = getattr(first, "decorator_list", ())
    at = min(node.lineno for node in (first, *decorators) if node) - 1 if first else readable
    head = b"".join(lines[:at])
    head += b"\n" if head and not head.endswith((b"\n", b"\r")) else b""
    return head + f"{statement}\n".encode() + b"".join(lines[at:])


def _readable_start(lines: list[bytes]) -> tuple[list[ast.stmt], int]:
    """Statements, and the lines that they take. The package may be written for a newer Python than ours."""
    for count in range(len(lines), 0, -1):
        with contextlib.suppress(SyntaxError, ValueError):
            return ast.parse(b"".join(lines[:count])).body, count
    return [], 0


def _must_come_first(node: ast.stmt) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or (isinstance(node, ast.ImportFrom) and node.module == "__future__")


def is_unnumbered(wheel: Path) -> bool:
    version = parse_wheel_name(wheel.name).version
    return "+" in version and version.endswith(".0") and read_provenance(wheel) is not None


def numbered_name(wheel: Path, revision: Revision) -> WheelName:
    """The name that an index gives this wheel's contents. An adopted wheel keeps its own."""
    name = parse_wheel_name(wheel.name)
    if read_provenance(wheel) is None:
        return name
    return replace(name, version=f"{name.version.rpartition('.')[0]}.{revision(wheel)}")


def renamed(wheel: Path, name: WheelName, folder: Path) -> Path:
    """Repacks; nothing is compiled."""
    with WheelFile(wheel) as old:
        metadata = re.sub(
            rb"(?m)^Version: .*$", f"Version: {name.version}".encode(), old.info("METADATA"), count=1
        )
    return repack(wheel, folder, name, {_METADATA: metadata})


def numbered(wheel: Path, revision: Revision, folder: Path) -> Path:
    """A wheel of ours in `folder`, under the revision that an index gives it."""
    return renamed(wheel, numbered_name(wheel, revision), folder)
