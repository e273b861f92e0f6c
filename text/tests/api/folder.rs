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

/// A path within the folder that `DSC_TEST_PUBLIC` names, which has files of released models that are not ours to keep
/// in the repository. A test that calls this is `#[ignore]`d, has a name that starts with `public_`, and fails without
/// them.
pub(crate) fn public(path: &str) -> PathBuf {
    let folder = std::env::var_os("DSC_TEST_PUBLIC").expect("DSC_TEST_PUBLIC must name the released models' folder");
    let path = repository("").join(folder).join(path);
    assert!(path.exists(), "{} is absent", path.display());
    path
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

    /// The tokenizer of a [released](public) model.
    pub(crate) fn published(model: &str) -> Self {
        let dir = public(model);
        let unpacked = Command::new("gzip").arg("-dc").arg(dir.join("tokenizer.json.gz")).output().unwrap();
        assert!(unpacked.status.success(), "{}", String::from_utf8_lossy(&unpacked.stderr));
        Self::empty().with("tokenizer.json", unpacked.stdout).with_config_of(model)
    }

    /// Adds the `tokenizer_config.json` of a [released](public) model, which has its template.
    pub(crate) fn with_config_of(self, model: &str) -> Self {
        self.with("tokenizer_config.json", fs::read(public(model).join("tokenizer_config.json")).unwrap())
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
