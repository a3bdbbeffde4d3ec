"""recipe.toml: all that is special about building one package."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from wheelkiln.config import reading as f
from wheelkiln.config.reading import Table
from wheelkiln.model import compat
from wheelkiln.model.axes import Arch, Platform, TorchVersion, release_of, within
from wheelkiln.model.wheelnames import Claims, read_label
from wheelkiln.system.errors import suggest
from wheelkiln.system.files import read_text

SCRIPT_LIMIT = 64 << 10  # every client reads it with the index's catalog

FULL = "full"  # where options are listed, the wheel that has everything

Word = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Download(Table):
    url: str = Field(description="Where the archive is.")
    sha256: f.Sha256 | None = Field(
        default=None,
        description="Its hash. If neither this nor the matrix gives one, the build stops and names the one "
        "that it saw.",
    )


class Borrowed(Table):
    """Files that a build takes from the makers' wheel of the same version, such as tools that it bundles."""

    source: f.Name = Field(description="The source that pins those wheels.")
    paths: dict[f.InnerPath, f.InnerPath] = Field(
        description="Each folder to take from the wheel, and where it goes in the tree."
    )


class Pin(Table):
    """One version of a source, in exactly one place: `git`, `sdist`, `archive`, `folder` or `wheels`."""

    version: f.Version = Field(description="The package's version.")
    serves: tuple[f.Version, ...] = Field(
        default=(), description="Other versions that are answered with this pin when they are asked for."
    )
    os: Annotated[tuple[f.Os, ...], f.OneOrMore] = Field(
        default=tuple(Platform), description="The platforms for which this pin is used."
    )
    python: f.Range | None = Field(
        default=None, description='The Pythons that it supports, as a range such as ">=3.10".'
    )
    abi3: f.Python | None = Field(
        default=None, description="From this Python on, its own backend makes one abi3 wheel."
    )
    distribution: f.Name | None = Field(default=None, description="The wheel's name, if not the recipe's.")

    git: str | None = Field(default=None, description="A repository's URL; needs `commit`.")
    commit: f.Commit | None = Field(default=None, description="All 40 digits of the git commit.")
    tag: str | None = Field(
        default=None,
        pattern=r"^\w[\w./+-]*$",
        description="A git tag. It is built only if its `commit` is given too, here or in the matrix.",
    )
    submodules: bool = Field(default=False, description="Also fetch the repository's submodules.")
    sdist: str | None = Field(
        default=None, description="`name==version` on the user's index; needs `sha256`."
    )
    archive: str | None = Field(
        default=None, description="The URL or path of a tar or zip file; needs `sha256`."
    )
    sha256: f.Sha256 | None = Field(default=None, description="The hash of the sdist or the archive.")
    folder: Path | None = Field(default=None, description="A folder on this machine, relative to the recipe.")
    wheels: dict[str, f.Sha256] = Field(
        default={},
        description="The sha256 of each of the makers' wheels on your package index, by its file name.",
    )

    project: f.InnerPath = Field(
        default=".",
        description="For a project's own backend, the folder that holds setup.py or pyproject.toml.",
    )
    requires: tuple[str, ...] = Field(
        default=(), description="Added to `requires` of [backend] for this pin."
    )
    env: dict[str, str] = Field(default={}, description="Added to `env` of [backend] for this pin.")
    inputs: dict[str, Download] = Field(
        default={}, description="Added to `inputs` of [backend] for this pin."
    )

    @model_validator(mode="after")
    def _is_pinned_in_one_place(self) -> Self:
        if sum(map(bool, (self.git, self.sdist, self.archive, self.folder, self.wheels))) != 1:
            raise ValueError("give exactly one of git, sdist, archive, folder and wheels.")
        if self.git and not (self.commit or self.tag):
            raise ValueError("a git source needs `commit`, so that it cannot change under you.")
        if (self.sdist or self.archive) and not self.sha256:
            raise ValueError("an sdist or archive needs `sha256`, so that it cannot change under you.")
        return self


class MsvcNeed(Table):
    """The toolsets that can build a source on Windows, where that is fewer than nvcc accepts."""

    toolset: f.Range = Field(description='A range such as ">=14.30,<14.50", which is v143.')
    reason: str = Field(description="Why others will not do.")


