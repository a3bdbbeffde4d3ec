"""Which licence files a wheel must carry, and the SPDX expression that they and the metadata amount to."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from wheelkiln.pipeline.new.native import Tree

_FILE = re.compile(r"(?i)((un)?licen[cs]e|copying|notice)([._-].*)?")
_NOT_TEXT = (".py", ".csv", ".json", ".h", ".cpp", ".sh", ".yml", ".yaml", ".toml")
# The phrase that comes first in a text decides, as licences name other licences further down.
_IN_TEXT = {
    "Apache-2.0": r"apache license,? version 2\.0",
    "MIT": r"permission is hereby granted, free of charge, to any person obtaining a copy of this",
    "BSD-3-Clause": r"redistribution and use in source and binary forms.{0,900}endorse or promote",
    "BSD-2-Clause": r"redistribution and use in source and binary forms",
    "AGPL-3.0-only": r"gnu affero general public license",
    "LGPL-3.0-only": r"gnu lesser general public license version 3",
    "LGPL-2.1-only": r"gnu lesser general public license version 2\.1",
    "GPL-3.0-only": r"gnu general public license version 3",
    "GPL-2.0-only": r"gnu general public license version 2",
    "MPL-2.0": r"mozilla public license,? version 2\.0",
    "BSL-1.0": r"boost software license",
    "Unlicense": r"this is free and unencumbered software",
    "CC-BY-NC-SA-4.0": r"attribution-noncommercial-sharealike 4\.0|cc by-nc-sa 4\.0",
    "CC-BY-NC-4.0": r"attribution-noncommercial 4\.0|cc by-nc 4\.0",
    "CC-BY-4.0": r"attribution 4\.0 international",
}
_IN_METADATA = {
    "Apache-2.0": r"apache",
    "MIT": r"\bmit\b",
    "BSD-3-Clause": r"bsd.?3|3.clause bsd|new bsd",
    "BSD-2-Clause": r"bsd.?2|2.clause bsd",
    "AGPL-3.0-only": r"agpl",
    "GPL-3.0-only": r"\bgpl.?v?3",
    "GPL-2.0-only": r"\bgpl.?v?2",
}


def licence_files(tree: Tree, used: Iterable[str]) -> list[str]:
    """Those at the top, then those in any folder above a file that is compiled or shipped."""
    above = {".", *(str(folder) for name in used for folder in PurePosixPath(name).parents)}
    found = [
        path
        for path in map(PurePosixPath, tree.files)
        if (_FILE.fullmatch(path.name) and str(path.parent) in above and path.suffix not in _NOT_TEXT)
        or str(path.parent).lower() in ("license", "licenses")
    ]
    filled = (path for path in found if tree.files[str(path)].stat().st_size)
    files = [str(path) for path in sorted(filled, key=lambda path: (len(path.parts), path))]
    return files + ["AUTHORS"] * bool(files and "AUTHORS" in tree.files)  # a licence may refer to it


def _first(patterns: dict[str, str], text: str) -> str:
    words = " ".join(text.lower().split())
    places = {name: found.start() for name, each in patterns.items() if (found := re.search(each, words))}
    return min(places, key=places.__getitem__, default="")


def in_text(text: str) -> str:
    return _first(_IN_TEXT, text)


def stated(field: str, classifiers: Sequence[str]) -> str:
    """What the metadata says, as SPDX, if that can be told."""
    for spelling in (field.strip(), "-".join(field.split())):
        try:
            return str(canonicalize_license_expression(spelling))
        except InvalidLicenseExpression:
            continue
    named = " ".join(each for each in classifiers if each.startswith("License ::"))
    return in_text(field) or _first(_IN_METADATA, field[:100]) or _first(_IN_METADATA, named)


def expression(said: str, shown: Sequence[str]) -> str:
    """`said` by the metadata, with each licence that the files have `shown` besides."""
    stems = re.sub(r"-(only|or-later)", "", said)
    more = [name for name in dict.fromkeys(shown) if name and name.removesuffix("-only") not in stems]
    first = f"({said})" if " OR " in said and more else said
    return " AND ".join(filter(None, [first, *more]))
