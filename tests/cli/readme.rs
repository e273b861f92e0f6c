//! The README's commands, as they are written there.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use crate::sandbox::{Done, Sandbox, data};
use crate::shell::bash;

const README: &str = include_str!("../../README.md");

/// Each command that runs dsc, without its comment.
fn commands() -> Vec<String> {
    let lines = README.split("```sh\n").skip(1).flat_map(|block| block.split("```").next().unwrap().lines());
    let lines = lines.map(|line| line.split(" #").next().unwrap().trim().replace("cargo run --release --", "dsc"));
    lines.filter(|line| line.starts_with("dsc ")).collect()
}

/// A `model.toml` makes a miniature the default model, and a folder hides the built-in of its name, so nothing
/// is downloaded.
#[test]
fn each_command_works() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("model.gguf", std::fs::read(data("gguf/llama.gguf")).unwrap());
    sandbox.copy("llama", "DIR");
    sandbox.copy("llama", "granite-3.1-1b-a400m");
    sandbox.write("model.toml", "[model]\nsource = 'llama'\n[limits]\nmax_context = 128\nprefill_chunk = 16\n");
    assert!(commands().len() > 8, "{:?}", commands());
    for line in commands() {
        let done = match line.split(' ').nth(1).unwrap() {
            "serve" => {
                answers_a_request(&sandbox, &line);
                continue;
            }
            "chat" => Done::fed(&mut bash(&sandbox, &line), b"Hello\n").said(&["reply: "]),
            "plan" if line.contains("--fit") => Done::of(&mut bash(&sandbox, &format!("{line} --prefill-chunk 1"))),
            "tune" => Done::of(&mut bash(&sandbox, &format!("{line} --budget 0"))),
            _ => Done::of(&mut bash(&sandbox, &line)),
        };
        let is_silent = done.stdout.is_empty() && !line.contains(" -o ");
        assert!(done.status == Some(0) && !is_silent, "{line}: {done:?}");
    }
}

/// The usual port may be taken, so the server is given any that is free.
fn answers_a_request(sandbox: &Sandbox, line: &str) {
    let mut server = bash(sandbox, &format!("exec {line} --port 0")).spawn().unwrap();
    let mut remarks = BufReader::new(server.stderr.take().unwrap()).lines().map_while(Result::ok);
    let address = remarks.find_map(|remark| Some(remark.strip_prefix("listening on http://")?.to_owned()));
    let response = address.map(|address| {
        let (mut socket, mut response) = (TcpStream::connect(address)?, String::new());
        let body = r#"{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}"#;
        write!(socket, "POST /v1/chat/completions HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len())?;
        socket.read_to_string(&mut response).map(|_| response)
    });
    server.kill().and_then(|()| server.wait()).unwrap();
    assert!(matches!(&response, Some(Ok(text)) if text.contains("\"choices\"")), "{line}: {response:?}");
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct, 270 MB, unless the hub's cache has it; scripts/test runs it"]
fn the_first_command_answers_from_an_empty_folder() {
    let sandbox = Sandbox::with(&[]);
    // Sampling would make the answer a matter of luck.
    let mut command = bash(&sandbox, &format!("{} --temperature 0", commands()[0]));
    // The user's own hub cache, and the way to the hub.
    let is_for_the_hub = |name: &str| !["PATH", "DSC_CACHE_DIR", "CUDA_VISIBLE_DEVICES"].contains(&name);
    command.env_remove("HF_HOME").env_remove("HF_HUB_OFFLINE");
    command.envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_for_the_hub)));
    let reply = Done::of(&mut command).succeeded().said(&["smollm2-135m"]).stdout;
    assert!(reply.contains("Paris"), "{reply}");
}

#[test]
fn its_model_toml_leads_to_the_hub() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("model.toml", README.split("```toml\n").nth(1).unwrap().split("```").next().unwrap());
    // The sandbox is offline.
    sandbox.dsc("run --prompt Hello").failed(&["HuggingFaceTB/SmolLM2-135M-Instruct"]);
}

#[test]
fn each_page_of_the_manual_is_linked() {
    for page in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap() {
        let name = page.unwrap().file_name().into_string().unwrap();
        assert!(!name.ends_with(".md") || README.contains(&format!("](docs/{name})")), "{name}");
    }
}
