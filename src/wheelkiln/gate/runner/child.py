"""The process that loads the wheel: a script for `system.children`, so it imports nothing of wheelkiln.

Its events tell the parent what was running when it crashed or hung. An embedded Python ignores PYTHONPATH,
so it sets sys.path itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import math
import os
import re
import runpy
import shutil
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import Any, Callable

Emit = Callable[..., None]
_PLATFORMS = {"linux-x86_64": "linux", "win-amd64": "windows"}
STEP_MARK = "wheelkiln: "  # begins each step's part of the output
COMPILING, SCRIPT = "compiling its Python files", "the recipe's script"
ANOTHER_COPY = "another copy was imported in place of the wheel's"


class _AsInstalled:
    """Joins a wheel's folder without __init__.py to a dependency's package of that name, as pip would."""

    def __init__(self, root: str) -> None:
        self.root = root

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        folder = os.path.join(self.root, *name.split("."))
        if not os.path.isdir(folder):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        places = spec.submodule_search_locations if spec and spec.origin else None
        if not places or folder in places:
            return None
        places.insert(0, folder)
        return spec


def main(order: dict[str, Any]) -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = order["path"] + [entry for entry in sys.path if os.path.abspath(entry) != here]
    if order.get("root") in order["path"]:
        sys.meta_path.insert(0, _AsInstalled(order["root"]))

    def emit(event: str, **fields: Any) -> None:
        if event == "begin" and order["task"] == "import":
            with contextlib.suppress(OSError):
                print(f"{STEP_MARK}{fields['step']}", flush=True)
        order["report"]({"event": event, **fields})

    {"import": import_modules, "kernel": run_cases, "control": run_control}[order["task"]](order, emit)


def this_platform() -> str:
    """By wheelkiln's name for it, where it has one."""
    return _PLATFORMS.get(sysconfig.get_platform(), sysconfig.get_platform())


def this_emulator() -> str | None:
    """Whoever started this Python, a result under an emulator must say so."""
    if sys.platform == "win32":
        wine_version = getattr(ctypes.CDLL("ntdll"), "wine_get_version", None)
        if wine_version is not None:
            wine_version.restype = ctypes.c_char_p
            return f"Wine {wine_version().decode()}"
    else:
        kernel = Path("/proc/sys/kernel/arch")  # since Linux 6.1; qemu changes only what uname says
        if kernel.is_file() and kernel.read_text(encoding="ascii").strip() != os.uname().machine:
            return "qemu-user"
    return None


def describe_environment(emit: Emit) -> Any:
    emit("begin", step="importing torch")
    try:
        torch = importlib.import_module("torch")
    except Exception as error:
        emit("unusable", reason=f"torch does not import: {_one_line(error)}")
        sys.exit(0)
    threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    emit(
        "environment",
        python=f"{sys.version_info.major}.{sys.version_info.minor}{threading}",
        torch=str(torch.__version__).partition("+")[0],
        cuda=torch.version.cuda,
        platform=this_platform(),
        emulator=this_emulator(),
    )
    return torch


def import_modules(order: dict[str, Any], emit: Emit) -> None:
    torch = describe_environment(emit)
    if missing := [name for name in order["requires"] if not _is_installed(name)]:
        emit("unusable", reason=f"this Python lacks {', '.join(missing)}, which the wheel needs")
        return
    witness = Witness(order, emit)
    emit("begin", step=COMPILING)
    emit("end", step=COMPILING, error=_compile_fault(order["root"], order["sources"]))
    for name, attributes in order["modules"].items():
        emit("begin", step=name)
        emit("end", step=name, **_import_fault(name, attributes, witness))
    if order["script"]:
        emit("begin", step=SCRIPT)
        emit("end", step=SCRIPT, **_script_fault(order["script"], witness))
    for name, file in order["libraries"].items():
        path = os.path.join(order["root"], *file.split("/"))
        if order["load"] or _is_loaded(path):
            emit("begin", step=name)
            emit("end", step=name, **_load_fault(torch, path, witness))
    emit("begin", step="leaving Python")  # a wrong reference count often crashes only here
    emit("finished")


