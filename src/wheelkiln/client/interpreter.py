"""Finds the Python that a ComfyUI folder runs on, and runs one of `scripts/` in it."""

from __future__ import annotations

import contextlib
import os
import pkgutil
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from wheelkiln.system import children
from wheelkiln.system.errors import InputError
from wheelkiln.system.files import expanded, remove
from wheelkiln.system.text import decode_output

TIMEOUT = 300  # torch's first import after an install, under a virus scanner, can take minutes
_OUTPUT_KEPT = 64 << 10

# The portable package (sic), ComfyUI Desktop and uv, and manual installs.
_FOLDERS = ("python_embeded", "python_embedded", ".venv", "venv", "env")
_PROGRAMS = (
    ("Scripts/python.exe", "python.exe")
    if sys.platform == "win32"
    else ("bin/python", "bin/python3", "python", "python3")
)


def find_interpreter(path: Path | None = None) -> Path:
    """`path` is a Python, its folder or a ComfyUI folder. Links are kept, since a venv's Python is one.

    The default is the Python of the ComfyUI folder that we stand in, or else the running one.
    """
    if path is None:
        here, running = Path.cwd(), Path(sys.executable)
        found = _pythons(here) if _is_comfyui(here) or _is_comfyui(here / "ComfyUI") else []
        if not found or any(running.parent.resolve() == python.parent.resolve() for python in found):
            return running
        return _only(found, here)
    path = expanded(path)
    if path.is_dir():
        return _only(_pythons(path.resolve()), path)
    if path.is_file():
        return path.absolute()
    if program := shutil.which(str(path)):
        return Path(program).absolute()
    raise InputError(f"{path}: there is no such Python or folder.", "Check the path after --interpreter.")


def is_embedded(executable: Path) -> bool:
    return any(executable.parent.glob("python*._pth"))


def _is_comfyui(folder: Path) -> bool:
    # ComfyUI Desktop keeps its code elsewhere, and only the user's data beside the venv.
    return (folder / "custom_nodes").is_dir() or (folder / "comfy").is_dir()


def _pythons(folder: Path) -> list[Path]:
    """Those of the nearest place that has any."""
    places = [[folder]] + [
        [root / name for name in _FOLDERS]
        for root in (folder, folder / "ComfyUI", *([folder.parent] if _is_comfyui(folder) else []))
    ]
    for homes in places:
        if found := [python for home in homes if (python := _python_in(home))]:
            return found
    return []


def _python_in(home: Path) -> Path | None:
    return next((home / name for name in _PROGRAMS if (home / name).is_file()), None)


def _only(found: list[Path], folder: Path) -> Path:
    if len(found) == 1:
        return found[0]
    cause = f"it has several Pythons: {', '.join(map(str, found))}" if found else "there is no Python in it"
    raise InputError(f"{folder}: {cause}.", "Pass --interpreter with the Python that starts ComfyUI.")


class Answer(NamedTuple):
    records: list[dict[str, Any]]
    failure: str  # how it ended, if not well
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:500]

    @property
    def exception(self) -> str:
        """The first line of the last exception: torch's CUDA errors go on with lines of general advice."""
        found = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", self.output, re.MULTILINE)
        return found[-1][:500] if found else self.last_line


def run_script(
    executable: Path,
    script: str,
    request: Mapping[str, object],
    *,
    variables: Mapping[str, str] | None = None,
    timeout: float = TIMEOUT,
) -> Answer:
    """A crash or a hang costs only this answer. It has the user's variables, as their program would."""
    folder = Path(tempfile.mkdtemp(prefix="wk"))
    try:
        source = pkgutil.get_data("wheelkiln.client", f"scripts/{script}.py") or b""
        argv = [*python_command(executable), "-B", children.write_script(folder, source, request).name]
        env = {**os.environ, "PYTHONIOENCODING": "utf-8", **(variables or {})}
        done = children.follow(argv, folder, env=env, log=folder / "output.txt", seconds=timeout)
        return Answer(done.events, done.ending, _tail(folder / "output.txt"))
    except children.CannotStart as error:
        raise InputError(error.message, "Pass --interpreter with a Python.") from None
    finally:
        with contextlib.suppress(OSError):
            remove(folder)


def python_command(executable: Path) -> list[str]:
    """As ComfyUI's portable package starts it: without -s an embedded Python sees the user's packages."""
    return [str(executable), "-s"] if is_embedded(executable) else [str(executable)]


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _OUTPUT_KEPT))
        return decode_output(file.read())