class Input(Table):
    """Files from a second download on your package index, such as the headers of a library."""

    wheel: f.Release | None = Field(default=None, description="`name==version`, to take them from a wheel.")
    sdist: f.Release | None = Field(default=None, description="`name==version`, to take them from an sdist.")
    sha256: f.Sha256 = Field(description="The hash of that file. Among several wheels, it chooses one.")
    layout: dict[f.InnerPath, f.InnerPath] = Field(
        min_length=1, description="Each file or folder to take from it, and where it goes in the tree."
    )

    @model_validator(mode="after")
    def _is_one_file(self) -> Self:
        if bool(self.wheel) == bool(self.sdist):
            raise ValueError("give exactly one of wheel and sdist.")
        return self

    @property
    def release(self) -> str:
        return "".join((self.wheel or self.sdist or "").split())


class Source(Table):
    """Where the code comes from, and how it is arranged into the tree that the modules refer to."""

    pins: tuple[Pin, ...] = Field(
        min_length=1,
        description="Its versions. The first one that applies to a platform is the default there.",
    )
    builder: Literal["cmake", "backend", "adopt"] = Field(
        default="cmake",
        description='"cmake" compiles the modules, "backend" runs the project\'s own build, and "adopt" '
        "takes the makers' wheel.",
    )
    route: Literal["bridge", "libtorch"] = Field(
        default="bridge",
        description='How a `stable` wheel reaches torch. Use "libtorch" for code written with '
        "STABLE_TORCH_LIBRARY.",
    )
    torch_floor: f.Torch | None = Field(
        default=None,
        description="The oldest torch that it supports. The libtorch route needs this, and is compiled "
        "against it.",
    )
    third_party: bool = Field(
        default=False,
        description="It is somebody else's copy, so the wheel's version names the source and sorts below "
        "the makers'.",
    )
    layout: dict[f.InnerPath, f.InnerPath] = Field(
        default={},
        description="Each file or folder to take from the source, and where it goes in the tree. Default: "
        "everything.",
    )
    inputs: dict[f.Name, Input] = Field(
        default={}, description="More downloads, whose files are added to the tree before the overlay."
    )
    overlay: tuple[f.InnerPath, ...] = Field(
        default=(), description="Folders of the recipe, copied over the tree."
    )
    licenses: tuple[f.InnerPath, ...] = Field(
        default=("LICENSE",), description="The licence files in the tree, which go into the wheel."
    )
    msvc: MsvcNeed | None = Field(default=None, description="Default: any toolset.")

    @model_validator(mode="after")
    def _suits_its_builder(self) -> Self:
        if self.route == "libtorch" and not self.torch_floor:
            raise ValueError('the libtorch route needs `torch-floor`, such as "2.10".')
        if any(bool(pin.wheels) != (self.builder == "adopt") for pin in self.pins):
            raise ValueError('`wheels` and builder = "adopt" go together.')
        return self


class Option(Table):
    """A wheel with less in it, which says so in its version."""

    summary: str = Field(min_length=1, description="What it has and what it lacks, in one line.")


class Scoped(Table):
    sources: tuple[f.Name, ...] = Field(default=(), description="Only for these sources. Default: all.")
    versions: f.Range | None = Field(default=None, description="Only for these versions of the package.")
    options: tuple[f.Option, ...] = Field(
        default=(), description='Only with these options, where "full" stands for none. Default: always.'
    )

    def applies_to(self, source: str, version: str) -> bool:
        return (not self.sources or source in self.sources) and within(version, self.versions)


class Edit(Scoped):
    file: Annotated[tuple[f.InnerPath, ...], f.OneOrMore] = Field(
        min_length=1, description="Paths or globs in the tree."
    )
    find: str = Field(min_length=1, description="The text to find. Every occurrence is replaced.")
    replace: str = Field(description="What takes its place.")
    regex: bool = Field(
        default=False, description="Read `find` and `replace` as the arguments of Python's `re.sub`."
    )
    kind: Literal["compile", "fix"] = Field(
        description="A `fix` must match in every file that it names, a `compile` edit in one."
    )
    reason: str = Field(description="Why the edit is made.")