def _is_installed(distribution: str) -> bool:
    """Under its own name, or as a module of that name from a fork."""
    try:
        importlib.metadata.distribution(distribution)
    except importlib.metadata.PackageNotFoundError:
        return importlib.util.find_spec(distribution.replace("-", "_").replace(".", "_")) is not None
    return True


def _compile_fault(root: str, sources: list[str]) -> str:
    """Also of the modules that no test imports."""
    for name in sources:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compile(Path(root, name).read_bytes(), name, "exec", dont_inherit=True)
        except Exception as error:
            return f"{name}: {_one_line(error)}"
    return ""


def _import_fault(name: str, attributes: list[str], witness: Witness) -> dict[str, Any]:
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return {"error": _one_line(error), "trace": witness.trace(error)}
    origin = getattr(module, "__file__", None)
    if origin and witness.owner(origin) != "wheel":
        return {"error": ANOTHER_COPY}
    missing = [attribute for attribute in attributes if not _has(module, attribute)]
    return {"error": f"lacks {', '.join(missing)}" if missing else ""}


def _is_loaded(path: str) -> bool:
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return bool(find(os.path.abspath(path)))
    try:
        ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _load_fault(torch: Any, path: str, witness: Witness) -> dict[str, Any]:
    try:
        torch.ops.load_library(path)
    except Exception as error:
        traceback.print_exc()
        # Newer torches wrap the loader's own words.
        return {"error": _one_line(error.__cause__ or error), "trace": witness.trace(error)}
    return {"error": ""}


def _has(module: object, dotted: str) -> bool:
    try:
        functools.reduce(getattr, dotted.split("."), module)
    except AttributeError:
        return False
    return True


def _script_fault(script: str, witness: Witness) -> dict[str, Any]:
    sys.path.append(os.path.dirname(script))
    sys.argv[:] = [script]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            error = f"exit status {stop.code}" if isinstance(stop.code, int) else str(stop.code)
            return {"error": error, "trace": witness.trace(stop)}
    except Exception as error:
        traceback.print_exc()
        return {"error": _one_line(error), "trace": witness.trace(error)}
    return {"error": ""}


class Witness:
    """Reports whose code was running when something went wrong. The parent draws the conclusions."""

    def __init__(self, order: dict[str, Any], emit: Emit) -> None:
        self._order, self._emit = order, emit
        self._announced: set[str] = set()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """A crash leaves no traceback, so each package is announced before it loads."""
        if path is None and name not in self._announced:
            self._announced.add(name)
            self._emit("loading", module=name)

    def owner(self, file: str) -> str:
        """One of: wheel, test, python and other."""
        if file.startswith("<"):
            return "python"
        if _under(self._order["root"], file).partition("/")[0].partition(".")[0] in self._order["packages"]:
            return "wheel"
        if self._order["tests"] and _under(self._order["tests"], file):
            return "test"
        installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
        return "python" if _under(os.path.dirname(os.__file__), file) and not installed else "other"

    def _owner_of_code(self, file: str, module: str) -> str:
        """Also `copy`, for another copy of the wheel's package. Cython's frames name no real file."""
        top = module.partition(".")[0]
        if top in self._order["packages"]:
            origin = getattr(sys.modules.get(top), "__file__", None) or (os.path.isabs(file) and file)
            return "copy" if origin and self.owner(origin) != "wheel" else "wheel"
        return self.owner(file) if os.path.isabs(file) or file.startswith("<") else "other"

    def _about(self, error: BaseException) -> str:
        """The module that is missing, does not load or lacks a name, unless it is a file of the wheel."""
        name, file = "", None
        if isinstance(error, ImportError):
            name, file = error.name or "", error.path
        elif isinstance(error, SyntaxError):
            file = error.filename
        elif isinstance(error, AttributeError) and (match := re.match(r"module '(.+?)' has no", str(error))):
            module = getattr(error, "obj", None) or sys.modules.get(match[1])
            name, file = match[1] if module else "", getattr(module, "__file__", None)
        owner = self.owner(file) if file else ""
        if file and owner == "other":  # a native module's error has only the last part of its name
            inner = min(
                filter(None, (_under(entry, file) for entry in sys.path if entry)), key=len, default=""
            )
            return inner.partition(".")[0].removesuffix("/__init__").replace("/", ".") or name
        return "" if owner == "wheel" else name

    def trace(self, error: BaseException | None) -> list[dict[str, Any]]:
        """The exception, and then those that led to it."""
        while error and error.__cause__ and type(error).__name__ in ("CollectError", "ConftestImportFailure"):
            error = error.__cause__
        chain: list[dict[str, Any]] = []
        while error is not None and len(chain) < 8:
            chain.append(self._describe(error))
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return chain

    def _describe(self, error: BaseException) -> dict[str, Any]:
        frames = []
        for frame, _ in traceback.walk_tb(error.__traceback__):
            code, module = frame.f_code, str(frame.f_globals.get("__name__", ""))
            if code.co_filename != __file__:
                owner = self._owner_of_code(code.co_filename, module)
                frames.append((owner, module, code.co_name == "<module>"))
        file = error.filename if isinstance(error, (SyntaxError, OSError)) else None
        return {
            "kinds": [kind.__name__ for kind in type(error).__mro__],
            "text": _one_line(error)[:2000],
            "errno": error.errno if isinstance(error, OSError) and isinstance(error.errno, int) else None,
            "frames": list(dict.fromkeys(reversed(frames)))[::-1],
            "about": self._about(error),
            "file": self.owner(file) if isinstance(file, str) else "",
        }


