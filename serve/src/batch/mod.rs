//! Answers a file of requests, in the form of OpenAI's Batch API.

mod files;

use std::collections::HashMap;
use std::path::Path;

use axum::http::StatusCode;
use dsc_engine::{Engine, Generation};
use serde_json::{Value, json};

pub use self::files::BatchError;
use self::files::{Line, Results, read_requests};
use crate::access::Caller;
use crate::endpoints::{CHAT, COMPLETIONS, ENDPOINTS, MESSAGES, RESPONSES, Reader};
use crate::error::{ApiError, Result, Vendor};
use crate::json::Node;
use crate::prepare::ServedModel;
use crate::respond::Protocol;
use crate::settings::Model;
use crate::transcript::Transcript;

/// The most replies that one line may ask for. All of them are held in memory at once.
const MAX_REPLIES: usize = 1024;

/// The requests of a file that have no result yet, and the file that their results go to.
pub struct Batch {
    lines: Vec<Line>,
    total: usize,
    results: Results,
}

/// The identifiers that a result repeats from its request.
struct Label {
    id: String,
    line: usize,
    custom_id: Value,
}

/// A request that the engine is working on.
struct Running {
    label: Label,
    protocol: Box<dyn Protocol>,
    transcript: Transcript,
}

impl Batch {
    /// Reads the requests in `input`, and skips those whose results `output` has. `model` is a fingerprint of the
    /// model, so that another model's results are not taken for this one's.
    pub fn open(input: &Path, output: &Path, model: &str) -> Result<Self, BatchError> {
        let mut lines = read_requests(input, model)?;
        let total = lines.len();
        Ok(Self { results: Results::open(output, &mut lines)?, lines, total })
    }

    /// How many requests the input has.
    pub fn total(&self) -> usize {
        self.total
    }

    /// How many requests have no result yet.
    pub fn pending(&self) -> usize {
        self.lines.len()
    }

    /// Answers the pending requests. It writes each result as soon as that is whole, and then tells `on_result` whether
    /// it is a success.
    pub fn run(self, model: Model, engine: &mut Engine, mut on_result: impl FnMut(bool)) -> Result<(), BatchError> {
        let (served, Self { lines, mut results, .. }) = (ServedModel::new(model)?, self);
        let mut write =
            |result: Value| results.add(&result).map(|()| on_result(result["response"]["status_code"] == 200));
        let session = engine.session();
        // As many replies wait as can run, so that no slot stays empty and the scheduler can choose among them.
        let window = 2 * session.options().limits.max_batch * session.executable().layout.dp;
        let (mut lines, mut running, mut owners) = (lines.into_iter().peekable(), HashMap::new(), HashMap::new());
        while lines.peek().is_some() || !running.is_empty() {
            while let Some(line) = lines.next_if(|_| owners.len() < window) {
                match start(&served, &line) {
                    Err(result) => write(result)?,
                    Ok((request, generations)) => {
                        let ids = generations.into_iter().map(|generation| engine.submit(generation));
                        owners.extend(ids.enumerate().map(|(choice, id)| (id, (line.number, choice))));
                        running.insert(line.number, request);
                    }
                }
            }
            engine.step(None);
            // The requests that a lost rank has failed get no result, so that another run takes them up.
            engine.session().check_ranks().map_err(dsc_engine::Error::from)?;
            for (id, event) in engine.take_events() {
                let Some(&(line, choice)) = owners.get(&id) else { continue };
                let Running { label, protocol, transcript } = running.get_mut(&line).expect("a reply has its request");
                let event = match event {
                    // The model itself has failed, so these requests too are left for another run.
                    Err(error) if error.is_lasting() => return Err(error.into()),
                    event => event.map_err(|error| ApiError::internal(error.to_string())),
                };
                let result = match transcript.record(Some((choice, event)), |_, _, _| {}) {
                    Ok(()) if !transcript.is_whole() => continue,
                    Ok(()) => label.answered(StatusCode::OK, protocol.whole(transcript)),
                    Err(error) => label.refused(error, protocol.vendor()),
                };
                write(result)?;
                running.remove(&line);
                owners.extract_if(|_, (owner, _)| *owner == line).for_each(|(id, _)| engine.cancel(id));
            }
        }
        Ok(())
    }
}

