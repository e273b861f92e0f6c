//! What the command line shows of a reply's rounds of drafting.

use std::path::Path;

use dsc::{Result, Round};
use dsc_abi::MAX_GUESSES;
use dsc_checkpoint::Dtype;
use serde_json::{Value, json};

use super::Outcome;
use super::tensors::TensorFile;

const LOGITS: &str = "draft_logits";
const POSITION: &str = "position";

/// The `draft` key of `dsc run --json`: how many guesses each round verified, and how many it accepted.
pub(super) fn as_json(rounds: &[Round]) -> Value {
    let each = |count: fn(&Round) -> usize| rounds.iter().map(count).collect::<Value>();
    json!({"proposed": each(|round| round.proposed), "accepted": each(|round| round.accepted)})
}

/// The part of a line of statistics that says how many guesses were accepted. It is empty if none was made.
pub(super) fn statistics(rounds: &[Round]) -> String {
    let total = |count: fn(&Round) -> usize| rounds.iter().map(count).sum::<usize>();
    let (proposed, accepted) = (total(|round| round.proposed), total(|round| round.accepted));
    if proposed == 0 {
        return String::new();
    }
    let per_step = 1.0 + accepted as f64 / rounds.len() as f64;
    format!("; guesses: {accepted} of {proposed} accepted, {per_step:.2} tokens a step")
}

/// The file of `--draft-logits-out`.
pub(super) struct LogitsFile(TensorFile);

impl LogitsFile {
    pub(super) fn create(path: &Path) -> Outcome<Self> {
        TensorFile::create(path, "a file of draft logits", |name| [LOGITS, POSITION].contains(&name)).map(Self)
    }

    /// Writes each round that has logits. A round with fewer guesses than the longest is padded with NaN.
    pub(super) fn write(mut self, rounds: &[Round], vocabulary: usize) -> Result<()> {
        let drafted: Vec<&Round> = rounds.iter().filter(|round| !round.logits.is_empty()).collect();
        let guesses = drafted.iter().map(|round| round.logits.len() / vocabulary).max().unwrap_or(MAX_GUESSES);
        self.0.list([
            (POSITION.to_owned(), Dtype::I64, vec![drafted.len()]),
            (LOGITS.to_owned(), Dtype::F32, vec![drafted.len(), guesses, vocabulary]),
        ])?;
        for Round { position, logits, .. } in drafted {
            self.0.append_bytes(0, &(*position as i64).to_le_bytes())?;
            self.0.append(1, logits)?;
            self.0.append(1, &vec![f32::NAN; guesses * vocabulary - logits.len()])?;
        }
        self.0.finish()
    }
}
