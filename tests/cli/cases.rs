//! Helpers that compare a run of the binary with the expected answers of a miniature checkpoint.

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::sandbox::{Done, Sandbox};

impl Sandbox {
    /// The `logits` in a safetensors file.
    pub(crate) fn logits(&self, file: &str) -> Vec<f64> {
        dsc_ir::Format::F32.decode(SafeTensors::deserialize(&self.read(file)).unwrap().tensor("logits").unwrap().data())
    }

    /// Asserts that `run` gives the expected logits and reply of the case `name`. It is passed the flags that ask for
    /// those logits, and for up to so many `tokens`.
    #[track_caller]
    pub(crate) fn assert_conforms(&self, name: &str, tokens: usize, run: impl FnOnce(&str) -> Done) {
        let case: Value = serde_json::from_slice(&self.read(&format!("{name}/case.json"))).unwrap();
        let (prompt, greedy) =
            (case["prompt_ids"].to_string().replace(['[', ']'], ""), case["greedy_ids"].as_array().unwrap());
        let tokens = tokens.min(greedy.len());
        let reply = format!("--temperature 0 --ignore-eos --max-tokens {tokens} --json --logits-out out.safetensors");
        let reply = run(&format!("--prompt-ids {prompt} {reply}")).json();
        let expected = self.logits(&format!("{name}/expected.safetensors"));
        assert_close(&self.logits("out.safetensors"), &expected, case["tolerance"].as_f64().unwrap(), name);
        assert_eq!(reply["token_ids"], json!(greedy[..tokens]), "{name}");
    }
}

#[track_caller]
pub(crate) fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64, context: &str) {
    assert_eq!(actual.len(), expected.len(), "{context}");
    let is_close = |(a, b): &(&f64, &f64)| (*a - *b).abs() <= tolerance;
    assert_eq!(actual.iter().zip(expected).find(|pair| !is_close(pair)), None, "{context}");
}
