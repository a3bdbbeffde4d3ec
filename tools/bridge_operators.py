"""Writes the bridge's two lists of ATen operators, from the schemas of the oldest supported torch.

    python -m tools.bridge_operators

Each line gives an operator the signature that it has in C++, and names its overload in `torch.ops.aten`.
"""

from __future__ import annotations

import json
import re
import subprocess
from pathlib import Path
from typing import Any

from wheelkiln.builders.cmake.units import BRIDGE
from wheelkiln.model.axes import CudaVersion, PythonVersion, TorchVersion
from wheelkiln.pipeline.host import Host
from wheelkiln.toolchains.environments import torch_environment

FOLDER = BRIDGE / "include" / "wheelkiln" / "bridge"
OLDEST = PythonVersion.parse("3.10"), TorchVersion.parse("2.6.0"), CudaVersion.parse("12.4")

# torch ships the list that its own headers are made from.
_DESCRIBE = r"""
import json, pathlib, re, torch, torchgen
text = (pathlib.Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
def describe(entry):
    schema = torch._C.parse_schema(entry.splitlines()[0])
    field = lambda name: "".join(re.findall(rf"(?m)^  {name}: *([^#\n]*)", entry))
    listed, returns = re.fullmatch(r"[^(]*\((.*)\) -> (.*)", entry.splitlines()[0]).groups()
    parts = [part for part in re.split(r", (?![^\[]*\])", listed) if part not in ("*", "")]
    return {
        "name": schema.name, "overload": schema.overload_name or "default", "returns": returns,
        "variants": field("variants") or "function",
        "no_default": re.findall(r"\w+", field("cpp_no_default_args")),
        "is_manual": bool(field("manual_cpp_binding")),
        "arguments": [
            {"text": part, "name": each.name, "is_keyword": each.kwarg_only, "is_out": each.is_out}
            for part, each in zip(parts, schema.arguments, strict=True)
        ],
    }
print(json.dumps([describe(entry) for entry in text.split("\n- func: ")[1:]]))
"""

# Private, for other layouts and back ends, or a property that the bridge answers itself.
_LEFT_OUT = re.compile(
    r"^_(?!_i?(and|or|xor|[lr]shift)__|unique)|_backward|sparse|dense|quant|^q_|^fbgemm|mkldnn|cudnn|miopen|mps|nested"
    r"|^(sym|special|slow|thnn|lift|alias|native_(?!layer|group|batch|dropout))|_copy$(?<!index_copy)|_jvp$"
    r"|^(is_floating_point|is_complex|set_data|data|record_stream|backward|item|contiguous|size|stride)$"
    r"|^(c?(row|col)_indices|indices|values)$"
)
_ARGUMENTS = {
    "Tensor": "const Tensor&",
    "Tensor?": "const optional<Tensor>&",
    "Tensor[]": "TensorList",
    "Scalar": "const Scalar&",
    "Scalar?": "const optional<Scalar>&",
    "int": "int64_t",
    "int?": "optional<int64_t>",
    "int[]": "IntArrayRef",
    "int[]?": "OptionalIntArrayRef",
    "float": "double",
    "float?": "optional<double>",
    "float[]?": "optional<ArrayRef<double>>",
    "bool": "bool",
    "bool?": "optional<bool>",
    "str": "string_view",
    "str?": "optional<string_view>",
    "ScalarType": "ScalarType",
    "ScalarType?": "optional<ScalarType>",
    "MemoryFormat": "MemoryFormat",
    "MemoryFormat?": "optional<MemoryFormat>",
    "Device": "Device",
    "Device?": "optional<Device>",
    "Generator?": "optional<Generator>",
}
_RESULTS = {
    "Tensor": "Tensor",
    "Tensor[]": "std::vector<Tensor>",
    "int": "int64_t",
    "float": "double",
    "bool": "bool",
    "ScalarType": "ScalarType",
}
_DEFAULTS = {
    "None": "{}",
    "True": "true",
    "False": "false",
    "Mean": "1",
    "long": "kLong",
    "contiguous_format": "MemoryFormat::Contiguous",
}
_OPTIONS = ["dtype", "layout", "device", "pin_memory"]  # one TensorOptions in C++
_HEADER = "// Written by `python -m tools.bridge_operators`; do not edit. tensor.h defines the macros.\n"


