"""An engine that is loaded on the GPU."""

import mmap
from collections.abc import Mapping
from typing import Any

from draftline.backends.tensorrt.engines import EngineFile
from draftline.backends.tensorrt.library import Library
from draftline.bundle.folder import Bundle


class TensorRtEngine:
    def __init__(self, library: Library, file: EngineFile) -> None:
        self.library = library
        self.file = file
        self._contexts: list[Any] = []
        self._runtime = library.trt.Runtime(library.logger)
        # Mapped, so that a Jetson need not hold the file and the weights at once.
        with (
            file.path.open("rb") as stored,
            mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            self._bytes = len(content)
            engine = self._runtime.deserialize_cuda_engine(content)
        self._engine = library.require(engine, f"load {file.path}")
        self.scratch_bytes = max(int(engine.device_memory_size_v2), 1)

    def overhead_bytes(self, bundle: Bundle) -> int:
        """What it needs beyond the weights and the caches."""
        weights = bundle.manifest.files[bundle.manifest.models[self.file.role].weights]
        return self.scratch_bytes + max(0, self._bytes - weights.bytes)

    def new_context(self, profile: int, scratch: int, stream: int) -> int:
        """Contexts never run at once, so they share their scratch memory."""
        require, strategies = (
            self.library.require,
            self.library.trt.ExecutionContextAllocationStrategy,
        )
        context = require(
            self._engine.create_execution_context(strategies.USER_MANAGED), "create a context"
        )
        self._contexts.append(context)
        require(context.set_optimization_profile_async(profile, stream), "select a profile")
        context.set_device_memory(scratch, self.scratch_bytes)
        return len(self._contexts) - 1

    def bind(
        self, context: int, shapes: Mapping[str, tuple[int, ...]], addresses: Mapping[str, int]
    ) -> None:
        require, bound = self.library.require, self._contexts[context]
        for name, shape in shapes.items():
            require(bound.set_input_shape(name, shape), f"set the shape of {name} to {shape}")
        for name, address in addresses.items():
            require(bound.set_tensor_address(name, address), f"bind {name}")

    def enqueue(self, context: int, stream: int) -> None:
        enqueued = self._contexts[context].execute_async_v3(stream)
        self.library.require(enqueued, f"run the {self.file.role} model")

    def close(self) -> None:
        """Each object must outlive those that were made from it."""
        self._contexts.clear()
        self._engine = None
        self._runtime = None
