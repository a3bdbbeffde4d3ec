"""Answers for the programs that a setup.py starts. It stands alone, and reads the request beside it."""

import json
import sys
from pathlib import Path
from typing import Any

TOOLS = ("nvcc", "nvidia-smi", "git", "pip", "pip3", "cmake", "make", "ninja", "curl", "wget")


def _nvidia_smi(words: list[str], request: dict[str, Any]) -> str:
    known = {"compute_cap": f"{request['sm'] / 10:.1f}", "driver_version": "580.65", "name": "NVIDIA GPU"}
    asked = next((word.partition("=")[2].split(",") for word in words if word.startswith("--query-gpu=")), [])
    if not asked:
        return f"GPU 0: NVIDIA GPU  Driver Version: 580.65  CUDA Version: {request['cuda']}"
    header = [] if any("noheader" in word for word in words) else [", ".join(asked)]
    return "\n".join([*header, ", ".join(known.get(field, "1") for field in asked)])


def answer(tool: str, words: list[str], request: dict[str, Any]) -> str | None:
    """What it prints, or None if it fails."""
    cuda, sms = request["cuda"], request["sms"]
    if tool == "nvcc":
        if {"--list-gpu-arch", "--list-gpu-code"}.intersection(words):
            return "\n".join(f"{'compute' if '--list-gpu-arch' in words else 'sm'}_{sm}" for sm in sms)
        return f"nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release {cuda}, V{cuda}.0"
    if tool == "nvidia-smi":
        return _nvidia_smi(words, request)
    if words == ["--version"]:
        return "1.13.0" if tool == "ninja" else f"{tool} version 4.0.0"
    if tool == "git" and request["commit"] and "rev-parse" in words and "HEAD" in words:
        return str(request["commit"][: 7 if "--short" in words else 40])
    return "" if tool.startswith("pip") or (tool == "git" and "submodule" in words) else None


if __name__ == "__main__":
    folder, (name, *arguments) = Path(__file__).parent, sys.argv[1:]
    said = answer(name, arguments, json.loads((folder / "request.json").read_bytes()))
    with (folder / "events.jsonl").open("a") as events:
        events.write(
            json.dumps({"event": "tool", "command": [name, *arguments], "ran": said is not None}) + "\n"
        )
    if said is None:
        sys.exit(f"wheelkiln new does not run {name}")
    print(said)
