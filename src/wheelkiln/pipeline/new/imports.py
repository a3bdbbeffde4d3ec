"""The wheel's dependencies, and what importing the package needs besides."""

import ast
import contextlib
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from wheelkiln.fetch import folders

# Import name -> distribution. Any other import's name could be a stranger's on the package index.
_WELL_KNOWN = {
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
    "attr": "attrs",
    "google": "protobuf",
    "hydra": "hydra-core",
    "pkg_resources": "setuptools<81",
} | {
    name: canonicalize_name(name)
    for name in """
    accelerate cffi click diffusers einops h5py huggingface_hub imageio jaxtyping loguru matplotlib ninja
    numba omegaconf packaging pandas plyfile psutil pydantic pygments pytest regex requests rich safetensors
    scipy sentencepiece six tabulate termcolor timm tokenizers torchaudio torchvision tqdm transformers
    trimesh triton websockets xformers
    """.split()  # noqa: SIM905
}
_IN_EVERY_TEST = frozenset(
    (
        "torch",
        "functorch",
        "numpy",
        "setuptools",
        "distutils",
        "typing_extensions",
        "sympy",
        "networkx",
        "jinja2",
        "filelock",
        "fsspec",
    )
)


def parsed(lines: Iterable[str]) -> list[Requirement]:
    found = []
    for line in (part for text in lines for part in text.splitlines()):
        text = line.partition(" #")[0].strip()
        # Old projects have ranges that installers now refuse. A comment or an option of pip's has no name.
        name = re.match(r"[A-Za-z0-9][\w.-]*(?=\s*[<>=!~(])", text)
        for spelling in (text, text.replace(".*", ""), name[0] if name else ""):
            with contextlib.suppress(InvalidRequirement):
                found.append(Requirement(spelling))
                break
    return found


def imported_from_outside(
    starts: Iterable[str], modules: Mapping[str, Path], own: Collection[str]
) -> set[str]:
    """What importing `starts` always imports. `modules` has the wheel's files, by dotted name."""
    waiting, outside = list(starts), set()
    for name in waiting:
        for target in _imports(name, modules[name]) if name in modules else ():
            parts = target.split(".")
            if parts[0] not in own:
                outside.add(parts[0])
            leading = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
            waiting += [each for each in leading if each in modules and each not in waiting]
    return outside - set(sys.stdlib_module_names) - _IN_EVERY_TEST - {""}


def _imports(name: str, file: Path) -> Iterator[str]:
    """Those under `if` or `try`, or in a function, are taken to be optional."""
    try:
        statements = ast.parse(folders.content(file)).body
    except (SyntaxError, ValueError, RecursionError):
        return
    package = name.split(".") if file.name == "__init__.py" else name.split(".")[:-1]
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def provider(module: str, requirements: Iterable[Requirement]) -> Requirement | None:
    """The one that seems to bring `module`, as hydra-core brings hydra."""
    wanted = canonicalize_name(module)
    known = _WELL_KNOWN.get(module, "").removesuffix("-headless")
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        if (
            re.search(rf"(^|-|^py){re.escape(wanted)}(-|$|py$)", name)
            or name.removesuffix("-headless") == known
        ):
            return requirement
    return None


def well_known(module: str) -> str:
    return _WELL_KNOWN.get(module, "")