/// Prepares the replies that a line asks for. The error is the result of a line that is refused.
fn start(served: &ServedModel, line: &Line) -> Result<(Running, Vec<Generation>), Value> {
    let mut label =
        Label { id: line.id.clone(), line: line.number, custom_id: format!("request-{}", line.ordinal).into() };
    let text = line.text.as_ref().ok_or_else(|| label.malformed("is not valid UTF-8"))?;
    let mut bytes = text.as_bytes().to_vec();
    dsc_text::replace_lone_surrogates(&mut bytes);
    let json: Value = serde_json::from_slice(&bytes).map_err(|cause| {
        label.malformed(&format!("is not valid JSON: {cause}").replace(" line 1 column", " column"))
    })?;
    if let Some(custom_id) = json.get("custom_id") {
        label.custom_id = custom_id.clone();
    }
    let (path, read, body) = endpoint(&json).map_err(|problem| label.malformed(&problem))?;
    let prepare = || {
        let (api_request, protocol) = read(&Node::root(body)?)?;
        if api_request.replies() > MAX_REPLIES {
            let message =
                format!("n and prompt ask for {} replies; a line may ask for {MAX_REPLIES}", api_request.replies());
            return Err(ApiError::invalid(message).about("n"));
        }
        Ok((served.prepare(&api_request, served.encode(&api_request)?, Caller::default())?, api_request, protocol))
    };
    let vendor = if path == MESSAGES { Vendor::Anthropic } else { Vendor::OpenAi };
    let (replies, api_request, protocol) = prepare().map_err(|error| label.refused(error, vendor))?;
    let transcript = Transcript::new(served, &api_request, &replies);
    Ok((Running { label, protocol, transcript }, replies.into_iter().map(|reply| reply.generation).collect()))
}

/// Finds a line's URL path, the reader for that path, and the body. For a line that is just a body, its keys imply the
/// path.
fn endpoint(line: &Value) -> Result<(&'static str, Reader, &Value), String> {
    if line.get("method").is_some_and(|method| !method.as_str().is_some_and(|name| name.eq_ignore_ascii_case("POST"))) {
        return Err(format!("has the method {}; it must be POST", line["method"]));
    }
    let body = line.get("body").unwrap_or(line);
    let by_keys = [("messages", CHAT), ("prompt", COMPLETIONS), ("input", RESPONSES)];
    let implied = by_keys.into_iter().find(|(key, _)| body.get(key).is_some()).map(|(_, path)| Value::from(path));
    let url =
        line.get("url").or(implied.as_ref()).ok_or("is not a request: it has no url, messages, prompt or input")?;
    let (path, read) = ENDPOINTS.into_iter().find(|(path, _)| url == path).ok_or_else(|| {
        format!("has the url {url}; it must be one of {}", ENDPOINTS.map(|(path, _)| path).join(", "))
    })?;
    Ok((path, read, body))
}

impl Label {
    fn answered(&self, status: StatusCode, body: Value) -> Value {
        self.result(json!({"status_code": status.as_u16(), "request_id": self.id, "body": body}), Value::Null)
    }

    fn refused(&self, mut error: ApiError, vendor: Vendor) -> Value {
        error.message = format!("line {}: {}", self.line, error.message);
        self.answered(error.status, error.json(vendor))
    }

    fn malformed(&self, problem: &str) -> Value {
        let message = format!("line {} {problem}", self.line);
        self.result(Value::Null, json!({"code": "invalid_line", "message": message, "line": self.line}))
    }

    fn result(&self, response: Value, error: Value) -> Value {
        json!({"id": self.id, "custom_id": self.custom_id, "response": response, "error": error})
    }
}
