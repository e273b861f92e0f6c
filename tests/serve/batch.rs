//! `dsc batch`: its results, its bad lines, and whose file the output is.

use serde_json::{Value, json};

use crate::sandbox::{Done, Sandbox, Tensor};
use crate::server::{CHAT, MESSAGES, RESPONSES, completion, question, with};

const BATCH: &str = "batch llama --max-context 256 --max-batch 2 --input in.jsonl --output";

fn requests() -> Vec<String> {
    let lines = [
        json!({"custom_id": "a", "method": "POST", "url": CHAT, "body": question("Grüß dich")}),
        with(&question("Two"), json!({"n": 2, "stream": true})),
        completion(&[5, 6, 7], 3),
        json!({"custom_id": "d", "url": MESSAGES, "body": question("Four")}),
        json!({"url": RESPONSES, "body": {"input": "Five", "max_output_tokens": 4, "temperature": 0}}),
    ];
    lines.map(|line| line.to_string()).into()
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("in.jsonl", requests().join("\n"));
    sandbox
}

fn batch(sandbox: &Sandbox, output: &str) -> Done {
    sandbox.dsc(&format!("{BATCH} {output}"))
}

/// The results in order of `custom_id`, without what differs from run to run.
fn results(sandbox: &Sandbox, output: &str) -> Vec<Value> {
    let text = String::from_utf8(sandbox.read(output)).unwrap();
    let mut results: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for result in &mut results {
        for key in ["id", "created", "created_at", "completed_at", "output/0/id"] {
            result.pointer_mut(&format!("/response/body/{key}")).map(Value::take);
        }
    }
    results.sort_by_key(|result| result["custom_id"].to_string());
    results
}

#[test]
fn every_api_is_answered_however_the_file_was_saved() {
    let sandbox = sandbox();
    batch(&sandbox, "out.jsonl").succeeded().said(&["wrote 5 results", "0 failed"]);
    let clean = results(&sandbox, "out.jsonl");
    assert!(clean.iter().map(|result| &result["custom_id"]).eq(["a", "d", "request-2", "request-3", "request-5"]));
    let kinds =
        clean.iter().map(|result| &result["response"]["body"]).map(|body| body.get("object").unwrap_or(&body["type"]));
    assert!(kinds.eq(["chat.completion", "message", "chat.completion", "text_completion", "response"]));
    assert_eq!(clean[2]["response"]["body"]["choices"].as_array().unwrap().len(), 2);

    let windows = format!("\u{FEFF}\r\n{}\r\n\r\n", requests().join("\r\n \r\n\u{FEFF}"));
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, output) in [(windows.into_bytes(), "crlf.jsonl"), (wide, "wide.jsonl")] {
        sandbox.write("in.jsonl", bytes);
        batch(&sandbox, output).succeeded();
        assert_eq!(results(&sandbox, output), clean);
    }
}

#[test]
fn a_bad_line_gets_an_error_with_its_number_and_the_others_go_on() {
    let (sandbox, good) = (sandbox(), requests().remove(0));
    let bad: [(&[u8], &str); 7] = [
        (b"{\"messages\": [", "line 3 is not valid JSON"),
        (b"[1]", "line 4 is not a request"),
        (b"{\"prompt\": \"\xE9\"}", "line 5 is not valid UTF-8"),
        (br#"{"url": "/v1/embeddings", "body": {}}"#, "line 6 has the url"),
        (br#"{"method": "GET", "body": {"prompt": "x"}}"#, "line 7 has the method"),
        (br#"{"prompt": "x", "temperature": 9}"#, "line 8: temperature"),
        (br#"{"prompt": "x", "n": 5000}"#, "line 9: n and prompt"),
    ];
    let lines = [&[good.as_bytes(), b""][..], &bad.map(|(line, _)| line), &[good.as_bytes()]].concat();
    sandbox.write("in.jsonl", lines.join(&b'\n'));
    batch(&sandbox, "out.jsonl").succeeded().said(&["wrote 9 results", "7 failed"]);
    let results = results(&sandbox, "out.jsonl");
    assert!(results[..2].iter().all(|result| result["response"]["status_code"] == 200), "{results:?}");
    for (result, (_, words)) in results[2..].iter().zip(bad) {
        let error = result.pointer("/response/body/error").unwrap_or(&result["error"]);
        assert!(error["message"].as_str().unwrap().starts_with(words), "{error}");
    }
}

#[test]
fn a_second_run_goes_on_wherever_the_first_was_cut_off() {
    let sandbox = sandbox();
    batch(&sandbox, "whole.jsonl").succeeded();
    let (whole, expected) = (sandbox.read("whole.jsonl"), results(&sandbox, "whole.jsonl"));
    let first = whole.iter().position(|&byte| byte == b'\n').unwrap();
    for (length, kept) in
        [(0, 0), (9, 0), (first - 1, 0), (first, 1), (first + 1, 1), (first + 70, 1), (whole.len(), 5)]
    {
        sandbox.write("out.jsonl", &whole[..length]);
        batch(&sandbox, "out.jsonl").succeeded().said(&[&format!("wrote {} results", 5 - kept)]);
        assert_eq!(results(&sandbox, "out.jsonl"), expected, "cut at {length}");
        assert!(kept == 0 || sandbox.read("out.jsonl").starts_with(&whole[..first]));
    }
    sandbox.write("in.jsonl", [requests(), vec![question("More").to_string()]].concat().join("\n"));
    batch(&sandbox, "out.jsonl").succeeded().said(&["wrote 1 result", "after 5"]);
}

#[test]
fn an_output_that_is_not_this_batchs_is_left_alone() {
    let sandbox = sandbox();
    batch(&sandbox, "out.jsonl").succeeded();
    let refused = |output: &str, flags: &str| {
        let before = sandbox.read(output);
        batch(&sandbox, &format!("{output} {flags}")).failed(&[output, "is not a result of these requests"]);
        assert_eq!(sandbox.read(output), before);
    };
    refused("in.jsonl", "");
    refused("out.jsonl", "--weights q8");
    refused("out.jsonl", "--random-weights");
    sandbox.copy("llama", "tuned");
    batch(&sandbox, "out.jsonl --checkpoint tuned").succeeded().said(&["after 5"]);
    sandbox.edit_tensor("tuned/model.safetensors", "model.norm.weight", |mut tensor: Tensor| {
        tensor.data[0] ^= 1;
        Some(tensor)
    });
    refused("out.jsonl", "--checkpoint tuned");
    for text in ["notes", "{\"id\":\"other\",", "{}\n"] {
        sandbox.write("other.jsonl", text);
        refused("other.jsonl", "");
    }
    sandbox.write("in.jsonl", requests()[1..].join("\n"));
    refused("out.jsonl", "");

    let held = std::fs::File::create(sandbox.path("busy.jsonl")).unwrap();
    held.lock().unwrap();
    batch(&sandbox, "busy.jsonl").failed(&["another program is writing"]);
}
