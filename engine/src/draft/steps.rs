//! Runs a drafter's steps for several sequences at once, within the limits of a session.

use std::ops::Range;

use dsc_abi::{Entry, Limits};
use dsc_runtime::{Result, Sampler, Sampling, Segment, Session};

use crate::drafter::{Draft, DraftRequest};

/// One reply's tokens in a drafter's step. The last of them gives a guess.
pub(super) struct DraftInput<'a> {
    /// The reply's index among the draft requests and the drafts.
    pub(super) index: usize,
    pub(super) segment: Segment<'a>,
    pub(super) sampling: Sampling,
}

/// Runs `entry` on `parts`, and adds the guess of each to its draft.
pub(super) fn guess(
    session: &mut Session,
    entry: Entry,
    parts: &[DraftInput<'_>],
    requests: &[DraftRequest<'_>],
    drafts: &mut [Draft],
) -> Result<()> {
    let (segments, vocabulary) =
        (Vec::from_iter(parts.iter().map(|part| part.segment)), session.executable().vocabulary);
    for step in packed(&segments, session.options().limits) {
        let (parts, segments) = (&parts[step.clone()], &segments[step]);
        if parts.iter().all(|part| !requests[part.index].keeps_logits) {
            let rows: Vec<Sampling> = parts.iter().map(|part| part.sampling.clone()).collect();
            for (part, sample) in parts.iter().zip(session.step_entry_sampling(entry, segments, &rows)?) {
                drafts[part.index].guesses.push(sample.token);
            }
            continue;
        }
        // The logits come to the host anyway, so they are sampled there, which gives the tokens that any back end
        // would.
        let logits = session.step_entry(entry, segments)?.to_vec();
        for (DraftInput { index, segment, sampling }, row) in parts.iter().zip(logits.chunks(vocabulary)) {
            let end = match entry {
                Entry::Main | Entry::Vision => session.length(segment.sequence),
                Entry::Draft | Entry::DraftHead => session.draft_position(segment.sequence),
            };
            drafts[*index].guesses.push(Sampler::default().sample(row, sampling, end - 1)?.token);
            drafts[*index].logits.extend(if requests[*index].keeps_logits { row } else { &[] });
        }
    }
    Ok(())
}

/// The indices of the draft requests that want more guesses than their draft has, each with the token before the next
/// guess.
pub(super) fn unfinished(requests: &[DraftRequest<'_>], drafts: &[Draft]) -> Vec<(usize, [u32; 1])> {
    let next = |(index, (request, draft)): (usize, (&DraftRequest<'_>, &Draft))| {
        let last = draft.guesses.last().or(request.tokens.last())?;
        (draft.guesses.len() < request.count).then_some((index, [*last]))
    };
    requests.iter().zip(drafts).enumerate().filter_map(next).collect()
}

/// Packs `segments` into as few steps as `limits` allow, in order. Each segment alone must be within the limits.
pub(super) fn packed(segments: &[Segment<'_>], limits: Limits) -> Vec<Range<usize>> {
    let (mut steps, mut rows, mut outputs) = (Vec::<Range<usize>>::new(), 0, 0);
    for (index, segment) in segments.iter().enumerate() {
        (rows, outputs) = (rows + segment.tokens.len(), outputs + segment.outputs);
        match steps.last_mut().filter(|_| rows <= limits.max_rows && outputs <= limits.max_outputs) {
            Some(step) => step.end += 1,
            None => {
                steps.push(index..index + 1);
                (rows, outputs) = (segment.tokens.len(), segment.outputs);
            }
        }
    }
    steps
}
