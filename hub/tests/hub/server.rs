//! A loopback HTTP server, and a hub's answers for it to give.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use ring::digest::{SHA256, digest};

pub(crate) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) is_get: bool,
    pub(crate) path: String,
    pub(crate) offset: usize,
    pub(crate) authorization: Option<String>,
}

impl Request {
    pub(crate) fn file(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }

    fn read(stream: &TcpStream) -> Request {
        let lines: Vec<_> = BufReader::new(stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
        let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
        Request {
            is_get: lines[0].starts_with("GET"),
            path: lines[0].split(' ').nth(1).unwrap().to_owned(),
            offset: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
            authorization: header("authorization: ").map(str::to_owned),
        }
    }
}

pub(crate) struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
}

impl Reply {
    pub(crate) fn status(status: u16) -> Reply {
        Reply { status, headers: Vec::new(), body: Vec::new() }.with("content-length", 0)
    }

    /// What a hub that holds `files` answers.
    pub(crate) fn from_files(files: &[(&str, Vec<u8>)], request: &Request) -> Reply {
        let Some((_, bytes)) = files.iter().find(|(name, _)| *name == request.file()) else {
            return Reply::status(404).with("x-error-code", "EntryNotFound");
        };
        let reply = match request.offset {
            0 => Reply::status(200),
            offset => {
                Reply::status(206).with("content-range", format!("bytes {offset}-{}/{}", bytes.len() - 1, bytes.len()))
            }
        };
        Reply { body: bytes[request.offset..].to_vec(), ..reply }
            .with("content-length", bytes.len() - request.offset)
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

    fn write(&self, mut stream: &TcpStream, with_body: bool) {
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("HTTP/1.1 {} Mock\r\nconnection: close\r\n{headers}\r\n", self.status);
        // A client that has refused the headers hangs up early.
        let _ = stream.write_all(&[head.as_bytes(), if with_body { &self.body } else { &[] }].concat());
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
                answer(&request).write(&stream, request.is_get);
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
