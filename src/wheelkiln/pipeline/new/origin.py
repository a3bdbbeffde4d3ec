"""What the user typed as SOURCE -> its pin, and its files."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelkiln.config.recipe import Pin
from wheelkiln.fetch import folders, http, network, refs, sources
from wheelkiln.fetch.download import Downloader, sha256_served
from wheelkiln.system.errors import InputError, KilnError
from wheelkiln.system.files import expanded, file_name, local_path
from wheelkiln.system.secrets import learn_address, redact, stripped

_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar", ".zip")
_RELEASE = re.compile(r"([A-Za-z0-9][\w.-]*)(?:\s*==?\s*([\w.+!-]+))?", re.ASCII)
_KINDS = "Give NAME, NAME==VERSION, an sdist's path or URL, a git URL with an optional @REF, or a folder."


@dataclass(frozen=True)
class Origin:
    source: str  # the name of its table in the recipe
    pin: dict[str, str | bool | Path]  # without the version. A Path is a place on this machine.
    files: dict[str, Path]
    version: str = ""  # where the place itself tells it
    subdirectory: str = ""
    notes: list[str] = field(default_factory=list)


def locate(typed: str, downloader: Downloader) -> Origin:
    text = typed.strip().strip("\"'")
    if "://" in text:
        learn_address(text, "the command line")
    is_url = "://" in text or bool(re.match(r"[\w.-]+@[\w.-]+:", text))
    path = local_path(text) if text.startswith("file:") else None if is_url else expanded(text)
    if text.startswith("git+") or (re.search(r"\.git/?([@#].*)?$", text) and not _has_project(path)):
        return _repository(text.removeprefix("git+"), downloader)
    if text and path and os.path.isdir(path):
        return Origin("local", {"folder": path.resolve()}, folders.committable_files(path, downloader))
    if file_name(text).lower().endswith(".whl"):
        raise InputError(f"{redact(text)} is a wheel, which holds no source to build.", _KINDS)
    if path and os.path.isfile(path):
        try:
            return _archive(str(path.resolve()), path.resolve(), downloader)
        except KilnError as error:
            raise InputError(error.message.splitlines()[0].rstrip(":"), _KINDS) from None
    if is_url and not path:
        if file_name(text).lower().endswith(_ARCHIVES) or "/tarball/" in text:
            return _archive(text, stripped(text).partition("#")[0], downloader)
        return _repository(text, downloader)
    if (release := _RELEASE.fullmatch(text)) and not text.lower().endswith(_ARCHIVES):
        return _on_index(release[1], release[2], downloader)
    raise InputError(f"{redact(text)!r} is no file or folder, and no package's name.", _KINDS)


def _has_project(path: Path | None) -> bool:
    return path is not None and any(os.path.isfile(path / name) for name in ("setup.py", "pyproject.toml"))


def _archive(url: str, written: str | Path, downloader: Downloader) -> Origin:
    sha256 = sha256_served(url, downloader)
    tree = sources.fetch_archive(url, sha256, downloader)
    return Origin("archive", {"archive": written, "sha256": sha256}, folders.list_files(tree))


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def _on_index(name: str, wanted: str | None, downloader: Downloader) -> Origin:
    name, index = canonicalize_name(name), network.package_index()
    if downloader.offline and local_path(index) is None:
        raise InputError(f"--offline forbids asking the package index for {name}.", "Give its sdist's path.")
    try:
        links = http.links(index, name)
    except http.NotFound:
        links = []
    if not links:
        raise InputError(f"{redact(index)} has no package {name}, and there is no such folder.", _KINDS)
    listed: dict[Version, http.Link] = {}
    for link in sorted(links, reverse=True):  # as a build does, it takes .tar.gz before .zip
        parts = re.fullmatch(r"(.+)-([^-]+?)\.(tar\.gz|tar\.bz2|zip)", link.name)
        if parts and canonicalize_name(parts[1]) == name and (version := _version(parts[2])):
            listed[version] = link
    fitting = [version for version in listed if not wanted or version == _version(wanted)]
    if not fitting:
        newest = ", ".join(map(str, sorted(listed)[-5:]))
        raise InputError(
            f"{redact(index)} has no sdist of {name}{f' {wanted}' if wanted else ''}.",
            f"The newest that it has are {newest}." if listed else "Give the project's git URL.",
        )
    version = max(fitting, key=lambda each: (not listed[each].yanked, not each.is_prerelease, each))
    link = listed[version]
    sha256 = link.sha256 or sha256_served(link.url, downloader)
    tree = sources.fetch_archive(link.url, sha256, downloader)
    notes = ["Its makers have withdrawn (yanked) this release."] if link.yanked else []
    pin: dict[str, str | bool | Path] = {"sdist": f"{name}=={version}", "sha256": sha256}
    return Origin("pypi", pin, folders.list_files(tree), str(version), notes=notes)


def _repository(text: str, downloader: Downloader) -> Origin:
    # A ref may hold a slash, and a login ends in an @ too, so the ref is looked for in the path alone.
    server = re.match(r"([^/]*://[^/]*|[\w.-]+@[\w.-]+:)?", text)
    assert server
    rest, _, fragment = text[server.end() :].partition("#")
    place, _, ref = rest.partition("@")
    url = server[0] + place if server[0] else str(expanded(place).resolve())
    commit = refs.commit_of(url, ref or "HEAD", downloader)
    pinned = Pin.model_validate({"version": "0", "git": url, "commit": commit, "submodules": True})
    files = folders.list_files(sources.fetch(pinned, downloader))
    pin: dict[str, str | bool | Path] = {"git": stripped(url) if server[0] else Path(url), "commit": commit}
    if ".gitmodules" in files:
        pin["submodules"] = True
    named = _version(ref) if "." in ref else None
    notes = [f"The commit is what {ref or 'HEAD'} named when this was written."] * (ref.lower() != commit)
    subdirectory = parse_qs(fragment).get("subdirectory", [""])[0]
    return Origin("git", pin, files, named.public if named else "", subdirectory, notes)
