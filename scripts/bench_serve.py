"""Time `dsc serve` against `dsc bench`, with one client, with eight, and on a repeated prefix.

Usage: bench_serve.py [MODEL and its flags]
"""

import json
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from local_server import DSC, opener, serving

# A machine's speed drifts by more than the server's overhead, so measuring that overhead takes many short pairs of runs.
PAIRS = 21
ROUNDS = 3
CLIENTS = 8
GEN_TOKENS = 64
PREFIX_TOKENS = 2000
QUESTION_TOKENS = 16


def random_ids(count: int) -> list[int]:
    return [random.randrange(20, 300) for _ in range(count)]


def stream(url: str, prompt: list[int], tokens: int) -> tuple[float, float]:
    """The seconds until the first token and until the last. The bias makes each token an event of its own."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True, "logit_bias": {"60": 100}}
    start = time.perf_counter()
    with opener.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        times = [time.perf_counter() - start for line in response if line.startswith(b"data: {")]
    assert len(times) == tokens + 1
    return times[0], times[-1]


def against_bench(url: str, model: list[str]) -> dict[str, float]:
    command = [str(DSC), "bench", *model, "--prompt-tokens", "0", "--gen-tokens", str(GEN_TOKENS), "--repeat", "1"]
    bench = json.loads(subprocess.check_output([*command, "--json"], stderr=subprocess.DEVNULL))["decode_tokens_per_s"]
    one = one_client(url)
    return {"dsc bench, tokens/s": bench, "one client, tokens/s": one, "  as a share of dsc bench": one / bench}


def one_client(url: str) -> float:
    first, last = stream(url, random_ids(1), GEN_TOKENS)
    return (GEN_TOKENS - 1) / (last - first)


def under_load(url: str) -> dict[str, float]:
    one, start = one_client(url), time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(one_client, [url] * CLIENTS))
    together = CLIENTS * GEN_TOKENS / (time.perf_counter() - start)

    prefix = random_ids(PREFIX_TOKENS)
    cold, warm = (stream(url, prefix + random_ids(QUESTION_TOKENS), 1)[0] for _ in range(2))
    return {
        f"{CLIENTS} clients, tokens/s": together,
        "  as a multiple of one": together / one,
        "first token, new prefix, s": cold,
        "first token, repeated prefix, s": warm,
        "  times sooner": cold / warm,
    }


def main(model: list[str]) -> None:
    with serving(*model) as url:
        one_client(url)
        tables = [[against_bench(url, model) for _ in range(PAIRS)], [under_load(url) for _ in range(ROUNDS)]]
    print(f"{'':32} {'median':>8} {'least':>8} {'most':>8}")
    for rounds in tables:
        for name in rounds[0]:
            figures = [figure[name] for figure in rounds]
            print(f"{name:32} {statistics.median(figures):8.3f} {min(figures):8.3f} {max(figures):8.3f}")


if __name__ == "__main__":
    # Replies to random prompts repeat themselves, so a lookup would flatter the server.
    main([*(sys.argv[1:] or ["smollm2-135m"]), "--draft", "none"])
