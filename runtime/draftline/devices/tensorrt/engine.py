"""An engine that is loaded on the GPU."""

import mmap
from collections.abc import Mapping
from typing import Any

from draftline.bundle.folder import Bundle
from draftline.devices.nvidia.cache_folder import CachedFile
from draftline.devices.tensorrt.engines import EngineFile
from draftline.devices.tensorrt.library import Library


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
        self._context_settings = library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._kernels: Any = None
        self._kernels_file = CachedFile(file.path.parent, f"{file.path.stem}.kernels")
        if library.is_rtx:
            self._configure_rtx()

    def _configure_rtx(self) -> None:
        """TensorRT-RTX compiles kernels on the device. By default it starts each shape on a slow
        general one, which a CUDA graph would keep for good."""
        trt, require = self.library.trt, self.library.require
        config = require(self._engine.create_runtime_config(), "configure its runtime")
        config.set_execution_context_allocation_strategy(self._context_settings)
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager
        self._kernels = require(config.create_runtime_cache(), "create a cache of kernels")
        if stored := self._kernels_file.read():
            self._kernels.deserialize(stored)  # one from another GPU or driver leaves it empty
        require(config.set_runtime_cache(self._kernels), "use a cache of kernels")
        self._context_settings = config

    def keep_compiled_kernels(self) -> None:
        if self._kernels is not None:
            self._kernels_file.keep(bytes(self.library.require(self._kernels.serialize(), "save")))

    def overhead_bytes(self, bundle: Bundle) -> int:
        """What it needs beyond the weights and the caches."""
        weights = bundle.manifest.files[bundle.manifest.models[self.file.role].weights]
        return self.scratch_bytes + max(0, self._bytes - weights.bytes)

    def new_context(self, profile: int, scratch: int, stream: int) -> int:
        """Contexts never run at once, so they share their scratch memory."""
        library = self.library
        context = library.require(
            self._engine.create_execution_context(self._context_settings), "create a context"
        )
        self._contexts.append(context)
        try:
            context.set_optimization_profile_async(profile, stream)
        except RuntimeError as error:  # unlike its neighbours, which return False
            raise library.failure("select a profile") from error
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
        self._context_settings = self._kernels = self._engine = None
        self._runtime = None
