"""What both CPU backends share: a session, a binding for each slot, and the logits buffer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.backends.cpu.buffers import allocate
from draftline.backends.host_logits import HostLogits
from draftline.backends.onnx_runtime import ort, reporting_failures
from draftline.backends.settings import Settings
from draftline.bundle.folder import Bundle
from draftline.bundle.head_format import STATES_IN, STATES_OUT

_FATAL_ONLY = 4


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY  # failures arrive as exceptions
    # Otherwise the idle model's threads spin against the running model's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class CpuSession:
    prefill_chunk = 96

    def __init__(
        self, bundle: Bundle, role: str, settings: Settings, graph: str, library: Path | None = None
    ) -> None:
        self._model = bundle.manifest.models[role]
        self._role = role
        self.vocab_size = self._model.vocab_size
        self.max_context = settings.context_of(self._model)
        self.max_rows = self._model.max_rows(bundle.manifest.max_draft)
        self.slots = settings.slots

        options = session_options(settings.threads)
        path = bundle.folder / self._model.graphs[graph].file
        with reporting_failures(f"load {path}"):
            if library:
                options.register_custom_ops_library(str(library))
            self._session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._bindings = [self._session.io_binding() for _ in range(self.slots)]
        self._bound: list[NDArray[Any]] = []
        self._inputs = self._model.graphs[graph].inputs
        longest = max(self.max_rows, self.prefill_chunk)
        self._logits = _rows(self.max_rows, self.vocab_size)
        self.states = _rows(longest, self._model.states_in)
        self.hidden = _rows(longest, self._model.states_out)

    def close(self) -> None:
        self._bindings.clear()
        self._session = None
        self._bound.clear()

    def _bind(self, slot: int, name: str, array: NDArray[Any], output: str | None = None) -> None:
        """Binds `array` for good, as an input and optionally as an output too."""
        if name not in self._inputs:  # a head may have no cache
            return
        self._bound.append(array)
        place = ("cpu", 0, array.dtype, array.shape, array.ctypes.data)
        self._bindings[slot].bind_input(name, *place)
        if output:
            self._bindings[slot].bind_output(output, *place)

    def _run(self, slot: int, inputs: Mapping[str, Sequence[int]]) -> list[HostLogits]:
        binding, count = self._bindings[slot], len(inputs["wanted"])
        rows = len(inputs["tokens"])
        arrays: dict[str, NDArray[Any]] = {n: np.array(v, np.int32) for n, v in inputs.items()}
        arrays[STATES_IN] = self.states[:rows]
        outputs = {"logits": self._logits[:count], STATES_OUT: self.hidden[:rows]}
        with reporting_failures(f"run the {self._role} model"):
            for name, array in arrays.items():
                if name in self._inputs:
                    binding.bind_cpu_input(name, array)
            for name, array in outputs.items():
                if array.shape[1]:
                    binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
            self._session.run_with_iobinding(binding)
        return [HostLogits(self._logits[row], self._role) for row in range(count)]


def _rows(count: int, width: int) -> NDArray[np.float32]:
    """With a spare row, for a pass that is padded."""
    return allocate((count + 1, width), np.dtype(np.float32), huge_pages=False)
