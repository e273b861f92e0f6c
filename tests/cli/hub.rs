//! Tests downloading models from a mock hub on the loopback interface.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, channel};
use std::{fs, thread};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use crate::sandbox::{Done, SHORT, Sandbox, Tensor};

/// A mock hub, which serves one folder as every repository.
struct Hub {
    url: String,
    fetched: Receiver<String>,
}

impl Hub {
    fn serve(dir: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (log, fetched) = channel();
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                answer(&stream, &dir, |file| log.send(file.to_owned()).unwrap());
            }
        });
        Self { url, fetched }
    }

    fn dsc(&self, sandbox: &Sandbox, line: &str) -> Done {
        Done::of(sandbox.command(line).env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.url))
    }

    /// The files that were downloaded since the last call.
    fn fetched(&self) -> Vec<String> {
        self.fetched.try_iter().collect()
    }
}

fn answer(mut stream: &TcpStream, dir: &Path, on_download: impl FnOnce(&str)) {
    let lines: Vec<_> = BufReader::new(stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
    let file = lines[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
    let (head, mut body) = match fs::read(dir.join(file)) {
        Ok(bytes) => {
            let (etag, commit) = (git_object_id(&bytes), "c".repeat(40));
            (format!("200 OK\r\netag: \"{etag}\"\r\nx-repo-commit: {commit}"), bytes)
        }
        Err(_) => ("404 Not Found\r\nx-error-code: EntryNotFound".to_owned(), Vec::new()),
    };
    let head = format!("HTTP/1.1 {head}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
    if lines[0].starts_with("GET") {
        on_download(file);
    } else {
        body.clear();
    }
    stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
}

fn git_object_id(bytes: &[u8]) -> String {
    let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &object).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_socks_proxy_is_not_bypassed() {
    let sandbox = Sandbox::with(&["llama"]);
    let hub = Hub::serve(sandbox.path("llama"));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (proxy, dir) = (format!("socks5://{}", listener.local_addr().unwrap()), sandbox.path("llama"));
    let (log, proxied) = channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            // The proxy grants the greeting and the request for an IPv4 address, and then answers in the hub's place.
            for (length, reply) in [(3, &[5, 0][..]), (10, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])] {
                stream.read_exact(&mut vec![0; length]).unwrap();
                stream.write_all(reply).unwrap();
            }
            answer(&stream, &dir, |file| log.send(file.to_owned()).unwrap());
        }
    });
    let mut plan = sandbox.command("plan owner/tiny");
    Done::of(plan.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &hub.url).env("all_proxy", proxy)).succeeded();
    assert_eq!(Vec::from_iter(proxied.try_iter()), ["config.json"]);
    assert!(hub.fetched().is_empty());
}

#[test]
fn a_model_is_fetched_only_as_far_as_it_is_needed() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let hub = Hub::serve(sandbox.path("v2-lite"));
    hub.dsc(&sandbox, "plan smollm2-135m").succeeded();
    assert!(hub.fetched().is_empty());

    hub.dsc(&sandbox, "plan owner/tiny").succeeded();
    hub.dsc(&sandbox, "compile owner/tiny").succeeded();
    hub.dsc(&sandbox, &format!("run owner/tiny --random-weights {SHORT}")).succeeded();
    assert_eq!(hub.fetched(), ["config.json"]);

    let reply = hub.dsc(&sandbox, &format!("run tiny.dsc {SHORT}")).said(&["1.03 MB of owner/tiny", "fits"]).json();
    assert_eq!(reply["token_ids"], sandbox.tokens("v2-lite"));
    assert_eq!(hub.fetched().iter().filter(|file| file.ends_with(".safetensors")).count(), 2);

    for model in ["owner/tiny", "https://huggingface.co/owner/tiny/tree/main", "hf.co/owner/tiny"] {
        assert_eq!(sandbox.dsc(&format!("run {model} {SHORT}")).json(), reply, "{model}, offline");
    }
}

#[test]
fn formats_are_learnt_from_the_download() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.edit_tensor("llama/model.safetensors", "lm_head.weight", Tensor::widened);
    let reply = Hub::serve(sandbox.path("llama")).dsc(&sandbox, &format!("run owner/tiny {SHORT}")).json();
    assert_eq!(reply["token_ids"], sandbox.tokens("llama"));
}

#[test]
fn a_model_that_cannot_fit_is_refused_before_its_download() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.edit_json("llama/config.json", |config| config["head_dim"] = 4096.into());
    let hub = Hub::serve(sandbox.path("llama"));
    hub.dsc(&sandbox, &format!("run owner/tiny --max-context 100000000 --max-batch 8 {SHORT}"))
        .failed(&["TB of memory"]);
    assert!(!hub.fetched().contains(&"model.safetensors".to_owned()));
}

#[test]
fn a_foreign_quantisation_is_refused_before_its_download() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("llama/hf_quant_config.json", r#"{"quantization": {"quant_algo": "NVFP4"}}"#);
    let hub = Hub::serve(sandbox.path("llama"));
    for command in ["plan owner/tiny", "run owner/tiny --prompt Hi"] {
        hub.dsc(&sandbox, command).failed(&["hf_quant_config.json", "NVFP4"]);
    }
    assert!(!hub.fetched().contains(&"model.safetensors".to_owned()));
}

#[test]
fn a_model_that_is_not_cached_needs_the_network() {
    Sandbox::with(&[]).dsc("run --prompt Hi").failed(&["SmolLM2-135M-Instruct", "HF_HUB_OFFLINE"]);
}
