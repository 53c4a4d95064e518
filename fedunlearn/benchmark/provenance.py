"""Records where a figure comes from: the code's commit, and the hardware."""

import os
import platform
import subprocess
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import joblib

from fedunlearn.settings import Runtime


@cache
def provenance(runtime: Runtime) -> dict[str, str]:
    import torch

    from fedunlearn.models.hardware import Hardware

    hardware = Hardware.choose(runtime)
    device = torch.cuda.get_device_name() if hardware.device == "cuda" else processor()
    precision = "bfloat16" if hardware.bfloat16 else "float32"
    return {"commit": commit(), "hardware": f"{device}, {precision}, torch {torch.__version__}"}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    return f"{name}, {joblib.cpu_count()} cores"


def commit() -> str:
    """Return the code's commit. FEDUNLEARN_COMMIT gives it for a copy without history."""
    root = Path(__file__).parents[2]
    if told := os.environ.get("FEDUNLEARN_COMMIT"):
        return told
    try:
        if not (root / ".git").exists():
            return f"version {version('fedunlearn')}"
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.check_output(command, cwd=root, text=True).strip()
    except (OSError, subprocess.CalledProcessError, PackageNotFoundError):
        return "unknown"
