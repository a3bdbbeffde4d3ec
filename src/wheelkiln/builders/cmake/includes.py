"""Which files a source may include, by a scan of its text.

It is a guess that only chooses flags. What an object depends on comes from the compiler.
"""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from wheelkiln.builders.cmake.units import ProjectFiles

PYTHON_API = re.compile(rb"\bpy::|\bpybind11::|\bPYBIND11_|\bPy(?!Torch|PI\b)[A-Z_]\w*|<pybind11/")

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include(?:_next)?[ \t]*(\S.*)", re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\(([^)\n]*)\))?[ \t]*(.*)", re.MULTILINE)
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_HEADER = re.compile(r'[<"]([^>"]+)[>"]')
_MACRO_USE = re.compile(r"(\w+)\s*(?:\(([^()]*)\))?\s*(?:/[/*].*)?")
_DEEPEST_MACRO = 8


class _Scan(NamedTuple):
    headers: set[str]
    by_macro: set[str]  # what follows each #include that names no header itself
    macros: dict[str, list[tuple[str, str]]]  # by name, each definition's parameters and text


class Includes:
    """Remembers each file's answers, as hundreds of kernel files may share thousands of headers."""

    def __init__(self, files: ProjectFiles) -> None:
        self._files = files
        self._included_by = functools.cache(self._find_included)
        self._holds = functools.cache(lambda pattern, name: bool(pattern.search(files.content(name))))

    def may_use(
        self,
        pattern: re.Pattern[bytes],
        sources: Sequence[str],
        search: Sequence[str],
        defines: Sequence[str],
    ) -> bool:
        """Whether `defines`, or the package's own files that `sources` may reach, hold the pattern."""
        given = "".join(f"#define {text.replace('=', ' ', 1)}\n" for text in defines).encode()
        own = (
            name for name in self._reached(sources, tuple(search), _scan(given)) if name.startswith("tree/")
        )
        return any(self._holds(pattern, name) for name in own) or bool(pattern.search(given))

    def _reached(self, sources: Sequence[str], search: tuple[str, ...], given: _Scan) -> Collection[str]:
        found: dict[str, _Scan] = {}
        pending = set(sources)
        while pending:
            while pending:
                name = pending.pop()
                found[name] = _scan(self._files.content(name))
                pending |= self._included_by(name, search).difference(found)
            scans = [given, *found.values()]
            named = functools.cache(functools.partial(_headers_named, scans=scans))
            for name, scan in found.items():
                for headers in map(named, scan.by_macro):
                    if headers is None:
                        return self._files.names
                    pending |= self._find(headers, name, search).difference(found)
        return found

    def _find_included(self, name: str, search: tuple[str, ...]) -> set[str]:
        return self._find(_scan(self._files.content(name)).headers, name, search)

    def _find(self, headers: Iterable[str], asker: str, search: Sequence[str]) -> set[str]:
        return {
            found
            for header in filter(self._files.namesakes, headers)
            for folder in (posixpath.dirname(asker), *search)
            for found in self._files.in_any_case(posixpath.normpath(f"{folder}/{header}"))
        }


def _headers_named(text: str, scans: Sequence[_Scan], depth: int = 0) -> set[str] | None:
    """By any definition of its macro. With none, it is unused or the toolchain's. None: it could be any."""
    if header := _HEADER.match(text):
        return {header[1].replace("\\", "/")}
    use = _MACRO_USE.fullmatch(text.strip())
    if not use or depth > _DEEPEST_MACRO:
        return None
    found: set[str] = set()
    for parameters, body in (each for scan in scans for each in scan.macros.get(use[1], ())):
        arguments = dict(zip(re.findall(r"\w+", parameters), (use[2] or "").split(","), strict=False))
        expanded = "".join(arguments[w].strip() if w in arguments else w for w in re.split(r"(\w+)", body))
        if "#" in expanded or (headers := _headers_named(expanded, scans, depth + 1)) is None:
            return None
        found |= headers
    return found


@functools.lru_cache(maxsize=8192)
def _scan(content: bytes) -> _Scan:
    text = content.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\\\n", "")
    scan, uncommented = _Scan(set(), set(), {}), _COMMENT.sub(" ", text)
    # Both ways, as `/*` in a string or after `//` starts no comment.
    for written in (*_INCLUDE.findall(text), *_INCLUDE.findall(uncommented)):
        if header := _HEADER.match(written):
            scan.headers.add(header[1].replace("\\", "/"))
        elif not written.startswith("/"):
            scan.by_macro.add(written)
    for name, parameters, body in _DEFINE.findall(text):
        scan.macros.setdefault(name, []).append((parameters, body))
    return scan
