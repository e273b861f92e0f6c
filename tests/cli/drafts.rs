//! Helpers that compare a run of the binary with the expected drafts of a miniature checkpoint.

use dsc_ir::Format;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::cases::assert_close;
use crate::sandbox::{Done, Sandbox};

/// Each case that has drafts, with the number of guesses in them.
pub(crate) const DRAFTING_CASES: [(&str, usize); 2] = [("v3-mtp", 3), ("v41-dspark", 5)];

impl Sandbox {
    /// The numbers of a tensor in a safetensors file.
    pub(crate) fn numbers(&self, file: &str, name: &str) -> Vec<f64> {
        let bytes = self.read(file);
        let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        match tensor.dtype() {
            Dtype::I32 => tensor.data().as_chunks().0.iter().map(|&it| i32::from_le_bytes(it).into()).collect(),
            Dtype::I64 => tensor.data().as_chunks().0.iter().map(|&it| i64::from_le_bytes(it) as f64).collect(),
            _ => Format::F32.decode(tensor.data()),
        }
    }

    /// Asserts that `run` gives the expected drafts of the case `name`. It is passed the flags that ask for so many
    /// `tokens`, with so many `guesses` in a round.
    #[track_caller]
    pub(crate) fn assert_drafts_conform(
        &self,
        name: &str,
        [guesses, tokens]: [usize; 2],
        run: impl FnOnce(&str) -> Done,
    ) {
        let case: Value = serde_json::from_slice(&self.read(&format!("{name}/case.json"))).unwrap();
        let (prompt, context) =
            (case["prompt_ids"].to_string().replace(['[', ']'], ""), format!("{name}, K = {guesses}"));
        let reply = run(&format!(
            "--prompt-ids {prompt} --temperature 0 --ignore-eos --max-tokens {tokens} --json --draft native \
             --draft-tokens {guesses} --draft-logits-out drafts.safetensors"
        ));
        let reply = reply.json();
        assert_eq!(reply["token_ids"], json!(case["greedy_ids"].as_array().unwrap()[..tokens]), "{context}");

        let (file, length) =
            (format!("{name}/expected.safetensors"), case["draft"]["length"].as_u64().unwrap() as usize);
        let [positions, expected] = ["steps.position", "steps.draft_logits"].map(|name| self.numbers(&file, name));
        let [rounds, found] = ["position", "draft_logits"].map(|name| self.numbers("drafts.safetensors", name));
        let (vocabulary, mut made) = (expected.len() / positions.len() / length, 1);
        let accepted = case["draft"]["accepted"][guesses.to_string()].as_array().unwrap();
        for (round, count) in accepted.iter().enumerate() {
            // The token limit cuts the guesses of later rounds.
            if made + guesses >= tokens {
                assert!(round > 0, "{context}: no round was compared");
                break;
            }
            let counts = ["proposed", "accepted"].map(|key| &reply["draft"][key][round]);
            assert_eq!(counts, [&json!(guesses), count], "{context}, round {round}");
            let (step, len) = (positions.iter().position(|&it| it == rounds[round]).unwrap(), guesses * vocabulary);
            let (found, expected) = (&found[round * len..][..len], &expected[step * length * vocabulary..][..len]);
            assert_close(found, expected, case["tolerance"].as_f64().unwrap(), &format!("{context}, round {round}"));
            made += 1 + count.as_u64().unwrap() as usize;
        }
    }
}