class Exclusion(Scoped):
    """Cells that meet every condition given are not built."""

    sms: tuple[f.Sm, ...] = Field(default=(), description="Only cells of these SMs.")
    os: f.Os | None = Field(default=None, description="Only cells of this platform.")
    abi: f.Abi | None = Field(default=None, description="Only cells of this variant.")
    python: f.Range | None = Field(default=None, description="Only Pythons in this range.")
    torch: f.Range | None = Field(default=None, description="Only torch releases in this range.")
    cuda: f.Range | None = Field(default=None, description="Only CUDA versions in this range.")
    reason: str = Field(description="Why they are not built. `plan` shows this.")


class CudaFloor(Table):
    version: f.Cuda = Field(description="The oldest CUDA toolkit that can build the module.")
    reason: str = Field(description="Why older ones cannot.")


class Module(Scoped):
    name: f.Identifier = Field(description="The dotted name by which it is imported.")
    files: tuple[f.SourceFile, ...] = Field(
        min_length=1,
        description="Its C++ and CUDA files in the tree, or globs such as `csrc/**/*.cu`. A name may hold "
        "no `;`, `$<` or lone bracket.",
    )
    library: bool = Field(
        default=False,
        description="It is not imported: Python loads it with `torch.ops.load_library` or ctypes.",
    )
    include: tuple[f.InnerPath, ...] = Field(
        default=(), description="Its own folders of headers, searched before those of [compile]."
    )
    nvcc_flags: tuple[f.Flag, ...] = Field(default=(), description="Added to those of [compile].")
    cxx_flags: tuple[f.HostFlag, ...] = Field(default=(), description="Added to those of [compile].")
    msvc_flags: tuple[f.HostFlag, ...] = Field(default=(), description="Added to those of [compile].")
    libraries: tuple[f.Library, ...] = Field(default=(), description="Added to those of [compile].")
    defines: tuple[f.Define, ...] = Field(
        default=(), description="Macros for this module, each `NAME` or `NAME=value`."
    )
    sms: tuple[f.Sm, ...] = Field(default=(), description="The SMs on which it can be called. Default: all.")
    needed_by: tuple[f.Sm, ...] | None = Field(
        default=None, description="The SMs that are excluded when it cannot be built. Default: all of `sms`."
    )
    reason: str = Field(default="", description="Why it can be called on only those SMs.")
    min_cuda: CudaFloor | None = Field(default=None, description="Default: any toolkit.")
    cubin: dict[f.Sm, f.Cubin] = Field(
        default={},
        description='For an SM, the code that serves it, as in `{ 86 = "80", 90 = "90a" }`. Default: its '
        "own.",
    )
    front_end: dict[f.Sm, f.Cubin] = Field(
        default={},
        description="For a cubin, the older architecture whose front-end pass it shares, as in `{ 120 = "
        '"89" }`.',
    )
    driver_functions: tuple[f.Identifier, ...] = Field(
        default=(),
        description="The libcuda functions that it calls. They are resolved on first use, so it imports "
        "without a GPU.",
    )
    seconds: dict[f.InnerPath, float] = Field(
        default={},
        description="A guess at the compile time of each file or glob, so that the longest starts first.",
    )

    @model_validator(mode="after")
    def _code_runs_where_it_is_sent(self) -> Self:
        for sm, cubin in self.cubin.items():
            if not cubin.runs_on(sm):
                raise ValueError(f"cubin: {cubin} does not run on sm{sm}; name code of the same major.")
        for sm, front in self.front_end.items():
            if not Arch(front.sm, front.suffix, ptx=True).runs_on(sm):
                raise ValueError(f"front-end: sm{sm} cannot be compiled from {front}; name an older one.")
        return self

    @property
    def has_kernels(self) -> bool:
        """Known without the tree, as a glob ends in its extension and must match a file."""
        return any(file.endswith(".cu") for file in self.files)


class Compile(Table):
    """Settings of the cmake builder, for all modules."""

    packages: tuple[f.InnerPath, ...] = Field(
        default=(), description="The Python packages in the tree that go into the wheel."
    )
    python_files: tuple[f.PythonFile, ...] = Field(
        default=(), description="Single .py files in the tree that go into the wheel as top-level modules."
    )
    include: tuple[f.InnerPath, ...] = Field(
        default=(), description="Folders of the tree in which to look for headers."
    )
    defines: tuple[f.Define, ...] = Field(
        default=(), description="Macros for all modules, each `NAME` or `NAME=value`."
    )
    nvcc_flags: tuple[f.Flag, ...] = Field(
        default=(), description="More flags for nvcc. It also gets those that torch's own builder gives it."
    )
    cxx_flags: tuple[f.HostFlag, ...] = Field(
        default=(), description="More flags for GCC and clang, also where nvcc runs them."
    )
    msvc_flags: tuple[f.HostFlag, ...] = Field(
        default=(), description="More flags for MSVC, also where nvcc runs it."
    )
    libraries: tuple[f.Library, ...] = Field(
        default=(), description='Libraries of the system or the CUDA toolkit to link, such as "cublas".'
    )
    current_stream: bool = Field(
        default=False, description="Give torch's current stream to each `<<<...>>>` launch that names none."
    )

    @model_validator(mode="after")
    def _has_one_file_for_a_module(self) -> Self:
        f.refuse_twins({file: file.rpartition("/")[2] for file in self.python_files})
        return self


