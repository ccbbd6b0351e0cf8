"""What both CPU backends share: a session, with buffers that stay bound."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.arrays import Floats
from draftline.backends.base import Output
from draftline.backends.cpu.mapped_weights import MappedWeights
from draftline.backends.host_logits import HostLogits
from draftline.backends.onnx_runtime import ort, reporting_failures
from draftline.bundle.folder import Bundle
from draftline.bundle.head_format import STATES_IN, STATES_OUT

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


class CpuSession:
    def __init__(
        self, bundle: Bundle, role: str, graph: str, threads: int, library: Path | None = None
    ) -> None:
        self._model = bundle.manifest.models[role]
        self._role = role
        options = session_options(threads)
        path = bundle.folder / self._model.graphs[graph].file
        self._weights = MappedWeights(bundle.folder / self._model.weights)
        with reporting_failures(f"load {path}"):
            self._weights.copy_small_tensors(path, options)
            if library:
                options.register_custom_ops_library(str(library))
            self._session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self._bound: list[NDArray[Any]] = []
        self._inputs = self._model.graphs[graph].inputs

    def new_binding(self) -> Any:
        return self._session.io_binding()

    def bind(self, binding: Any, name: str, array: NDArray[Any], output: str | None = None) -> None:
        """Binds `array` for good, as an input and optionally as an output too."""
        if name not in self._inputs:  # a head may have no cache
            return
        self._bound.append(array)
        place = ("cpu", 0, array.dtype, array.shape, array.ctypes.data)
        binding.bind_input(name, *place)
        if output:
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
