"""What a wheel says of how it was made: its provenance, with the digests in it, and its bill of materials."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from wheelkiln import __version__
from wheelkiln.builders.job import BuildJob
from wheelkiln.config.recipe import Compile, Input, Module, Pin, Recipe, Source
from wheelkiln.fetch import sources
from wheelkiln.model.axes import THIS_PLATFORM
from wheelkiln.model.cells import Build
from wheelkiln.model.provenance import ModuleRecord, Provenance
from wheelkiln.plan.recipes import plan_modules
from wheelkiln.system.errors import InputError
from wheelkiln.system.files import digest_of, sha256_tree
from wheelkiln.system.secrets import MASK, is_distinctive, is_secret_name, masked, without_credentials
from wheelkiln.toolchains import Linked

_PACKAGE = Path(__file__).parents[1]
_SWITCH = re.compile(r"(?i)on|off|true|false|yes|no|\d{0,3}|\{\w+\}")
# A recipe that does not use these keys keeps its digests, and with them its revisions and its failures.
_ONLY_IF_SET = {
    Compile: ("python_files", "cxx_flags", "msvc_flags", "libraries"),
    Module: ("library", "include", "nvcc_flags", "cxx_flags", "msvc_flags", "libraries"),
}

SBOM_FILE = "sboms/wheelkiln.cdx.json"


def provenance_of(build: Build, recipe: Recipe, pin: Pin, prepared: sources.PreparedSource) -> Provenance:
    """All but the toolchain and its flags, which differ between systems."""
    route = recipe.sources[build.source].route if build.abi == "stable" else None
    plans = plan_modules(recipe, build) if build.builder == "cmake" else []
    sms = [] if recipe.standalone else list(build.sms)
    parts = ("shared", "include", "src") if route == "bridge" else ("shared",)
    bridge = [digest_of_folder(f"bridge/{part}") for part in parts if build.builder == "cmake"]
    if build.builder == "cmake":
        settings: list[object] = [
            _stated(recipe.compile),
            [_how_compiled(p.module) for p in plans],
            [[(str(front), list(map(str, cubins))) for front, cubins in p.passes.items()] for p in plans],
            bridge,
        ]
    else:
        settings = _settings_for_any_sm(build, recipe, pin)
    summary = recipe.options[build.option].summary if build.option else ""
    return Provenance(
        package=recipe.name,
        version=build.version,
        source=build.source,
        pin={**_origin(pin), **_inputs(recipe.sources[build.source]), "tree": prepared.digest},
        builder=build.builder,
        abi=build.abi,
        route=route,
        torch=str(build.torch) if build.torch else None,
        cuda=str(build.cuda) if build.cuda else None,
        sms=sms,
        subchannel=build.subchannel,
        modules={p.module.name: ModuleRecord(p.sms, [str(cubin) for cubin in p.cubins]) for p in plans},
        libraries=[p.module.name for p in plans if p.module.library],
        option=build.option,
        option_summary=without_credentials(" ".join(summary.split())),
        for_tests=_for_tests(recipe, prepared.tree),
        edits=list(prepared.edits),
        cross=build.os != THIS_PLATFORM,
        inputs=digest_of([build.source, prepared.digest, route, build.torch, build.cuda, sms, settings]),
        code=digest_of([prepared.digest, route, bridge, _settings_for_any_sm(build, recipe, pin)]),
    )


def flags_of(job: BuildJob) -> dict[str, list[str]]:
    if job.build.builder != "cmake":
        return {"env": [_shown(*setting) for setting in (job.recipe.backend.env | job.pin.env).items()]}
    from wheelkiln.builders.cmake.project import flags_by_file

    flags = flags_by_file(job.recipe, job.build, job.toolchain, job.tree)
    if job.toolchain.cross:  # nvcc ran for Linux
        from wheelkiln.builders.cross import linux_twin

        flags |= {file: used for file, used in flags_of(linux_twin(job)).items() if file.endswith(".cu")}
    return flags


def sbom(recipe: Recipe, provenance: Provenance, linked: Sequence[Linked] = ()) -> dict[str, Any]:
    """In CycloneDX. It has no clock time and no random id, so that builds repeat."""
    package = _component("library", recipe.name, provenance.version, recipe.license)
    package["purl"] = f"pkg:pypi/{recipe.name}@{provenance.version}"
    parts = [_source_component(recipe, provenance)]
    parts += [_input_component(*each) for each in recipe.sources[provenance.source].inputs.items()]
    if provenance.route == "bridge":
        parts.append(_component("library", "wheelkiln-bridge", __version__, "Apache-2.0"))
    parts += [_component("library", part.name, part.version, part.licence) for part in linked]
    if (
        not linked
        and provenance.abi == "stable"
        and any(module.archs for module in provenance.modules.values())
    ):
        parts.append(
            _component("library", "cudart-static", str(provenance.cuda), "LicenseRef-NVIDIA-CUDA-EULA")
        )
    tools = [("wheelkiln", __version__), *provenance.toolchain.items()]
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "component": package,
            "tools": {"components": [{"type": "application", "name": n, "version": v} for n, v in tools]},
        },
        "components": parts,
        "dependencies": [{"ref": package["bom-ref"], "dependsOn": [part["bom-ref"] for part in parts]}],
    }


def secret_settings(recipe: Recipe, pin: Pin) -> list[dict[str, Any]]:
    """Those that the digests do not hold whole, and that a private key therefore must."""
    return [part for part in _backend_settings(recipe, pin) if part != _without_secrets(part)]


@functools.cache
def digest_of_folder(name: str) -> str:
    return sha256_tree(_PACKAGE / name)


def _settings_for_any_sm(build: Build, recipe: Recipe, pin: Pin) -> list[object]:
    if build.builder != "cmake":
        return [_without_secrets(part) for part in _backend_settings(recipe, pin)]
    modules = recipe.modules_of(build.source, build.version)
    return [
        _stated(recipe.compile),
        [_stated(module, "reason", "seconds", "options") for module in modules],
    ]


def _stated(table: Compile | Module, *without: str) -> dict[str, Any]:
    unused = {key for key in _ONLY_IF_SET[type(table)] if not getattr(table, key)}
    return table.model_dump(exclude={*unused, *without})


def _how_compiled(module: Module) -> list[object]:
    more = {key: value for key in _ONLY_IF_SET[Module] if (value := getattr(module, key))}
    return [module.name, module.files, module.defines, module.driver_functions, *([more] if more else [])]


def _backend_settings(recipe: Recipe, pin: Pin) -> list[dict[str, Any]]:
    return [recipe.backend.model_dump(), pin.model_dump(include={"project", "requires", "env", "inputs"})]


def _without_secrets(value: Any, name: str = "") -> Any:
    """For digests that are published: guesses at a password could be tried on them, and it is not code."""
    if isinstance(value, dict):
        return {key: _without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_without_secrets, value))
    if not isinstance(value, str):
        return value
    return MASK if is_secret_name(name) and is_distinctive(value) else without_credentials(value)


def _shown(name: str, value: str) -> str:
    """Any variable may hold a token, so only a plain switch is published with its value."""
    return f"{name}={value if _SWITCH.fullmatch(value) and not is_secret_name(name) else MASK}"


def _origin(pin: Pin) -> dict[str, str]:
    """Where the source came from, without this machine's paths or anybody's password."""
    named = pin.model_dump(include={"git", "commit", "tag", "sdist", "archive", "sha256"}, exclude_none=True)
    return {key: "local" if Path(value).is_absolute() else masked(value) for key, value in named.items()}


def _inputs(source: Source) -> dict[str, str]:
    return {f"input.{name}": f"{each.release} sha256:{each.sha256}" for name, each in source.inputs.items()}


def _for_tests(recipe: Recipe, tree: Path) -> list[str]:
    """The wheel carries them, so any machine can test it with those of its own version."""
    for file in recipe.checks.from_source:
        if not (tree / file).is_file():
            raise InputError(
                f"{recipe.path}: checks.from-source: {file} is not in the source.",
                "Correct it, or the source's `layout`.",
            )
    return sorted(recipe.checks.from_source)


def _input_component(name: str, taken: Input) -> dict[str, Any]:
    project, _, version = taken.release.partition("==")
    return {
        **_component("library", project, version, ""),
        "bom-ref": f"input-{name}",
        "purl": f"pkg:pypi/{canonicalize_name(project)}@{version}",
        "hashes": [{"alg": "SHA-256", "content": taken.sha256}],
    }


def _component(kind: str, name: str, version: str, licence: str) -> dict[str, Any]:
    licences = {"licenses": [{"expression": licence}]} if licence else {}
    return {"type": kind, "bom-ref": name, "name": name, "version": version, **licences}


def _source_component(recipe: Recipe, provenance: Provenance) -> dict[str, Any]:
    pin = provenance.pin
    source = _component(
        "library", f"{recipe.name}-source-{provenance.source}", provenance.version, recipe.license
    )
    source["properties"] = [{"name": f"wheelkiln:{key}", "value": value} for key, value in pin.items()]
    if "sha256" in pin:
        source["hashes"] = [{"alg": "SHA-256", "content": pin["sha256"]}]
    if "git" in pin:
        source["externalReferences"] = [{"type": "vcs", "url": pin["git"]}]
    if applied := [edit for edit in provenance.edits if edit.applied]:
        source["pedigree"] = {"notes": "\n".join(f"{edit.file}: {edit.reason}" for edit in applied)}
    return source
