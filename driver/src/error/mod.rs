//! The errors of finding, compiling, loading and running a model.

mod compile;

use std::io;
use std::path::PathBuf;

use dsc_abi::{MAX_RANKS, ParallelConfig};
use dsc_checkpoint::CheckpointError;
use dsc_codegen::cuda::CHIPS;
use dsc_hub::HubError;
use dsc_models::manifest::CudaChip;
use dsc_models::{ConfigError, ManifestError};
use indicatif::DecimalBytes;
use miette::Diagnostic;

pub use self::compile::CompileError;

/// A result whose error is [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with advice in [`Diagnostic::help`].
///
/// Where a variant wraps another error, that type is internal: use it only as an error or a [`Diagnostic`].
#[derive(Debug, thiserror::Error, Diagnostic)]
#[non_exhaustive]
pub enum Error {
    /// `name` leads to no model. `advice` may suggest a similar one.
    #[error("`{name}` is not a file, a folder, a hub id or a built-in model")]
    #[diagnostic(help("{advice}"))]
    #[non_exhaustive]
    NoSuchModel { name: String, advice: String },

    /// `name` is none of the built-in models. `advice` may suggest a similar one.
    #[error("`{name}` is not a built-in model")]
    #[diagnostic(help("{advice}"))]
    #[non_exhaustive]
    NoSuchBuiltin { name: String, advice: String },

    /// The folder that should hold the checkpoint cannot be read.
    #[error("cannot use {} as a checkpoint folder: {cause}", dir.display())]
    #[diagnostic(help("name the folder that holds the weights, with --checkpoint or as `source` in a model.toml"))]
    #[non_exhaustive]
    NoSuchFolder { dir: PathBuf, cause: io::Error },

    /// Weights are needed, and neither the definition nor the options say where they are.
    #[error("{model} does not say where its weights are")]
    #[diagnostic(help("pass --checkpoint DIR, or --random-weights to run without them"))]
    #[non_exhaustive]
    NoSource { model: String },

    /// Text was given to a model that has no checkpoint folder to take a tokenizer from.
    #[error("no tokenizer is at hand for {model}")]
    #[diagnostic(help("pass --checkpoint with a folder that has a tokenizer.json, or use --prompt-ids and no --stop"))]
    #[non_exhaustive]
    NoTokenizer { model: String },

    /// The model hashes its tokens by their spelling, and its checkpoint has no tokenizer.
    #[error("{} has no tokenizer.json, from which Engram's hashes are derived", dir.display())]
    #[diagnostic(help("put the model's own tokenizer.json there; it is needed even with --prompt-ids"))]
    #[non_exhaustive]
    EngramNeedsTokenizer { dir: PathBuf },

