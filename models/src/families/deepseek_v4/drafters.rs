//! The drafters of V4's releases: multi-token prediction (MTP) in the first, and DSpark in later ones.

use dsc_ir::{NativeDrafter, Operand, Program, Tensor, TokenDim};

use super::DeepseekV4;
use super::maths::{LayerKind, layer};
use crate::blocks::{DsparkStages, NEXT_STATE, PreSource, STATE, Streams, rms_norm};
use crate::builder::Angles;
use crate::drafter::Dspark;

/// Ends the model of `streams` with these `logits`, and adds one more layer. That guesses the token after the next from
/// the model's streams, as they are before the head collapses them, and the next token.
pub(super) fn mtp<'a>(streams: Streams<'a>, logits: Operand, config: &'a DeepseekV4) -> Program {
    let (x, mut builder) = (streams.settled(), streams.builder);
    let (count, model) = (config.streams.streams, builder.architecture);
    builder.call("state", |scope| [STATE.write(scope.block().import(x))]);
    builder.end_entry(logits);

    let mut streams = Streams::embed(builder, &config.streams, PreSource::Own);
    streams.transform("mtp_input", |scope, embeddings| {
        let (scope, states) = (scope.at("mtp.0"), STATE.read(scope.block(), &[count, model.hidden]));
        let project = |norm: &str, matrix: &str, all, stream: usize| {
            let one = Tensor::slice(all, 0, stream..stream + 1).reshape(&[model.hidden]);
            scope.encoded(matrix).linear(rms_norm(&scope.at(norm), one, model.norm_eps), model.hidden)
        };
        let embedding = project("enorm", "e_proj", embeddings, 0);
        let each = (0..count).map(|stream| (embedding + project("hnorm", "h_proj", states, stream)).broadcast(0, 1));
        each.reduce(|all, stream| all.concat(0, stream)).expect("there is a stream")
    });
    let angles = streams.builder.angles(&config.attention.window_rope);
    layer(&mut streams, config, "mtp.0", LayerKind { compressor: None, is_hashed: false, angles });
    let logits = streams.logits("mtp.0.");
    let (x, mut builder) = (streams.settled(), streams.builder);
    builder.call("next_state", |scope| [NEXT_STATE.write(scope.block().import(x).restrict(TokenDim::Outputs))]);
    builder.finish_drafter(NativeDrafter::Mtp, logits)
}

/// Like [`mtp`], for DSpark. `angles` are those of the layers that have only a window.
pub(super) fn dspark<'a>(
    streams: Streams<'a>,
    logits: Operand,
    config: &'a DeepseekV4,
    sizes: &'a Dspark,
    angles: Angles,
) -> Program {
    let stages = DsparkStages {
        sizes,
        streams: &config.streams,
        pre_source: PreSource::Own,
        attention: &config.attention,
        window_rows: None,
        norms_queries: true,
        moe: sizes.moe(&config.moe),
        markov: ["markov_w1", "markov_w2"],
    };
    // The context is read from the outputs of the target layers.
    let targets: Vec<Operand> = sizes.targets.iter().map(|&layer| streams.builder.layers()[layer]).collect();
    stages.build(streams.builder, logits, &targets, angles)
}
