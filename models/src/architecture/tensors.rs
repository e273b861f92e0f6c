//! What a loader has to know about a checkpoint's tensors, in terms that name no family.

use serde::{Deserialize, Serialize};

use crate::Architecture;
use crate::gguf::GgufLayout;

/// The names that a family's checkpoints give to the tensors which every model has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Convention {
    pub(crate) embedding: &'static str,
    pub(crate) head: &'static str,
    /// The suffix that replaces `weight` in the name of a quantised matrix, to give the name of its scales.
    pub(crate) scales: &'static str,
    /// Whether its checkpoints may have FP4 experts, and scales that take one byte.
    pub(crate) has_microscaling: bool,
}

impl Convention {
    /// The names that transformers uses.
    pub(crate) const TRANSFORMERS: Self =
        Self { embedding: "model.embed_tokens", head: "lm_head", scales: "weight_scale_inv", has_microscaling: false };

    /// The names that DeepSeek's own inference code uses.
    pub(crate) const DEEPSEEK: Self =
        Self { embedding: "embed", head: "head", scales: "scale", has_microscaling: true };
}

/// The names of the two tensors that hold all experts of a layer, in a checkpoint that stacks them.
#[derive(Clone, Copy)]
pub(crate) struct StackedNames {
    /// The tensor of shape `[experts, 2 * width, hidden]`. Each expert's gate rows come before its up rows.
    pub(crate) gate_up: &'static str,
    /// The tensor of shape `[experts, hidden, width]`.
    pub(crate) down: &'static str,
}

impl StackedNames {
    /// The names that transformers 5 gives them in every family.
    pub(crate) const TRANSFORMERS: Self = Self { gate_up: "experts.gate_up_proj", down: "experts.down_proj" };
}

/// How a checkpoint arranges its tensors, where its configuration does not say. The default is how releases do it.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct TensorLayout {
    /// Whether a layer's experts are slices of `experts.gate_up_proj` and `experts.down_proj`, as in transformers 5.
    pub stacked_experts: bool,
    pub head: Head,
    /// The converter's choices, if the checkpoint is a GGUF file. There, experts count as stacked if gate and up share
    /// a tensor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gguf: Option<GgufLayout>,
}

impl TensorLayout {
    /// The layout of a GGUF file that has the tensors `names`.
    pub fn of_gguf(names: &[&str]) -> Self {
        let has = |end: &str| names.iter().any(|name| name.ends_with(end));
        // ik_llama.cpp's files have both forms, and only their unsplit `kv_b` is laid out as llama.cpp has it.
        let splits_kv_b = has("attn_k_b.weight") && !has("attn_kv_b.weight");
        let gguf = Some(GgufLayout { splits_kv_b, has_rope_factors: has("rope_freqs.weight") });
        Self { stacked_experts: has("ffn_gate_up_exps.weight"), head: Head::AsConfigured, gguf }
    }

    /// Whether this is the default.
    pub fn is_usual(&self) -> bool {
        *self == Self::default()
    }

    /// Says how a checkpoint with the layout `found` differs, if a model that was built for this one cannot run it.
    pub fn conflict_with(self, found: Self) -> Option<&'static str> {
        match (self.gguf, found.gguf) {
            (None, None) => {}
            (None, Some(_)) => return Some("is a GGUF file"),
            (Some(_), None) => return Some("is not a GGUF file"),
            (Some(_), Some(_)) => return (self != found).then_some("was converted with other tensors"),
        }
        match (found.stacked_experts, found.head) {
            (true, _) if !self.stacked_experts => Some("stacks its experts as `experts.gate_up_proj`"),
            (false, _) if self.stacked_experts => Some("does not stack its experts as `experts.gate_up_proj`"),
            (_, head) if head == self.head => None,
            (_, Head::Distinct) => Some("has an output head that differs from its embedding"),
            (_, Head::Alone) => Some("stores its tied embedding only as the output head"),
            // The checkpoint has two equal tensors, of which either will do, or lacks one, which the loader reports.
            (_, Head::AsConfigured) => None,
        }
    }
}

/// Where the output head's matrix is stored, in a model whose configuration ties it to the embedding.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum Head {
    /// The checkpoint agrees with its configuration.
    #[default]
    AsConfigured,
    /// The checkpoint has a head that differs from its embedding, so the two are not tied.
    Distinct,
    /// The tied matrix is stored only under the head's name.
    Alone,
}

