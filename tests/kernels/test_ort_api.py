"""The few entries of ONNX Runtime's C API that we declare agree with its real header."""

import os
import re
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "runtime" / "kernels" / "cpu"
CONSTANTS = {
    "STATUS_INVALID_ARGUMENT": "ORT_INVALID_ARGUMENT",
    "PORT_REQUIRED": "INPUT_OUTPUT_REQUIRED",
    "PORT_OPTIONAL": "INPUT_OUTPUT_OPTIONAL",
    **{
        f"TENSOR_{name}": f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{name}"
        for name in ("FLOAT", "UINT8", "INT32", "FLOAT16")
    },
}


def test_indices_offsets_and_constants_match_the_header():
    prefix = os.environ.get("ONNXRUNTIME_PREFIX")
    if not prefix:
        pytest.skip("ONNXRUNTIME_PREFIX names no copy of the headers; see .ci/setup/kernels.sh")
    header = next(Path(prefix).rglob("onnxruntime_c_api.h"))
    members = re.findall(
        r"\(\*(\w+)\)", (SOURCES / "ort_api.h").read_text().split("struct CustomOp {")[1]
    )
    claims = [
        f"offsetof(OrtCustomOp, {m}) == offsetof(CustomOp, {m})"
        for m in [*members, "GetEndVersion"]
    ]
    claims += [f"(int){ours} == (int){theirs}" for ours, theirs in CONSTANTS.items()]
    program = f"""
        #include "{header}"
        #include "{SOURCES}/ort_api.h"
        #define CHECK(name, index, result, parameters) \\
            _Static_assert(offsetof(OrtApi, name) == index * sizeof(void *), #name);
        API_ENTRIES(CHECK)
    """ + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    compiled = subprocess.run(
        ["gcc", "-fsyntax-only", "-xc", "-"], input=program, capture_output=True, text=True
    )
    assert len(members) > 10
    assert compiled.returncode == 0, compiled.stderr
