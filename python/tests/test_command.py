"""The package's `dsc` command behaves as the binary does, and finds what pip has installed beside it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import unittest
from pathlib import Path

import dsc
from support import BINARY, BUILT, LLAMA, MODULE, PATIENCE, SMALL_FLAGS, case, endless_model, folder, run

ENDLESS = ["--prompt", "Hello", "--ignore-eos", "--temperature", "1", "--target", "cpu", "--threads", "1"]
SIMULATOR = BUILT / "libdsc_cudasim.so"


class Command(unittest.TestCase):
    def start(self, command, *arguments, interrupt=signal.SIG_DFL):
        """Starts a command, and waits for its first output."""
        earlier = signal.signal(signal.SIGINT, interrupt)
        try:
            child = subprocess.Popen([*command, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        finally:
            signal.signal(signal.SIGINT, earlier)
        self.addCleanup(child.__exit__, None, None, None)
        self.addCleanup(child.kill)
        self.assertTrue(child.stdout.read(1))
        return child

    def test_output_and_status_are_those_of_the_binary(self):
        for status, *arguments in [
            (0, "--version"),
            (0, "run", "--help"),
            (0, "run", LLAMA, "--prompt", "Hello", "--max-tokens", 8, "--draft", "none", "--json", *SMALL_FLAGS),
            (0, "plan", LLAMA, "--fit", "cpu+64GB"),
            (1, "run", os.fsdecode(b"./missing-\xff"), "--prompt", "Hello"),
            (2, "run", "--no-such-flag"),
            (2,),
        ]:
            with self.subTest(arguments):
                ours, binary = run(MODULE, *arguments), run(BINARY, *arguments)
                self.assertEqual((ours.returncode, ours.stdout), (status, binary.stdout), ours.stderr)
                # A reply is followed by its speed, which varies.
                self.assertEqual(ours.stderr.split(" at ")[0], binary.stderr.split(" at ")[0])
        self.assertEqual(run(BINARY, "--version").stdout, f"dsc {dsc.__version__}\n")

    def test_ctrl_c_ends_it_in_silence(self):
        child = self.start(MODULE, "run", endless_model(), *ENDLESS)
        child.send_signal(signal.SIGINT)
        errors = child.communicate(timeout=PATIENCE)[1]
        self.assertEqual(child.returncode, -signal.SIGINT)
        self.assertNotIn(b"KeyboardInterrupt", errors)

    def test_an_ignored_ctrl_c_stays_so_and_a_closed_pipe_is_no_failure(self):
        child = self.start(MODULE, "run", endless_model(), *ENDLESS, interrupt=signal.SIG_IGN)
        child.send_signal(signal.SIGINT)
        child.stdout.close()
        self.assertEqual(child.wait(PATIENCE), 0)

    def test_closed_standard_streams_do_not_become_files(self):
        logits, flags = folder() / "logits.safetensors", ["run", LLAMA, "--prompt", "Hi", "--max-tokens", 4]
        written = []
        for command in BINARY, MODULE:
            closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *command]
            self.assertEqual(run(closing, *flags, "--logits-out", logits, *SMALL_FLAGS).returncode, 0)
            written.append(logits.read_bytes())
            logits.unlink()
        self.assertEqual(*written)

    def test_the_compile_cache_tells_builds_of_the_module_apart(self):
        packages, cache = folder(), folder()
        package = shutil.copytree(Path(dsc.__file__).parent, packages / "dsc")
        environment = os.environ | {"PYTHONPATH": str(packages), "DSC_CACHE_DIR": str(cache)}

        def entries():
            run(MODULE, "run", LLAMA, "--prompt-ids", 5, "--max-tokens", 1, *SMALL_FLAGS, env=environment, check=True)
            return len(list(cache.glob("artifacts/*.dsc")))

        self.assertEqual([entries(), entries()], [1, 1])
        os.utime(package / Path(dsc._native.__file__).name)
        self.assertEqual(entries(), 2)


class Cuda(unittest.TestCase):
    """NVRTC is the copy that `DSC_NVRTC` names for the other tests. The simulator stands for the driver and NCCL."""

    def setUp(self):
        self.packages = folder()
        for name, target in {"cu13/lib": os.environ["DSC_NVRTC"], "nccl/lib/libnccl.so.2": SIMULATOR}.items():
            (self.packages / "nvidia" / name).parent.mkdir(parents=True)
            (self.packages / "nvidia" / name).symlink_to(Path(target).resolve())
        self.environment = {
            "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(self.packages)]),
            "DSC_CACHE_DIR": os.environ["DSC_CACHE_DIR"],
            "DSC_CUDA_DRIVER": str(SIMULATOR),
        }

    def test_libraries_are_found_where_python_imports_from(self):
        report = json.loads(run(MODULE, "doctor", "--json", env=self.environment).stdout)
        self.assertIn(str(self.packages), report["nvrtc"]["path"])
        self.assertIn("version", report["nccl"])

    def test_an_engine_runs_on_a_gpu(self):
        code = f"""
import dsc
with dsc.Engine({str(LLAMA)!r}, target="cuda", exact=True, max_context=256, max_batch=1, draft="none") as engine:
    print(engine.generate({case(LLAMA)["prompt_ids"]}, max_tokens=4).token_ids)
"""
        done = run([sys.executable, "-c", code], env=self.environment)
        self.assertEqual(done.stdout, f"{case(LLAMA)['greedy_ids'][:4]}\n", done.stderr)
