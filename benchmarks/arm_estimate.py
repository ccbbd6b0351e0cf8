"""An estimate, by llvm-mca, of how near the Arm kernels' products come to the peak rate of sdot.

It takes one block of inputs for 8 rows, with its scaling, as the cross compiler builds it. Memory
is taken to be in L1. It needs Debian's gcc-aarch64-linux-gnu and llvm-19:

    python benchmarks/arm_estimate.py [--cpu neoverse-v2 --set neon_i8mm]
"""

import argparse
import re
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "runtime" / "kernels" / "cpu"
FLAGS = "-O3 -fwhole-program -ffp-contract=off -fno-schedule-insns -march=armv8.2-a+dotprod+i8mm"
ROWS, OUTPUTS, RUN, ITERATIONS = 8, 8, 16, 100
BLOCKS = {8: 128, 4: 64}


def executed(name: str, bits: int) -> list[str]:
    """The instructions for OUTPUTS outputs: the outer loop's, with the inner loop written out."""
    source = f"""#include "{name}.c"
    __attribute__((used))
    void probe(const Block *restrict block, Activations *x, float (*sums)[PANEL]) {{
        multiply_rows(block, x, {ROWS}, {BLOCKS[bits] // RUN}, {bits}, sums);
    }}"""
    command = ["aarch64-linux-gnu-gcc", *FLAGS.split(), f"-I{SOURCES}", "-S", "-xc", "-", "-o", "-"]
    listing = subprocess.check_output(command, input=source, text=True)
    body = listing.partition("\nprobe:")[2].partition(".cfi_endproc")[0]
    loops = re.search(r"(\.L\d+):(.*?)(\.L\d+):(.*?bne\t\3)(.*?bne\t\1)", body, re.DOTALL)
    assert loops, body
    loop = loops[2] + loops[4] * (BLOCKS[bits] // RUN) + loops[5]
    assert loop.count("sdot") + 2 * loop.count("smmla") == dot_count(bits), body
    return re.findall(r"^\t[a-z].*", loop, re.MULTILINE)


def dot_count(bits: int) -> int:
    return ROWS * OUTPUTS * BLOCKS[bits] // RUN


def cycles(instructions: list[str], cpu: str) -> float:
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATIONS}"]
    report = subprocess.check_output(command, input="\n".join(instructions), text=True)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", default="cortex-a78")
    parser.add_argument("--set", choices=("neon", "neon_i8mm"), default="neon")
    arguments = parser.parse_args()
    for bits in BLOCKS:
        bare = [f"sdot v{n % 16}.4s, v30.16b, v31.4b[0]" for n in range(dot_count(bits))]
        share = cycles(bare, arguments.cpu) / cycles(executed(arguments.set, bits), arguments.cpu)
        print(f"int{bits}: {share:.0%} of the peak rate of sdot")


if __name__ == "__main__":
    main()
