//! Web pages, host names and keys: who gets an answer, and whose prefixes each may reuse.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::server::{CHAT, MESSAGES, Response, Server, TEXT, completion, ids, question, with};

fn post(server: &Server, path: &str, headers: &str, body: &Value) -> Response {
    server.send(&format!("POST {path}"), headers, body.to_string().as_bytes()).finish()
}

fn greet(server: &Server, header: &str) -> Response {
    post(server, CHAT, &format!("{header}\r\n"), &question("Hi"))
}

#[test]
fn only_pages_and_names_of_this_machine_are_answered_by_default() {
    let server = Server::start("llama");
    for origin in ["http://localhost:3000", "https://app.localhost", "http://127.0.0.1:5173", "http://[::1]:80"] {
        let response = greet(&server, &format!("origin: {origin}"));
        response.json();
        assert!(response.head.contains(&format!("access-control-allow-origin: {origin}")), "{response:?}");
    }
    for origin in ["https://pages.example", "null", "http://localhost.pages.example", "http://192.0.2.1", "é"] {
        let response = greet(&server, &format!("origin: {origin}"));
        assert_eq!(response.refused(403, &[origin, "--cors-origin"])["error"]["code"], "origin_not_allowed");
        assert!(!response.head.contains("access-control"), "{response:?}");
    }
    for host in ["localhost:8000", "LOCALHOST.", "[::1]:8000", "192.0.2.1:8000\r\norigin: http://192.0.2.1:8000"] {
        greet(&server, &format!("host: {host}")).json();
    }
    for host in
        ["pages.example", "127.0.0.1.pages.example", "dsc:8000", "pages.example\r\norigin: http://pages.example"]
    {
        greet(&server, &format!("host: {host}")).refused(403, &["--allowed-host"]);
    }
    let body = post(&server, MESSAGES, "host: dsc\r\n", &question("Hi")).refused(403, &["`dsc`"]);
    assert!(body["type"] == "error" && body["error"]["type"] == "permission_error");
    server.send("GET /metrics", "host: dsc\r\n", b"").finish().refused(403, &[]);
    server.send("GET /health", "host: dsc\r\n", b"").finish().json();
}

#[test]
fn flags_allow_more_and_a_preflight_needs_no_key() {
    let server = Server::start("llama --api-key k --cors-origin HTTPS://Chat.example:443/ --allowed-host DSC:8000");
    let preflight = |origin: &str| {
        let asks = "access-control-request-method: POST\r\naccess-control-request-headers: x-api-key\r\n";
        server.send(&format!("OPTIONS {CHAT}"), &format!("origin: {origin}\r\n{asks}"), b"").finish()
    };
    let allowed = preflight("https://chat.example");
    let grants = ["allow-origin: https://chat.example", "allow-methods: POST", "allow-headers: x-api-key"];
    assert!(allowed.status == 200 && grants.iter().all(|grant| allowed.head.contains(grant)), "{allowed:?}");
    preflight("http://chat.example").refused(403, &["--cors-origin"]);
    let keyless = greet(&server, "origin: https://chat.example");
    keyless.refused(401, &["API key"]);
    assert!(keyless.head.contains(grants[0]), "{keyless:?}");
    greet(&server, "x-api-key: k\r\nhost: dsc:81").json();
    greet(&server, "x-api-key: k\r\nhost: other").refused(403, &["--allowed-host"]);

    let open = Server::start("llama --cors-origin * --allowed-host *");
    greet(&open, "origin: null\r\nhost: any.example").json();
}

#[test]
fn a_flag_that_could_never_match_is_refused() {
    let sandbox = Sandbox::with(&[]);
    for flag in ["--cors-origin chat.example", "--cors-origin https://a.example/chat", "--allowed-host *.example"] {
        let done = sandbox.dsc(&format!("serve llama {flag}"));
        assert!(done.status == Some(2) && done.stderr.contains("it must be"), "{flag}: {}", done.stderr);
    }
}

/// The model with sliding windows has snapshots too, which must be as separate as its pages.
#[test]
fn each_key_and_each_salt_has_a_prefix_cache_of_its_own() {
    for line in ["llama", "v41-engram --api-key a --api-key b"] {
        let server = Server::start(line);
        let ask = |header: &str, salt: Value| {
            let body = with(&completion(&ids(0, 130), 4), json!({"cache_salt": salt}));
            post(&server, TEXT, &format!("{header}\r\n"), &body)
        };
        let scopes = [("a", json!(null)), ("b", json!(null)), ("a", json!("x")), ("a", json!("y")), ("b", json!("x"))];
        let mut choices = Vec::new();
        for (header, cached) in [("authorization: Bearer", 0), ("x-api-key:", 128)] {
            for (key, salt) in &scopes {
                let reply = ask(&format!("{header} {key}"), salt.clone()).json();
                assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], cached, "{line}: {key}, {salt}");
                choices.push(reply["choices"].clone());
            }
        }
        assert!(choices.iter().all(|choice| *choice == choices[0]), "{line}");
        ask("x-api-key: a", json!(1)).refused(400, &["cache_salt", "a string"]);
        assert_eq!(ask("x-api-key: c", json!(null)).status, if line == "llama" { 200 } else { 401 });
    }
}
