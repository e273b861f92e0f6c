"""Makes miniature checkpoints that always give the same reply, so that a client can be tested with no trained model.

Each token of the script gets one dimension of the embedding, with a value so large that the layers hardly change it.
The head then maps that dimension to the token's successor. The layers still run, and so does the KV cache.
"""

import json
import re
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent.parent / "tests/data"

BOS, EOS, DSML = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "｜DSML｜"
CONTROL = [
    BOS,
    EOS,
    "<｜System｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    DSML,
    "<｜latest_reminder｜>",
]

# A model takes its other reply once its prompt has this letter, which the repetition penalty then favours.
FLAG = "۞"
SCORE, FLAG_SCORE, REPETITION_PENALTY = 80.0, 60.0, 0.5
EMBEDDING = 2.0**14

# This has the habits of the R1 distills' template: one system message, no tools, and no earlier reasoning.
DISTILL_TEMPLATE = (
    "{{ bos_token }}{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
    "{% for m in messages %}{% if m.role == 'user' %}<｜User｜>{{ m.content }}"
    "{% elif m.role == 'assistant' %}<｜Assistant｜>{{ m.content.split('</think>') | last }}{{ eos_token }}"
    "{% endif %}{% endfor %}{{ '<｜Assistant｜><think>\n' if add_generation_prompt }}"
)


@dataclass(frozen=True)
class Format:
    """A chat format, and the miniature checkpoint that has it."""

    case: str
    # The names of the DSML elements for calls, a call and a parameter. Without them, calls are JSON in tags.
    elements: tuple[str, str, str] | None = None
    template: str | None = None

    def call(self, tool: str, key: str, value: str) -> list[str]:
        """The tokens of a call with one argument."""
        if self.elements is None:
            return ["\n\n<tool_call>\n", json.dumps({"name": tool, "arguments": {key: value}}), "\n</tool_call>"]
        calls, invoke, parameter = self.elements
        tags = [
            f"{calls}>\n<",
            f'{invoke} name="{tool}">\n<',
            f'{parameter} name="{key}" string="true">{value}</',
            f"{parameter}>\n</",
            f"{invoke}>\n</",
            f"{calls}>",
        ]
        return ["\n\n<", *(token for tag in tags for token in (DSML, tag))]


FORMATS = {
    "V4.1": Format("v41-text", (" calls", " invoke", " parameter")),
    "V4": Format("v4", ("tool_calls", "invoke", "parameter")),
    "V3.2": Format("v32", ("function_calls", "invoke", "parameter")),
    "R1 distill": Format("llama", template=DISTILL_TEMPLATE),
}


def write(
    folder: Path, form: Format, thought: str, reply: list[str], flagged: list[str], bpe: Path | None = None
) -> None:
    """Write a model that thinks `thought` and says `reply`, or `FLAG` and `flagged` if its prompt has `FLAG`.

    Each string becomes one token, and only control tokens may be repeated, unless the reply is meant to loop. Prompts
    take a token for each byte, or those of the byte-level `tokenizer.json` at `bpe`.
    """
    chains = [[thought, "</think>", *reply], ["</think>", FLAG, *flagged]]
    tokenizer, ids = make_tokenizer([token for chain in chains for token in chain], bpe)
    size = -(-len(tokenizer["model"]["vocab"]) // 64) * 64
    config = json.loads((DATA / form.case / "config.json").read_text())
    for part in config, config.get("text_config", config):
        part.update(bos_token_id=ids[BOS], eos_token_id=ids[EOS], vocab_size=size, max_position_embeddings=1 << 17)
    # Where a token has several successors, banned sequences leave only the one that suits the token before it.
    triples = [[ids[token] for token in triple] for chain in chains for triple in zip(chain, chain[1:], chain[2:])]
    bans = [[*one[:2], other[2]] for one in triples for other in triples if one[1] == other[1] and one[2] != other[2]]
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in {
        "config.json": config,
        "generation_config.json": {"repetition_penalty": REPETITION_PENALTY, "bad_words_ids": bans},
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"bos_token": BOS, "eos_token": EOS, "chat_template": form.template},
    }.items():
        (folder / name).write_text(json.dumps(content))
    edges = [(ids[token], ids[successor]) for chain in chains for token, successor in pairwise(chain)]
    write_weights(folder, form.case, size, ids[thought], edges, ids[FLAG])


