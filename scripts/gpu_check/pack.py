"""Makes the archive that is carried to the GPU. Every model is compiled beforehand, since time on a GPU costs more."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .builds import Build
from .correctness import FREE_V2_LITE, FREE_V41, STAND_INS
from .machine import HERE, MANIFEST
from .step import Json

ROOT = HERE.parent
DATA = ROOT / "tests/data"


@dataclass(frozen=True)
class Packer:
    dsc: Path
    target: str
    scratch: Path

    @property
    def folder(self) -> Path:
        return self.scratch / "gpu-check"

    def ask(self, *arguments: object, without: str = "") -> str:
        variables = {"DSC_CACHE_DIR": str(self.scratch / "cache"), "DSC_CUDA_WITHOUT": without}
        return subprocess.check_output([self.dsc, *map(str, arguments)], text=True, env=os.environ | variables)

    def model(self, build: Build) -> list[object]:
        """The arguments that define a build's model."""
        flags = ["--target", self.target, *build.flags.split()]
        if build.is_case:
            return [
                shutil.copytree(DATA / build.model, self.folder / "cases" / build.model, dirs_exist_ok=True),
                *flags,
            ]
        is_file = build.model.endswith(".toml")
        text = (DATA / build.model).read_text(encoding="utf-8") if is_file else self.ask("models", build.model)
        for key, value in build.keys:
            text, count = re.subn(rf"(?m)^{key} = .*", f"{key} = {value}", text)
            if count != 1:
                raise SystemExit(f"error: {build.model} states {key} {count} times, and not once")
        (self.scratch / "model.toml").write_text(text, encoding="utf-8")
        return [self.scratch / "model.toml", "--random-weights", *flags]

    def compile(self, build: Build) -> Json:
        """Write the artifact, and give what the manifest says of it."""
        file = self.folder / build.file
        file.parent.mkdir(exist_ok=True)
        self.ask("compile", *self.model(build), "-o", file, without=build.without)
        plan = json.loads(self.ask("plan", file, "--json", without=build.without))
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        return {"device_bytes": plan["total_bytes"], "kernels": plan["kernels"], "digest": digest}

    def ensure_covers(self, build: Build, kernels: int) -> None:
        """Refuse a build that lacks some of the kernels which it is meant to check."""
        for whole in (whole for whole, stand_in in STAND_INS.items() if stand_in == build):
            wanted = json.loads(self.ask("plan", *self.model(whole), "--json"))["kernels"]
            if kernels < wanted:
                raise SystemExit(f"error: {build.name} has {kernels} of the model's {wanted} kernels; add layers")
        # A cubin carries its PTX as text.
        has_wgmma = b"wgmma.mma_async" in (self.folder / build.file).read_bytes()
        if build in (FREE_V2_LITE, FREE_V41) and "sm_90" in self.target and not has_wgmma:
            raise SystemExit(f"error: {build.name} has no wgmma, so none would be checked")

    def add_nvrtc(self) -> None:
        found = json.loads(self.ask("doctor", "--json"))["nvrtc"]
        if not Path(found.get("path", "")).is_absolute():
            raise SystemExit("error: --nvrtc needs DSC_NVRTC to name the library")
        (self.folder / "nvrtc").mkdir()
        library = Path(found["path"])
        for file in (library, library.resolve().with_name(f"libnvrtc-builtins.so.{found['version']}")):
            shutil.copy(file, self.folder / "nvrtc")


def find_dsc() -> Path:
    if named := os.environ.get("DSC"):
        return Path(named).resolve()
    subprocess.check_call(["cargo", "build", "--locked", "--release", "--package", "dsc"], cwd=ROOT)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/dsc"


def pack(builds: Sequence[Build], target: str, is_small: bool, with_nvrtc: bool, file: Path) -> None:
    if not DATA.is_dir():
        raise SystemExit("error: a pack can be made only in a checkout of dsc")
    if not file.parent.is_dir():
        raise SystemExit(f"error: cannot write {file}, as there is no folder {file.parent}")
    if (ROOT / "target/nvrtc").is_dir():
        os.environ.setdefault("DSC_NVRTC", str(ROOT / "target/nvrtc"))
    with tempfile.TemporaryDirectory() as scratch:
        packer = Packer(find_dsc(), target, Path(scratch))
        folder = packer.folder
        shutil.copytree(HERE / "gpu_check", folder / "gpu_check", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copytree(DATA / "llama", folder / "tokenizer", ignore=shutil.ignore_patterns("[!t]*"))
        for source, name in ((packer.dsc, "dsc"), (HERE / "gpu-check", ""), (HERE / "local_server.py", "")):
            shutil.copy(source, folder / name)
        if with_nvrtc:
            packer.add_nvrtc()
        described = {}
        for number, build in enumerate(builds, 1):
            print(f"compiling {number} of {len(builds)}: {build.name}", file=sys.stderr)
            described[build.name] = packer.compile(build)
            packer.ensure_covers(build, described[build.name]["kernels"])
        (folder / MANIFEST).write_text(json.dumps({"is_small": is_small, "builds": described}), encoding="utf-8")
        # Variants of a model share most of their bytes, which only a large dictionary and this order let xz see.
        tar = ["tar", "--sort=name", "-caf", str(file.resolve()), "-C", scratch, folder.name]
        subprocess.check_call(tar, env={"XZ_OPT": "-9"} | os.environ)
    print(
        f"wrote {file}, {file.stat().st_size / 1e6:.0f} MB; unpack it beside a GPU, and run gpu-check/gpu-check there"
    )
