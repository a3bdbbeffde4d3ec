"""Runs the import test and the kernel test with one Python, and words them as the evidence's checks."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from wheelkiln.gate.runner.blame import GPU_MEMORY, MACHINE, TEST, Excuse, Inquiry, Scope, is_slip
from wheelkiln.gate.runner.child import ANOTHER_COPY, SCRIPT, STEP_MARK
from wheelkiln.gate.runner.gpus import CudaDevice
from wheelkiln.gate.runner.supervise import Rig, Run, run_child
from wheelkiln.model.cells import Audience

PASSED, FAILED, NOT_RUN, KNOWN_LIMIT = "passed", "failed", "not run", "known limit"
_REASON_LIMIT = 500  # characters; the log holds the rest
CheckFields = dict[str, Any]
Case = dict[str, Any]
_ORDERLY = (0, 1, 5)  # pytest's statuses: all passed, some failed, none found


@dataclass(frozen=True)
class Assignment:
    """Plain values only, because a bundle stores it as JSON."""

    filename: str
    sha256: str
    modules: dict[str, list[str]]  # each with the attributes that it must have
    requires: list[str]  # distributions that it needs besides torch
    import_test: str | None  # relative to the recipe's folder
    kernel_test: str | None
    digests: dict[str, str]  # by check: of the test, so that a changed test is run again
    sms: list[int]  # empty: any
    audience: Audience
    declared: dict[str, str] = field(default_factory=dict)  # all that it may need, with the oldest version
    compiles: bool = False  # its kernel test needs a C compiler and Python.h
    libraries: dict[str, str] = field(default_factory=dict)  # modules that are loaded, each with its file


@dataclass(frozen=True)
class CheckResult:
    result: str
    reason: str = ""
    environment: dict[str, Any] = field(default_factory=dict)  # python, torch, cuda, as seen
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Tester:
    """One wheel with one Python."""

    assignment: Assignment
    recipe_folder: Path
    rig: Rig
    progress: Callable[[float, str], None]

    @property
    def _scope(self) -> Scope:
        task = self.assignment
        declared = {**dict.fromkeys(task.requires, ""), **task.declared}
        return Scope(self.recipe_folder, [*task.modules, *task.libraries], declared)

    def import_check(self) -> CheckFields:
        task = self.assignment
        script = self.recipe_folder / task.import_test if task.import_test else None
        outcome = run_import_test(self.rig, task.modules, task.requires, script, self._scope, task.libraries)
        if outcome.environment and not self.rig.clean:  # a Python that the user chose
            seen = {key: outcome.environment[key] for key in ("python", "torch", "cuda", "platform")}
            if misfit := task.audience.misfit(**seen):
                outcome = CheckResult(NOT_RUN, misfit, outcome.environment)
        return self._check("import", outcome)

    def kernel_check(self, gpu: CudaDevice) -> CheckFields:
        if not self.assignment.kernel_test:
            outcome = CheckResult(NOT_RUN, "the recipe has no kernel test")
        elif self.assignment.sms and gpu.sm not in self.assignment.sms:
            outcome = CheckResult(NOT_RUN, f"the wheel is not meant for sm{gpu.sm}")
        else:
            test = self.recipe_folder / self.assignment.kernel_test
            outcome = run_kernel_test(
                self.rig, test, gpu, self.progress, compiles=self.assignment.compiles, scope=self._scope
            )
        return {**self._check("kernel", outcome), "sm": gpu.sm, "gpu": gpu.name, "driver": gpu.driver}

    def all_checks(self, gpus: Sequence[CudaDevice]) -> list[CheckFields]:
        imported = self.import_check()
        return [imported, *(self.kernel_check(gpu) for gpu in gpus if imported["result"] == PASSED)]

    def _check(self, kind: str, outcome: CheckResult) -> CheckFields:
        guest = self.rig.emulation
        place = {key: outcome.environment.get(key) for key in ("platform", "emulator")}
        if guest:
            place["emulator"] = guest.name
        where = {key: value for key, value in place.items() if value}
        at = datetime.now(timezone.utc).isoformat(timespec="microseconds")
        check = {
            "check": kind,
            "result": outcome.result,
            "reason": outcome.reason,
            **{axis: outcome.environment.get(axis) for axis in ("python", "torch", "cuda")},
            "details": {"test": self.assignment.digests[kind], "at": at, **where, **outcome.details},
        }
        return self._without_own_paths(check)

    def _without_own_paths(self, check: CheckFields) -> CheckFields:
        """Evidence is published, and a home folder names its owner."""
        text = json.dumps(check)
        for folder, name in ((self.rig.root, "."), (self.rig.scratch, "..."), (Path.home(), "~")):
            if folder != folder.parent:
                for spelling in (self.rig.spell(folder), str(folder)):
                    text = text.replace(json.dumps(spelling)[1:-1], name)
        return dict(json.loads(text))


def run_import_test(
    rig: Rig,
    modules: Mapping[str, Sequence[str]],
    requires: Sequence[str],
    script: Path | None,
    scope: Scope | None = None,
    libraries: Mapping[str, str] | None = None,
) -> CheckResult:
    """Compiles every Python file, imports `modules` with their attributes, then runs the recipe's script.

    Each of the `libraries` that was not loaded by then gets a process of its own, since two of them may
    register the same operator.
    """
    libraries = libraries or {}
    names = [*modules, *libraries]
    inquiry = Inquiry(rig, scope or Scope(script and script.parent, names, dict.fromkeys(requires, "")))
    common = {"task": "import", "requires": requires, **inquiry.order}
    order = {"modules": dict(modules), "sources": inquiry.sources, "script": script and rig.spell(script)}
    outcome = _import_once(rig, {**common, **order, "libraries": libraries, "load": False}, inquiry)
    for name, file in libraries.items():
        if outcome.result == PASSED and outcome.details["modules"][name] == NOT_RUN:
            order = {"modules": {}, "sources": [], "script": None}
            alone = _import_once(rig, {**common, **order, "libraries": {name: file}, "load": True}, inquiry)
            verdicts = {**outcome.details["modules"], **alone.details.get("modules", {})}
            outcome = replace(alone, details={**outcome.details, **alone.details, "modules": verdicts})
    return outcome


def _import_once(rig: Rig, order: dict[str, Any], inquiry: Inquiry) -> CheckResult:
    modules, script = [*order["modules"], *order["libraries"]], order["script"]
    start = rig.log.stat().st_size if rig.log.exists() else 0
    run = run_child(rig, order)
    output = _take_output(rig, start)
    environment = run.first("environment")
    if not environment or run.first("unusable"):
        return excused(MACHINE, run.why_unusable, environment)
    faults = {event["step"]: shorten(event["error"]) for event in run.ended}
    if run.death or not run.first("finished"):
        faults[run.unfinished_step] = run.death or "ended the process"
    if cause := _allow_for_emulator(rig, run, output, faults):
        return excused(MACHINE, cause, environment)
    verdicts = {step: fault or "ok" for step, fault in faults.items()}
    details: dict[str, Any] = {"modules": {name: verdicts.get(name, NOT_RUN) for name in modules}}
    if script:
        details["script"] = verdicts.get(SCRIPT, NOT_RUN)
    for step, fault in faults.items():
        if fault:  # the first decides, as the later ones may only follow from it
            excuse = _shadowed(rig, faults, inquiry) or _excuse(run, step, f"{step}: {fault}", inquiry)
            _take_output(rig, start)
            if excuse:
                return excused(*excuse, environment, details)
            return CheckResult(FAILED, f"{step}: {fault}", environment, details)
    if not modules:
        return CheckResult(FAILED, "the wheel holds no module", environment, details)
    return CheckResult(PASSED, "", environment, details)


def _shadowed(rig: Rig, faults: dict[str, str], inquiry: Inquiry) -> Excuse | None:
    """Somebody's own Python can load an installed copy at its start, or put one first on the path."""
    for name, fault in faults.items():
        if fault == ANOTHER_COPY and name in inquiry.held and not rig.clean:
            return Excuse(MACHINE, f"{name}: {fault}; uninstall that copy, or use another Python")
    return None