def _plain(kind: str) -> str:
    return re.sub(r"\(.*\)|(?<=\[)\d+", "", kind).replace("SymInt", "int")


def _parameter(argument: dict[str, Any], operator: dict[str, Any]) -> str:
    kind, _, default = re.fullmatch(r"(.*) (\w+)(?:=(.*))?", argument["text"]).groups()
    if argument["name"] == "options":
        return f"TensorOptions options = {_DEFAULTS[default]}" if default else "TensorOptions options"
    declared = f"{_ARGUMENTS[_plain(kind)]} {_variable(argument)}"
    if default is None or argument["name"] in operator["no_default"]:
        return declared
    value = _DEFAULTS.get(default) or default.translate(str.maketrans("[]'", '{}"'))
    return f"{declared} = {value}"


def _variable(argument: dict[str, Any]) -> str:
    """The underscore keeps it apart from keywords, macros and the operators' own names."""
    return "options" if argument["name"] == "options" else f"{argument['name']}_"


def _with_options(arguments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    names = [argument["name"] for argument in arguments]
    if "pin_memory" not in names or names[(first := names.index("pin_memory") - 3) : first + 4] != _OPTIONS:
        return arguments
    text = arguments[first]["text"].replace("dtype", "options")
    return [
        *arguments[:first],
        {**arguments[first], "name": "options", "text": text},
        *arguments[first + 4 :],
    ]


def line_for(operator: dict[str, Any], *, as_method: bool) -> str:
    """Raises KeyError for a type that the bridge lacks."""
    arguments = _with_options(operator["arguments"])
    outs = [argument for argument in arguments if argument["is_out"]]
    name = operator["name"] + ("_out" if outs else "")
    name = f"({name})" if name in ("min", "max") else name  # which are macros after windows.h
    listed = [*outs, *(a for a in arguments if a not in outs and not (as_method and a["name"] == "self"))]
    parameters = ", ".join(_parameter(argument, operator) for argument in listed)
    values = ["*this" if as_method and a["name"] == "self" else _variable(a) for a in arguments]
    keywords = "".join(f" {a['name']}" for a in arguments if a["is_keyword"])
    returns = re.findall(r"\w+(?:\([^)]*\))?(?:\[\])?(?=[ ,)]|$)(?: \w+)?", operator["returns"])
    kinds = [each.rpartition(" ")[0] if re.search(r"[\w)\]] \w+$", each) else each for each in returns]
    mark = "~" if re.search(r"\(a\)", operator["returns"]) else ""
    call = ", ".join([f'"{mark}{operator["name"]}.{operator["overload"]}{keywords}"', *values])
    if "!" in operator["returns"]:
        written = [value for a, value in zip(arguments, values, strict=True) if "!" in a["text"]]
        if len(kinds) > 1 or "[]" in kinds[0]:
            raise KeyError(operator["returns"])
        return f"WHEELKILN_WRITES({written[-1]}, {name}, ({parameters}), {call})"
    results = [_RESULTS[_plain(kind)] for kind in kinds]
    if len(results) > 1 and set(results) != {"Tensor"}:
        raise KeyError(operator["returns"])
    result = f"Tensors<{len(results)}>" if len(results) > 1 else results[0] if results else "void"
    return f"WHEELKILN_GIVES({result}, {name}, ({parameters}), {call})"


def lists(operators: list[dict[str, Any]]) -> dict[Path, str]:
    files = {}
    for variant in ("function", "method"):
        lines = []
        for operator in operators:
            if variant in operator["variants"] and not (
                operator["is_manual"] or _LEFT_OUT.search(operator["name"])
            ):
                try:
                    lines.append(line_for(operator, as_method=variant == "method"))
                except KeyError:
                    continue
        files[FOLDER / f"operator_{variant}s.inc"] = _HEADER + "".join(f"{line}\n" for line in sorted(lines))
    return files


def operators_of(python: Path) -> list[dict[str, Any]]:
    return json.loads(subprocess.run([python, "-c", _DESCRIBE], check=True, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    oldest = torch_environment(*OLDEST, Host.create().downloader).executable
    for path, text in lists(operators_of(oldest)).items():
        path.write_text(text, encoding="utf-8", newline="\n")