def _under(folder: str, file: str) -> str:
    """The file's name within the folder, if it lies there. Either may be reached through a link."""
    for spelled in (os.path.abspath, os.path.realpath):
        top, path = Path(spelled(folder)), Path(spelled(file))
        if top in path.parents:
            return path.relative_to(top).as_posix()
    return ""


def run_control(order: dict[str, Any], emit: Emit) -> None:
    """Without the wheel: do torch, the GPU and the packages under suspicion work by themselves?"""
    sys.modules.update(dict.fromkeys(order["barred"]))  # None bars an import
    torch = describe_environment(emit)
    witness = Witness(order, emit)
    emit("begin", step="starting CUDA")
    if order["cuda"] and (fault := _context_fault(torch)):
        emit("unusable", reason=f"torch cannot use this GPU: {fault}")
        return
    for name in order["modules"]:
        emit("begin", step=f"importing {name}")
        top = name.partition(".")[0]
        try:
            if top not in sys.modules and importlib.util.find_spec(top) is None:
                emit("absent", module=top)
                continue
            module = importlib.import_module(top)
            place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "<none>")
            if witness.owner(place) == "other":
                emit("foreign", module=top)
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            needs = (error.name or "") if isinstance(error, ImportError) else ""
            if needs.partition(".")[0] not in order["packages"] and name not in order["may_raise"]:
                emit("unusable", reason=f"{name} does not import, even without the wheel: {_one_line(error)}")
                return
    for name in order["distributions"]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            emit("installed", name=name, version=str(importlib.metadata.version(name)))
    emit("finished")


def _one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def run_cases(order: dict[str, Any], emit: Emit) -> None:
    torch = describe_environment(emit)
    if emulator := this_emulator():
        emit("unusable", reason=f"no kernel test runs under an emulator, and this is {emulator}")
        return
    emit("begin", step="starting CUDA and pytest")
    if fault := _context_fault(torch):
        emit("unusable", reason=f"torch cannot use this GPU: {fault}")
        return
    if order["compiles"] and (lack := _lack_for_compiling()):
        emit("unusable", reason=f"the test compiles C at run time, and this machine lacks {lack}")
        return
    sys.path[:0] = order["pytest"]
    pytest = importlib.import_module("pytest")
    emit("ready")
    emit("begin", step="collecting the cases")
    test = Path(order["test"])
    settings = Path(__file__).with_name("pytest.ini")  # shuts out any found further up
    settings.write_text("[pytest]\nempty_parameter_set_mark = fail_at_collect\n", encoding="utf-8")
    pytest.hookimpl(wrapper=True)(Recorder.pytest_load_initial_conftests)
    pytest.hookimpl(tryfirst=True)(Recorder.pytest_runtest_makereport)
    witness = Witness(order, emit)
    recorder = Recorder(emit, set(order["done"]), functools.partial(_context_fault, torch), witness)
    options = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", "-c", str(settings)]
    options += [f"--rootdir={test.parent}", f"--confcutdir={test.parent}"]
    options += [f"--basetemp={settings.with_name('pytest')}"]
    os.chdir(test.parent)  # pytest would read brackets in a path as a case's parameters
    emit("finished", status=int(pytest.main([*options, test.name], plugins=[recorder])))


