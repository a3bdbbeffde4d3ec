"""`check`: its options and its verdict."""

import argparse

from wheelkiln.cli.build import add_compilers
from wheelkiln.cli.plan import add_selection, selected_project
from wheelkiln.cli.shared import add_json, add_offline, print_json
from wheelkiln.model.findings import has_errors
from wheelkiln.pipeline.check import Checked, check_packages
from wheelkiln.pipeline.host import Host, Settings

_VERDICTS = {
    "stable": "{} goes through the bridge, so it can have a stable wheel.",
    "exact": "{} needs the exact variant, provided that torch itself still has these.",
    None: "{} does not compile yet, although it uses no name that the bridge lacks.",
}
_SO_FAR = "In what was read of {}, nothing stands in the way of a stable wheel."


def check_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add_json(parser)
    add_offline(parser)
    add_compilers(parser)


def run_check(args: argparse.Namespace) -> int:
    args.abi = ["stable"]  # whatever the matrix has settled for
    host = Host.create(Settings(offline=args.offline, nvcc=args.nvcc, cxx=args.cxx, jobs=args.jobs))
    packages = check_packages(selected_project(args), host, args.names)
    if args.json:
        findings = [{"package": p.package, **found.to_json()} for p in packages for found in p.findings]
        print_json({"abi": {each.package: each.abi for each in packages}, "findings": findings})
    for each in () if args.json else packages:
        _print(each)
    return int(any(has_errors(each.findings) for each in packages))


def _print(checked: Checked) -> None:
    for finding in checked.findings:
        print(f"{finding.level}: [{finding.check}] {finding.message}")
    is_partial = checked.abi == "stable" and any(found.check == "unchecked" for found in checked.findings)
    print((_SO_FAR if is_partial else _VERDICTS[checked.abi]).format(checked.package))
    for fix in dict.fromkeys(finding.fix for finding in checked.findings if finding.fix):
        print(f"  {fix}")
