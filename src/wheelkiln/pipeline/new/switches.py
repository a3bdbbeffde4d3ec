"""The variables and arguments that a setup.py looks at, read from its text."""

import ast
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from wheelkiln.system.secrets import MASK, is_secret_name, learn_setting, redact

_FORCES = re.compile(r"FORCE_(CUDA|BUILD|GPU)")
_ADDS_EXTENSIONS = re.compile(r"CUDA|GPU|(^|_)(EXT|EXTS|EXTENSIONS?|OPS|KERNELS?|COMPILE|BUILD)(_|$)")
_DOES_OTHER_THINGS = re.compile(
    r"(^|_)(NO\w*|SKIP|DISABLE|WITHOUT|ONLY|CPU|ROCM|HIP|MLU|NPU|MPS|MUSA|XPU|DEBUG|DOCS?|TESTS?|HOME|PATH|DIR"
    r"|ROOT|ARCH\w*|VERSION|FLAGS|JOBS|THREADS|TYPE|TARGET|NUMBER|DEVICES|ABI|ERRORS)(_|$)"
)
_YES = ("1", "true", "on", "yes", "y")
_COMMANDS = ("build_ext", "install", "develop", "build")


@dataclass(frozen=True)
class Switches:
    variables: dict[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()

    def __or__(self, other: "Switches") -> "Switches":
        return Switches(self.variables | other.variables, (*self.arguments, *other.arguments))

    def __bool__(self) -> bool:
        return bool(self.variables or self.arguments)

    def __str__(self) -> str:
        """Without secrets."""
        hidden = self.secrets()
        variables = (f"{name}={MASK if value in hidden else value}" for name, value in self.variables.items())
        arguments = (
            word.removesuffix(value) + MASK if value in hidden else word
            for word, (_, value) in zip(self.arguments, self._named_arguments(), strict=True)
        )
        return " ".join([*variables, *arguments])

    def secrets(self) -> set[str]:
        """The values that are secret. From this call on, they are kept out of messages and logs too."""
        settings = [*self.variables.items(), *self._named_arguments()]
        for name, value in settings:
            learn_setting(name, value, "--env or --arg", guess=True)
        return {value for name, value in settings if value and redact(f"{name}={value}") != f"{name}={value}"}

    def _named_arguments(self) -> Iterator[tuple[str, str]]:
        """Each as a name and a value. A bare word is the value of the option before it."""
        for before, word in itertools.pairwise(("", *self.arguments)):
            parts = re.fullmatch(r"-*([\w.-]+)[= ](.+)", word, re.DOTALL)
            option = before.lstrip("-") if re.fullmatch(r"-[\w.-]+", before) and word[:1] != "-" else ""
            yield (parts[1], parts[2]) if parts and not is_secret_name(option) else (option, word)


class SetupText:
    def __init__(self, source: bytes) -> None:
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError, RecursionError):  # running it will say so
            nodes = []
        self.texts = [text for node in nodes if (text := _text(node))]
        self.variables: dict[str, str] = {}  # each with the value that turns it on
        self.arguments: list[str] = []
        for node in nodes:
            if name := _variable(node):
                self.variables.setdefault(name, "1")
        assigned = {
            ast.unparse(node.targets[0]): list(ast.walk(node.value))
            for node in nodes
            if isinstance(node, ast.Assign)
        }
        for node in (node for node in nodes if isinstance(node, ast.Compare)):
            inside = list(ast.walk(node))
            inside += [
                part for each in inside if isinstance(each, ast.Name) for part in assigned.get(each.id, ())
            ]
            against = [text for side in node.comparators for part in ast.walk(side) if (text := _text(part))]
            yes = next((text for text in against if text.lower() in _YES), None)
            if yes:
                self.variables |= dict.fromkeys(filter(None, map(_variable, inside)), yes)
            if any(isinstance(part, ast.Attribute) and part.attr == "argv" for part in inside):
                self.arguments += filter(None, map(_text, inside))
        # A helper such as flag("WITH_CUDA") hides the name from the search above.
        if any(isinstance(node, ast.Attribute) and node.attr in ("environ", "getenv") for node in nodes):
            for node in nodes:
                if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.args:
                    name = _text(node.args[0])
                    if re.fullmatch(r"[A-Z][A-Z0-9]*(_[A-Z0-9]+)+", name):
                        self.variables.setdefault(name, "1")

    def forcing(self) -> Switches:
        """Those that say: compile here, for CUDA, whatever the machine is."""
        return Switches({name: on for name, on in self._harmless().items() if _FORCES.search(name)})

    def optional(self) -> Switches:
        """Those that may be what makes it declare its extensions."""
        flags = [
            word
            for word in self.arguments
            if word in _COMMANDS or (word.startswith("--") and _adds(word.upper().replace("-", "_")))
        ]
        variables = {name: on for name, on in self._harmless().items() if _adds(name)}
        return Switches(variables, tuple(dict.fromkeys(flags)))

    def _harmless(self) -> dict[str, str]:
        return {name: on for name, on in self.variables.items() if not _DOES_OTHER_THINGS.search(name)}


def _adds(name: str) -> bool:
    return bool(_ADDS_EXTENSIONS.search(name)) and not _DOES_OTHER_THINGS.search(name)


def _text(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _variable(node: ast.AST) -> str:
    """The name of the environment variable that this node reads, if it reads one."""
    match node:
        case ast.Call(func=function, args=[name, *_]) if ast.unparse(function).endswith(
            ("getenv", "environ.get")
        ):
            return _text(name)
        case ast.Subscript(value=table, slice=name, ctx=ast.Load()) if ast.unparse(table).endswith("environ"):
            return _text(name)
        case ast.Compare(left=name, comparators=[table]) if ast.unparse(table).endswith("environ"):
            return _text(name)
    return ""
