//! Scratch checkpoints, and the data that they are made from.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use dsc_text::{Conversation, Delta, Error, GenerationConfig, Message, Thinking, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A path within the files of released models, which are not ours to keep in the repository. The checks that need them
/// run only if `DSC_TEST_PUBLIC` names their folder, and then a file that is absent is a failure.
pub(crate) fn public(path: &str) -> Option<PathBuf> {
    let Some(folder) = std::env::var_os("DSC_TEST_PUBLIC") else {
        println!("skipped: {path} needs DSC_TEST_PUBLIC");
        return None;
    };
    let path = repository("").join(folder).join(path);
    assert!(path.exists(), "{} is absent", path.display());
    Some(path)
}

/// The seeds of a property test: this many, unless `DSC_TEST_SEEDS` asks for another number.
pub(crate) fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("DSC_TEST_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

pub(crate) fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A scratch checkpoint folder.
pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn llama() -> Self {
        Self::empty().with_copies("llama", &["tokenizer.json", "tokenizer_config.json"])
    }

    pub(crate) fn v41() -> Self {
        Self::empty().with_copies("v41-text", &["config.json", "tokenizer.json", "tokenizer_config.json"])
    }

    pub(crate) fn v4() -> Self {
        Self::v41().set("config.json", "model_type", json!("deepseek_v4"))
    }

    pub(crate) fn v32() -> Self {
        Self::v41().set("config.json", "model_type", json!("deepseek_v32"))
    }

    /// The tokenizer of a published model, unless that is absent.
    pub(crate) fn published(model: &str) -> Option<Self> {
        let dir = public(model)?;
        let unpacked = Command::new("gzip").arg("-dc").arg(dir.join("tokenizer.json.gz")).output().unwrap();
        let config = fs::read(dir.join("tokenizer_config.json")).unwrap();
        Some(Self::empty().with("tokenizer.json", unpacked.stdout).with("tokenizer_config.json", config))
    }

    pub(crate) fn with_copies(self, case: &str, names: &[&str]) -> Self {
        let dir = repository("tests/data").join(case);
        names.iter().fold(self, |folder, name| folder.with(name, fs::read(dir.join(name)).unwrap()))
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    pub(crate) fn set(self, name: &str, key: &str, value: Value) -> Self {
        let path = self.0.path().join(name);
        let mut root = if path.exists() { read_json(&path) } else { json!({}) };
        root[key] = value;
        self.with(name, root.to_string())
    }

    pub(crate) fn configure(self, key: &str, value: Value) -> Self {
        self.set("tokenizer_config.json", key, value)
    }

    pub(crate) fn tokenizer(&self) -> Tokenizer {
        Tokenizer::open(self.0.path()).unwrap()
    }

    pub(crate) fn generation(&self) -> Result<GenerationConfig, Error> {
        GenerationConfig::open(&self.0.path().into(), Tokenizer::open(self.0.path()).ok().as_ref())
    }
}

pub(crate) fn conversation(root: &Value) -> Conversation {
    let folder = Folder::empty().with("messages.json", root.to_string());
    Conversation::from_file(&folder.0.path().join("messages.json")).unwrap()
}

pub(crate) fn conversation_with(root: &Value, thinking: Thinking) -> Conversation {
    let mut conversation = conversation(root);
    conversation.set_thinking(thinking);
    conversation
}

pub(crate) fn effort(text: &str) -> Thinking {
    Thinking::With(text.parse().unwrap())
}

#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(result: Result<T, Error>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

/// A message that calls `tool` with each of `arguments`.
pub(crate) fn message_of(reasoning: &str, content: &str, tool: &str, arguments: &[&str]) -> Message {
    let mut message = Message::default();
    (message.reasoning, message.content) = (reasoning.into(), content.into());
    for &json in arguments {
        message.extend(&[Delta::ToolCall(tool.into()), Delta::Arguments(json.into())]);
    }
    message
}
