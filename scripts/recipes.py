"""Reads the manual's recipes for clients, so that the commands which are tested are the very ones that users copy."""

import re
from pathlib import Path

MANUAL = Path(__file__).parent.parent / "docs/clients.md"
MANUAL_URL = "http://127.0.0.1:8000"
KEY = "secret"


def recipe(heading: str, url: str, *arguments: str) -> list[str]:
    """The first command under `heading`, for the server at `url` and with further `arguments`."""
    section = MANUAL.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    command: str = re.findall(r"```sh\n(.*?)\n```", section, re.DOTALL)[0]
    return ["sh", "-c", command.replace(MANUAL_URL, url) + ' "$@"', "sh", *arguments]
