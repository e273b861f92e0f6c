"""Print the tokens per second that `dsc serve` gives one client, and several at once.

Usage: python3 -m gpu_check.clients CLIENTS TOKENS MODEL [its flags]
"""

import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from local_server import opener, serving

ROUNDS = 3


def ask(url: str, tokens: int, client: int) -> int:
    body = {"prompt": [20 + client], "max_tokens": tokens, "temperature": 1, "ignore_eos": True}
    with opener.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        return int(json.load(response)["usage"]["completion_tokens"])


def speed(url: str, clients: int, tokens: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(partial(ask, url, tokens), range(clients))) / (time.perf_counter() - start)


def main(clients: int, tokens: int, model: list[str]) -> None:
    with serving(*model) as url:
        speeds = [statistics.median(speed(url, count, tokens) for _ in range(ROUNDS)) for count in (1, clients)]
    print(json.dumps(speeds))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
