//! The command line: one module for each command, over the library, the driver and the tools.
//!
//! Results go to standard output, and all else to standard error. The exit status is 0 on success, 1 for a failure
//! with a message, and 2 for wrong usage.

mod advice;
mod batch;
mod bench;
mod bench_image;
mod bench_kernel;
mod cache;
mod chat;
mod check;
mod compile;
mod completions;
mod count;
mod doctor;
mod drafts;
mod examples;
mod explain;
mod export;
mod fit;
mod flags;
mod interrupt;
pub(crate) mod keywords;
mod models;
mod output;
mod perplexity;
mod plan;
mod prompt;
mod pull;
mod ranks;
mod replace;
mod run;
mod score;
mod serve;
mod tensors;
mod tune;
mod tune_grid;

use std::ffi::OsString;
use std::io;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use miette::Diagnostic;

use self::output::{complain, status};

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;
const MISUSE: u8 = 2;

/// A compiler and runtime for DeepSeek models
#[derive(Parser)]
#[command(version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compile a model to a .dsc file
    Compile(compile::Args),
    /// Stream a reply to a prompt
    Run(Box<run::Args>),
    /// Talk to a model in the terminal
    Chat(Box<chat::Args>),
    /// Serve a model over HTTP, in the APIs of OpenAI and Anthropic
    Serve(Box<serve::Args>),
    /// Answer a file of requests, in the form of OpenAI's Batch API
    Batch(Box<batch::Args>),
    /// Show a model's memory and kernels, without its weights
    Plan(plan::Args),
    /// Measure speed, and its share of this machine's limits
    Bench(bench::Args),
    /// Measure how well a model predicts a text, and what its numerics cost
    Perplexity(perplexity::Args),
    /// Time other schedules of a model's kernels, and keep those that win
    Tune(tune::Args),
    /// Run every kernel beside the interpreter, and name the first that differs
    Check(check::Args),
    /// Write a page that shows what the compiler made of a model
    Explain(explain::Args),
    /// Write a block or a kernel out as files that need no dsc
    Export(export::Args),
    /// On the CUDA simulator: count the bytes, bank conflicts and multiply-adds of each kernel
    Count(count::Args),
    /// Download a model, and print where it is
    Pull(pull::Args),
    /// List the built-in models, or print one as a model.toml
    Models(models::Args),
    /// Show what this machine offers and lacks
    Doctor(doctor::Args),
    /// List or clear what dsc keeps, such as compiled models, quantised weights and tuning results
    Cache(cache::Args),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Args),
}

impl Command {
    fn needs_all_ranks(&self) -> bool {
        matches!(
            self,
            Self::Run(_)
                | Self::Chat(_)
                | Self::Serve(_)
                | Self::Batch(_)
                | Self::Bench(_)
                | Self::Perplexity(_)
                | Self::Check(_)
        )
    }
}

/// Why a command ended early.
enum Failure {
    Error(Box<dyn Diagnostic>),
    /// The flags parse, but make no sense together.
    Usage(&'static str),
    /// Standard output could not be written.
    Output(io::Error),
    /// This is a rank other than 0, and has done its part.
    Followed,
}

type Outcome<T = ()> = Result<T, Failure>;

impl<E: Diagnostic + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Error(Box::new(error))
    }
}

/// Runs the command line that `arguments` make up, the first of which is the program's name. Returns the exit status.
pub fn main(arguments: Vec<OsString>) -> u8 {
    dsc_checkpoint::before_exit_on_lost_file(interrupt::remove_unfinished);
    let matches = examples::attach(Cli::command()).try_get_matches_from(arguments);
    let command = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(Cli { command }) if command.needs_all_ranks() || !ranks::is_follower() => command,
        Err(error) if !ranks::is_follower() => error.exit(),
        Err(error) if error.use_stderr() => {
            return ranks::report_misuse(error.to_string().trim_start_matches("error: "));
        }
        _ => return SUCCESS,
    };
    let outcome = match command {
        Command::Compile(args) => compile::main(args),
        Command::Run(args) => run::main(*args),
        Command::Chat(args) => chat::main(*args),
        Command::Serve(args) => serve::main(*args),
        Command::Batch(args) => batch::main(*args),
        Command::Plan(args) => plan::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Perplexity(args) => perplexity::main(args),
        Command::Tune(args) => tune::main(args),
        Command::Check(args) => check::main(args),
        Command::Explain(args) => explain::main(args),
        Command::Export(args) => export::main(args),
        Command::Count(args) => count::main(args),
        Command::Pull(args) => pull::main(args),
        Command::Models(args) => models::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Cache(args) => cache::main(args),
        Command::Completions(args) => completions::main(args),
    };
    match outcome {
        Ok(()) | Err(Failure::Followed) => SUCCESS,
        Err(Failure::Usage(problem)) if ranks::is_follower() => ranks::report_misuse(problem),
        // The reader has all that it wanted, as in `dsc run | head`.
        Err(Failure::Output(cause)) if cause.kind() == io::ErrorKind::BrokenPipe => SUCCESS,
        Err(Failure::Output(cause)) => {
            status(format_args!("error: cannot write to standard output: {cause}"));
            FAILURE
        }
        Err(Failure::Usage(problem)) => {
            status(format_args!("error: {problem}"));
            MISUSE
        }
        Err(Failure::Error(error)) => {
            complain(&*error);
            FAILURE
        }
    }
}
