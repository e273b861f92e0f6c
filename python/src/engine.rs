//! The class `Engine`, which loads a model and submits batches of requests.

use std::ffi::OsString;
use std::path::PathBuf;

use dsc::{Model, Prepared, Request, SharedEngine, embed};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::calls::{bad_value, detached, failure, in_background, refusal};
use crate::replies::Replies;
use crate::request::{Keywords, convert};

#[pyclass(frozen, module = "dsc._native")]
pub(crate) struct Engine(SharedEngine);

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, model: Option<PathBuf>, settings: Vec<(String, OsString)>) -> PyResult<Self> {
        in_background(py, move || {
            let options = embed::options_from_keywords(&settings).map_err(bad_value)?;
            let model = match model {
                Some(name) => Model::open(name, options),
                None => Model::open_default(options),
            };
            model.and_then(|model| model.load()?.into_shared()).map(Self).map_err(failure)
        })
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn device(&self) -> &str {
        self.0.device_name()
    }

    #[getter]
    fn max_context(&self) -> usize {
        self.0.max_context()
    }

    fn encode(&self, text: &Bound<'_, PyAny>) -> PyResult<Vec<u32>> {
        let (py, text) = (text.py(), convert::<String>("text", text)?);
        detached(py, || self.0.tokenizer().map_err(failure)?.encode(&text).map_err(refusal))
    }

    fn decode(&self, token_ids: &Bound<'_, PyAny>) -> PyResult<String> {
        let (py, token_ids) = (token_ids.py(), convert::<Vec<u32>>("token_ids", token_ids)?);
        detached(py, || self.0.tokenizer().map_err(failure)?.decode(&token_ids).map_err(refusal))
    }

    fn chat(&self, py: Python<'_>, conversations: Vec<String>, keywords: Keywords<'_>) -> PyResult<Replies> {
        let (request, chat) = (keywords.request()?, keywords.for_chat()?);
        self.submit(py, conversations, |messages| {
            self.0.prepare_chat(&chat.conversation(&messages)?, &request).map_err(refusal)
        })
    }

    fn generate(&self, py: Python<'_>, prompts: Vec<Bound<'_, PyAny>>, keywords: Keywords<'_>) -> PyResult<Replies> {
        // Text that is continued has no answer to set apart from its reasoning.
        let request = Request { stop_anywhere: true, ..keywords.request()? };
        self.submit(py, Prompt::all(&prompts)?, |prompt| {
            self.0.prepare(prompt.encode(&self.0)?, &request).map_err(refusal)
        })
    }

    fn score(&self, py: Python<'_>, prompts: Vec<Bound<'_, PyAny>>, keywords: Keywords<'_>) -> PyResult<Replies> {
        let top = keywords.get("logprobs")?.unwrap_or(0);
        self.submit(py, Prompt::all(&prompts)?, |prompt| {
            self.0.prepare_score(prompt.encode(&self.0)?, top).map_err(refusal)
        })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

impl Engine {
    /// Readies a request for each of `inputs`, and submits them together. If one is refused, none runs.
    fn submit<T: Send>(
        &self,
        py: Python<'_>,
        inputs: Vec<T>,
        prepare: impl Fn(T) -> PyResult<Prepared> + Sync,
    ) -> PyResult<Replies> {
        let (is_batch, mut requests) = (inputs.len() > 1, Vec::new());
        for (index, input) in inputs.into_iter().enumerate() {
            py.check_signals()?;
            match detached(py, || prepare(input)) {
                Ok(request) => requests.push(request),
                Err(error) if is_batch => return error.value(py).setattr("index", index).and(Err(error)),
                Err(error) => return Err(error),
            }
        }
        let prompts = requests.iter().map(|request| request.prompt().to_vec()).collect();
        Ok(Replies::new(self.0.submit(requests), prompts))
    }
}

/// A prompt to which no chat template is applied.
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

impl Prompt {
    fn all(prompts: &[Bound<'_, PyAny>]) -> PyResult<Vec<Self>> {
        let read = |prompt: &Bound<'_, PyAny>| match prompt.is_instance_of::<PyString>() {
            true => convert("prompt", prompt).map(Self::Text),
            false => convert("prompt", prompt).map(Self::Ids),
        };
        prompts.iter().map(read).collect()
    }

    fn encode(self, engine: &SharedEngine) -> PyResult<Vec<u32>> {
        match self {
            Self::Text(text) => engine.encode_raw(&text).map_err(refusal),
            Self::Ids(ids) => Ok(ids),
        }
    }
}