def _excuse(run: Run, step: str, reason: str, inquiry: Inquiry) -> Excuse | None:
    for event in run.ended:
        if event["step"] == step:
            return inquiry.of_error(reason, event.get("trace", ()), in_test=step == SCRIPT)
    return inquiry.of_death(run, reason)


def _take_output(rig: Rig, start: int) -> str:
    """What was printed under an emulator. Its hundreds of lines of tracing are taken out of the log."""
    if not rig.emulation:
        return ""
    log = rig.log.read_bytes()
    output = log[start:].decode("utf-8", "replace")
    rig.log.write_bytes(log[:start] + rig.emulation.without_tracing(output).encode())
    return output


def _allow_for_emulator(rig: Rig, run: Run, output: str, faults: dict[str, str]) -> str:
    """Adds the faults that the emulator hid. Returns why there is no verdict, if it caused the first."""
    guest = rig.emulation
    if not guest:
        return ""
    printed = {part.partition("\n")[0].strip(): part for part in output.split(STEP_MARK)[1:]}
    for step, fault in faults.items():
        if missing := guest.missing_symbol(printed.get(step, ""), rig.root):
            faults[step] = missing
            break
        if fault:
            slow = run.hung and step == run.unfinished_step
            cause = guest.own_fault(printed.get(step, "")) or (run.death if slow else "")
            return cause and f"{guest.name} cannot run {step}: {cause}"
    return ""


