//! A scratch folder with its own caches and no network, and assertions on what a command did there.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

/// Flags for a short reply that is the same every time.
pub(crate) const SHORT: &str = "--prompt-ids 5,100,200 --max-tokens 6 --temperature 0 --ignore-eos --json";

/// The miniature Llama, written out in full.
pub(crate) const LLAMA_ARCHITECTURE: &str = r#"
[architecture]
model_type = "llama"
vocab_size = 384
hidden_size = 96
intermediate_size = 208
num_hidden_layers = 3
num_attention_heads = 6
num_key_value_heads = 2
max_position_embeddings = 131072
rms_norm_eps = 1e-5
rope_theta = 500000
tie_word_embeddings = false
"#;

pub(crate) fn data(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(case)
}

pub(crate) struct Sandbox(TempDir);

impl Sandbox {
    /// Makes a sandbox that holds a copy of each of these checkpoints, under its own name.
    pub(crate) fn with(cases: &[&str]) -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        for case in cases {
            sandbox.copy(case, case);
        }
        sandbox
    }

    pub(crate) fn copy(&self, case: &str, to: &str) {
        for file in fs::read_dir(data(case)).unwrap().map(Result::unwrap) {
            self.write(&format!("{to}/{}", file.file_name().display()), fs::read(file.path()).unwrap());
        }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    /// The names in a folder, sorted.
    pub(crate) fn list(&self, dir: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(dir)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub(crate) fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = serde_json::from_slice(&self.read(name)).unwrap();
        edit(&mut value);
        self.write(name, value.to_string());
    }

    /// Rewrites a safetensors file with one tensor changed, or left out if `edit` gives none.
    pub(crate) fn edit_tensor(&self, file: &str, name: &str, edit: impl FnOnce(Tensor) -> Option<Tensor>) {
        let bytes = self.read(file);
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        let (_, old) = tensors.swap_remove(tensors.iter().position(|(found, _)| found == name).unwrap());
        let new = edit(Tensor { dtype: old.dtype(), shape: old.shape().to_vec(), data: old.data().to_vec() });
        if let Some(new) = &new {
            tensors.push((name.to_owned(), TensorView::new(new.dtype, new.shape.clone(), &new.data).unwrap()));
        }
        self.write(file, safetensors::serialize(tensors, None).unwrap());
    }

    /// Rewrites the whole checkpoint in `dir` as one file.
    pub(crate) fn edit_tensors(&self, dir: &str, edit: impl FnOnce(&mut Tensors)) {
        let mut all = Tensors::new();
        for file in self.list(dir).iter().filter(|name| name.starts_with("model")).map(|name| format!("{dir}/{name}")) {
            let bytes = self.read(&file);
            // The index is the one file that does not parse.
            for (name, view) in SafeTensors::deserialize(&bytes).iter().flat_map(SafeTensors::tensors) {
                all.insert(
                    name,
                    Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), data: view.data().to_vec() },
                );
            }
            self.remove(&file);
        }
        edit(&mut all);
        let views = all.iter().map(|(name, it)| (name, TensorView::new(it.dtype, it.shape.clone(), &it.data).unwrap()));
        self.write(&format!("{dir}/model.safetensors"), safetensors::serialize(views, None).unwrap());
    }

    /// A command that runs `dsc` with the words of `line` in this folder. It sees nothing of the user's own
    /// environment.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_dsc"));
        command.args(line.split_whitespace());
        command
    }

    /// A command that runs any program, with the folder and the environment of [`Self::command`].
    pub(crate) fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command.current_dir(self.path("")).env_clear();
        command.env("HOME", self.path("")).env("DSC_CACHE_DIR", self.path("cache"));
        command.env("HF_HOME", self.path("hub")).env("HF_HUB_OFFLINE", "1");
        // A GPU would become the default target.
        command.env("CUDA_VISIBLE_DEVICES", "");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn dsc(&self, line: &str) -> Done {
        Done::of(&mut self.command(line))
    }

    /// The tokens that `model`, with any flags after it, gives for [`SHORT`].
    #[track_caller]
    pub(crate) fn tokens(&self, model: &str) -> Value {
        self.dsc(&format!("run {model} {SHORT}")).json()["token_ids"].take()
    }
}

pub(crate) type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) data: Vec<u8>,
}

impl Tensor {
    /// Returns this BF16 tensor with the same numbers stored as F32.
    pub(crate) fn widened(self) -> Option<Self> {
        let data = self.data.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]).collect();
        Some(Self { dtype: Dtype::F32, data, ..self })
    }
}

/// A process that has ended.
#[derive(Debug)]
pub(crate) struct Done {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Done {
    pub(crate) fn of(command: &mut Command) -> Self {
        Self::after(command.spawn().unwrap())
    }

    pub(crate) fn fed(command: &mut Command, input: &[u8]) -> Self {
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        Self::after(child)
    }

    pub(crate) fn after(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub(crate) fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    /// Asserts that the command succeeded with one JSON object on standard output and nothing else, and returns that.
    #[track_caller]
    pub(crate) fn json(self) -> Value {
        Value::Object(serde_json::from_str(&self.succeeded().stdout).unwrap())
    }

    /// Asserts that standard error has all of `words`.
    #[track_caller]
    pub(crate) fn said(self, words: &[&str]) -> Self {
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{words:?} are not all in:\n{}", self.stderr);
        self
    }

    /// Asserts that the command printed no result, and failed with a message and advice that have all of `words`.
    #[track_caller]
    pub(crate) fn failed(self, words: &[&str]) {
        assert_eq!((self.status, self.stdout.as_str()), (Some(1), ""), "{}", self.stderr);
        self.said(&["error: ", "\n  help: "]).said(words);
    }
}