class Backend(Table):
    """Settings for a project's own PEP 517 backend."""

    requires: tuple[str, ...] = Field(default=(), description="More build requirements.")
    env: dict[str, str] = Field(
        default={},
        description="More environment variables. `{tree}`, `{sms}`, `{distribution}` and `{abi3}` are "
        "filled in.",
    )
    config_settings: dict[str, str] = Field(
        default={}, description="Settings that are passed to the backend."
    )
    inputs: dict[str, Download] = Field(
        default={},
        description="Archives to download and unpack. The variable NAME tells the backend where each is.",
    )
    borrow: Borrowed | None = Field(
        default=None, description="Folders to copy into the source from the makers' wheel."
    )
    gigabytes_per_job: float = Field(
        default=3, gt=0, description="The memory that one compile job needs, which limits their number."
    )


class Checks(Table):
    names: dict[f.Identifier, tuple[f.Identifier, ...]] = Field(
        default={}, description="More modules to import, with the attributes that they must have."
    )
    import_test: f.InnerPath | None = Field(
        default=None,
        description="A script in the recipe's folder that needs no GPU. It fails by exiting with another "
        "status than 0.",
    )
    kernel_test: f.InnerPath | None = Field(
        default=None, description="A pytest file in the recipe's folder that needs a GPU."
    )
    from_source: dict[f.InnerPath, f.InnerPath] = Field(
        default={},
        description="Files of the source tree to put beside the kernel test, each with its name there.",
    )
    launches: f.InnerPath | None = Field(
        default=None, description="A script that calls every launcher, for `wheelkiln launches`."
    )
    requires: tuple[str, ...] = Field(
        default=(), description="What the tests need that the wheel does not declare."
    )
    compiles_at_run_time: bool = Field(
        default=False, description="The kernel test needs a C compiler and Python's headers."
    )

    @model_validator(mode="after")
    def _has_a_place_for_each_file(self) -> Self:
        if self.from_source and not self.kernel_test:
            raise ValueError("`from-source` puts files beside the kernel test. Add `kernel-test`.")
        f.refuse_twins({file: name.lower() for file, name in self.from_source.items()})
        return self

    @property
    def places_from_source(self) -> dict[str, str]:
        """For each file of the source tree, its path among the recipe's tests."""
        folder = PurePosixPath(self.kernel_test or "").parent
        return {file: str(folder / name) for file, name in self.from_source.items()}


class OutdatedVersions(Table):
    versions: f.Range = Field(description="Their range.")
    reason: str = Field(description="What they lack, as a phrase.")


class ForeignModule(Table):
    """Where anybody's build of a module needs less than its [[modules]] table says of the recipe's."""

    needed_by: tuple[f.Sm, ...] | None = Field(default=None, description="The SMs that cannot do without it.")
    min_cuda: f.Cuda | None = Field(
        default=None, description="The oldest CUDA toolkit with which anybody's build of it works."
    )


class ClientCompiler(Table):
    """The package compiles C against Python's headers while it runs, so a teammate needs both."""

    bundled: f.InnerPath = Field(
        default="", description="In the package's folder: the compiler that its Windows wheels bring."
    )
    bundled_since: str = Field(default="", description="The first release that brings it.")
    cache_variable: Word = Field(default="", description="The variable that moves its cache.")
    cache_folder: f.InnerPath = Field(default="", description="Its cache otherwise, under the home folder.")
    home_variable: Word = Field(default="", description="A variable that replaces that home folder.")
    variables: tuple[Word, ...] = Field(default=(), description="More variables for `doctor` to show.")


