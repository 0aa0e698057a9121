"""`gpusample check`: the parity cases, on this machine's devices."""

import argparse
import dataclasses
import json
import sys
import time
from contextlib import suppress

from .. import __version__, parity
from ..backends.base import DeviceInfo
from ..engine.dispatch import devices, get_device
from ..errors import GpuSampleError, ParameterError
from ..sampler import Sampler

_PLANS = ("select", "sort")


@dataclasses.dataclass
class Failure:
    case: str
    problem: str
    reproduce: str


@dataclasses.dataclass
class Outcome:
    """One device under one plan."""

    backend: str
    plan: str
    device: str
    driver: str
    passed: int = 0
    seconds: float = 0
    failures: list[Failure] = dataclasses.field(default_factory=list)

    def attempt(self, name: str, reference: list[parity.Record]) -> None:
        """Runs a case and notes how it went."""
        start = time.perf_counter()
        try:
            records = parity.run(parity.CASES[name], self.backend, self.plan)
            difference = parity.first_difference(records, reference)
            problem = str(difference or parity.golden_difference(name, records) or "")
        except GpuSampleError as error:
            problem = f"{type(error).__name__}: {error}"
        self.seconds += time.perf_counter() - start
        if problem:
            plan = f" --plan {self.plan}" if self.plan in _PLANS else ""
            self.failures.append(
                Failure(name, problem, f"gpusample check --backend {self.backend}{plan} --case {name}")
            )
        else:
            self.passed += 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", help="cuda, vulkan or cpu, with an optional :index (default: every device)"
    )
    parser.add_argument("--plan", choices=_PLANS, help="default: both")
    parser.add_argument(
        "--case",
        action="append",
        metavar="NAME",
        help="run this case, or a group such as filters; repeatable",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _selected(wanted: list[str] | None) -> list[str]:
    groups = {name: name.partition("/")[0] for name in parity.CASES}
    for each in wanted or ():
        if each not in groups and each not in groups.values():
            known = ", ".join(dict.fromkeys(groups.values()))
            raise ParameterError("case", f"there is no case {each!r}; the groups are {known}")
    return [name for name, group in groups.items() if not wanted or name in wanted or group in wanted]


def _show_progress(done: int, names: list[str]) -> None:
    line = f"[{done + 1}/{len(names)}] {names[done]}" if done < len(names) else ""
    if sys.stderr.isatty():
        print(f"\r{line:60}\r", end="", file=sys.stderr, flush=True)
    elif line and done % 10 == 0:
        print(line, file=sys.stderr, flush=True)


def _compile_ahead(gpus: list[DeviceInfo]) -> None:
    """In parallel, where the cases would compile one kernel after another."""
    for info in gpus:
        with suppress(GpuSampleError), Sampler(1, backend=info.label) as sampler:  # the cases will report it
            sampler.warm_up()


def _print_report(outcomes: list[Outcome], unavailable: list[DeviceInfo]) -> None:
    table = [("backend", "plan", "passed", "failed", "seconds", "device", "driver")]
    for each in outcomes:
        counts = str(each.passed), str(len(each.failures)), f"{each.seconds:.1f}"
        table.append((each.backend, each.plan, *counts, each.device, each.driver))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for info in unavailable:
        subject = (
            f"{info.label} ({info.name}; {info.driver}) was refused" if info.name else f"No {info.backend}"
        )
        print(f"\n{subject}: {info.reason}")
    for each in outcomes:
        if each.failures:
            first, *others = each.failures
            print(f"\n{each.backend} ({each.plan}) fails {first.case}:\n{first.problem}")
            print(f"To see it again: {first.reproduce}")
            if others:
                print(f"It also fails: {', '.join(failure.case for failure in others)}")


def run(args: argparse.Namespace) -> int:
    """Fails on a difference, and on a device that is there but cannot be opened."""
    names = _selected(args.case)
    found: list[DeviceInfo] = [get_device(args.backend).info] if args.backend is not None else devices()
    unavailable = [info for info in found if not info.available]
    cpu = get_device("cpu").info
    host = Outcome(cpu.label, args.plan or "auto", cpu.name, cpu.driver)
    gpus = [
        Outcome(info.label, plan, info.name, info.driver)
        for info in found
        if info.available and info.backend != "cpu"
        for plan in ([args.plan] if args.plan else _PLANS)
    ]
    if not args.case:
        _compile_ahead([info for info in found if info.available and info.kind not in ("software", "cpu")])
    outcomes = [*gpus, host]
    for done, name in enumerate(names):
        _show_progress(done, names)
        reference = parity.run_reference(parity.CASES[name])
        for outcome in outcomes:
            outcome.attempt(name, reference)
    _show_progress(len(names), names)

    ok = not any(each.failures for each in outcomes) and not any(info.name for info in unavailable)
    if args.json:
        report = {
            "version": __version__,
            "ok": ok,
            "cases": len(names),
            "results": [dataclasses.asdict(each) for each in outcomes],
            "unavailable": [dataclasses.asdict(info) for info in unavailable],
        }
        print(json.dumps(report, indent=2))
    else:
        _print_report(outcomes, unavailable)
        print("\nEvery answer matches." if ok else "\nThe check failed.")
    return 0 if ok else 1
