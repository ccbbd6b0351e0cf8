"""Writes a model's own kernels, in which its shapes are constants.

A narrow pass is a chain of short kernels whose few warps wait on every instruction. Constants take
out most of those: bounds, branches, divisions and address arithmetic.
"""

import ctypes
from collections.abc import Iterator

from draftline.devices.cuda.arguments import KERNELS, ROW_THREADS
from draftline.devices.cuda.launches import Launch
from draftline.devices.nvidia.cache_folder import short_digest

# They depend on the load, or would multiply the kernels for no gain.
_LEFT_VARIABLE = {"cache_pages", "panels_in_a_block", "row_kind", "log_rows"}


class Specializer:
    def __init__(self) -> None:
        self._definitions: dict[str, str] = {}

    def specialized(self, launch: Launch) -> Launch:
        """The same launch, of a function that is among the `definitions` from now on."""
        constants, kernel = list(_constants(launch.argument, "a")), KERNELS[launch.kernel]
        launch = launch._replace(specialization=short_digest(*constants))
        bounds = f"KERNEL({ROW_THREADS}, {kernel.blocks_on_an_sm})"
        structure = kernel.argument.__name__.removesuffix("Argument")
        head = f"{bounds} {launch.function}(const {structure} given) {{"
        # From SM 100 on, an argument that is changed in place goes to local memory.
        lines = [head, "auto a = given;", *constants, f"{launch.kernel}(a);"]
        self._definitions[launch.function] = "\n    ".join(lines) + "\n}\n"
        return launch

    @property
    def definitions(self) -> str:
        return "".join(self._definitions.values())


def _constants(argument: ctypes.Structure, path: str) -> Iterator[str]:
    """Of an address, only whether it is null."""
    for name, kind, *_ in argument._fields_:
        value, member = getattr(argument, name), f"{path}.{name}"
        if isinstance(value, ctypes.Structure):
            yield from _constants(value, member)
        elif isinstance(value, ctypes.Array):
            yield from (f"{member}[{index}] = {each};" for index, each in enumerate(value))
        elif kind is ctypes.c_uint64:
            yield f"__builtin_assume({member} != nullptr);" if value else f"{member} = nullptr;"
        elif kind is ctypes.c_int32 and name not in _LEFT_VARIABLE:
            yield f"{member} = {value};"
