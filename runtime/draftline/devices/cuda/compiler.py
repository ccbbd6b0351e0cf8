"""Compiles the kernels with NVRTC, which needs no GPU, and caches the cubin."""

import logging
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from draftline.devices.nvidia.cache_folder import CachedFile, short_digest
from draftline.devices.nvidia.driver import Gpu, call
from draftline.devices.nvidia.stream import CudaStream
from draftline.errors import DeviceError
from draftline.system.machine import installed_files

OLDEST_SM = 80
"""The first with the integer `mma` shape and the warp reductions that the kernels use."""

# The CPU's bits need IEEE division and roots, denormals, and no contraction.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_MAIN = "kernels.cu"
_INSTALL = "pip install '.[gpu]', or '.[gpu-cu13]' for CUDA 13"

logger = logging.getLogger("draftline")


@cache
def sources() -> dict[str, str]:
    if not (paths := installed_files("cuda_sources/*")):
        raise DeviceError("Draftline was installed without its CUDA sources; reinstall it")
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def source_digest() -> str:
    return short_digest(*sources().values(), *OPTIONS)


def cubin_file(folder: Path | None, sm: int, definitions: str) -> CachedFile:
    return CachedFile(folder, f"kernels-sm{sm}-{short_digest(source_digest(), definitions)}.cubin")


def compile_ahead(folder: Path | None, sm: int, definitions: str) -> CachedFile:
    file = cubin_file(folder, sm, definitions)
    if not file.read():
        file.keep(compile_kernels(sm, definitions)[0])
    return file


def load_module(gpu: Gpu, stream: CudaStream, folder: Path | None, definitions: str) -> Any:
    """It lives as long as the stream."""
    file = cubin_file(folder, gpu.sm, definitions)
    if cubin := file.read():
        try:
            return stream.load_module(cubin)
        except DeviceError as error:
            logger.warning("the driver refuses %s (%s); compiling it again", file.path, error)
    cubin, _ = compile_kernels(gpu.sm, definitions)
    try:
        module = stream.load_module(cubin)
    except DeviceError as error:
        major, minor = gpu.cuda_version
        raise DeviceError(
            f"a CUDA {major}.{minor} driver refuses the kernels that NVRTC {nvrtc_version()} "
            f"compiled ({error}); upgrade the driver, or install NVRTC {major}: {_INSTALL}"
        ) from error
    file.keep(cubin)
    return module


def nvrtc_version() -> str:
    try:
        return ".".join(map(str, call(nvrtc.nvrtcVersion)))
    except DeviceError as error:
        raise DeviceError(f"NVRTC, CUDA's compiler, is not installed; {_INSTALL}") from error


def check_architecture(sm: int) -> None:
    if sm < OLDEST_SM:
        raise DeviceError(
            f"Draftline's kernels need SM {OLDEST_SM} (Ampere) or later, and this is SM {sm}; "
            "export with --device tensorrt or --device cuda, which take older GPUs"
        )


def compile_kernels(sm: int, definitions: str, *more_options: str) -> tuple[bytes, str]:
    """The cubin of specialization.py's `definitions`, and the compiler's log."""
    check_architecture(sm)
    version = nvrtc_version()
    if sm not in (known := call(nvrtc.nvrtcGetSupportedArchs)):
        listed = ", ".join(str(each) for each in known if each >= OLDEST_SM)
        raise DeviceError(
            f"NVRTC {version} compiles for SM {listed}, and not for {sm}; "
            "a newer GPU needs a newer one, as in: pip install '.[gpu-cu13]'"
        )
    logger.warning("compiling a model's kernels for SM %d with NVRTC %s", sm, version)
    headers = {name.encode(): text.encode() for name, text in sources().items()}
    main = headers.pop(_MAIN.encode()) + definitions.encode()
    program = call(
        nvrtc.nvrtcCreateProgram,
        main,
        _MAIN.encode(),
        len(headers),
        [*headers.values()],
        [*headers],
    )
    try:
        options = [f"--gpu-architecture=sm_{sm}", *OPTIONS, *more_options]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if failed:
            raise DeviceError(f"NVRTC {version} can't compile the kernels for SM {sm}: {text}")
        return _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text
    finally:
        call(nvrtc.nvrtcDestroyProgram, program)


def _output(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(call(get_size, program))
    call(get, program, buffer)
    return bytes(buffer)
