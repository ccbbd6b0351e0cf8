"""The time of a pass on a GPU by its rows and its context, on random weights.

python benchmarks/gpu_pass_cost.py [--shape 8B] [--bits 4]
"""

import argparse
from contextlib import closing

from draftline.devices.base import Limits
from draftline.devices.cuda.arguments import MOST_SEGMENT_ROWS
from draftline.devices.cuda.device import CudaDevice
from draftline.devices.nvidia.driver import Gpu
from draftline.verify.gpu_report.random_models import DRAFT, LARGE, TARGET, random_model
from draftline.verify.gpu_report.speed import ROWS, copy_bandwidth, pass_cost

CONTEXTS = (128, 4000)
SHAPES = {shape.name: shape for shape in (DRAFT, TARGET, LARGE)}
LIMITS = Limits.paged(
    max_context=4160, page_count=130, max_rows=16, prefill_chunk=MOST_SEGMENT_ROWS
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=TARGET.name)
    parser.add_argument("--bits", type=int, choices=(8, 4), default=8)
    arguments = parser.parse_args()
    gpu, model = Gpu(), random_model(SHAPES[arguments.shape], arguments.bits)
    bandwidth = copy_bandwidth(gpu)
    print(f"{arguments.shape} in int{arguments.bits} on {gpu.name}, in ms for {ROWS} rows")
    with closing(CudaDevice(gpu, *model, "random", LIMITS, None)) as device:
        for context in CONTEXTS:
            cost = pass_cost(device, model.program, bandwidth, context)
            print(
                f"after {context:4}:",
                *(f"{each:6.2f}" for each in cost.milliseconds_by_rows.values()),
                f"  8 over 1: {cost.eight_rows_over_one:.2f}x;",
                f"weights at {cost.share_of_bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
            )


if __name__ == "__main__":
    main()
