"""A recipe's tables with their comments, and their text."""

import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

import tomli_w

from wheelkiln.system.secrets import clean

WIDTH = 110
FILL_IN = "FILL IN: "


@dataclass
class Table:
    heading: str = ""
    values: dict[str, Any] = field(default_factory=dict)  # None is left out
    comments: dict[str, list[str]] = field(default_factory=dict)  # by the key that they stand above

    def put(self, key: str, value: Any) -> None:
        """Unless it is empty, which is every key's default."""
        if value:
            self.values[key] = value

    def note(self, key: str, text: str) -> None:
        self.values.setdefault(key, None)
        if (line := " ".join(clean(text).split())) not in self.comments.setdefault(key, []):
            self.comments[key].append(line)

    def ask(self, key: str, text: str) -> None:
        """For what could not be worked out."""
        self.note(key, FILL_IN + text)

    def text(self) -> str:
        lines = [self.heading] if self.heading else []
        for key, value in self.values.items():
            for comment in self.comments.get(key, ()):
                wrapped = textwrap.wrap(comment, WIDTH - 2, break_long_words=False, break_on_hyphens=False)
                lines += [f"# {line}" for line in wrapped]
            if value is not None:
                lines.append(_assignment(key, value))
        return "\n".join(lines) + "\n"


def text_of(tables: list[Table]) -> str:
    return "\n".join(table.text() for table in tables if table.values).encode(errors="replace").decode()


def questions(tables: list[Table]) -> list[str]:
    comments = (line for table in tables for lines in table.comments.values() for line in lines)
    return list(dict.fromkeys(line.removeprefix(FILL_IN) for line in comments if line.startswith(FILL_IN)))


def _key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _value(key)


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {_value(each)}" for key, each in value.items()) + " }"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")


def _assignment(key: str, value: Any) -> str:
    line = f"{key} = {_value(value)}"
    if len(line) > WIDTH and isinstance(value, list):
        return "\n".join([f"{key} = [", *(f"    {_value(each)}," for each in value), "]"])
    if len(line) > WIDTH and isinstance(value, dict):
        return "\n".join(f"{key}.{_key(name)} = {_value(each)}" for name, each in value.items())
    return line