def _lack_for_compiling() -> str:
    """On Windows such packages bring a compiler, or find one that is on no PATH."""
    windows = sys.platform == "win32"
    if not (windows or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "a C compiler: install gcc, or set CC"
    include = sysconfig.get_path("include", "nt" if windows else "posix_prefix")
    more = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    if not any(Path(folder, "Python.h").is_file() for folder in (include, *more.split(os.pathsep))):
        return f"Python.h in {include}: `wheelkiln doctor` says how to get it"
    return ""


def _context_fault(torch: Any) -> str:
    """An illegal access surfaces at some later call, and then fails every call in the process."""
    try:
        torch.cuda.synchronize()
        torch.ones(1, device="cuda").item()
    except Exception as error:
        return _one_line(error)
    return ""


class Recorder:
    """A pytest plugin that reports each case as it ends."""

    def __init__(
        self, emit: Emit, done: set[str], context_fault: Callable[[], str], witness: Witness
    ) -> None:
        self._emit = emit
        self._done = done
        self._context_fault = context_fault
        self._witness = witness
        self._reports: list[Any] = []
        self._traces: dict[str, list[dict[str, Any]]] = {}  # by phase of the case

    def _broken(self, error: BaseException) -> None:
        trace = self._witness.trace(error)
        self._emit("broken", reason=trace[0]["text"], trace=trace)

    def pytest_load_initial_conftests(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except Exception as error:
            self._broken(error)
            raise

    def pytest_internalerror(self, excinfo: Any) -> None:
        self._broken(excinfo.value)

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        if excinfo.type is KeyboardInterrupt:  # pytest's own interruptions come here too
            self._broken(excinfo.value)

    def pytest_exception_interact(self, call: Any) -> None:
        if call.when == "collect":
            self._broken(call.excinfo.value)

    def pytest_runtest_makereport(self, call: Any) -> None:
        self._traces[call.when] = self._witness.trace(call.excinfo and call.excinfo.value)

    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self._emit("skipped", reason=_verdict([report])[1])

    def pytest_collection_finish(self, session: Any) -> None:
        self._emit("collected", cases=list(dict.fromkeys(item.nodeid for item in session.items)))
        session.items[:] = [item for item in session.items if item.nodeid not in self._done]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._reports = []
        self._emit("begin", step=nodeid, is_case=True)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        result, reason = _verdict(self._reports)
        poison = self._context_fault()
        unwell = [r for r in self._reports if r.failed] or [r for r in self._reports if r.skipped]
        if poison:
            result, reason = "failed", f"left the CUDA context unusable: {poison}"
        self._emit(
            "end",
            step=nodeid,
            result=result,
            reason=reason,
            trace=self._traces.get(unwell[0].when, []) if unwell and not poison else [],
            seconds=round(sum(report.duration for report in self._reports), 3),
            figures={str(key): _plain(value) for key, value in self._reports[-1].user_properties},
        )
        if poison:
            os._exit(1)  # an orderly exit can hang on a dead context


def _verdict(reports: list[Any]) -> tuple[str, str]:
    for report in reports:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            return "failed", " ".join(str(crash.message if crash else report.longrepr).split())
    for report in reports:
        if report.skipped and hasattr(report, "wasxfail"):
            reason = report.wasxfail.removeprefix("reason: ").removeprefix("[NOTRUN] ")
            return "known limit", reason or "expected to fail"
        if report.skipped:
            return "not run", report.longrepr[2].removeprefix("Skipped: ")
    return "passed", ""


def _plain(value: Any) -> Any:
    """A figure as strict JSON holds it, even if it came as a one-element tensor."""
    if isinstance(value, (bool, int, str)):
        return value
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        return str(value)
    return number if math.isfinite(number) else str(number)
