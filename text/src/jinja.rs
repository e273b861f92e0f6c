//! Jinja as transformers sets it up for chat templates, with limits on its steps and its output.

mod methods;
mod python;

use std::error::Error as _;
use std::fmt::Write as _;
use std::io;

use chrono::{DateTime, FixedOffset, Local};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::{Deserialize, Serialize};

/// The most steps that rendering may take. DeepSeek's templates take about a hundred per message.
const MAX_STEPS: u64 = 10_000_000;
const MAX_OUTPUT_MIB: usize = 64;

/// Why a template gave no prompt.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum Failure {
    /// The template called `raise_exception` with this message.
    Raised(String),
    /// The template has an error, or broke a limit.
    Broken(String),
}

/// A template with its variables, which is all that a worker process needs to render it.
#[derive(Deserialize, Serialize)]
pub(crate) struct Rendering {
    source: String,
    variables: serde_json::Value,
    /// The local time, as RFC 3339 writes it. Finding the time zone takes a lock, which a forked worker must not do.
    now: String,
}

impl Rendering {
    pub(crate) fn new(source: &str, variables: serde_json::Value) -> Self {
        Self { source: replace_generation_tags(source), variables, now: Local::now().to_rfc3339() }
    }

    /// Renders the template. Only a worker may call this, as nothing here limits time or memory.
    pub(crate) fn run(self) -> Result<String, Failure> {
        let now = DateTime::parse_from_rfc3339(&self.now).map_err(|error| Failure::Broken(error.to_string()))?;
        let (environment, mut output) = (environment(now), LimitedOutput(Vec::new()));
        environment
            .template_from_named_str("template", &self.source)?
            .render_captured_to(&self.variables, &mut output)?;
        String::from_utf8(output.0).map_err(|error| Failure::Broken(error.to_string()))
    }
}

fn environment<'source>(now: DateTime<FixedOffset>) -> Environment<'source> {
    let mut env = Environment::new();
    env.set_trim_blocks(true);
    env.set_lstrip_blocks(true);
    env.set_fuel(Some(MAX_STEPS));
    env.set_unknown_method_callback(methods::call);
    env.set_formatter(|output, _, value| Ok(output.write_str(&python::str(value)?)?));
    env.add_filter("string", python::str);
    env.add_filter("tojson", python::tojson);
    env.add_function("raise_exception", raise_exception);
    env.add_function("strftime_now", move |format: &str| strftime(now, format));
    // Jinja and minijinja disagree here about none, strings and maps.
    env.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    env.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String)
    });
    env
}

/// Replaces each `{% generation %}` block, which marks the assistant's text for training and renders as its body. A
/// block that is always taken does the same, and keeps the tag's effect on the white space around it.
fn replace_generation_tags(source: &str) -> String {
    let tags = source.split_inclusive("%}").map(|chunk| {
        let Some((before, tag)) = chunk.rsplit_once("{%") else { return chunk.into() };
        match tag.trim_matches(|c: char| c.is_whitespace() || "-+%}".contains(c)) {
            word @ "generation" => format!("{before}{{%{}", tag.replace(word, "if true")),
            word @ "endgeneration" => format!("{before}{{%{}", tag.replace(word, "endif")),
            _ => chunk.into(),
        }
    });
    tags.collect()
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
}

fn strftime(time: DateTime<FixedOffset>, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", time.format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("{format:?} is not a time format")))?;
    Ok(text)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
        if let Some(Raised(message)) = causes.find_map(|cause| cause.downcast_ref()) {
            return Self::Raised(message.clone());
        }
        Self::Broken(match error.kind() {
            ErrorKind::OutOfFuel => format!("it did not finish within {MAX_STEPS} steps"),
            ErrorKind::WriteFailure => format!("it wrote more than {MAX_OUTPUT_MIB} MiB"),
            _ => error.to_string(),
        })
    }
}

struct LimitedOutput(Vec<u8>);

impl io::Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_MIB << 20 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