def spell(text: bytes) -> str:
    """How a byte-level vocabulary writes `text`."""
    hidden = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in text)


def make_tokenizer(script: list[str], bpe: Path | None) -> tuple[dict[str, Any], dict[str, int]]:
    """A tokenizer that has the tokens of `script`, and their ids. No merge leads to one but `FLAG`."""
    base = json.loads(bpe.read_text())["model"] if bpe else {"vocab": {}, "merges": []}
    spellings = {token: token if token in CONTROL else spell(token.encode()) for token in [*CONTROL, *script]}
    words = [*CONTROL, *(spell(bytes([byte])) for byte in range(256)), *base["vocab"], *spellings.values()]
    vocab = {word: number for number, word in enumerate(dict.fromkeys(words))}
    merges = [list(spellings[FLAG]), *(pair.split(" ") if isinstance(pair, str) else pair for pair in base["merges"])]
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer = {
        "added_tokens": [{"id": vocab[it], "content": it, "special": it in (BOS, EOS), **plain} for it in CONTROL],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    return tokenizer, {token: vocab[spelling] for token, spelling in spellings.items()}


def write_weights(folder: Path, case: str, size: int, first: int, edges: list[tuple[int, int]], flag: int) -> None:
    """Copy the weights of `case` for a vocabulary of `size`, so that each of `edges` leads from a token to the next."""
    # Dimension 0 stands for all tokens that are not in the script, which lead to the first.
    dimensions = {token: number for number, token in enumerate(dict.fromkeys(token for token, _ in edges), 1)}
    header: dict[str, Any] = {}
    body = bytearray()
    for name, dtype, shape, data in read_weights(DATA / case):
        width = shape[-1] if shape else 0
        if name in ("embed.weight", "model.embed_tokens.weight"):
            cells = {(token, dimensions.get(token, 0)): EMBEDDING for token in range(size)}
            dtype, shape, data = "BF16", [size, width], matrix(size, width, cells)
        elif name in ("head.weight", "lm_head.weight"):
            scores = {(after, dimensions[before]): FLAG_SCORE if after == flag else SCORE for before, after in edges}
            cells = {place: score / width**0.5 for place, score in {(first, 0): SCORE, **scores}.items()}
            dtype, shape, data = "BF16", [size, width], matrix(size, width, cells)
        elif name in ("norm.weight", "model.norm.weight"):
            dtype, data = "BF16", matrix(1, width, {(0, column): 1.0 for column in range(width)})
        elif re.search(r"tid2eid$|\.(embed|embed_tokens|head)\.weight$", name):
            shape, data = [size, *shape[1:]], (data * (size // shape[0] + 1))[: len(data) // shape[0] * size]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    text = text.ljust(-(-len(text) // 8) * 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)


def read_weights(folder: Path) -> list[tuple[str, str, list[int], bytes]]:
    """Each tensor's name, type, shape and bytes. Those of wider types come first, which keeps all of them aligned."""
    tensors = []
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            body = file.read()
        header.pop("__metadata__", None)
        tensors += [(name, it["dtype"], it["shape"], body[slice(*it["data_offsets"])]) for name, it in header.items()]
    return sorted(tensors, key=lambda tensor: -int(re.findall(r"\d+", tensor[1])[0]))


def matrix(rows: int, columns: int, cells: dict[tuple[int, int], float]) -> bytes:
    """A matrix in BF16 that is zero but for `cells`."""
    data = bytearray(2 * rows * columns)
    for (row, column), value in cells.items():
        struct.pack_into("2s", data, 2 * (row * columns + column), struct.pack("<f", value)[2:])
    return bytes(data)
