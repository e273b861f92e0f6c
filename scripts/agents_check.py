"""Have the real Codex and Claude Code each take ten turns with tool calls against `dsc serve`, in four chat formats.

Usage: agents_check.py TOKENIZER_JSON [AGENT [FORMAT...]]

`codex` and `claude` must be on PATH. TOKENIZER_JSON is any byte-level BPE tokenizer, such as SmolLM2's, which keeps their
prompts short. The agents run with an empty home folder, in a network namespace that has only loopback.
"""

import json
import os
import re
import socket
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import scripted
from local_server import serving
from recipes import KEY, recipe

TURNS = 10
LEAST_CACHED = 0.9
TASK = "Count to ten."
ANSWER = "The count is done."
TIMEOUT_SECONDS = 1200

# The command's last run prints `scripted.FLAG`, at which the model stops calling tools. The command is part of the
# prompt too, so it has that letter only as escapes.
FLAG_ESCAPES = "".join(f"\\{byte:o}" for byte in scripted.FLAG.encode())
COMMAND = f"echo >> turns; wc -l < turns; if [ $(wc -l < turns) = {TURNS} ]; then printf '{FLAG_ESCAPES}'; fi"


@dataclass(frozen=True)
class Agent:
    # The heading of its recipe in the manual.
    heading: str
    # The arguments with which it does the task without asking for approval.
    arguments: tuple[str, ...]
    # The tool that runs `COMMAND`, the key of its argument, and that argument.
    call: tuple[str, str, str]


CODEX_TASK = ("exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK)
CODEX_SCRIPT = f"text((await tools.exec_command({json.dumps({'cmd': COMMAND})})).output)"
AGENTS = {
    "codex": Agent("Codex", CODEX_TASK, ("exec", "input", CODEX_SCRIPT)),
    "codex-named": Agent("Codex", ("--model", "deepseek", *CODEX_TASK), ("exec_command", "cmd", COMMAND)),
    "claude": Agent("Claude Code", ("--print", TASK, "--allowedTools", "Bash"), ("Bash", "command", COMMAND)),
}


def check(agent: Agent, form: scripted.Format, bpe: Path, folder: Path) -> tuple[bool, str]:
    """Run the agent. Give whether it has done its task, and either its figures or what went wrong."""
    model, home, work = (folder / name for name in ("model", "home", "work"))
    scripted.write(model, form, "One more.", [*form.call(*agent.call), scripted.EOS], [ANSWER, scripted.EOS], bpe)
    home.mkdir()
    work.mkdir()
    lines: list[str] = []
    with serving(str(model), "--api-key", KEY, "--max-context", "65536", "--threads", "1", log=lines) as url:
        done = subprocess.run(
            recipe(agent.heading, url, *agent.arguments),
            cwd=work,
            env={"PATH": os.environ["PATH"], "HOME": str(home)},
            input="",
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    log = "".join(lines)
    turns = len((work / "turns").read_text()) if (work / "turns").exists() else 0
    if done.returncode != 0 or ANSWER not in done.stdout or turns != TURNS or "status=400" in log:
        return False, f"{turns} turns\n{done.stdout}{done.stderr}{log}"
    counts = [tuple(map(int, pair)) for pair in re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+)", log)]
    least = min(cached / earlier for (earlier, _), (_, cached) in pairwise(counts))
    figures = f"{turns} turns, prompts of {counts[0][0]} to {counts[-1][0]} tokens, at least {least:.1%} of each cached"
    return (True, figures) if least >= LEAST_CACHED else (False, f"{figures}\n{log}")


def main(bpe: Path, agents: list[str], formats: list[str]) -> int:
    failures = 0
    for agent in agents:
        for form in formats:
            # Codex does not set its sandbox up for a home folder within /tmp.
            with TemporaryDirectory(dir="/var/tmp") as folder:
                has_passed, remark = check(AGENTS[agent], scripted.FORMATS[form], bpe, Path(folder))
            print(f"{'ok' if has_passed else 'FAILED'}: {agent}, {form}: {remark}", flush=True)
            failures += not has_passed
    return min(failures, 1)


if __name__ == "__main__":
    agents, formats = sys.argv[2:3] or list(AGENTS), sys.argv[3:] or list(scripted.FORMATS)
    if len(sys.argv) < 2 or agents[0] not in AGENTS or not scripted.FORMATS.keys() >= set(formats):
        sys.exit(f"{__doc__}\nAGENT is one of {list(AGENTS)}, and FORMAT one of {list(scripted.FORMATS)}.")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvp("unshare", [*isolated, sys.executable, *sys.argv])
    sys.exit(main(Path(sys.argv[1]), agents, formats))