/// The tensors of GGUF files that repeat others, or serve only images. Draft layers are known by their numbers.
const SPARE_IN_GGUF: [&str; 3] = ["attn_k_b.weight", "attn_v_b.weight", "exp_probs_b_vl.bias"];

/// A tensor that lists the experts for each token id.
#[derive(Clone, Debug)]
pub struct ExpertTable {
    pub name: String,
    /// The number of experts, which every element has to be below.
    pub experts: usize,
}

/// A tensor that is derived from the tokenizer. It gives each token an id that ignores case, accents and spacing.
#[derive(Clone, Copy, Debug)]
pub struct FoldedTokens {
    /// The name under which the program expects it.
    pub name: &'static str,
    /// The number of distinct ids that the model was trained with.
    pub distinct: usize,
}

impl Architecture {
    /// The layout of a checkpoint that has the tensors `names`. `are_equal` compares the contents of two of them.
    pub fn detect_layout(&self, names: &[&str], are_equal: impl FnOnce(&str, &str) -> bool) -> TensorLayout {
        let [embedding, head] = self.embedding_and_head();
        let head = match [&embedding, &head].map(|name| self.tied_head && names.contains(&name.as_str())) {
            [true, true] if !are_equal(&embedding, &head) => Head::Distinct,
            [false, true] => Head::Alone,
            _ => Head::AsConfigured,
        };
        let is_stacked = |name: &&str| name.ends_with(StackedNames::TRANSFORMERS.gate_up);
        TensorLayout { stacked_experts: names.iter().any(is_stacked), head, gguf: None }
    }

    /// The names of the embedding's tensor and of the head's. A checkpoint that ties them may hold only one.
    pub fn embedding_and_head(&self) -> [String; 2] {
        [self.convention.embedding, self.convention.head].map(|name| format!("{name}.weight"))
    }

    /// Finds a tensor among `names` which shows that dsc cannot read a checkpoint's layout, and describes that layout.
    pub fn unreadable_layout<'n>(&self, names: &[&'n str]) -> Option<(&'n str, &'static str)> {
        let is_renamed = self.convention != Convention::TRANSFORMERS;
        let layout = |name: &str| match name.strip_suffix(".weight") {
            Some(stem) if is_renamed && stem == Convention::TRANSFORMERS.embedding => {
                Some("transformers' names in place of those of the release")
            }
            _ => {
                let (_, rest) = name.split_once(StackedNames::TRANSFORMERS.gate_up)?;
                rest.contains("scale").then_some("experts that are both stacked and quantised, as FP8 or FP4")
            }
        };
        names.iter().find_map(|&name| Some((name, layout(name)?)))
    }

    /// Removes from `unread` the tensors that checkpoints are known to hold without the model having a use for them.
    pub fn drop_spare(&self, unread: &mut Vec<&str>) {
        if self.layout.gguf.is_some() {
            let layer = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse::<usize>().ok();
            let is_copy = |name: &str| SPARE_IN_GGUF.iter().any(|end| name.ends_with(end));
            return unread.retain(|name| !is_copy(name) && layer(name).is_none_or(|layer| layer < self.layers));
        }
        let [_, head] = self.embedding_and_head();
        // Old exports saved RoPE's frequencies, and many store a tied head a second time.
        unread.retain(|name| !(name.ends_with(".inv_freq") || self.tied_head && *name == head));
        self.network.drop_spare(unread);
    }

    /// The tensors whose elements are expert ids. A loader has to check that those are in range.
    pub fn expert_tables(&self) -> Vec<ExpertTable> {
        let renamed = |table: ExpertTable| ExpertTable { name: self.stored_name(table.name), ..table };
        self.network.expert_tables().into_iter().map(renamed).collect()
    }

    /// The checkpoint's name for the tensor that its release calls `name`.
    pub(crate) fn stored_name(&self, name: String) -> String {
        if self.layout.gguf.is_some() { self.dialect.rename(name) } else { name }
    }

    /// The tensor that a loader has to derive from the tokenizer, if there is one.
    pub fn folded_tokens(&self) -> Option<FoldedTokens> {
        self.network.folded_tokens()
    }
}