class Client(Table):
    """What `install`, `doctor` and `fits` know about the package. With this table, `doctor` examines it."""

    title: str = Field(default="", description="Its name in messages. Default: the recipe's.")
    check: f.Name = Field(default="", description="The start of its findings' names. Default: the recipe's.")
    folder: Word = Field(default="", description="What is imported. Default: the name, with `_` for `-`.")
    install_by_default: bool = Field(
        default=True,
        description="With `false`, `install` takes it only when it is named or another package needs it.",
    )
    needs: tuple[f.Name, ...] = Field(
        default=(), description="Packages of the index that `install` adds for it."
    )
    needs_unless: f.Identifier | None = Field(
        default=None,
        description="A module of the recipe. A wheel that has it works without `needs`, which then hold "
        "only for earlier builds and other people's.",
    )
    distributions: tuple[f.Name, ...] = Field(
        default=(), description="Others that write the same folder, besides those that the pins name."
    )
    outdated: OutdatedVersions | None = Field(default=None, description="Versions that are no substitute.")
    alternative: str = Field(default="", description="What to do on a GPU that it has no kernel for.")
    module_versions: f.Range = Field(
        default="", description="The versions that have the recipe's modules. Default: all."
    )
    modules: dict[f.Identifier, ForeignModule] = Field(default={}, description="By the module's dotted name.")
    compiler: ClientCompiler | None = Field(
        default=None, description="Only for a package that compiles while it runs."
    )
    script: f.InnerPath | None = Field(
        default=None, description="The doctor's kernel check: a file with `check(sms, gpus)`."
    )


