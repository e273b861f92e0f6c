"""Finds the files of the unpacked pack, and describes the machine that it is on."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from .step import Ended, Json

# The folder of `gpu-check`: `scripts` in a checkout, and the top folder in a pack.
HERE = Path(__file__).resolve().parent.parent
DSC = HERE / "dsc"
MANIFEST = "pack.json"


def read_manifest() -> Json:
    if not (HERE / MANIFEST).is_file():
        raise SystemExit(f"error: {HERE} is not a pack; make one with `gpu-check pack`, and run the copy in it")
    manifest: Json = json.loads((HERE / MANIFEST).read_text(encoding="utf-8"))
    return manifest


@dataclass(frozen=True)
class Machine:
    """What `dsc doctor` found."""

    doctor: Json

    @property
    def devices(self) -> list[Json]:
        return list(self.doctor["driver"].get("devices", []))

    @property
    def is_simulated(self) -> bool:
        return "simulator" in self.devices[0]["name"].lower()

    def has(self, library: str) -> bool:
        return "version" in self.doctor[library]

    def tool(self, name: str, variable: str) -> str:
        """The path of one of NVIDIA's tools. They cannot work on the simulator, so there only a named one is taken."""
        if named := os.environ.get(variable):
            return named
        if self.is_simulated:
            raise Ended("skipped", "the device is a simulator")
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        if found := shutil.which(name) or shutil.which(name, path=toolkit):
            return found
        raise Ended("skipped", f"{name} is not installed, and {variable} does not name it")
