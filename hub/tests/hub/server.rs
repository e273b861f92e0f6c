//! A loopback HTTP server, and a hub's answers for it to give.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use ring::digest::{SHA256, digest};

pub(crate) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) is_get: bool,
    pub(crate) path: String,
    pub(crate) offset: usize,
    /// The last byte of the range, if it has an end.
    pub(crate) last: Option<usize>,
    pub(crate) authorization: Option<String>,
}

impl Request {
    pub(crate) fn file(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }

    pub(crate) fn without_range(&self) -> Request {
        Request { offset: 0, last: None, ..self.clone() }
    }

    fn read(stream: &TcpStream) -> Request {
        let lines: Vec<_> = BufReader::new(stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
        let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        Request {
            is_get: lines[0].starts_with("GET"),
            path: lines[0].split(' ').nth(1).unwrap().to_owned(),
            offset: range.map_or(0, |(first, _)| first.parse().unwrap()),
            last: range.and_then(|(_, last)| last.parse().ok()),
            authorization: header("authorization: ").map(str::to_owned),
        }
    }
}

pub(crate) struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    gate: Option<Arc<Gate>>,
}

impl Reply {
    pub(crate) fn status(status: u16) -> Reply {
        Reply { status, headers: Vec::new(), body: Vec::new(), gate: None }.with("content-length", 0)
    }

    /// Closes the connection with no answer.
    pub(crate) fn hang_up() -> Reply {
        Reply::status(0)
    }

    /// What a hub that holds `files` answers.
    pub(crate) fn from_files(files: &[(&str, Vec<u8>)], request: &Request) -> Reply {
        let Some((_, bytes)) = files.iter().find(|(name, _)| *name == request.file()) else {
            return Reply::status(404).with("x-error-code", "EntryNotFound");
        };
        let (reply, body) = match request.last.map(|last| last.min(bytes.len() - 1)) {
            None => (Reply::status(200), &bytes[..]),
            Some(last) => {
                let range = format!("bytes {}-{last}/{}", request.offset, bytes.len());
                (Reply::status(206).with("content-range", range), &bytes[request.offset..=last])
            }
        };
        Reply { body: body.to_vec(), ..reply }
            .with("content-length", body.len())
            .with("etag", format!("W/\"{}\"", sha256(bytes)))
            .with("x-repo-commit", COMMIT)
    }

    pub(crate) fn with(self, name: &'static str, value: impl ToString) -> Reply {
        let mut reply = self.without(name);
        reply.headers.push((name, value.to_string()));
        reply
    }

    pub(crate) fn without(mut self, name: &str) -> Reply {
        self.headers.retain(|(key, _)| *key != name);
        self
    }

    /// Drops the connection after this many bytes of the body.
    pub(crate) fn cut_after(mut self, bytes: usize) -> Reply {
        self.body.truncate(bytes);
        self
    }

    pub(crate) fn behind(self, gate: &Arc<Gate>) -> Reply {
        Reply { gate: Some(Arc::clone(gate)), ..self }
    }

    fn write(&self, mut stream: &TcpStream, with_body: bool) {
        if self.status == 0 {
            return;
        }
        if let Some(gate) = &self.gate {
            gate.pass();
        }
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("HTTP/1.1 {} Mock\r\nconnection: close\r\n{headers}\r\n", self.status);
        // A client that has refused the headers hangs up early.
        let _ = stream.write_all(&[head.as_bytes(), if with_body { &self.body } else { &[] }].concat());
    }
}

/// Holds replies back until some number of connections wait for one at the same time.
pub(crate) struct Gate {
    needed: usize,
    /// How many wait now, and the most that ever did.
    waiting: Mutex<(usize, usize)>,
    arrived: Condvar,
}

impl Gate {
    pub(crate) fn opening_for(needed: usize) -> Arc<Gate> {
        Arc::new(Gate { needed, waiting: Mutex::default(), arrived: Condvar::new() })
    }

    pub(crate) fn most_at_once(&self) -> usize {
        self.waiting.lock().unwrap().1
    }

    fn pass(&self) {
        let mut waiting = self.waiting.lock().unwrap();
        *waiting = (waiting.0 + 1, waiting.1.max(waiting.0 + 1));
        self.arrived.notify_all();
        // The limit makes a client with too few connections fail its test instead of hanging it.
        let limit = Duration::from_secs(30);
        self.arrived.wait_timeout_while(waiting, limit, |(_, most)| *most < self.needed).unwrap().0.0 -= 1;
    }
}

pub(crate) struct Server {
    pub(crate) url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(crate) fn start(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Server { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = Arc::clone(&server.requests);
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let request = Request::read(&stream);
                requests.lock().unwrap().push(request.clone());
                let reply = answer(&request);
                thread::spawn(move || reply.write(&stream, request.is_get));
            }
        });
        server
    }

    /// The requests since the last call.
    pub(crate) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    /// Where each download of `file` since the last call was asked to start.
    pub(crate) fn take_offsets(&self, file: &str) -> Vec<usize> {
        self.take_requests().iter().filter(|it| it.is_get && it.file() == file).map(|it| it.offset).collect()
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
