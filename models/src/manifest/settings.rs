//! The choices that both a `model.toml` and command-line flags can make.

use dsc_abi::{ExpertBudget, Split};

use super::document::{Document, Entry};
use super::{
    Activations, CacheFormat, Count, Device, Draft, DraftTokens, ExpertPlacement, ManifestError, WeightFormat,
};

/// `[target]`, `[numerics]`, `[limits]`, `[parallel]`, `[placement]`, `[drafting]` and `[images]`, each field named as
/// its key.
///
/// `None` means not stated. Defaults depend on the command and the machine, so they are the caller's.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Settings {
    pub device: Option<Device>,
    pub weights: Option<WeightFormat>,
    pub activations: Option<Activations>,
    pub cache: Option<CacheFormat>,
    /// Whether results have the same bits whatever the batch, chunking, threads or cache hits.
    pub invariant: Option<bool>,
    /// Tokens in one sequence.
    pub max_context: Option<Count>,
    /// Sequences in flight.
    pub max_batch: Option<Count>,
    /// Prompt tokens in one step.
    pub prefill_chunk: Option<Count>,
    /// Tensor-parallel ranks.
    pub tp: Option<Count>,
    /// Data-parallel ranks.
    pub dp: Option<Count>,
    /// Expert-parallel ranks.
    pub ep: Option<Count>,
    pub experts: Option<ExpertPlacement>,
    /// How much of its host's experts a GPU caches. By default, as much as it has room for.
    pub expert_cache: Option<ExpertBudget>,
    /// How much of its experts the CPU keeps in memory, with the others on disk. By default, as much as fits.
    pub resident_experts: Option<ExpertBudget>,
    /// The layers of the host and of each GPU. By default they are split only if one GPU is too small.
    pub split: Option<Split>,
    pub draft: Option<Draft>,
    /// The guesses to verify in each round. By default, their number is chosen anew in each.
    pub draft_tokens: Option<DraftTokens>,
    /// Whether the vision tower is compiled and loaded. By default it is, if the checkpoint has one.
    pub vision: Option<bool>,
}

impl Settings {
    /// Replaces each setting that `flags` states.
    #[must_use]
    pub fn overridden_by(self, flags: Self) -> Self {
        Self {
            device: flags.device.or(self.device),
            weights: flags.weights.or(self.weights),
            activations: flags.activations.or(self.activations),
            cache: flags.cache.or(self.cache),
            invariant: flags.invariant.or(self.invariant),
            max_context: flags.max_context.or(self.max_context),
            max_batch: flags.max_batch.or(self.max_batch),
            prefill_chunk: flags.prefill_chunk.or(self.prefill_chunk),
            tp: flags.tp.or(self.tp),
            dp: flags.dp.or(self.dp),
            ep: flags.ep.or(self.ep),
            experts: flags.experts.or(self.experts),
            expert_cache: flags.expert_cache.or(self.expert_cache),
            resident_experts: flags.resident_experts.or(self.resident_experts),
            split: flags.split.or(self.split),
            draft: flags.draft.or(self.draft),
            draft_tokens: flags.draft_tokens.or(self.draft_tokens),
            vision: flags.vision.or(self.vision),
        }
    }

    pub(super) fn read(document: &Document) -> Result<Self, ManifestError> {
        let count = |section, key| document.get(section, key).map(Entry::count).transpose();
        Ok(Self {
            device: document.get("target", "device").map(Entry::word).transpose()?,
            weights: document.get("numerics", "weights").map(Entry::word).transpose()?,
            activations: document.get("numerics", "activations").map(Entry::word).transpose()?,
            cache: document.get("numerics", "cache").map(Entry::word).transpose()?,
            invariant: document.get("numerics", "invariant").map(Entry::flag).transpose()?,
            max_context: count("limits", "max_context")?,
            max_batch: count("limits", "max_batch")?,
            prefill_chunk: count("limits", "prefill_chunk")?,
            tp: count("parallel", "tp")?,
            dp: count("parallel", "dp")?,
            ep: count("parallel", "ep")?,
            experts: document.get("placement", "experts").map(Entry::word).transpose()?,
            expert_cache: document.get("placement", "expert_cache").map(Entry::spelled).transpose()?,
            resident_experts: document.get("placement", "resident_experts").map(Entry::spelled).transpose()?,
            split: document.get("placement", "split").map(Entry::spelled).transpose()?,
            draft: document.get("drafting", "draft").map(Entry::word).transpose()?,
            draft_tokens: document.get("drafting", "draft_tokens").map(Entry::count).transpose()?,
            vision: document.get("images", "vision").map(Entry::flag).transpose()?,
        })
    }
}
