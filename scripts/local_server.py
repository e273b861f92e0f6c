"""Runs `dsc serve` on loopback for as long as a script needs it."""

import os
import subprocess
import sys
import urllib.request
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

DSC = Path(os.environ.get("DSC") or Path(__file__).parent.parent / "target/release/dsc")
LISTENING = "listening on "

# Requests to the server go through this, which ignores any proxy that the environment names.
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(*arguments: str, log: list[str] | None = None) -> Iterator[str]:
    """Give the server's URL. It has to stop cleanly afterwards, and then `log` has all the lines of its log."""
    environment = {name: value for name, value in os.environ.items() if name != "DSC_API_KEY"}
    command = [str(DSC), "serve", "--port", "0", *arguments]
    lines: deque[str] | list[str] = deque(maxlen=0) if log is None else log
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        assert server.stderr is not None
        reader = Thread(target=lines.extend, args=[server.stderr])
        try:
            for line in server.stderr:
                if line.startswith(LISTENING):
                    reader.start()
                    yield line.removeprefix(LISTENING).strip()
                    break
                sys.stderr.write(line)
        finally:
            server.terminate()
            if reader.is_alive():
                reader.join()
    if server.returncode != 0:
        raise subprocess.CalledProcessError(server.returncode, command)
