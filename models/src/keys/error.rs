//! Why a configuration was refused.

use miette::Diagnostic;
use thiserror::Error;

/// A configuration that cannot be used. `place` is a file, with a line when the key comes from a `model.toml`.
#[derive(Debug, Diagnostic, Error)]
#[non_exhaustive]
pub enum ConfigError {
    #[error("cannot read {file}: {cause}")]
    #[diagnostic(help("a checkpoint folder holds a config.json beside its safetensors files"))]
    Unreadable { file: String, cause: std::io::Error },

    #[error("{file} is not a JSON object: {cause}")]
    #[diagnostic(help("correct the file at that place, or fetch it again"))]
    Syntax { file: String, cause: serde_json::Error },

    /// Nothing wrong was found, but something is absent; a checkpoint's `config.json` may supply it.
    #[error("{place} lacks `{}`", keys.join("`, `"))]
    #[diagnostic(help(
        "set the missing keys under [architecture] in a model.toml, or use a checkpoint whose config.json has them"
    ))]
    MissingKeys { place: String, keys: Vec<String> },

    #[error("{file} lacks `{what}`")]
    #[diagnostic(help("it is not a whole model, or a converter that dsc does not know has made it"))]
    NotInGguf { file: String, what: String },

    #[error("in {file}, `{}` is not a finite number", key.escape_debug())]
    #[diagnostic(help("the file is damaged; download or convert it again"))]
    NotFinite { file: String, key: String },

    #[error("{place}: `{key}` is {found}, but must be {expected}")]
    #[diagnostic(help("correct the value; a key under [architecture] in a model.toml overrides the checkpoint's"))]
    Invalid { place: String, key: String, found: String, expected: String },

    #[error("{place}: `{key}` is {found}, which is not supported")]
    #[diagnostic(help("dsc implements {supported}"))]
    Unsupported { place: String, key: String, found: String, supported: String },

    #[error("{place}: `{key}` is {found}, so this checkpoint is quantised with {scheme}, which dsc does not read")]
    #[diagnostic(help("use the release that it was made from; `--weights q8` or `q4` quantises that"))]
    ForeignQuantization { place: String, key: String, found: String, scheme: String },

    #[error("{place}: impossible layer schedule: layer {layer} {fault}")]
    #[diagnostic(help("{rule}"))]
    Schedule { place: String, layer: usize, fault: String, rule: &'static str },

    #[error("{place}: `{key}` is given twice, as {first} and as {second}")]
    #[diagnostic(help("the key has an older and a newer place or spelling; keep one of them"))]
    Conflict { place: String, key: String, first: String, second: String },
}

impl ConfigError {
    /// Whether this is [`Self::MissingKeys`].
    pub fn is_missing_keys(&self) -> bool {
        matches!(self, Self::MissingKeys { .. })
    }
}

/// A value as a message shows it: on one line, and cut short if it is long.
pub(crate) fn shown(value: &serde_json::Value) -> String {
    const MAX_CHARS: usize = 60;
    let text = value.to_string();
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
