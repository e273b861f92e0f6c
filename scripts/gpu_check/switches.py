"""The names that `DSC_CUDA_WITHOUT` takes. The A/B run turns each of these optimisations off in turn."""

SWITCHES = (
    "split-kv",
    "split-k",
    "split-depth",
    "dot-pipeline",
    "prefetch",
    "dependent-launch",
    "wide-loops",
    "warp-loops",
    "wgmma",
    "ping-pong",
    "ragged-rows",
    "late-wait",
    "split-columns",
    "latents",
    "two-blocks",
    "shared-memory",
    "one-term",
    "split-rows",
    "register-epilogue",
)
