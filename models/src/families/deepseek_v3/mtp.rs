//! Multi-token prediction (MTP): one more layer, which guesses the token after the next from the model's state and the
//! next token. It is numbered after the model's own layers.

use dsc_ir::{NativeDrafter, Program, TokenDim};

use super::DeepseekV3;
use crate::blocks::{Decoder, NEXT_STATE, STATE, rms_norm};

/// The name, within the layer, of a tensor that only an MTP layer has.
pub(super) const MARKER: &str = "eh_proj.weight";

/// An MTP layer's copies of the model's embedding and head, which are not read.
pub(super) const COPIES: [&str; 2] = [".embed_tokens.weight", ".shared_head.head.weight"];

/// Ends the model that `decoder` has built up to its last layer, and adds the drafter.
pub(super) fn build(mut decoder: Decoder, config: &DeepseekV3) -> Program {
    let model = decoder.builder.architecture;
    let (layer, eps) = (format!("model.layers.{}", model.layers), model.norm_eps);
    let logits = decoder.logits("model.norm");
    decoder.tap("state", |scope, x| STATE.write(rms_norm(&scope.at("model.norm"), x, eps)));
    decoder.builder.end_entry(logits);

    let mut decoder = Decoder::embed(decoder.builder, &config.attention.rope, decoder.multipliers);
    decoder.transform("mtp_input", |scope, embedding| {
        let (scope, state) = (scope.at(&layer), STATE.read(scope.block(), &[model.hidden]));
        let both = rms_norm(&scope.at("enorm"), embedding, eps).concat(0, rms_norm(&scope.at("hnorm"), state, eps));
        scope.at("eh_proj").linear(both, model.hidden)
    });
    config.layer(&mut decoder, model.layers);

    // A further guess starts from the normed state, as the first starts from the model's.
    let norm = format!("{layer}.shared_head.norm");
    let logits = decoder.logits(&norm);
    decoder
        .tap("next_state", |scope, x| NEXT_STATE.write(rms_norm(&scope.at(&norm), x.restrict(TokenDim::Outputs), eps)));
    decoder.builder.finish_drafter(NativeDrafter::Mtp, logits)
}
