//! A running `dsc serve`, and a client that does no more than it is told.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const TEXT: &str = "/v1/completions";
pub(crate) const RESPONSES: &str = "/v1/responses";
pub(crate) const MESSAGES: &str = "/v1/messages";

/// Only a test that is about to fail waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);

pub(crate) struct Server {
    pub(crate) process: Child,
    pub(crate) address: String,
    /// What the server wrote to standard error before it listened.
    pub(crate) greeting: String,
    stderr: BufReader<ChildStderr>,
    _sandbox: Sandbox,
}

impl Server {
    /// Starts a server with the arguments in `line`, the first of which is the name of a miniature checkpoint.
    pub(crate) fn start(line: &str) -> Self {
        Self::start_with(line, |_, _| {})
    }

    pub(crate) fn start_with(line: &str, adjust: impl FnOnce(&Sandbox, &mut Command)) -> Self {
        let sandbox = Sandbox::with(&[line.split(' ').next().unwrap()]);
        // The models are tiny, and other tests need the other cores.
        let mut command = sandbox.command(&format!("serve --port 0 --threads 1 --max-context 1024 {line}"));
        adjust(&sandbox, &mut command);
        Self::spawn(&mut command, sandbox)
    }

    pub(crate) fn spawn(command: &mut Command, sandbox: Sandbox) -> Self {
        let mut process = command.spawn().unwrap();
        let (mut stderr, mut greeting) = (BufReader::new(process.stderr.take().unwrap()), String::new());
        while stderr.read_line(&mut greeting).unwrap() > 0 && !greeting.contains("listening on") {}
        let address = greeting.split_once("listening on http://").map(|(_, address)| address.trim().to_owned());
        let server = Self { process, address: address.unwrap_or_default(), greeting, stderr, _sandbox: sandbox };
        assert!(!server.address.is_empty(), "{}", server.greeting);
        server
    }

    /// Sends a request in HTTP/1.0, whose response has no chunks and ends with its connection.
    pub(crate) fn send(&self, request: &str, headers: &str, body: &[u8]) -> Call {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!("{request} HTTP/1.0\r\n{headers}content-length: {}\r\n\r\n", body.len());
        socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
        Call(BufReader::new(socket))
    }

    pub(crate) fn begin(&self, path: &str, body: &Value) -> Call {
        self.send(&format!("POST {path}"), "", body.to_string().as_bytes())
    }

    pub(crate) fn post(&self, path: &str, body: &Value) -> Response {
        self.begin(path, body).finish()
    }

    pub(crate) fn get(&self, path: &str) -> Response {
        self.send(&format!("GET {path}"), "", b"").finish()
    }

    /// Reads the log up to the next line that has `words`, and gives that line.
    #[track_caller]
    pub(crate) fn logged(&mut self, words: &str) -> String {
        (&mut self.stderr).lines().map(Result::unwrap).find(|line| line.contains(words)).expect(words)
    }

    pub(crate) fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").body;
        let value = text.lines().find_map(|line| line.strip_prefix(&format!("dsc_{name} ")));
        value.unwrap_or_else(|| panic!("no {name} in:\n{text}")).parse().unwrap()
    }

    #[track_caller]
    pub(crate) fn await_metric(&self, name: &str, value: f64) {
        let start = Instant::now();
        while self.metric(name) != value {
            assert!(start.elapsed() < PATIENCE, "{name} is {}, not {value}", self.metric(name));
            thread::sleep(Duration::from_millis(2));
        }
    }

    #[track_caller]
    pub(crate) fn await_all_pages_free(&self) {
        self.await_metric("requests_waiting", 0.0);
        self.await_metric("requests_running", 0.0);
        self.await_metric("cache_pages_free", self.metric("cache_pages"));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        self.process.wait().unwrap();
    }
}

pub(crate) fn signal(process: &Child, signal: i32) {
    // SAFETY: this takes no memory, and the process is our child and has not been waited for.
    assert_eq!(unsafe { libc::kill(process.id().cast_signed(), signal) }, 0);
}

/// A request whose response is still to be read. Dropping it hangs up.
pub(crate) struct Call(BufReader<TcpStream>);

impl Call {
    /// Waits for the first byte of the response, and leaves it unread.
    pub(crate) fn accepted(mut self) -> Self {
        self.0.fill_buf().unwrap();
        self
    }

    /// Reads up to the end of the next event, and returns what came before too.
    pub(crate) fn next_event(&mut self) -> String {
        let mut text = String::new();
        while self.0.read_line(&mut text).unwrap() > 0 && !text.ends_with("}\n\n") {}
        text
    }

    pub(crate) fn rest(mut self) -> String {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        text
    }

    pub(crate) fn finish(self) -> Response {
        let text = self.rest();
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no response: {text}"));
        Response { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head: head.into(), body: body.into() }
    }
}

#[derive(Debug)]
pub(crate) struct Response {
    pub(crate) status: u16,
    pub(crate) head: String,
    pub(crate) body: String,
}

impl Response {
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub(crate) fn events(&self) -> Vec<Value> {
        assert!(self.status == 200 && self.head.contains("text/event-stream"), "{self:?}");
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|&data| data != "[DONE]");
        data.map(|json| serde_json::from_str(json).unwrap()).collect()
    }

    /// Asserts that the response has this status, and an error whose message has all of `words`. Returns its body.
    #[track_caller]
    pub(crate) fn refused(&self, status: u16, words: &[&str]) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        let body: Value = serde_json::from_str(&self.body).unwrap();
        let message = body["error"]["message"].as_str().unwrap();
        assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
        assert!(body["error"]["type"].is_string() && self.head.contains("application/json"));
        body
    }
}

/// `base`, with the fields of `more` added or replaced.
pub(crate) fn with(base: &Value, more: Value) -> Value {
    let mut merged = base.clone();
    more.as_object().unwrap().iter().for_each(|(key, value)| merged[key] = value.clone());
    merged
}

/// A short request that the chat API and Anthropic's both take, and that gives the same every time.
pub(crate) fn question(text: &str) -> Value {
    json!({"messages": [{"role": "user", "content": text}], "max_tokens": 12, "temperature": 0, "ignore_eos": true})
}

/// Ids that all the models have, and that differ with `seed` from the first on.
pub(crate) fn ids(seed: usize, len: usize) -> Vec<usize> {
    (0..len).map(|position| 5 + (seed * 7 + position * position * 31 + position * (seed + 1)) % 293).collect()
}

pub(crate) fn completion(prompt: &[usize], max_tokens: usize) -> Value {
    json!({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true, "logprobs": 2})
}

/// The strings at `pointer` in those `events` that have one, joined.
pub(crate) fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}
