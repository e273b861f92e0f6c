"""Soak `dsc serve` on loopback with mixed requests, cancellations, bad bodies and idle sockets.

It fails on a status of 500 or more, on a reply that differs from the one that the idle server gave, and on memory
that grows.

Usage: soak.py [REQUESTS]
"""

import json
import os
import random
import resource
import select
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from local_server import serving

MODEL = Path(__file__).parent.parent / "tests/data/llama"
FLAGS = ["--threads", "1", "--max-context", "1024", "--max-batch", "16", "--cache-tokens", "8192"]
MAX_BODY_BYTES = 100_000
REQUESTS = 100_000
ROUNDS = 20
# Memory is measured from the end of these rounds, by when the allocators and the workers have warmed up.
WARM_ROUNDS = 4
CLIENTS = 24
IDLE_SOCKETS = 2000
CASES = 400
# This is the allocators' own slack. A leak of 110 bytes for each request would exceed it.
MAX_GROWTH_MIB = 8
# Most shells start a program with this limit on open files, which the server has to raise by itself.
USUAL_DESCRIPTORS = 1024
TIMEOUT_SECONDS = 60

PATHS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
TEXT_KEYS = {"content", "delta", "reasoning_content", "text", "thinking", "finish_reason", "stop_reason"}
KINDS = {"answered": 80, "cancelled": 8, "malformed": 7, "cut short": 2, "too large": 1, "foreign": 2}


class WrongResponse(Exception):
    """The server did not answer as it should have."""


@dataclass(frozen=True)
class Case:
    """A request that gives the same reply every time."""

    path: str
    fields: dict[str, object]

    def body(self, **more: object) -> bytes:
        return json.dumps(self.fields | more).encode()


def make_case(number: int) -> Case:
    """Prompts share prefixes of a few pages, so that the prefix cache is both hit and evicted."""
    draw = random.Random(number)
    path = PATHS[number % len(PATHS)]
    text = f"Topic {draw.randrange(12)}. " * draw.choice([0, 1, 1, 2, 9, 17]) + str(number)
    tokens = draw.randint(1, 6)
    fields: dict[str, object] = {"stream": draw.random() < 0.4, "temperature": draw.choice([0, 1]), "seed": number}
    fields |= {"ignore_eos": True, "max_tokens": tokens, "max_output_tokens": tokens, "cache_salt": draw.choice("ab")}
    fields |= {"messages": [{"role": "user", "content": text}], "input" if "responses" in path else "prompt": text}
    if number % 100 == 0:
        fields["response_format"] = {"type": "json_object"}
    return Case(path, fields)


def texts(value: object, key: str = "") -> Iterator[str]:
    """Give what a response says, without its ids, times and counts."""
    if isinstance(value, dict):
        if value.get("error"):
            raise WrongResponse(f"an error within a reply: {value}")
        for inner_key, inner in value.items():
            yield from texts(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            yield from texts(inner, key)
    elif isinstance(value, str) and key in TEXT_KEYS:
        yield value


def post(connection: HTTPConnection, path: str, body: bytes, status: int, **headers: str) -> bytes:
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    content = response.read()
    if response.status != status:
        raise WrongResponse(f"{path} gave {response.status}, not {status}, for {body[:300]!r}: {content!r}")
    return content


def ask(connection: HTTPConnection, case: Case) -> str:
    content = post(connection, case.path, case.body(), 200)
    if not case.fields["stream"]:
        return "".join(texts(json.loads(content)))
    events = [line.removeprefix(b"data: ") for line in content.splitlines() if line.startswith(b"data: {")]
    return "".join(texts([json.loads(event) for event in events]))


def act(connection: HTTPConnection, kind: str, case: Case, expected: str, draw: random.Random) -> None:
    """Send one request. A connection that has been closed opens again by itself."""
    if kind == "answered":
        if (reply := ask(connection, case)) != expected:
            raise WrongResponse(f"{case} gave {reply!r}, not {expected!r}")
    elif kind == "cancelled":
        connection.request("POST", case.path, case.body(stream=True, max_tokens=500, max_output_tokens=500))
        with closing(connection), connection.getresponse() as response:
            if response.status != 200:
                raise WrongResponse(f"{case} gave {response.status} as a stream")
            response.read(draw.randrange(400))
    elif kind == "malformed":
        bad = [case.body()[: draw.randrange(60)], case.body(temperature="hot"), b"\xff" * 9, b"[" * 999]
        post(connection, case.path, draw.choice(bad), 400)
    elif kind == "cut short":
        with closing(connection):
            connection.request("POST", case.path, case.body(), {"Content-Length": str(MAX_BODY_BYTES)})
    elif kind == "too large":
        post(connection, case.path, b" " * (MAX_BODY_BYTES + 1), 413)
    else:
        post(connection, case.path, b"", 403, Origin="https://pages.example")


def run_client(port: int, replies: list[tuple[Case, str]], seed: int, count: int) -> Counter[str]:
    draw = random.Random(seed)
    kinds = draw.choices(list(KINDS), list(KINDS.values()), k=count)
    with closing(connect(port)) as connection:
        for kind in kinds:
            act(connection, kind, *draw.choice(replies), draw)
    return Counter(kinds)


def connect(port: int) -> HTTPConnection:
    return HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)


