//! Formats the result of a candidate as a row of a sweep's CSV file.

use super::{Candidate, CandidateResult, Verdict};
use crate::sweep_file::{percent, seconds};

impl CandidateResult {
    pub const COLUMNS: [&str; 16] = [
        "phase",
        "key",
        "candidate",
        "seconds_before",
        "seconds",
        "verdict",
        "kernel",
        "form",
        "split",
        "tile",
        "rows",
        "prefetch",
        "threads",
        "without",
        "spread_percent",
        "percent_of_limit",
    ];

    /// The cell for each of [`Self::COLUMNS`].
    pub fn row(&self) -> Vec<String> {
        let Self { phase, key, name, candidate, seconds: [before, after], spread, least_seconds, verdict } = self;
        let verdict = match verdict {
            Verdict::Faster => "faster",
            Verdict::Slower => "slower",
            Verdict::WithinNoise => "within noise",
            Verdict::Wrong => "wrong",
            Verdict::Dropped => "dropped",
            Verdict::NotTimed => "not timed",
        };
        let (choices, without) = match candidate {
            Candidate::Form(number, form) => ([Some(*number), form.parts, None, None, None, None], form.without),
            Candidate::Schedule(it) => {
                let threads = it.threads.map(usize::from);
                ([None, None, Some(it.units_per_tile), Some(it.rows_per_block), Some(it.prefetch), threads], it.without)
            }
            Candidate::Step(without) => ([None; 6], *without),
        };
        let outcome = [seconds(Some(*before)), seconds(Some(*after)), verdict.to_owned(), name.clone()];
        let choices = choices.map(|choice| choice.map_or("usual".to_owned(), |it| it.to_string()));
        let rest = [
            without.to_string().replace(',', " "),
            percent(*spread),
            percent(least_seconds.map(|least| least / after)),
        ];
        [phase.to_string(), key.to_string(), candidate.to_string()]
            .into_iter()
            .chain(outcome)
            .chain(choices)
            .chain(rest)
            .collect()
    }

    /// The candidate in words.
    pub fn choice(&self) -> String {
        match &self.candidate {
            Candidate::Form(number, form) => {
                form.parts.map_or(format!("form {number}"), |parts| format!("attention in {parts} parts"))
            }
            other => other.to_string(),
        }
    }
}
