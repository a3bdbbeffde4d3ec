"""A TOML file -> a checked model: the field types of the matrix and of recipes, and errors with a way out."""

import re
import tomllib
import typing
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    field_validator,
)
from pydantic_core import CoreSchema, ErrorDetails

from wheelkiln.model import axes, compat
from wheelkiln.model.axes import Arch, Platform
from wheelkiln.system import secrets
from wheelkiln.system.errors import InputError, suggest
from wheelkiln.system.files import read_text
from wheelkiln.system.secrets import is_secret_name, looks_random, without_credentials

SIZE_LIMIT = 1 << 20
FORMAT = 1
MOST_ERRORS = 10
_VERSION = r"\d{1,9}(\.\d{1,9}){0,4}((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?"
_CLAUSE = r"\s*(==|!=|<=|>=|<|>)\s*\d{1,9}(\.\d{1,9}){0,3}\s*"

M = TypeVar("M", bound=BaseModel)


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        alias_generator=lambda name: name.replace("_", "-"),
        defer_build=True,
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _loses_no_key(cls, value: Any, read: Callable[[Any], Any]) -> Any:
        """Keys are read leniently too, so one could take another's place."""
        checked = read(value)
        if isinstance(checked, dict) and len(checked) < len(value):
            refuse_twins({key: next(iter(read({key: item}))) for key, item in value.items()})
        return checked


def refuse_twins(meanings: dict[str, object]) -> None:
    spellings: dict[object, str] = {}
    for key, meaning in meanings.items():
        if (first := spellings.setdefault(meaning, key)) != key:
            raise ValueError(f"{first!r} and {key!r} are the same name. Rename or remove one of them.")


def parsed(parse: Callable[[str], Any], *json_types: str) -> PlainValidator:
    """A field that `parse` reads. TOML's `3.10` is the number 3.1, so numbers must be asked for."""

    def validate(value: object) -> Any:
        if isinstance(value, float) and "number" not in json_types:
            written = getattr(value, "written", value)
            raise ValueError(
                f'{written} is a number, and as numbers 3.10 and 3.1 are one. Quote it: "{written}".'
            )
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise ValueError("expected one value, in quotes.")
        try:
            return parse(str(value))
        except InputError as error:
            raise ValueError(f"{error.message} {error.fix}") from None

    types = {"integer": int, "number": float}
    accepted: Any = str
    for name in json_types:
        accepted |= types[name]
    return PlainValidator(validate, json_schema_input_type=accepted)


def matching(pattern: str, what: str, *, lower: bool = False) -> Callable[[str], str]:
    def parse(text: str) -> str:
        text = text.strip().lower() if lower else text.strip()
        if not re.fullmatch(pattern, text, re.ASCII):
            raise InputError(f"{text!r} is not valid.", f"Expected {what}.")
        return text

    return parse


def _inner_path(text: str) -> str:
    path = PurePosixPath(text.replace("\\", "/"))
    if path.is_absolute() or PureWindowsPath(text).drive or ".." in path.parts or not text.isprintable():
        raise InputError(f"{text!r} leaves its folder.", "Write a relative path without `..`.")
    return str(path)


def _public(flag: str) -> str:
    name, _, value = flag.partition("=")
    if without_credentials(flag) != flag or (is_secret_name(name) and looks_random(value.strip("\"'"))):
        raise ValueError(
            "this holds a password or token, which would be on the compiler's command line and in the wheel. "
            "Have the code read it when it runs."
        )
    return flag


def _host_flag(flag: str) -> str:
    if not re.fullmatch(r"[\w+=,./:@-]+", flag, re.ASCII):
        raise ValueError(
            f"{flag!r} is not one plain word, and nvcc hands these flags to a shell. Give each word an "
            "item of its own, and put macros in `defines` and folders in `include`."
        )
    if re.fullmatch(r"-m(arch|cpu)=native", flag):
        raise ValueError(
            f"with {flag} the wheel would crash on other processors than the builder's. Remove it."
        )
    return flag