@dataclass
class _Tally:
    progress: Callable[[float, str], None]
    inquiry: Inquiry
    collected: list[str] = field(default_factory=list)
    cases: dict[str, Case] = field(default_factory=dict)
    excuses: dict[str, Excuse] = field(default_factory=dict)  # by case, and under "" for `fault`
    fault: str = ""  # of the run as a whole

    @property
    def remaining(self) -> list[str]:
        return [name for name in self.collected if name not in self.cases]

    def hear(self, event: dict[str, Any]) -> None:
        if event["event"] == "collected":
            self.collected = self.collected or event["cases"]
        elif event["event"] == "end":
            self.cases[event["step"]] = _case(event)
            self.progress(
                1 - len(self.remaining) / len(self.collected), f"{event['result']}: {event['step']}"
            )

    def close(self, run: Run) -> None:
        """Blame the way that the child ended on the case that was running, or else on the whole run."""
        inquiry = self.inquiry
        inquiry.forget()
        for event in run.ended:
            name, trace = event["step"], event["trace"]
            if event["result"] == FAILED:
                self._excuse(name, inquiry.of_error(event["reason"], trace, in_test=True, alone=True))
            elif event["result"] == KNOWN_LIMIT and trace and is_slip(trace, in_test=False):
                self._excuse(name, Excuse(TEST, trace[0]["text"]))
        finished, broken, step = run.first("finished"), run.first("broken"), run.unfinished_step
        if not run.first("ready"):  # nothing of the wheel was loaded
            self.fault = run.why_unusable
            self._excuse("", Excuse(MACHINE, self.fault))
        elif broken:
            self.fault = f"the test does not load: {broken['reason']}"
            self._excuse("", inquiry.of_error(self.fault, broken["trace"], in_test=True))
        elif step in self.remaining:
            reason = run.death or "ended the process"
            self.hear({"event": "end", "step": step, "result": FAILED, "reason": reason})
            self._excuse(step, inquiry.of_death(run, reason))
        elif finished and run.death:
            self.fault = f"leaving Python: {run.death}"
            self._excuse("", inquiry.of_death(run, self.fault))
        elif finished and finished["status"] not in _ORDERLY:
            self.fault = f"pytest stopped with status {finished['status']}"
            self._excuse("", inquiry.of_death(run, self.fault) or Excuse(TEST, self.fault))
        elif not run.ended and (self.remaining or not run.first("skipped")):
            self.fault = "no case ran" if finished else run.why_unusable
            self._excuse("", Excuse(TEST, self.fault) if finished else inquiry.of_death(run, self.fault))

    def _excuse(self, name: str, excuse: Excuse | None) -> None:
        if excuse:
            self.excuses[name] = excuse
            if name:
                self.cases[name].update(result=NOT_RUN, reason=shorten(excuse.reason))


