//! Tests files that people write, in the encodings that their editors and shells save them in.

use serde_json::json;

use crate::sandbox::Sandbox;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

/// The bytes of `text` as old and new Notepad, and PowerShell's `>`, would save it.
fn savings(text: &str) -> [Vec<u8>; 4] {
    let windows = text.replace('\n', "\r\n");
    let marked = format!("\u{FEFF}{windows}");
    [utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes), marked.into(), windows.into()]
}

#[test]
fn every_file_gives_the_same_reply_however_it_is_saved() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.copy("llama", "modèle");
    sandbox.write("model.toml", "# Réglages\n[model]\nsource = 'modèle'\n\n[architecture]\nrope_theta = 50\n");
    sandbox.write("prompt.txt", "Café?\n你好\n");
    sandbox.write("chat.json", format!("{:#}\n", json!([{"role": "user", "content": "Café?\n你好"}])));
    let reply = |model: &str, prompt: &str| {
        let mut reply = sandbox.dsc(&format!("run {model} {prompt} --max-tokens 4 --json")).json();
        [reply["prompt_ids"].take(), reply["token_ids"].take()]
    };
    for (file, model, prompt) in [
        ("model.toml", "model.toml", "--prompt Hi"),
        ("prompt.txt", "llama", "--prompt-file prompt.txt"),
        ("chat.json", "llama", "--messages chat.json"),
        ("llama/config.json", "llama", "--prompt Hi"),
        ("llama/generation_config.json", "llama", "--prompt Hi"),
        ("llama/tokenizer_config.json", "llama", "--prompt Hi"),
    ] {
        let expected = reply(model, prompt);
        let text = String::from_utf8(sandbox.read(file)).unwrap();
        // UTF-16 with no byte-order mark is read only in a definition, as stored ones have to keep opening.
        sandbox.write(file, utf16(&text, u16::to_le_bytes));
        if file == "model.toml" {
            assert_eq!(reply(model, prompt), expected);
        } else {
            let name = file.trim_start_matches("llama/");
            sandbox.dsc(&format!("run {model} {prompt} --max-tokens 4")).failed(&[name, "save the file as UTF-8"]);
        }
        for bytes in savings(&text) {
            sandbox.write(file, bytes);
            assert_eq!(reply(model, prompt), expected, "{file}");
        }
    }
}

#[test]
fn a_legacy_code_page_is_never_guessed_at() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("prompt.txt", b"Hi\r\ncaf\xE9");
    sandbox.dsc("run llama --prompt-file prompt.txt").failed(&["prompt.txt", "line 2", "save the file as UTF-8"]);
    sandbox.write("model.toml", b"[model]\r\nsource = 'mod\xE8le'\r\n");
    sandbox.dsc("plan model.toml").failed(&["model.toml:2", "UTF-8"]);
}
