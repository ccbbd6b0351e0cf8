"""Prints what `doctor --gpu-test` finds."""

import json
import sys
from dataclasses import asdict

from draftline.errors import DeviceError
from draftline.verify.gpu_report.report import Report, run_gpu_test
from draftline.verify.gpu_report.speed import CONTEXT, ROWS


def run(*, as_json: bool, timed: bool) -> int:
    def show(subject: str, same: bool) -> None:
        line = f"{'ok' if same else 'DIFFERS':9}{subject}"
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

    report = run_gpu_test(show, timed=timed)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print("", *(f"{name:15}{fact}" for name, fact in report.machine.items()), sep="\n")
        if timed:
            _print_speed(report)
    if failed := [subject for subject, same in report.same_as_the_cpu.items() if not same]:
        raise DeviceError(
            f"{len(failed)} of {len(report.same_as_the_cpu)} results differ from the CPU's, the "
            f"first being '{failed[0]}'; please report this output"
        )
    return 0


def _print_speed(report: Report) -> None:
    print(f"{'bandwidth':15}{report.copy_gigabytes_per_second:.0f} GB/s, of a plain copy\n")
    print(f"Milliseconds for a pass by its rows, after {CONTEXT} tokens:")
    print(" " * 14, *(f"{rows:7}" for rows in ROWS), " 8 over 1", " bandwidth at 1")
    for name, cost in report.passes.items():
        times = (f"{milliseconds:7.2f}" for milliseconds in cost.milliseconds_by_rows.values())
        print(
            f"{name:14}",
            *times,
            f"{cost.eight_rows_over_one:8.2f}x {cost.share_of_bandwidth:15.0%}",
        )
