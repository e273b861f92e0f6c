"""Time the decoding of fixed prompts with and without drafting, on two servers that take turns.

Usage: bench_draft.py MODEL [flags for both servers] [-- flags for the one that drafts]
PAIRS sets how often each task is run, and TASKS names some of them.
"""

import json
import os
import statistics
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from local_server import opener, serving

PAIRS = int(os.environ.get("PAIRS", "3"))
BATCH = 8
PROMPTS = tomllib.loads(Path(__file__).with_name("draft_prompts.toml").read_text())


class Prompt(TypedDict):
    prompt: str
    max_tokens: int


@dataclass
class Reply:
    text: str
    tokens: int
    first: float
    last: float


def ask(url: str, prompt: str, max_tokens: int) -> Reply:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with opener.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        events = [(time.perf_counter(), json.loads(line[6:])) for line in response if line.startswith(b"data: {")]
    pieces = [(at, choice["delta"].get("content")) for at, event in events for choice in event["choices"]]
    pieces = [(at, text) for at, text in pieces if text]
    end, last = events[-1]
    return Reply("".join(text for _, text in pieces), last["usage"]["completion_tokens"], pieces[0][0], end)


def decode(url: str, prompts: list[Prompt]) -> tuple[float, list[str]]:
    """Ask all `prompts` at once. Give their tokens a second from the first token on, and their texts."""
    with ThreadPoolExecutor(len(prompts)) as clients:
        replies = list(clients.map(lambda prompt: ask(url, **prompt), prompts))
    seconds = max(reply.last for reply in replies) - min(reply.first for reply in replies)
    return (sum(reply.tokens for reply in replies) - 1) / seconds, [reply.text for reply in replies]


def guesses(url: str) -> list[int]:
    """How many guesses the server has accepted so far, and how many it has verified."""
    lines = opener.open(f"{url}/metrics").read().decode().splitlines()
    figures = dict(line.rsplit(" ", 1) for line in lines if line.startswith("dsc_draft"))
    return [int(figures[f"dsc_draft_tokens_{kind}_total"]) for kind in ("accepted", "proposed")]


def compare(plain: str, drafting: str, name: str, prompts: list[Prompt]) -> None:
    before = guesses(drafting)
    speeds: dict[str, list[float]] = {plain: [], drafting: []}
    for pair in range(PAIRS):
        texts = {}
        for url in (plain, drafting) if pair % 2 == 0 else (drafting, plain):
            speed, texts[url] = decode(url, prompts)
            speeds[url].append(speed)
        if texts[plain] != texts[drafting]:
            sys.exit(f"error: drafting has changed a reply to `{name}`")
    ratios = [one / other for one, other in zip(speeds[drafting], speeds[plain])]
    accepted, proposed = (now - then for now, then in zip(guesses(drafting), before))
    medians = [statistics.median(figures) for figures in (speeds[plain], speeds[drafting], ratios)]
    figures = "".join(f"{figure:10.2f}" for figure in (*medians, min(ratios), max(ratios)))
    print(f"{name:12}{figures}  {accepted} of {proposed}", flush=True)


def main(arguments: list[str]) -> None:
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    shared, own = arguments[:cut], arguments[cut + 1 :]
    tasks = {name: [prompt] for name, prompt in PROMPTS.items()}
    shortest = min(prompt["max_tokens"] for prompt in PROMPTS.values())
    tasks["batch"] = [Prompt(prompt=it["prompt"], max_tokens=shortest) for it in PROMPTS.values()]
    tasks["batch"] *= BATCH // len(PROMPTS)
    with serving(*shared, "--draft", "none") as plain, serving(*shared, *own) as drafting:
        # The prefix cache then has every prompt, so that a batch is timed with little prefill.
        for url in (plain, drafting):
            for prompt in PROMPTS.values():
                ask(url, prompt["prompt"], 4)
        print(f"{'tokens/s':12}{'none':>10}{'drafting':>10}{'ratio':>10}{'least':>10}{'most':>10}  guesses accepted")
        for name in os.environ.get("TASKS", " ".join(tasks)).split():
            compare(plain, drafting, name, tasks[name])


if __name__ == "__main__":
    main(sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct"])