class Recipe(Table):
    format: f.Format = Field(default=1, description="The version of this file's format.")
    name: f.Name = Field(description="The name of the recipe's folder, and of the wheel.")
    summary: str = Field(default="", description="One line for the wheel's metadata.")
    homepage: str = Field(default="", description="A URL for the wheel's metadata.")
    license: str = Field(default="", description="The licence, as an SPDX expression.")
    requires: tuple[str, ...] = Field(default=(), description="The wheel's dependencies. Never torch.")
    standalone: bool = Field(
        default=False,
        description="It links to neither torch nor CUDA, so one wheel for each Python serves them all.",
    )
    follows_torch: bool = Field(default=False, description="Its version is the one that each torch pins.")
    torch_pins: dict[f.Range, f.Version] = Field(
        default={},
        description="With `follows-torch`, its version for each range of torch releases. This wins over "
        "what torch pins.",
    )
    init_sources: tuple[f.Name, ...] = Field(
        default=(), description="`init` lists a bundled recipe that has these, with these sources."
    )
    sources: dict[f.Name, Source] = Field(
        default={}, description="Where the code can be had. The first source is the default."
    )
    options: dict[f.Option, Option] = Field(
        default={}, description="Smaller wheels that a matrix or `--option` can ask for."
    )
    edits: tuple[Edit, ...] = Field(default=(), description="Changes to the source, applied in this order.")
    excludes: tuple[Exclusion, ...] = Field(default=(), description="Cells that are not built.")
    modules: tuple[Module, ...] = Field(
        default=(), description="The extension modules that the cmake builder compiles."
    )
    compile: Compile = Field(default=Compile(), description="Settings for all modules.")
    backend: Backend = Field(
        default=Backend(), description='Settings for sources with `builder = "backend"`.'
    )
    checks: Checks = Field(default=Checks(), description="The package's own tests.")
    client: Client | None = Field(
        default=None, description="What teammates' commands know about the package."
    )

    _folder: Path = PrivateAttr(Path())
    _option: str = PrivateAttr("")
    _pinned_past_table: Mapping[TorchVersion, str] = PrivateAttr({})

    @model_validator(mode="after")
    def _refers_to_what_it_has(self) -> Self:
        if not self.sources and not self.excludes:
            raise ValueError("the recipe has no source. Add a [sources.NAME] table.")
        if not self.modules and any(source.builder == "cmake" for source in self.sources.values()):
            raise ValueError("the cmake builder needs at least one [[modules]] table.")
        named = {name for scoped in (*self.edits, *self.excludes, *self.modules) for name in scoped.sources}
        for name in {*named, *self.init_sources} - set(self.sources):
            raise ValueError(f"there is no source {name!r}. {suggest(name, self.sources)}")
        if self.torch_pins and not self.follows_torch:
            raise ValueError("`torch-pins` needs `follows-torch = true`.")
        return self

    @model_validator(mode="after")
    def _has_usable_options(self) -> Self:
        for name in self.options:
            if name in (FULL, "exact", "kiln") or read_label(f"{name}.12") != Claims():
                raise ValueError(
                    f"options: {name!r} already means something in a wheel's version. Rename it."
                )
        known = [*self.options, FULL]
        named = {name for scoped in (*self.edits, *self.excludes, *self.modules) for name in scoped.options}
        for name in named - set(known):
            raise ValueError(f"there is no option {name!r}. {suggest(name, known)}")
        return self

    @model_validator(mode="after")
    def _asks_nothing_of_an_adopted_wheel(self) -> Self:
        key = "options" if self.options else "checks.from-source" if self.checks.from_source else None
        if key and any(source.builder == "adopt" for source in self.sources.values()):
            raise ValueError(
                f"`{key}` needs a source tree, and an adopted wheel has none. Give that source a recipe "
                "of its own."
            )
        return self

    @model_validator(mode="after")
    def _tells_clients_what_they_can_use(self) -> Self:
        if self.client:
            modules = [module.name for module in self.modules]
            for name in set(self.client.modules) - set(modules):
                raise ValueError(f"client.modules: there is no module {name!r}. {suggest(name, modules)}")
            if (mark := self.client.needs_unless) and mark not in modules:
                raise ValueError(
                    f"client.needs-unless: there is no module {mark!r}. {suggest(mark, modules)}"
                )
            if "torch" in (*self.client.needs, *self._distributions(self.client)):
                raise ValueError("client: `install` never changes torch. Take it out of this table.")
        return self

    @property
    def folder(self) -> Path:
        """Where recipe.toml lies. Overlays, checks, and a pin's relative paths start here."""
        return self._folder

    @property
    def path(self) -> Path:
        return self._folder / "recipe.toml"

    @property
    def option(self) -> str:
        """The one that was chosen. Empty for the full wheel."""
        return self._option

    def with_option(self, option: str) -> Self:
        """The same recipe, whose `modules_of`, `edits_of` and `exclusions` are those of that option."""
        recipe = self.model_copy()
        recipe._option = "" if option == FULL else option
        return recipe

    def _is_chosen(self, scoped: Scoped) -> bool:
        return not scoped.options or (self._option or FULL) in scoped.options

    @property
    def exclusions(self) -> list[Exclusion]:
        return list(filter(self._is_chosen, self.excludes))

    @property
    def given_flags(self) -> list[str]:
        """For any compiler and any module."""
        tables: list[Compile | Module] = [self.compile, *self.modules]
        return [flag for own in tables for flag in (*own.nvcc_flags, *own.cxx_flags, *own.msvc_flags)]

    @property
    def sms(self) -> list[int]:
        """Those that it has kernels for. Empty if any will do."""
        limited = all(module.sms for module in self.modules)
        return sorted({sm for module in self.modules for sm in module.sms}) if limited else []

    @property
    def needs(self) -> set[str]:
        """The names of the packages that it or its tests import."""
        return self.needs_to_run | _names_in(self.checks.requires)

    @property
    def needs_to_run(self) -> set[str]:
        """Of the wheels that it builds today."""
        client = self.client
        return _names_in([*self.requires, *(client.needs if client and not client.needs_unless else ())])

    @property
    def optional_needs(self) -> tuple[str, ...]:
        """What those wheels work without, and earlier or other people's do not."""
        return self.client.needs if self.client and self.client.needs_unless else ()

    def version_pinned_by(self, torch: TorchVersion) -> str | None:
        if not self.follows_torch:
            return None
        own = (version for bounds, version in self.torch_pins.items() if within(torch, bounds))
        return next(
            own, compat.release_of_torch(torch).pins.get(self.name) or self._pinned_past_table.get(torch)
        )

    def is_behind(self, version: str, os: Platform) -> bool:
        """Whether that version is newer than all that are pinned for this platform."""
        pinned = [each for pin in self._pins if os in pin.os for each in (pin.version, *pin.serves)]
        return bool(pinned) and release_of(version) > max(map(release_of, pinned))

    def adopting(self, os: Platform) -> tuple[str, str] | None:
        """The source that adopts the makers' wheels for this platform, and their distribution."""
        pins = ((name, pin) for name, source in self.sources.items() for pin in source.pins)
        found = ((name, pin.distribution or self.name) for name, pin in pins if pin.wheels and os in pin.os)
        return next(found, None)

    def extended(self, pinned: Mapping[TorchVersion, str], pins: Mapping[str, Sequence[Pin]]) -> Self:
        """With the versions that later torch releases pin, and with more pins for these sources."""
        sources = {
            name: source.model_copy(update={"pins": (*source.pins, *pins.get(name, ()))})
            for name, source in self.sources.items()
        }
        recipe = self.model_copy(update={"sources": sources})
        recipe._pinned_past_table = {**self._pinned_past_table, **pinned}
        return recipe

    def modules_of(self, source: str, version: str) -> list[Module]:
        return [m for m in self.modules if m.applies_to(source, version) and self._is_chosen(m)]

    def inputs_of(self, source: str, pin: Pin) -> dict[str, Download]:
        return self.backend.inputs | pin.inputs if self.sources[source].builder == "backend" else {}

    def edits_of(self, source: str, version: str) -> list[Edit]:
        return [edit for edit in self.edits if edit.applies_to(source, version) and self._is_chosen(edit)]

    def for_clients(self) -> dict[str, Any]:
        """The JSON that `model.traits` reads: the keys written in [client], and what the rest implies."""
        client = self.client
        if client is None:
            return {}
        written = client.model_dump(mode="json", exclude_unset=True, exclude={"modules"})
        if client.script:
            written["script"] = read_text(self.folder / client.script, SCRIPT_LIMIT).replace("\r\n", "\n")
        if distributions := self._distributions(client):
            written["distributions"] = distributions
        adopted = [pin for pin in self._pins if pin.wheels]
        return {
            **written,
            "standalone": self.standalone,
            "pairs": {os.system: self.series_by_torch(os) for os in Platform} if self.follows_torch else {},
            "on_pypi": {os.system: pin.distribution or self.name for pin in adopted for os in pin.os},
            "sms": self.sms,
            "gpu_limits": [
                {"sms": list(rule.sms), "versions": rule.versions or "", "reason": rule.reason}
                for rule in self.excludes
                if rule.sms and rule.model_fields_set <= {"sms", "versions", "reason"}
            ],
            "modules": self._needed_modules(client),
        }

    @property
    def _pins(self) -> list[Pin]:
        return [pin for source in self.sources.values() for pin in source.pins]

    def _distributions(self, client: Client) -> list[str]:
        return sorted({*client.distributions, *(pin.distribution for pin in self._pins if pin.distribution)})

    def series_by_torch(self, os: Platform) -> dict[str, str]:
        """By torch's newest patch. A pin that `serves` another version counts with its own."""
        instead = {v: pin.version for pin in reversed(self._pins) if os in pin.os for v in pin.serves}
        return {
            f"{torch.major}.{torch.minor}": ".".join(instead.get(version, version).split(".")[:2])
            for torch in sorted({*compat.torch_releases(), *self._pinned_past_table})
            if (version := self.version_pinned_by(torch))
        }

    def _needed_modules(self, client: Client) -> list[dict[str, Any]]:
        """An installed wheel does not say which source it is from, so only what all of them build counts."""
        built = [name for name, source in self.sources.items() if source.builder == "cmake"]
        every = {*self.options, FULL}
        needed: list[dict[str, Any]] = []
        for module in self.modules:
            sources = {
                s for other in self.modules if other.name == module.name for s in other.sources or built
            }
            foreign = client.modules.get(module.name, ForeignModule())
            needed_by = module.needed_by if foreign.needed_by is None else foreign.needed_by
            floor = foreign.min_cuda or (module.min_cuda and module.min_cuda.version)
            options = {
                o for other in self.modules if other.name == module.name for o in other.options or every
            }
            is_repeat = any(module.options and need["name"] == module.name for need in needed)
            is_always_imported = sources.issuperset(built) and options == every and not module.library
            if is_always_imported and needed_by != () and not is_repeat:
                need = {"name": module.name, "sms": list(needed_by or module.sms)}
                needed.append({**need, "versions": module.versions or "", "min_cuda": str(floor or "")})
        return needed


def _names_in(requirements: Sequence[str]) -> set[str]:
    return {re.split(r"[^\w.-]", text.strip())[0].lower().replace("_", "-") for text in requirements}