def top_up(idle: dict[int, socket.socket], port: int) -> int:
    """Replace the idle sockets that the server has closed, and count them. Every tenth begins a request's head."""
    poller = select.poll()
    for descriptor in idle:
        poller.register(descriptor, select.POLLIN)
    closed = poller.poll(0)
    for descriptor, _ in closed:
        idle.pop(descriptor).close()
    for number in range(len(idle), IDLE_SOCKETS):
        opened = socket.create_connection(("127.0.0.1", port), TIMEOUT_SECONDS)
        idle[opened.fileno()] = opened
        if number % 10 == 0:
            opened.sendall(b"POST /v1/comp")
    return len(closed)


def settled_metrics(port: int) -> dict[str, float]:
    """Wait until every request has ended and every page is free."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with closing(connect(port)) as connection:
        while time.monotonic() < deadline:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
            pairs = (line.removeprefix("dsc_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
            metrics = {name: float(value) for name, value in pairs}
            is_idle = metrics["requests_running"] == metrics["requests_waiting"] == 0
            if is_idle and metrics["cache_pages_free"] == metrics["cache_pages"]:
                return metrics
            time.sleep(0.01)
    raise WrongResponse("requests or pages are still held after their clients have gone")


def private_mib() -> float:
    """Sum the resident memory of the server and its workers, without the files that they map."""
    processes = []
    for path in Path("/proc").glob("[0-9]*/status"):
        # A process may end between the listing and the reading.
        with suppress(OSError):
            processes.append({key: rest for key, *rest in map(str.split, path.read_text().splitlines())})
    servers = {status["Pid:"][0] for status in processes if status["PPid:"] == [str(os.getpid())]}
    own = [status for status in processes if status["Pid:"][0] in servers or status["PPid:"][0] in servers]
    return sum(int(status.get("RssAnon:", ["0"])[0]) for status in own) / 1024


def soak(port: int, requests: int) -> None:
    with closing(connect(port)) as connection:
        replies = [(case, ask(connection, case)) for case in map(make_case, range(CASES))]
    if len({reply for _, reply in replies}) < CASES / 4:
        raise WrongResponse("the replies are too alike to show a mix-up")

    idle: dict[int, socket.socket] = {}
    kinds: Counter[str] = Counter()
    memory, timed_out, start = [], 0, time.monotonic()
    turns = ROUNDS * CLIENTS
    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, turns, CLIENTS):
            timed_out += top_up(idle, port)
            seeds = range(first, first + CLIENTS)
            clients = [pool.submit(run_client, port, replies, seed, (requests + seed) // turns) for seed in seeds]
            kinds = sum((client.result() for client in clients), kinds)
            # Memory is always measured with the same number of sockets open.
            timed_out += top_up(idle, port)
            metrics = settled_metrics(port)
            memory.append(private_mib())
            print(f"{kinds.total():7} requests, {memory[-1]:.1f} MiB", file=sys.stderr)
    seconds = time.monotonic() - start
    for opened in idle.values():
        opened.close()

    failures = sum(count for name, count in metrics.items() if 'status="5' in name or 'outcome="failed"' in name)
    warm, most = memory[WARM_ROUNDS - 1], max(memory[WARM_ROUNDS:])
    print(f"{kinds.total()} requests in {seconds:.0f} s, {kinds.total() / seconds:.0f} a second")
    print(", ".join(f"{kinds[kind]} {kind}" for kind in KINDS))
    print(f"{IDLE_SOCKETS} idle sockets, of which the server closed {timed_out} and the script replaced them")
    print(f"{metrics['generated_tokens_total']:.0f} tokens generated, {metrics['cached_tokens_total']:.0f} cached")
    print(f"{failures:.0f} failures or statuses of 5xx, and no wrong reply")
    print(f"private memory: {warm:.1f} MiB once warm, {most:.1f} MiB at most, {memory[-1]:.1f} MiB at the end")
    if failures or not 0 < most <= warm + MAX_GROWTH_MIB:
        sys.exit(f"error: the server may have no failure, and may grow by at most {MAX_GROWTH_MIB} MiB")


def main() -> None:
    if len(sys.argv) > 2 or not all(argument.isdecimal() for argument in sys.argv[1:]):
        sys.exit(__doc__)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2 * IDLE_SOCKETS:
        sys.exit(f"error: this needs {2 * IDLE_SOCKETS} open files, and `ulimit -Hn` allows {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (USUAL_DESCRIPTORS, hard))
    with serving(str(MODEL), *FLAGS, "--max-body", str(MAX_BODY_BYTES)) as url:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        port = urlsplit(url).port
        assert port is not None
        soak(port, int(sys.argv[1]) if sys.argv[1:] else REQUESTS)


if __name__ == "__main__":
    main()
