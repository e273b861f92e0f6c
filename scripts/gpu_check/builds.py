"""The artifacts that a pack holds, and the sizes at which they run."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Build:
    """One artifact. Its model is a conformance case, a built-in name, or a `.toml` file in `tests/data`."""

    name: str
    model: str
    flags: str
    is_case: bool = False
    # The keys of `[architecture]` that get other values.
    keys: tuple[tuple[str, int], ...] = ()
    # The value of `DSC_CUDA_WITHOUT`.
    without: str = ""

    def varied(self, suffix: str, flags: str = "", without: str = "") -> "Build":
        return replace(self, name=f"{self.name} {suffix}", flags=f"{self.flags} {flags}", without=without)

    def cut(self, layers: int) -> "Build":
        return replace(self, name=f"{self.name} {layers} layers", keys=(*self.keys, ("num_hidden_layers", layers)))

    @property
    def file(self) -> str:
        return f"builds/{self.name.replace(' ', '-')}.dsc"


@dataclass(frozen=True)
class Sizes:
    """The depth, the batch and the token counts of a timed step."""

    depth: int
    batch: int
    prompt_tokens: int
    gen_tokens: int


REAL = Sizes(depth=8192, batch=8, prompt_tokens=2048, gen_tokens=128)
SMALL = Sizes(depth=3, batch=2, prompt_tokens=2, gen_tokens=2)


def case(name: str, numerics: str = "--exact", chunk: int = 128) -> Build:
    return Build(name, name, f"{numerics} --all-logits --max-context 320 --prefill-chunk {chunk}", is_case=True)


LIMITS = f"--max-context {REAL.depth + REAL.prompt_tokens} --max-batch {REAL.batch}"
SMOLLM2 = Build("smollm2", "smollm2-135m", f"--max-context 8192 --max-batch {REAL.batch}")
V2_LITE = Build("deepseek-v2-lite", "deepseek-v2-lite", LIMITS)
V2_LITE_Q4 = V2_LITE.varied("q4", "--weights q4")
# With an eighth of their experts, these two fit a card of 16 GB.
V3 = Build("deepseek-v3", "deepseek-v3", LIMITS, keys=(("first_k_dense_replace", 1), ("n_routed_experts", 32)))
V41 = Build("deepseek-v4.1", "v41-every-mode.toml", LIMITS, keys=(("n_routed_experts", 48),))

# The first layer is dense, and the last computes only the rows whose logits are wanted. So it takes three layers to
# have the kernels that multiply many rows by experts.
EVERY_KERNEL = 3

# In a small pack, these two stand in for all the models above.
MINIATURE = Build("miniature", "llama", "--max-context 320 --max-batch 2 --prefill-chunk 2", is_case=True)
MINIATURE_MIXED = Build("mixed", "v2-lite", "--max-context 320 --prefill-chunk 1 --experts host", is_case=True)
