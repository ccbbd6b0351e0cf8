"""Every TensorRT and CUDA call, against NVIDIA's own bindings, which .ci/setup/gpu.sh installs."""

import enum
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import draftline.devices
from gpu.double import tensorrt as double

TESTS = Path(__file__).parents[1]
INSTALLED = TESTS.parent / ".venv-nvidia"
DEVICES = Path(draftline.devices.__file__).parent
LINKED = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry
getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"""
# How the bindings' signatures spell what each of the double's annotations can be passed to.
SPELLINGS = {
    int: r"(int|typing\.SupportsInt.*)$",
    tuple: r".*\bDims$",
    double.Buffer: r".*[bB]uffer$",
}
DESCRIBE = """
import json, sys, tensorrt_bindings as trt
found = {}
for path in sys.argv[1:]:
    member = trt
    try:
        for name in path.split("."):
            member = getattr(member, name)
    except AttributeError:
        continue
    found[path] = {"doc": member.__doc__ or "", "settable": bool(getattr(member, "fset", None))}
print(json.dumps(found))
"""
ASSIGNED = (
    "IBuilderConfig.max_aux_streams",
    "IBuilderConfig.progress_monitor",
    "IAttention.decomposable",
)

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")


def run_python(code, *arguments, packages, **variables):
    if packages and not (INSTALLED / packages).is_dir():
        pytest.skip(f"{packages} is not installed; run .ci/setup/gpu.sh")
    path = os.pathsep.join(map(str, [INSTALLED / packages, TESTS]))
    environment = os.environ | variables | {"PYTHONPATH": path}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def members_of(path, owner):
    """The double's public names, by dotted path."""
    if isinstance(owner, enum.EnumMeta):
        return {f"{path}.{name}": None for name in owner.__members__}
    members = {}
    for name, member in vars(owner).items():
        if isinstance(member, type):
            members |= members_of(f"{path}.{name}", member)
        elif name[0] != "_" or (name == "__init__" and member.__annotations__):
            members[f"{path}.{name}"] = member
    return members


def accepts(doc, function):
    """Whether one of the overloads in a pybind11 docstring takes the double's arguments."""
    kinds = inspect.unwrap(function).__annotations__.values()
    patterns = [SPELLINGS.get(kind, rf"(.*\.)?{kind.__name__}$") for kind in kinds]
    for listed in re.findall(r"^(?:\d+\. )?\w+\(self: (.*)\) -> ", doc, re.MULTILINE):
        parameters = [p.partition(" = ") for p in re.split(r", \w+: ", listed)[1:]]
        given, omitted = parameters[: len(patterns)], parameters[len(patterns) :]
        if (
            len(given) == len(patterns)
            and all(re.match(kind, p[0]) for kind, p in zip(patterns, given, strict=True))
            and all(default for _, default, _ in omitted)
        ):
            return True
    return False


@pytest.fixture(scope="module")
def empty_libraries(tmp_path_factory):
    """Enough of TensorRT's libraries for its bindings to import."""
    folder = tmp_path_factory.mktemp("libraries")
    source = "".join(f"void {name}(void) {{}}" for name in LINKED.split())
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "empty.so"]
    subprocess.run(command, input=source, text=True, check=True)
    for name in ("nvinfer", "nvonnxparser", "nvinfer_plugin"):
        for major in (10, 11):
            (folder / f"lib{name}.so.{major}").symlink_to("empty.so")
    return str(folder)


@pytest.mark.parametrize("release", ["10.3", "10.13", "10.16", "11.4"])
def test_all_that_the_double_offers_is_in_the_real_tensorrt(empty_libraries, release):
    module = double.make_module(double.SimpleNamespace(sm=87), release)
    members = {}
    for name in double.CLASSES.keys() & vars(module).keys():
        members |= members_of(name, double.CLASSES[name])
    real = run_python(
        DESCRIBE, *members, packages=f"tensorrt-{release}", LD_LIBRARY_PATH=empty_libraries
    )
    assert len(members) > 40
    assert real.keys() == members.keys()
    functions = {path: member for path, member in members.items() if inspect.isfunction(member)}
    assert not {p: real[p]["doc"] for p, f in functions.items() if not accepts(real[p]["doc"], f)}
    assert all(real[path]["settable"] for path in ASSIGNED if path in members)
    enqueue = real["IExecutionContext.execute_async_v3"]["doc"]
    assert not accepts(enqueue, double.IExecutionContext.set_tensor_address)


EXERCISE = """
import json, sys
from pathlib import Path
from draftline.devices.nvidia import driver, stream
from draftline.bundle.folder import open_bundle
from draftline.api.loading import choose_settings
from support.passes import keep, prefill, verify
from gpu.null_gpu import load_null_driver, null_device, null_kernel_device

called, call = set(), driver.call
driver.call = stream.call = lambda f, *arguments: called.add(f.__name__) or call(f, *arguments)
gpu, bundle = load_null_driver(), open_bundle(sys.argv[1])
assert (gpu.bus_id(), gpu.available_memory(), gpu.cuda_version) == ("null", 1 << 36, (13, 6))
device = null_device(gpu, bundle, choose_settings(bundle), "target", "portable")
prefill(device, 0, 0, [1, 2, 3])
verify(device, 0, 3, [4, 5], [-1, -1], [1])[0].full()
keep(device, 0, 3, [1])
device._cache.erase(0, 4)
device.close()
bundle, gpu.sm = open_bundle(sys.argv[2]), 90
device = null_kernel_device(gpu, bundle, choose_settings(bundle), "target")
verify(device, 0, 0, [4, 5], [-1, -1], [1])[0].full()
device._stream.copy(256, 512, 8)
device.close()
print(json.dumps([sorted(called), driver.cuda.__file__]))
"""


@pytest.mark.parametrize("packages", ["cuda-12.8", ""], ids=["12.8", "current"])
def test_every_cuda_call_passes_through_the_real_bindings(gpu_bundle, tiny_bundle, packages):
    sources = "".join(path.read_text() for path in DEVICES.rglob("*.py"))
    called, file = run_python(EXERCISE, gpu_bundle(), tiny_bundle(), packages=packages)
    assert packages in file
    assert set(called) == set(re.findall(r"\bcu[A-Z]\w+", sources)) - {"cuDNN"}
