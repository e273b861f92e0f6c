//! Converts the keywords of a call, whose types the package has checked, to the facade's requests and conversations.

use std::collections::BTreeMap;
use std::path::PathBuf;

use dsc::{Conversation, Image, Penalties, Request, SamplingOptions, Thinking, ToolChoice};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;
use serde_json::Value;

use crate::calls::{bad_value, detached, refusal};

/// The keywords that were given a value. Those that hold JSON have it as text.
#[derive(FromPyObject)]
pub(crate) struct Keywords<'py>(Bound<'py, PyDict>);

/// The keywords that change a conversation, and not the request that goes with it.
pub(crate) struct ChatKeywords {
    system: Option<String>,
    tools: Vec<Value>,
    images: Vec<Image>,
    thinking: Thinking,
}

#[derive(FromPyObject)]
enum ImageSource {
    Contents(PyBackedBytes),
    File(PathBuf),
}

impl<'py> Keywords<'py> {
    pub(crate) fn request(&self) -> PyResult<Request> {
        let sampling = SamplingOptions {
            temperature: self.get("temperature")?,
            top_k: self.get("top_k")?,
            top_p: self.get("top_p")?,
            min_p: self.get("min_p")?,
        };
        let penalties = Penalties {
            repetition: self.get("repetition_penalty")?,
            frequency: self.get("frequency_penalty")?.unwrap_or_default(),
            presence: self.get("presence_penalty")?.unwrap_or_default(),
            bias: self.get::<BTreeMap<u32, f32>>("logit_bias")?.into_iter().flatten().collect(),
        };
        let tool_choice = match self.get::<String>("tool_choice")?.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            Some(name) => ToolChoice::Named(name.to_owned()),
        };
        Ok(Request {
            max_tokens: self.get("max_tokens")?,
            sampling,
            seed: self.get("seed")?,
            penalties,
            stop: self.get("stop")?.unwrap_or_default(),
            stop_anywhere: self.get("stop_anywhere")?.unwrap_or_default(),
            ignore_eos: self.get("ignore_eos")?.unwrap_or_default(),
            logprobs: self.get("logprobs")?,
            schema: self.get::<String>("schema")?.map(|text| parse_json("schema", &text)).transpose()?,
            tool_choice,
            single_tool_call: self.get("parallel_tool_calls")? == Some(false),
            ..Request::default()
        })
    }

    pub(crate) fn for_chat(&self) -> PyResult<ChatKeywords> {
        let thinking = match (self.get("thinking")?, self.get::<String>("reasoning_effort")?) {
            (Some(false), Some(_)) => Err(bad_value("`reasoning_effort` cannot be used with thinking=False".into()))?,
            (_, Some(effort)) => Thinking::With(
                effort.parse().map_err(|cause| bad_value(format!("`reasoning_effort` cannot be {effort}: {cause}")))?,
            ),
            (Some(true), None) => Thinking::On,
            (Some(false), None) => Thinking::Off,
            (None, None) => Thinking::Usual,
        };
        let read = |(index, source): (usize, &ImageSource)| match source {
            ImageSource::Contents(bytes) => Image::from_bytes(&format!("images[{index}]"), &bytes[..]).map_err(refusal),
            ImageSource::File(path) => Image::open(path).map_err(refusal),
        };
        let sources: Vec<ImageSource> = self.get("images")?.unwrap_or_default();
        let images = detached(self.0.py(), || sources.iter().enumerate().map(read).collect())?;
        let tools = self.get::<String>("tools")?.map(|text| parse_list("tools", &text)).transpose()?;
        Ok(ChatKeywords { system: self.get("system")?, tools: tools.unwrap_or_default(), images, thinking })
    }

    pub(crate) fn get<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<Option<T>> {
        self.0.get_item(name)?.map(|value| convert(name, &value)).transpose()
    }
}

impl ChatKeywords {
    /// The conversation that has these keywords, and the `messages` of a JSON array.
    pub(crate) fn conversation(&self, messages: &str) -> PyResult<Conversation> {
        let messages = parse_list("messages", messages)?;
        let mut conversation = Conversation::from_request(messages, self.tools.clone()).map_err(refusal)?;
        if let Some(system) = &self.system {
            conversation.set_system(system);
        }
        self.images.iter().for_each(|image| conversation.attach(image.clone()));
        conversation.set_thinking(self.thinking);
        Ok(conversation)
    }
}

/// Converts the argument of this `name`. A value of the right type can still fail, as a negative count does.
pub(crate) fn convert<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<T> {
    value.extract::<T>().map_err(|cause| {
        let cause: PyErr = cause.into();
        bad_value(format!("`{name}` has a value that cannot be used: {}", cause.value(value.py())))
    })
}

fn parse_json(name: &str, text: &str) -> PyResult<Value> {
    serde_json::from_str(text).map_err(|cause| bad_json(name, &cause))
}

fn parse_list(name: &str, text: &str) -> PyResult<Vec<Value>> {
    serde_json::from_str(text).map_err(|cause| bad_json(name, &cause))
}

fn bad_json(name: &str, cause: &serde_json::Error) -> PyErr {
    bad_value(format!("`{name}` cannot be read as JSON: {cause}"))
}
