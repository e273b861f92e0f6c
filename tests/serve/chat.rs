//! `dsc chat`, with its input piped in.

use std::io::{Read, Write};

use crate::sandbox::{Done, Sandbox};
use crate::server::signal;

const GREEDY: &str = "--exact --max-tokens 8 --temperature 0 --ignore-eos";

/// The tokens of each turn's prompt, and how many of them were cached.
fn prompts(done: &Done) -> Vec<[usize; 2]> {
    let counts = |line: &str| {
        let (tokens, rest) = line.split_once("prompt: ")?.1.split_once(" tokens, ")?;
        Some([tokens, rest.split_once(" cached")?.0].map(|count| count.parse().unwrap()))
    };
    done.stderr.lines().filter_map(counts).collect()
}

#[test]
fn turns_build_on_each_other_and_on_the_cache() {
    let sandbox = Sandbox::with(&["v41-text"]);
    let long = "1,2,3,4,5,".repeat(15);
    let input = format!("{long}\n\nAnd\\\nthen?\n/clear\n{long}\n/exit\nunread\n");
    let done =
        Done::fed(&mut sandbox.command(&format!("chat v41-text --no-thinking {GREEDY}")), input.as_bytes()).succeeded();
    let [[first, 0], [second, 128], [again, 128]] = prompts(&done)[..] else { panic!("{}", done.stderr) };
    assert!(second > first + 8 && again == first);
    let alone = sandbox.dsc(&format!("run v41-text --no-thinking {GREEDY} --prompt {long} --json")).json();
    let answer = format!("{}\n", alone["content"].as_str().unwrap());
    assert!(done.stdout.starts_with(&answer) && done.stdout.ends_with(&answer), "{}", done.stdout);
}

#[test]
fn reasoning_stays_off_standard_output_and_a_long_message_ends_nothing() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("llama/chat_template.jinja", "{{ messages[-1].content }}<think>");
    let input = format!("{}\nHi\n", "1,".repeat(50));
    let done = Done::fed(&mut sandbox.command(&format!("chat llama --max-context 64 {GREEDY}")), input.as_bytes());
    let alone = sandbox.dsc(&format!("run llama {GREEDY} --prompt Hi --json")).json();
    let done = done.succeeded().said(&["the context holds 64", "/clear", alone["reasoning"].as_str().unwrap()]);
    assert_eq!((done.stdout.as_str(), prompts(&done).len()), ("\n", 1));
    sandbox.dsc("chat llama --top-p 7").failed(&["top_p is 7"]);
}

#[test]
fn ctrl_c_stops_only_the_reply() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let mut chat = sandbox.command("chat v2-lite --ignore-eos --threads 1 --max-context 100000").spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"Hi\n/help\n").unwrap();
    chat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    signal(&chat, libc::SIGINT);
    let output = chat.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && stderr.contains("; stopped\n/image FILE adds"), "{stderr}");
}
