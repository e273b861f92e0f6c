//! The examples at the end of each `--help`.

use clap::Command;

/// The examples of each command, by its name. An example is a command line and a remark on it.
const EXAMPLES: &[(&str, &[(&str, &str)])] = &[
    (
        "dsc",
        &[
            ("dsc run --prompt \"What is the capital of France?\"", "download a small model and ask it"),
            ("dsc plan deepseek-v2-lite", "see whether a model fits"),
            ("dsc compile model.toml -o model.dsc", "compile ahead of time"),
        ],
    ),
    (
        "compile",
        &[
            ("dsc compile model.toml -o model.dsc", "needs no weights"),
            ("dsc compile deepseek-v2-lite --target cuda:sm_80,sm_90", "needs NVRTC, but no GPU"),
            ("dsc compile smollm2-135m --weights q4 --bundle", "one file that needs no checkpoint"),
            ("dsc compile old.dsc --max-context 32768 --bundle", "the same bundle, for a longer context"),
            ("dsc compile deepseek-v2-lite --emit fused", "read what fusion has made"),
        ],
    ),
    (
        "run",
        &[
            ("dsc run --prompt \"What is the capital of France?\"", "ask the default model"),
            ("dsc run deepseek-v2-lite --raw --prompt \"Paris is\"", "continue a text"),
            ("dsc run model.dsc --checkpoint DIR --prompt \"Hello\"", "code from a file, weights from a folder"),
            ("dsc run --messages chat.json --temperature 0 --json", "for scripts"),
        ],
    ),
    (
        "chat",
        &[
            ("dsc chat --system \"Answer briefly.\"", "talk to the default model"),
            ("dsc chat deepseek-v2-lite-chat --weights q4", "quantised once, then mapped"),
        ],
    ),
    (
        "batch",
        &[
            ("dsc batch --input requests.jsonl --output results.jsonl", "run it again to go on after Ctrl-C"),
            ("dsc batch qwen3-8b --input in.jsonl --output out.jsonl --max-batch 32", "more requests at once"),
        ],
    ),
    (
        "serve",
        &[
            ("dsc serve", "on port 8000, for this machine only"),
            ("dsc serve qwen3-8b --port 9000 --max-batch 16", "more requests at once"),
            ("dsc serve --host 0.0.0.0 --api-key KEY", "for other machines too"),
        ],
    ),
    (
        "plan",
        &[
            ("dsc plan deepseek-v2-lite", "downloads nothing"),
            ("dsc plan deepseek-v3 --weights q4 --max-context 65536 --json", "what other choices cost"),
            (
                "dsc plan deepseek-v4.1-flash --fit 1x24GB+512GB",
                "find out whether it fits this GPU and this host, and how",
            ),
        ],
    ),
    (
        "bench",
        &[
            ("dsc bench --prompt-tokens 512 --gen-tokens 128", "prefill and decode"),
            ("dsc bench --depth 4096 --batch 8", "a batch, deep into its context"),
            ("dsc bench qwen3-8b --random-weights --profile", "each kernel, with no download"),
            ("dsc bench deepseek-v2-lite --block moe --tokens 1,16", "the kernels of one block, alone"),
        ],
    ),
    (
        "perplexity",
        &[
            ("dsc perplexity --file book.txt", "lower is better"),
            ("dsc perplexity --file book.txt --weights q4 --against-exact", "what quantising costs"),
        ],
    ),
    (
        "explain",
        &[
            ("dsc explain deepseek-v2-lite -o report.html", "needs no weights"),
            ("dsc explain --profile bench.json -o report.html", "with the times of `dsc bench --profile --json`"),
        ],
    ),
    (
        "tune",
        &[
            ("dsc tune", "later commands use what wins"),
            ("dsc tune qwen3-8b --budget 600 --tuning mine.json", "longer, into a file of your own"),
            ("dsc tune block.ir --grid grid.toml", "every point of a grid, into grid.csv"),
        ],
    ),
    (
        "export",
        &[
            (
                "dsc export deepseek-v4.1-flash --target cuda:sm_90 --block hc_norm -o out",
                "needs no weights and no GPU",
            ),
            ("dsc export block.ir --target cuda:sm_80 --tokens 16 -o out", "a block of your own"),
        ],
    ),
    (
        "check",
        &[
            ("dsc check deepseek-v2-lite --random-weights", "every kernel, with no download"),
            ("dsc check --weights q4 --accumulated --layers 0..4", "how the error grows"),
        ],
    ),
    (
        "count",
        &[
            ("dsc count deepseek-v2-lite --target cuda --random-weights", "with DSC_CUDA_DRIVER naming the simulator"),
            ("dsc count deepseek-v3 --target cuda --depth 8192", "the steps that follow a long prompt"),
        ],
    ),
    (
        "pull",
        &[
            ("dsc pull smollm2-135m", "fetch now, to run offline later"),
            ("dsc pull unsloth/DeepSeek-R1-GGUF:Q2_K", "every part of one GGUF model"),
        ],
    ),
    (
        "models",
        &[
            ("dsc models", "names that work as MODEL"),
            ("dsc models --json", "for scripts"),
            ("dsc models smollm2-135m", "that model as a model.toml to start from"),
        ],
    ),
    ("doctor", &[("dsc doctor", "why a GPU is not used"), ("dsc doctor --json", "for scripts")]),
    (
        "cache",
        &[("dsc cache list", "what is kept, and where"), ("dsc cache clear", "all but tuning results and downloads")],
    ),
    ("list", &[("dsc cache list", "what is kept, and where"), ("dsc cache list --json", "for scripts")]),
    (
        "clear",
        &[
            ("dsc cache clear", "all but tuning results and downloads"),
            ("dsc cache clear weights", "only quantised weights"),
            ("dsc cache clear tuning", "what `dsc tune` has measured"),
        ],
    ),
    (
        "completions",
        &[
            ("dsc completions bash > ~/.local/share/bash-completion/completions/dsc", "bash"),
            ("dsc completions zsh > ~/.zfunc/_dsc", "zsh, with ~/.zfunc in fpath"),
            ("dsc completions fish > ~/.config/fish/completions/dsc.fish", "fish"),
        ],
    ),
];

/// Adds the examples to `command` and to all below it.
pub(super) fn attach(command: Command) -> Command {
    let command = command.mut_subcommands(attach);
    let Some((_, examples)) = EXAMPLES.iter().find(|(name, _)| *name == command.get_name()) else { return command };
    let width = examples.iter().map(|(line, _)| line.len()).max().unwrap_or(0);
    let lines: String = examples.iter().map(|(line, remark)| format!("\n  {line:width$}  # {remark}")).collect();
    let heading = *command.get_styles().get_header();
    command.after_help(format!("{heading}Examples:{heading:#}{lines}"))
}