def run_kernel_test(
    rig: Rig,
    test: Path,
    gpu: CudaDevice,
    progress: Callable[[float, str], None],
    *,
    compiles: bool = False,
    scope: Scope | None = None,
) -> CheckResult:
    """pytest in a child that is started again after each case that kills it."""
    pytest = [str(rig.pytest)] if rig.pytest else []
    order = {"task": "kernel", "test": str(test), "pytest": pytest, "compiles": compiles}
    variables = {"CUDA_VISIBLE_DEVICES": gpu.selector}
    inquiry = Inquiry(rig, scope or Scope(test.parent), variables)

    def attempt() -> Run:
        return run_child(rig, {**order, **inquiry.order, "done": list(tally.cases)}, variables, tally.hear)

    started, tally = time.monotonic(), _Tally(progress, inquiry)
    first = attempt()
    environment = first.first("environment")
    if not first.first("ready"):  # nothing of the wheel was loaded, so this says nothing of it
        return excused(MACHINE, first.why_unusable, environment)
    tally.close(first)
    while tally.remaining and not tally.fault:
        tally.close(attempt())
    details = _details(tally, time.monotonic() - started)
    cases = details["cases"]
    if failure := _failure(tally, cases):
        return CheckResult(FAILED, shorten(failure), environment, details)
    if tally.excuses:
        return excused(*_main_excuse(tally.excuses, len(cases)), environment, details)
    if not details["counts"][PASSED]:
        why = cases[0]["reason"] if cases else first.first("skipped").get("reason")
        return CheckResult(NOT_RUN, shorten(f"no case passed: {why}"), environment, details)
    return CheckResult(PASSED, "", environment, details)


def _case(event: dict[str, Any]) -> Case:
    case = {"id": event["step"], "result": event["result"]}
    if event["reason"]:
        case["reason"] = shorten(event["reason"])
    return {**case, **{key: event[key] for key in ("seconds", "figures") if key in event}}


def _details(tally: _Tally, seconds: float) -> dict[str, Any]:
    unreached = {"result": NOT_RUN, "reason": "the run stopped before this case"}
    cases = [tally.cases.get(name, {"id": name, **unreached}) for name in tally.collected]
    results = [case["result"] for case in cases]
    return {
        "counts": {kind: results.count(kind) for kind in (PASSED, FAILED, KNOWN_LIMIT, NOT_RUN)},
        "seconds": round(seconds, 1),
        "known_limits": sorted({case["reason"] for case in cases if case["result"] == KNOWN_LIMIT}),
        "cases": cases,
    }


def _failure(tally: _Tally, cases: list[Case]) -> str:
    """What has no excuse stands, whatever else went wrong."""
    if failed := [case for case in cases if case["result"] == FAILED]:
        return f"{len(failed)} of {len(cases)} cases failed; first {failed[0]['id']}: {failed[0]['reason']}"
    return "" if "" in tally.excuses else tally.fault


def _main_excuse(excuses: dict[str, Excuse], cases: int) -> Excuse:
    if all(name and GPU_MEMORY.search(excuse.reason) for name, excuse in excuses.items()):
        reason = f"the GPU ran out of memory in {len(excuses)} of {cases} cases; stop what else uses it"
        return Excuse(MACHINE, reason)
    name = min(excuses, key=lambda name: excuses[name].fault != TEST)
    return Excuse(excuses[name].fault, f"{name}: {excuses[name].reason}" if name else excuses[name].reason)


def excused(
    fault: str, reason: str, environment: dict[str, Any], details: dict[str, Any] | None = None
) -> CheckResult:
    """A fault of the test or of the machine is no verdict on the wheel."""
    return CheckResult(NOT_RUN, shorten(reason), environment, {**(details or {}), "fault": fault})


def shorten(reason: str) -> str:
    return reason if len(reason) <= _REASON_LIMIT else reason[: _REASON_LIMIT - 3] + "..."