    /// The tokenizer is not the one that the model's hashes were made for.
    #[error(
        "the tokenizer in {} folds to {found} distinct tokens, but `engram_compressed_vocab_size` is {expected}",
        dir.display()
    )]
    #[diagnostic(help(
        "use the tokenizer.json that the model was released with; any other makes Engram read wrong rows"
    ))]
    #[non_exhaustive]
    EngramVocabulary { dir: PathBuf, found: usize, expected: usize },

    /// A target names a compute capability that is not supported.
    #[error("dsc has no code for sm_{sm}")]
    #[diagnostic(help("choose among {}; code also runs on later chips of its own generation", supported_chips()))]
    #[non_exhaustive]
    UnknownChip { sm: u16 },

    /// No supported compute capability runs on this machine's GPU.
    #[error("the GPU is sm_{sm}, for which dsc has no code")]
    #[diagnostic(help("use --target cpu, or a GPU of the generation of one of {}", supported_chips()))]
    #[non_exhaustive]
    UnsupportedGpu { sm: u16 },

    /// The limits allow more cached positions than kernels can number.
    #[error("max_batch {max_batch} times max_context {max_context} is more than the limit of {limit} positions")]
    #[diagnostic(help("lower --max-context or --max-batch"))]
    #[non_exhaustive]
    TooManyPositions { max_batch: usize, max_context: usize, limit: usize },

    /// The settings ask for more ranks than a model can have.
    #[error("{} is more than the limit of {MAX_RANKS} ranks", ParallelConfig { tp: *tp, dp: *dp, ep: *ep })]
    #[diagnostic(help("lower --tp or --dp"))]
    #[non_exhaustive]
    TooManyRanks { tp: usize, dp: usize, ep: usize },

    /// The settings share the experts out over some of the ranks, but not all.
    #[error("--ep is {ep}, but experts are shared out over all ranks or over none")]
    #[diagnostic(help("{}", expert_advice(ParallelConfig { tp: *tp, dp: *dp, ep: *ep })))]
    #[non_exhaustive]
    ExpertRanks { tp: usize, dp: usize, ep: usize },

    /// The model's layers cannot be split in this way.
    #[error("the split {split} cannot be used: {problem}")]
    #[diagnostic(help("give the layers of the host and then of each GPU, or leave the split to dsc"))]
    #[non_exhaustive]
    BadSplit { split: dsc_abi::Split, problem: String },

    /// A [fixed workload](crate::Workload::Fixed) needs more than a limit allows. The limit is spelled as its `flag`.
    #[error("this needs {flag} {needed}, but the limit is {limit}")]
    #[diagnostic(help("ask for less, or raise the limit; a .dsc file has to be compiled again for that"))]
    #[non_exhaustive]
    LimitTooLow { flag: &'static str, needed: usize, limit: usize },

    /// An option, spelled as its `flag`, asks for other code than a `.dsc` file holds.
    #[error("{flag} conflicts with {artifact}, which was compiled with {compiled}")]
    #[diagnostic(help("leave that flag out, or compile the model again with it; only limits can be lowered later"))]
    #[non_exhaustive]
    Conflict { artifact: String, flag: String, compiled: String },

    /// A `.ir` file cannot be read.
    #[error("cannot read {file}: {cause}")]
    #[diagnostic(help("check that the path names a text file that you may read"))]
    #[non_exhaustive]
    UnreadableIr { file: String, cause: io::Error },

    /// A `.ir` file is not valid at this `place`, which gives its line and column.
    #[error("{place}: {problem}")]
    #[diagnostic(help("docs/ir.md has each operation with its rule"))]
    #[non_exhaustive]
    BadIr { place: String, problem: String },

    /// An option would change what a `.ir` file states.
    #[error("{flag} cannot change {file}, whose IR is compiled as it is written")]
    #[diagnostic(help("leave that flag out; give it to `dsc compile --emit ir` instead, or edit the IR"))]
    #[non_exhaustive]
    StatedInIr { file: String, flag: &'static str },

    /// One of [`Options::set`](crate::Options::set) cannot be used.
    #[error("cannot set `{key}`: {problem}")]
    #[diagnostic(help("write --set KEY=VALUE, with a key of [architecture] or a size of a .ir file"))]
    #[non_exhaustive]
    BadSet { key: String, problem: String },

    /// Logits are needed, and the model is a bare block.
    #[error("{model} is a block, and gives no logits")]
    #[diagnostic(help("use it with plan, check, bench, tune, explain or export; a whole model has an `output` line"))]
    #[non_exhaustive]
    BareBlock { model: String },

    /// The checkpoint's own drafter is asked for, and there is none.
    #[error("{model} has no drafter of its own: {reason}")]
    #[diagnostic(help("use --draft lookup, which needs no weights, or a --draft-model"))]
    #[non_exhaustive]
    NoDrafter { model: String, reason: String },

    /// A vision tower is asked for, and there is none.
    #[error("{model} has no vision tower: {reason}")]
    #[diagnostic(help("run it on text alone, or use a checkpoint that has a tower"))]
    #[non_exhaustive]
    NoTower { model: String, reason: String },

    /// A draft model is named, and so is another way of drafting.
    #[error("--draft-model cannot be used with --draft {draft}")]
    #[diagnostic(help("leave one of them out; --draft auto overrides the key in a model.toml"))]
    #[non_exhaustive]
    TwoDrafters { draft: String },

    /// The ids of a draft model do not mean the same tokens as the model's.
    #[error("the draft model {draft_model} has another vocabulary than {model}: {difference}")]
    #[diagnostic(help("choose a draft model with the same tokenizer, such as a smaller one of the same series"))]
    #[non_exhaustive]
    OtherVocabulary { draft_model: String, model: String, difference: String },

    /// The definition in a `.dsc` file is damaged, or is of a version that this release does not read.
    #[error("cannot read the model definition in {}: {problem}", artifact.display())]
    #[diagnostic(help("compile the model again with this release of dsc"))]
    #[non_exhaustive]
    BadDefinition { artifact: PathBuf, problem: String },

    /// `name` is a file that could only be an artifact, but the name does not show that a file is meant.
    #[error("the file `{name}` is not opened, as it could hold machine code and its name does not end in .dsc")]
    #[diagnostic(help("if it is an artifact that you trust, name it as ./{name}"))]
    #[non_exhaustive]
    NotNamedAsFile { name: String },

    /// An artifact would replace a file of some other kind.
    #[error("{} exists and is not an artifact", path.display())]
    #[diagnostic(help("name another file with -o; to replace this one, remove it or pass --force"))]
    #[non_exhaustive]
    WouldReplace { path: PathBuf },

    /// An artifact with no weights would replace a bundle.
    #[error("{} is a bundle, and may hold the only copy of its weights", path.display())]
    #[diagnostic(help("add --bundle to keep them, or name another file with -o; --force replaces it"))]
    #[non_exhaustive]
    WouldLoseWeights { path: PathBuf },

    /// A bundle would replace one that has other weights.
    #[error("{} is a bundle, and may hold the only copy of other weights", path.display())]
    #[diagnostic(help("name another file with -o; to replace this one, remove it or pass --force"))]
    #[non_exhaustive]
    WouldReplaceBundle { path: PathBuf },

    /// The tensors of a bundle are not those that were written.
    #[error("{} is damaged: its weights do not match their checksum", bundle.display())]
    #[diagnostic(help("copy the file again, or compile it again from its checkpoint"))]
    #[non_exhaustive]
    DamagedBundle { bundle: PathBuf },

    /// A bundle is to be compiled for another format of weights than it holds.
    #[error("{} holds {held} weights, so it cannot be compiled with --weights {asked}", bundle.display())]
    #[diagnostic(help("leave that flag out, or pass --checkpoint with the folder that it was compiled from"))]
    #[non_exhaustive]
    BundledFormat { bundle: PathBuf, held: String, asked: String },

    /// The original weights are needed for a comparison, and a bundle has only quantised ones.
    #[error("{artifact} has only its own weights, so nothing can be compared with them")]
    #[diagnostic(help("pass --checkpoint with the folder that it was compiled from"))]
    #[non_exhaustive]
    NoNativeWeights { artifact: String },

    /// The checkpoint's `config.json` describes another model than the one to be run.
    #[error("`{key}` is {found} in {}, but the model needs {expected}", file.display())]
    #[diagnostic(help("use the checkpoint that the model was made for, or compile the model from this one"))]
    #[non_exhaustive]
    CheckpointDiffers { file: PathBuf, key: String, found: String, expected: String },

    /// The checkpoint's tensors are arranged in a way that dsc does not read. The tensor `name` shows it.
    #[error("{} has `{name}`, so it has {layout}, which dsc does not read", dir.display())]
    #[diagnostic(help("use the release that it was made from, or have transformers save it in the original format"))]
    #[non_exhaustive]
    ForeignLayout { dir: PathBuf, name: String, layout: &'static str },

    /// The checkpoint's tensors are arranged otherwise than those that a `.dsc` file was compiled for.
    #[error("the checkpoint in {} {difference}, and {artifact} was not compiled for that", dir.display())]
    #[diagnostic(help("compile the model again, with this checkpoint at hand"))]
    #[non_exhaustive]
    LayoutDiffers { artifact: String, dir: PathBuf, difference: &'static str },

    /// This machine lacks memory for what cannot be paged from a file. Sizes are in bytes.
    #[error(
        "{model} needs {} of memory for {what}, but only {} is available",
        DecimalBytes(*needed), DecimalBytes(*available)
    )]
    #[diagnostic(help(
        "lower --max-context, --max-batch or --prefill-chunk, or choose a smaller model; `dsc plan` shows the sizes"
    ))]
    #[non_exhaustive]
    DoesNotFit { model: String, what: &'static str, needed: u64, available: u64 },

    /// The parts of matrices that ranks have to copy are more than the host's memory.
    #[error(
        "the ranks here would copy {} of weights that are split by columns, and {} is available",
        DecimalBytes(*needed), DecimalBytes(*available)
    )]
    #[diagnostic(help("lower --tp; with --ep {ranks}, experts are not split and need no copy"))]
    #[non_exhaustive]
    CopiesDoNotFit { needed: u64, available: u64, ranks: usize },

    /// A prompt has a token that the model does not.
    #[error("the prompt has the token id {id}, but the vocabulary has {vocabulary} tokens")]
    #[diagnostic(help("ids go from 0 to {}; check that they come from this model's tokenizer", vocabulary - 1))]
    OutsideVocabulary { id: String, vocabulary: usize },

    /// A prompt has more tokens than the context holds.
    #[error("the prompt has {tokens} tokens, but the context holds {max_context}")]
    #[diagnostic(help("shorten the prompt, or raise --max-context"))]
    PromptTooLong { tokens: usize, max_context: usize },

    /// A prompt is so far over the context that only its start was tokenised.
    #[error("the start of the prompt has {tokens} tokens already, but the context holds {max_context}")]
    #[diagnostic(help("shorten the prompt, or raise --max-context"))]
    #[non_exhaustive]
    PromptFarTooLong { tokens: usize, max_context: usize },

    /// A shared engine takes no more requests, and has dropped those that it had.
    #[error("the engine has stopped: {reason}")]
    #[diagnostic(help("load the model again"))]
    EngineStopped { reason: &'static str },

    /// A file could not be written.
    #[error("cannot write {}: {cause}", path.display())]
    #[diagnostic(help("name a file in a folder that exists, has room, and that you may write to"))]
    Write { path: PathBuf, cause: io::Error },

    /// A checkpoint's table of routes names an expert that the model lacks.
    #[error("`{name}` in {} names the expert {id}, but there are {experts}", file.display())]
    #[diagnostic(help("if experts were removed from this checkpoint, the table has to be renumbered"))]
    #[non_exhaustive]
    NoSuchExpert { file: PathBuf, name: String, id: i64, experts: usize },

    /// The configuration's end tokens are not token ids.
    #[error("`eos_token_id` is {found}, but must be a token id or a list of them")]
    #[diagnostic(help("correct it in model.toml or config.json"))]
    #[non_exhaustive]
    BadEndToken { found: String },

    /// The same projection has different types in two of a layer's experts.
    #[error("the experts in {} are not stored alike: {one}, but {other}", file.display())]
    #[diagnostic(help("save the checkpoint again with one type for the same projection of all of a layer's experts"))]
    #[non_exhaustive]
    MixedExperts { file: PathBuf, one: String, other: String },

    /// `DSC_CUDA_WITHOUT` names something that is no optimisation.
    #[error("DSC_CUDA_WITHOUT cannot be used: {cause}")]
    #[diagnostic(help("put commas between the names, or unset the variable"))]
    #[non_exhaustive]
    UnknownSwitch { cause: dsc_passes::UnknownSwitch },

    /// Quantised weights could not be written to the cache.
    #[error("cannot keep quantised weights in {}: {cause}", dir.display())]
    #[diagnostic(help("set DSC_CACHE_DIR to a folder that has room, and that you may write to"))]
    #[non_exhaustive]
    CannotQuantize { dir: PathBuf, cause: io::Error },

    /// A bundle or quantised weights would not fit on their disk. Sizes are in bytes.
    #[error("the weights need {} in {}, which has {} free", DecimalBytes(*needed), dir.display(), DecimalBytes(*free))]
    #[diagnostic(help("make room there; DSC_CACHE_DIR says where quantised weights are kept"))]
    #[non_exhaustive]
    DiskFull { dir: PathBuf, needed: u64, free: u64 },

    /// A weight is infinite or NaN, at this row and column.
    #[error("`{name}` in {} is not finite at {place:?}", file.display())]
    #[diagnostic(help("the checkpoint is damaged; fetch or save it again"))]
    #[non_exhaustive]
    WeightNotFinite { file: PathBuf, name: String, place: [usize; 2] },

    /// A `model.toml` cannot be used.
    #[error(transparent)]
    #[diagnostic(transparent)]
    Manifest(#[from] ManifestError),

    /// The configuration is invalid, or is of a model that is not supported.
    #[error(transparent)]
    #[diagnostic(transparent)]
    Config(#[from] ConfigError),

    /// The safetensors files are missing or damaged.
    #[error(transparent)]
    #[diagnostic(transparent)]
    Checkpoint(#[from] CheckpointError),

    /// A download failed, or is not allowed.
    #[error(transparent)]
    #[diagnostic(transparent)]
    Hub(#[from] HubError),

    /// The model could not be compiled.
    #[error(transparent)]
    #[diagnostic(transparent)]
    Compile(#[from] CompileError),

    /// An artifact, its weights, the device or a step failed.
    #[error(transparent)]
    #[diagnostic(transparent)]
    Runtime(#[from] dsc_runtime::Error),

    /// The tokenizer, a conversation or a sampling setting cannot be used.
    #[error(transparent)]
    #[diagnostic(transparent)]
    Text(#[from] dsc_text::Error),

    /// A request asks for something that cannot be done.
    #[error(transparent)]
    #[diagnostic(transparent)]
    Request(dsc_engine::Error),
}

/// The supported chips, as a list for a message.
fn supported_chips() -> String {
    CHIPS.map(|chip| CudaChip(chip).to_string()).join(", ")
}

fn expert_advice(layout @ ParallelConfig { tp, dp, ep }: ParallelConfig) -> String {
    match layout.ranks() {
        1 => format!("make --tp times --dp {ep}, or use --ep 1"),
        ranks => format!("use --ep 1 or --ep {ranks}, which is --tp {tp} times --dp {dp}; or make that product {ep}"),
    }
}

impl From<dsc_images::Error> for Error {
    fn from(error: dsc_images::Error) -> Self {
        Self::Text(error.into())
    }
}

impl From<dsc_engine::Error> for Error {
    fn from(error: dsc_engine::Error) -> Self {
        match error {
            dsc_engine::Error::Runtime(error) => Self::Runtime(error),
            dsc_engine::Error::Text(error) => Self::Text(error),
            other => Self::Request(other),
        }
    }
}
