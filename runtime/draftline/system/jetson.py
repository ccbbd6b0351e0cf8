"""What a Jetson says about itself. Each function gives nothing on any other machine."""

import re
from dataclasses import dataclass
from pathlib import Path

from draftline.system.machine import read_system_file

ROOT = Path("/")

# Sets of rails that don't overlap: Orin Nano and NX, AGX Orin, and Thor.
_RAIL_SETS = (
    ("VDD_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),
)


@dataclass(frozen=True)
class Rail:
    name: str
    millivolts: Path
    milliamps: Path

    def watts(self) -> float:
        return int(self.millivolts.read_text()) * int(self.milliamps.read_text()) / 1e6


def board() -> str | None:
    release = read_system_file(ROOT / "etc/nv_tegra_release")
    found = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", release)
    model = read_system_file(ROOT / "proc/device-tree/model").rstrip("\0\n") or "Jetson"
    return f"{model}, Jetson Linux {found[1]}.{found[2]}" if found else None


def power_mode() -> str | None:
    status = re.search(r"pmode:(\d+)", read_system_file(ROOT / "var/lib/nvpmodel/status"))
    if status is None:
        return None
    number, modes = int(status[1]), read_system_file(ROOT / "etc/nvpmodel.conf")
    name = re.search(rf"^<\s*POWER_MODEL ID={number} NAME=([^\s>]+)", modes, re.MULTILINE)
    return f"{name[1]} (mode {number})" if name else f"mode {number}"


def power_rails() -> list[Rail]:
    """Readable rails whose sum is the module's power."""
    rails = {}
    for label in (ROOT / "sys/class/hwmon").glob("*/in[1-3]_label"):
        name, channel = read_system_file(label).strip(), label.name[2]
        inputs = (label.with_name(f"in{channel}_input"), label.with_name(f"curr{channel}_input"))
        if all(map(read_system_file, inputs)):
            rails[name] = Rail(name, *inputs)
    names = next((names for names in _RAIL_SETS if rails.keys() >= set(names)), ())
    return [rails[name] for name in names]
