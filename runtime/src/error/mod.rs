//! The errors of loading and running a compiled model.
//!
//! Advice names a setting between backticks, as `max_context` or as `tp = 2, dp = 1`. All errors have the code
//! `dsc::runtime`, by which a front end knows to put those names in its own terms.

pub(crate) mod cuda;

use std::io;
use std::path::PathBuf;

use dsc_abi::{Entry, ParallelConfig};
use dsc_kernels::Isa;

pub use self::cuda::CudaError;
use crate::footprint::Footprint;
use crate::threads::MAX_THREADS;

/// A result whose error is the runtime's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an artifact, its weights, a session or a step was refused.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
#[diagnostic(code(dsc::runtime))]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    #[diagnostic(help("check the path and its permissions"))]
    Unreadable { path: PathBuf, cause: io::Error },

    #[error("cannot write {path}: {cause}")]
    #[diagnostic(help("name a file in a folder that exists, is writable and has room"))]
    Unwritable { path: PathBuf, cause: io::Error },

    #[error("{path} is not a dsc artifact")]
    #[diagnostic(help("make one with `dsc compile`"))]
    NotAnArtifact { path: PathBuf },

    #[error("{path} is truncated")]
    #[diagnostic(help("copy the file again, or compile again"))]
    Truncated { path: PathBuf },

    #[error("{path} is damaged: {problem}")]
    #[diagnostic(help("copy the file again, or compile again"))]
    Damaged { path: PathBuf, problem: String },

    #[error("{path} has format version {found}, and this release of dsc runs version {current}")]
    #[diagnostic(help("compile again with this release"))]
    OtherVersion { path: PathBuf, found: u32, current: u32 },

    #[error("the compiled model is inconsistent: {problem}")]
    #[diagnostic(help("this is a bug in dsc; please report it"))]
    Inconsistent { problem: String },

    #[error("the model was compiled for {compiled}, and this machine is {}", std::env::consts::ARCH)]
    #[diagnostic(help("compile again on this machine"))]
    WrongArchitecture { compiled: String },

    #[error("the model was compiled for a CPU with {features}, which this one lacks")]
    #[diagnostic(help("compile again on this machine"))]
    MissingFeatures { features: String },

    #[error("this CPU cannot run {isa}")]
    #[diagnostic(help("it has {}", Isa::supported().iter().map(Isa::to_string).collect::<Vec<_>>().join(", ")))]
    UnsupportedIsa { isa: Isa },

    #[error("the checkpoint in {dir} has no tensor `{name}`")]
    #[diagnostic(help("{OTHER_CHECKPOINT}"))]
    MissingWeight { dir: PathBuf, name: String },

    #[error("`{name}` in {file} is {found}, but the compiled model needs {expected}")]
    #[diagnostic(help("{OTHER_CHECKPOINT}"))]
    WrongWeight { file: PathBuf, name: String, found: String, expected: String },

    #[error("`{name}` in {file} holds the scales of `{owner}`, so it should be {expected}, but it is {found}")]
    #[diagnostic(help("the checkpoint is quantised in another way than its configuration says, or is damaged"))]
    WrongScales { file: PathBuf, name: String, owner: Box<str>, found: String, expected: String },

    #[error("the compiled model needs `{name}`, which is not part of a checkpoint and was not supplied")]
    #[diagnostic(help("pass its bytes along with the checkpoint"))]
    NotSupplied { name: String },

    #[error("{found} bytes were supplied for `{name}`, but the compiled model needs {expected}")]
    #[diagnostic(help("check that the tokenizer and the configuration belong to this model"))]
    WrongSupply { name: String, found: usize, expected: usize },

    #[error("the weights were loaded for another compiled model")]
    #[diagnostic(help("load them from this model's own weight table"))]
    ForeignWeights,

    #[error("random weights need {} of memory, and {} is available", size(*needed), size(*available))]
    #[diagnostic(help("lower num_hidden_layers under [architecture] in model.toml, or map a real checkpoint"))]
    WeightsDoNotFit { needed: u64, available: u64 },

    #[error(
        "the model needs {} of memory beside its weights (caches {}, arena {}, threads {}), and {} is available",
        size(needed.working_bytes()), size(needed.cache_bytes), size(needed.arena_bytes), size(needed.thread_bytes),
        size(*available)
    )]
    #[diagnostic(help("lower `max_context` or `max_batch`, or compile with a lower `prefill_chunk`"))]
    SessionDoesNotFit { needed: Footprint, available: u64 },

    #[error("cannot map {} for {purpose}: {cause}", size(*bytes as u64))]
    #[diagnostic(help("check `ulimit -v`, or lower `max_context`, `max_batch` or `prefill_chunk`"))]
    MappingRefused { purpose: &'static str, bytes: usize, cause: io::Error },

    #[error("cannot make the model's code executable: {cause}")]
    #[diagnostic(help("allow dsc to execute memory that it has written; a security policy may forbid that"))]
    ExecutionRefused { cause: io::Error },

    #[error("cannot run on {threads} threads")]
    #[diagnostic(help("give `threads` a number from 1 to {MAX_THREADS}"))]
    ThreadCount { threads: usize },

    #[error("cannot start {threads} threads: {cause}")]
    #[diagnostic(help("lower `threads`"))]
    ThreadsRefused { threads: usize, cause: io::Error },

    #[error("{name} is {requested}, and the model was compiled for 1 to {compiled}")]
    #[diagnostic(help("stay in that range, or compile again with a higher limit"))]
    LimitOutOfRange { name: &'static str, requested: usize, compiled: usize },

    #[error("a cache of {pages} pages is out of range: one context takes {least}")]
    #[diagnostic(help("raise `cache_tokens`, or lower `max_context`"))]
    PoolSize { pages: usize, least: usize },

    #[error("a step needs {needed} more cache pages, and {free} are free")]
    #[diagnostic(help("close a sequence, or raise `cache_tokens`"))]
    OutOfPages { needed: usize, free: usize },

    #[error("{sequences} sequences are too many: the limit is {limit}")]
    #[diagnostic(help("close a sequence, or raise `max_batch`"))]
    TooManySequences { sequences: usize, limit: usize },

    #[error("a step names a sequence that is not open in this session")]
    #[diagnostic(help("open a new sequence"))]
    StaleSequence,

    #[error("a step names the same sequence twice")]
    #[diagnostic(help("put all of a sequence's tokens in one segment"))]
    RepeatedSequence,

    #[error("there are no tokens to run")]
    #[diagnostic(help("give each sequence at least one token"))]
    NoTokens,

    #[error("token id {token} is outside the vocabulary of {vocabulary}")]
    #[diagnostic(help("use ids below {vocabulary}, and check that the tokenizer belongs to this model"))]
    UnknownToken { token: u32, vocabulary: usize },

    #[error("the context is full: {length} tokens and {added} more do not fit in {limit}")]
    #[diagnostic(help("use fewer tokens, or raise `max_context`"))]
    ContextFull { length: usize, added: usize, limit: usize },

    #[error("a step has {rows} tokens, and the limit is {limit}")]
    #[diagnostic(help("split the step, or raise `prefill_chunk`"))]
    TooManyRows { rows: usize, limit: usize },

    #[error("a step asks for {outputs} rows of logits where the limit is {limit}")]
    #[diagnostic(help("ask for at most one row for each token, or split the step"))]
    TooManyOutputs { outputs: usize, limit: usize },

    #[error(
        "a step wants logits at position {position}, but rows that they need were skipped on the promise that none \
         before {hinted} would be asked for"
    )]
    #[diagnostic(help("hint at no position past the first whose logits will be asked for"))]
    BrokenPromise { position: usize, hinted: usize },

    #[error("cannot cut a sequence back to {length} tokens: a ring cache has overwritten the window before that")]
    #[diagnostic(help("{START_AGAIN}"))]
    WindowOverwritten { length: usize },

    #[error("cannot cut a sequence back to {length} tokens: rows that the next token would need were skipped")]
    #[diagnostic(help("{START_AGAIN}"))]
    RowsSkipped { length: usize },

    #[error("cannot cut a sequence back to {length} tokens: that is within a page of the prefix cache")]
    #[diagnostic(help("{START_AGAIN}"))]
    SharedPage { length: usize },

    #[error("there is no plan {plan}: the model has {plans}")]
    #[diagnostic(help("plans are numbered from 0"))]
    UnknownPlan { plan: usize, plans: usize },

    #[error("the model has no entry point `{entry}` that takes {rows} tokens")]
    #[diagnostic(help("compile it with `draft = native`, and give a drafter the steps that it is made for"))]
    NoEntryPoint { entry: Entry, rows: usize },

    #[error("the model's vision tower does not take an image of {width} x {height}")]
    #[diagnostic(help("give it whole patches, and no more than it was compiled for"))]
    UnfitImage { width: usize, height: usize },

    #[error("the vision tower gave numbers that are not finite")]
    #[diagnostic(help("the weights may be damaged; if `exact` numerics give the same, fetch them again"))]
    NonFiniteEmbeddings,

    #[error("the model has no ring called `{name}`")]
    #[diagnostic(help("compile it with `draft = native`"))]
    UnknownRing { name: String },

    #[error("the model gave {value} as the logit of token id {token}")]
    #[diagnostic(help("the weights may be damaged; if `exact` numerics give the same, fetch them again"))]
    NonFiniteLogits { token: usize, value: f32 },

    #[error("cannot sample a token: {problem}")]
    #[diagnostic(help("this is a bug in dsc; please report it"))]
    BadSampling { problem: &'static str },

    #[error(
        "the model is for {} {what}{} ({layout}), and there {} {found}",
        layout.ranks(), if layout.ranks() == 1 { "" } else { "s" }, if *found == 1 { "is" } else { "are" }
    )]
    #[diagnostic(help("{}", layouts_for(*found)))]
    WrongLayout { layout: ParallelConfig, what: &'static str, found: usize },

    #[error("the model is for {} CPU ranks ({layout}), and this is a single process", layout.ranks())]
    #[diagnostic(help(
        "start it as `mpirun -n {} dsc ...`; one process uses every core with no `tp` or `dp`", layout.ranks()
    ))]
    NotLaunched { layout: ParallelConfig },

    #[error("this is one of {ranks} ranks, and dsc was built without MPI")]
    #[diagnostic(help("install it again with `--features mpi`; several GPUs in one machine need no launcher"))]
    NoMpi { ranks: usize },

    #[error("MPI cannot be used: {problem}")]
    #[diagnostic(help("use the mpirun of the MPI that dsc was built with, which must support MPI_THREAD_MULTIPLE"))]
    Mpi { problem: String },

    #[error("these ranks have run a model already")]
    #[diagnostic(help("start them anew for each model"))]
    RanksUsed,

    #[error("rank {rank} cannot {} the others", if *rank == 0 { "follow" } else { "lead" })]
    #[diagnostic(help("load the model on rank 0, and call `Model::follow` on every other"))]
    WrongRole { rank: usize },

    #[error("rank {rank} holds another compiled model than rank 0")]
    #[diagnostic(help("give every rank the same flags, build and files, or compile once and copy the .dsc file"))]
    OtherArtifact { rank: usize },

    #[error("rank {rank} holds other weights than rank 0")]
    #[diagnostic(help("give every machine the same revision of the same checkpoint"))]
    OtherWeights { rank: usize },

    #[error("rank {rank} failed: {problem}")]
    #[diagnostic(help("the other ranks cannot go on without it; start them all again"))]
    RankFailed { rank: usize, problem: String },

    #[error(transparent)]
    #[diagnostic(forward(0))]
    Cuda(#[from] CudaError),

    #[error(transparent)]
    #[diagnostic(forward(0))]
    WeightsChanged(dsc_checkpoint::CheckpointError),

    #[error(transparent)]
    #[diagnostic(forward(0))]
    WeightsUnreadable(dsc_checkpoint::CheckpointError),

    #[error("{} of resident experts are too few, as a step may need all those of a layer", size(*asked))]
    #[diagnostic(help("`resident_experts = {}kB` is the least", least.div_ceil(1000)))]
    TooFewResident { asked: u64, least: u64 },

    #[error("these experts cannot be left on disk, as they are made up, rearranged in memory or shared among ranks")]
    #[diagnostic(help("leave `resident_experts` out"))]
    ExpertsNotInFiles,

    #[error(
        "this model's experts have to give the same bits on the GPU and on its host, and with {isa} they would not"
    )]
    #[diagnostic(help("use another instruction set, or compile again with this one"))]
    UnlikeHost { isa: Isa },
}

const START_AGAIN: &str = "cut it back to 0, and run the tokens again";

const OTHER_CHECKPOINT: &str =
    "check that the weights and the configuration belong together; if a .dsc file is for other weights, compile again";

/// Formats a byte count in the largest unit that it reaches.
fn size(bytes: u64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|&(unit, _)| bytes as f64 >= unit) {
        Some((unit, symbol)) => format!("{:.1} {symbol}", bytes as f64 / unit),
        None => format!("{bytes} bytes"),
    }
}

/// Help text that lists the layouts which suit this number of ranks.
fn layouts_for(ranks: usize) -> String {
    if ranks <= 1 {
        return "these would work: `tp = 1, dp = 1, ep = 1`".to_owned();
    }
    let shapes = ParallelConfig::all(ranks)
        .filter(|layout| layout.ep == ranks)
        .map(|it| format!("`tp = {}, dp = {}`", it.tp, it.dp));
    format!("these would work: {}, with `ep = {ranks}` or `ep = 1`", shapes.collect::<Vec<_>>().join(", or "))
}
