//! Connections that say nothing, dribble or hoard memory, and the processes that the server keeps.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::time::Duration;
use std::{fs, io, thread};

use serde_json::json;

use crate::server::{CHAT, PATIENCE, Server, question, with};

/// A connection that has sent `start` and then waits.
fn stalled(server: &Server, start: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&server.address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(start.as_bytes()).unwrap();
    socket
}

fn head(length: usize) -> String {
    format!("POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n")
}

#[test]
fn a_connection_that_is_silent_or_dribbles_is_closed() {
    let server = Server::start("llama --read-timeout 0.5");
    let answered = "GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n";
    let silent = [("", ""), ("POST /v1/ch", ""), (answered, "HTTP/1.1 200"), (&head(9), "HTTP/1.1 408")]
        .map(|(start, response)| (stalled(&server, start), response));
    // Neither pauses for as long as the timeout, and neither is done before the test's patience is.
    for start in ["GET /health HTTP/1.1\r\nx: ", &head(1 << 20)] {
        let mut socket = stalled(&server, start);
        let pause = || thread::sleep(Duration::from_millis(20));
        assert!((0..10_000).inspect(|_| pause()).any(|_| socket.write_all(b" ").is_err()), "{start}");
    }
    for (mut socket, response) in silent {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        assert!(text.starts_with(response), "{text}");
    }
}

#[test]
fn more_idle_connections_than_descriptors_lock_nobody_out() {
    let server = Server::start_with("llama --read-timeout 3600", |_, command| {
        let limit = || {
            // SAFETY: the limit outlives the call.
            let status = unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 64, rlim_max: 128 }) };
            if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
        };
        // SAFETY: `limit` makes only a system call, which a forked child may.
        unsafe { command.pre_exec(limit) };
    });
    // Each kind alone would take all the connections.
    let starts = ["POST /v1/ch", "", &(head(9) + "{")];
    let mut idle: Vec<_> = (0..210).map(|nth| stalled(&server, starts[nth % 3])).collect();
    server.post(CHAT, &question("Hi")).json();
    assert!(idle[..3].iter_mut().all(|oldest| oldest.read(&mut [0]).unwrap() == 0));
    let limits = fs::read_to_string(format!("/proc/{}/limits", server.process.id())).unwrap();
    let open_files = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(open_files.split_whitespace().next(), Some("128"));
}

#[test]
fn bodies_in_flight_share_a_bound_that_keeps_no_small_one_out() {
    const LARGEST: usize = 200_000;
    let server = Server::start(&format!("llama --max-body {LARGEST} --read-timeout 3600"));
    let large = with(&question("Hi"), json!({"max_tokens": 1, "user": " ".repeat(LARGEST - 200)}));
    let mut unfinished = Vec::new();
    while server.post(CHAT, &large).status == 200 {
        assert!(unfinished.len() < 200);
        unfinished.push(stalled(&server, &(head(LARGEST) + &" ".repeat(LARGEST - 1))));
        server.get("/health").json();
    }
    assert!(unfinished.len() >= 16, "{}", unfinished.len());
    server.post(CHAT, &question("Hi")).json();
    drop(unfinished);
    assert!((0..10_000).any(|_| server.post(CHAT, &large).status == 200));
    assert!(server.metric(r#"http_responses_total{status="429"}"#) >= 1.0);
}

/// The ids of the server's children that have not ended.
fn workers(server: &Server) -> Vec<i32> {
    let parent = format!("PPid:\t{}\n", server.process.id());
    let is_worker = |id: &i32| {
        let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
        status.contains(&parent) && !status.contains("State:\tZ")
    };
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok()).filter(is_worker).collect()
}

#[test]
fn one_worker_serves_all_templates_and_schemas_and_is_replaced_if_it_dies() {
    let server = Server::start("llama");
    let first = workers(&server);
    assert_eq!(first.len(), 1);
    assert_eq!(fs::read(format!("/proc/{}/cmdline", first[0])).unwrap(), b"dsc-text-worker\0");
    let constrained = with(&question("Hi"), json!({"response_format": {"type": "json_object"}}));
    let ask = || [&question("Hi"), &constrained].map(|request| server.post(CHAT, request).json()["choices"].clone());
    let replies = ask();
    assert_eq!((ask(), workers(&server)), (replies.clone(), first.clone()));

    // SAFETY: this takes no memory, and the process is a child of our server that has not been waited for.
    assert_eq!(unsafe { libc::kill(first[0], libc::SIGKILL) }, 0);
    while !workers(&server).is_empty() {
        thread::yield_now();
    }
    assert_eq!(ask(), replies);
    assert_eq!(workers(&server).len(), 1);
}
