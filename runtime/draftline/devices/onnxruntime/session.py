"""A session on the CPU, with buffers that stay bound."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.bundle.folder import Bundle
from draftline.bundle.head_format import STATES_IN, STATES_OUT
from draftline.bundle.manifest import GraphInfo
from draftline.bundle.weights_file import WeightsFile
from draftline.devices.base import Output
from draftline.devices.host_logits import HostLogits
from draftline.devices.onnxruntime.library import ort, reporting_failures

PREFILL_CHUNK = 96
_FATAL_ONLY = 4


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY  # failures arrive as exceptions
    # Otherwise the idle model's threads spin against the running model's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # It would keep a plan for every shape of a pass, and those have no end.
    options.enable_mem_pattern = False
    return options


def copy_small_tensors(graph: GraphInfo, weights: WeightsFile, options: Any) -> list[Any]:
    """ONNX Runtime maps the weights file and goes on reading it, so a write would reach a pass.
    The copies must outlive the session."""
    copies = [
        ort.OrtValue.ortvalue_from_numpy(weights.floats(offset, tuple(shape)))
        for offset, *shape in graph.small_tensors.values()
    ]
    options.add_external_initializers(list(graph.small_tensors), copies)
    return copies


class CpuSession:
    def __init__(self, bundle: Bundle, role: str, threads: int) -> None:
        self._model = bundle.manifest.models[role]
        self._role = role
        options, graph = session_options(threads), self._model.graphs["stock"]
        path = bundle.folder / graph.file
        self._weights = WeightsFile(bundle.folder / self._model.weights)
        with reporting_failures(f"load {path}"):
            self._copies = copy_small_tensors(graph, self._weights, options)
            self._session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._bound: list[NDArray[Any]] = []
        self._inputs = graph.inputs

    def new_binding(self) -> Any:
        return self._session.io_binding()

    def bind(self, binding: Any, name: str, array: NDArray[Any], output: str) -> None:
        """Binds `array` for good, as an input and as an output."""
        self._bound.append(array)
        place = ("cpu", 0, array.dtype, array.shape, array.ctypes.data)
        binding.bind_input(name, *place)
        binding.bind_output(output, *place)

    def run(
        self, binding: Any, inputs: Mapping[str, Sequence[int]], states: Sequence[Floats]
    ) -> Output:
        """`states` are runs of a head's input rows. The results outlive later passes."""
        arrays: dict[str, NDArray[Any]] = {n: np.array(v, np.int32) for n, v in inputs.items()}
        if states:
            arrays[STATES_IN] = np.concatenate(states, dtype=np.float32)
        logits = np.empty((len(inputs["wanted"]), self._model.vocab_size), np.float32)
        hidden = np.empty((len(inputs["tokens"]), self._model.states_out), np.float32)
        self._weights.check()
        with reporting_failures(f"run the {self._role} model"):
            for name, array in arrays.items():
                if name in self._inputs:
                    binding.bind_cpu_input(name, array)
            for name, array in {"logits": logits, STATES_OUT: hidden}.items():
                if array.shape[1]:
                    binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
            self._session.run_with_iobinding(binding)
        return Output([HostLogits(row, self._role) for row in logits], hidden)

    def close(self) -> None:
        self._session = None
        self._bound.clear()
        self._weights.close()
