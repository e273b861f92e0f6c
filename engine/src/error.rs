//! The errors for which a request is refused, or ends early.

use miette::Diagnostic;

/// A result whose error is the engine's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The failure of one request, which disturbs no other.
#[derive(Debug, thiserror::Error, Diagnostic)]
pub enum Error {
    #[error("{what} needs a tokenizer, and the model has none")]
    #[diagnostic(help("use a checkpoint that has a tokenizer.json"))]
    NoTokenizer { what: &'static str },

    #[error("tool_choice asks for a tool that is not in tools")]
    #[diagnostic(help("offer the tool, or leave the choice to the model"))]
    NoSuchTool,

    #[error("{found} top log-probabilities are asked for, and the limit is {}", dsc_runtime::MAX_TOP_LOGPROBS)]
    #[diagnostic(help("ask for fewer, or read whole rows of logits"))]
    TooManyLogprobs { found: usize },

    #[error("there are {found} images, and the limit is {limit}")]
    #[diagnostic(help("leave the oldest out"))]
    TooManyImages { found: usize, limit: usize },

    #[error("the prompt has runs of the image token that do not match the {images} images that come with it")]
    #[diagnostic(help("encode the conversation with the engine, and give the request that conversation's images"))]
    UnmatchedImages { images: usize },

    #[error("the drafter failed: {cause}")]
    #[diagnostic(help(
        "its weights may be damaged; the model itself runs without them, if drafting is set to lookup or none"
    ))]
    Drafter { cause: String },

    #[error("reading the reply failed")]
    #[diagnostic(help("this is a bug in dsc; please report it"))]
    Panicked,

    #[error(transparent)]
    #[diagnostic(transparent)]
    Runtime(#[from] dsc_runtime::Error),

    #[error(transparent)]
    #[diagnostic(transparent)]
    Text(#[from] dsc_text::Error),
}

impl Error {
    /// Whether the GPU or the weights are at fault, so that every later request fails too.
    pub fn is_lasting(&self) -> bool {
        matches!(self, Self::Runtime(dsc_runtime::Error::Cuda(_) | dsc_runtime::Error::WeightsChanged(_)))
    }
}