def _source_file(name: str) -> str:
    if re.search(r"[*?]", name) and not re.search(r"\.[\w+]+$", name):
        raise ValueError(
            f"{name!r} does not say which kind of file it takes. End a glob in an extension, as in "
            '"csrc/**/*.cu".'
        )
    return name


def _python_file(name: str) -> str:
    if not re.fullmatch(r"(.*/)?(?!__init__\.)[^\W\d]\w*\.py", name):
        raise ValueError(f'{name!r} is not a module such as "tool.py". A folder belongs in `packages`.')
    return name


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class _OneOrMore:
    """A list, of which a single value may be written without brackets."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return BeforeValidator(_as_list).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        listed = handler(schema)
        return {"anyOf": [listed, listed["items"]]}


OneOrMore = _OneOrMore()
Python = Annotated[axes.PythonVersion, parsed(axes.PythonVersion.parse)]
Torch = Annotated[axes.TorchVersion, parsed(axes.TorchVersion.parse)]
Cuda = Annotated[axes.CudaVersion, parsed(axes.CudaVersion.parse)]
Sm = Annotated[int, parsed(compat.parse_sm, "integer", "number")]
Os = Annotated[Platform, parsed(Platform.parse)]
Abi = Annotated[axes.Abi, parsed(axes.parse_abi)]
Cubin = Annotated[Arch, parsed(Arch.parse, "integer")]
InnerPath = Annotated[str, parsed(_inner_path)]
Name = Annotated[
    str, parsed(matching(r"[a-z0-9]([a-z0-9_-]*[a-z0-9])?", "letters, digits and hyphens", lower=True))
]
Identifier = Annotated[
    str, parsed(matching(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", "a name like `package._module`"))
]
Version = Annotated[str, parsed(matching(_VERSION, 'a version like "2.2.0"', lower=True), "integer")]
Range = Annotated[str, parsed(matching(f"{_CLAUSE}(,{_CLAUSE})*", 'a range like ">=2.2" or ">=2.1,<3"'))]
Commit = Annotated[str, parsed(matching("[0-9a-f]{40}", "all 40 digits of a commit", lower=True))]
Sha256 = Annotated[str, parsed(matching("[0-9a-f]{64}", "the 64 digits of a sha256", lower=True))]
Define = Annotated[
    str,
    parsed(matching(r"[A-Za-z_]\w*(=[^\n\r]*)?(?<!\\)", "NAME or NAME=value, on one line")),
    AfterValidator(_public),
]
Flag = Annotated[str, AfterValidator(_public)]
HostFlag = Annotated[Flag, AfterValidator(_host_flag)]
SourceFile = Annotated[InnerPath, AfterValidator(_source_file)]
PythonFile = Annotated[InnerPath, AfterValidator(_python_file)]
Library = Annotated[str, parsed(matching(r"\w[\w+.-]*", 'a name like "cublas", with no folder and no -l'))]
Release = Annotated[str, parsed(matching(r"[\w.-]+\s*==\s*[\w.+!]+", 'a release like "name==1.0"'))]
Option = Annotated[
    str, parsed(matching(r"[a-z][a-z0-9]{0,31}", "one word of letters and digits", lower=True))
]
Format = Annotated[int, WithJsonSchema({"const": 1})]


class _Number(float):
    """Remembers its spelling, so that a message can say 3.10 where the user did."""

    def __init__(self, written: str) -> None:
        self.written = written


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, SIZE_LIMIT)
    if not text.strip():
        raise InputError(f"{path}: the file is empty.", "The docs have an example to start from.")
    try:
        return tomllib.loads(text, parse_float=_Number)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply.", "No setting is more than six levels deep.") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}.", _syntax_hint(text, str(error))) from None


def _syntax_hint(text: str, error: str) -> str:
    if text.lstrip().startswith("```"):
        return "Remove the ``` lines that came along when it was copied."
    if any(quote in text for quote in "“”„‘’"):
        return 'Replace typographic quotes with straight ones (").'
    if "\\" in text and ("hex" in error or "'\\'" in error):
        return "Write Windows paths in single quotes, or with forward slashes."
    if any(space in text for space in "\u00a0\u200b\u3000"):
        return "Replace the no-break or invisible spaces with plain ones."
    return 'Text and versions need quotes, and lists need commas: cuda = ["12.8", "13.0"].'


def validate(model: type[M], data: dict[str, Any], origin: object) -> M:
    data = _with_plain_keys(model, data)
    _learn_secrets(data, origin)  # first, as an error may quote any value
    if isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise InputError(
            f"{origin}: format {data['format']} is newer than this wheelkiln.", "Upgrade wheelkiln."
        )
    try:
        return model.model_validate(data)
    except ValidationError as invalid:
        # A list whose only item is wrong is also reported as too short.
        errors = [e for e in invalid.errors() if e["type"] != "too_short" or not e["input"]]
        errors.sort(key=lambda error: error["type"] == "missing")
        lines = [f"{origin}: {_key(error)}{_explain(model, error)}" for error in errors[:MOST_ERRORS]]
        raise InputError("\n".join(lines)) from None


def _learn_secrets(value: object, origin: object, keys: tuple[str, ...] = ()) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _learn_secrets(item, origin, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            _learn_secrets(item, origin, keys)
    elif isinstance(value, str):
        where = f"{'.'.join(keys)} in {origin}"
        if keys[-2:-1] in (("env",), ("config-settings",)):
            secrets.learn_setting(keys[-1], value, where, guess=True)
        elif keys[-1] in ("git", "archive", "url"):
            secrets.learn_address(value.strip(), where)
        else:
            secrets.learn_text(value, where)


def _keys(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _is_model(shape: Any) -> bool:
    return isinstance(shape, type) and issubclass(shape, BaseModel)


def _inner(shape: Any) -> Any:
    """The type of a list's items, a table's values or an optional value."""
    arguments = [a for a in typing.get_args(shape) if a not in (Ellipsis, type(None))]
    return arguments[-1] if arguments else None


def _with_plain_keys(shape: Any, value: Any) -> Any:
    """Reads `Python` as `python` and `min_cuda` as `min-cuda`; keys that are the user's own stay."""
    if typing.get_origin(shape) is typing.Literal and isinstance(value, str):
        return value.strip().lower()
    if _is_model(shape) and isinstance(value, dict):
        known, plain = _keys(shape), {}
        for key, item in value.items():
            name = key.lower().replace("_", "-")
            name = name if name in known and name not in value and name not in plain else key
            plain[name] = _with_plain_keys(known.get(name), item)
        return plain
    if typing.get_origin(shape) is dict and isinstance(value, dict):
        return {key: _with_plain_keys(_inner(shape), item) for key, item in value.items()}
    if typing.get_origin(shape) is tuple and isinstance(value, list):
        return [_with_plain_keys(_inner(shape), item) for item in value]
    return _with_plain_keys(_inner(shape), value) if _is_model(_inner(shape)) and _optional(shape) else value


def _optional(shape: Any) -> bool:
    return type(None) in typing.get_args(shape)


def _key(error: ErrorDetails) -> str:
    parts = [f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"] if part != "[key]"]
    return "".join(parts).lstrip(".") + ": " if parts else ""


def _explain(model: type[BaseModel], error: ErrorDetails) -> str:
    match error["type"]:
        case "extra_forbidden":
            shape: Any = model
            for part in error["loc"][:-1]:
                shape = _keys(shape)[str(part)] if _is_model(shape) else _inner(shape)
                shape = _inner(shape) if _optional(shape) else shape
            key = str(error["loc"][-1])
            if key in _keys(model) and shape is not model:
                return "this key belongs at the top. Move it above the first [table]."
            return f"unknown key. {suggest(key, _keys(shape))}"
        case "missing":
            return "this key is missing. Add it."
        case "too_short":
            return "it is empty. Give at least one."
        case "tuple_type":
            return "expected a list. Put it in [brackets]."
        case "dict_type" | "model_type":
            return "expected a table. Write it under a [heading] of that name."
        case _:
            return error["msg"].removeprefix("Value error, ")
