//! V4.1's vision tower: a transformer over an image's patches, and an aligner that makes one embedding of each cell.
//!
//! Its weights stay as they are stored under any quantisation, since they are a small part of the model.

use dsc_ir::{Format, Input, Map, Operand, Program, Tensor, View};

use crate::blocks::{Scope, gelu, rms_norm, silu};
use crate::builder::{Angles, ModelBuilder};
use crate::tower::{Tower, TowerOffer};

pub(super) const OFFER: TowerOffer = TowerOffer {
    marker: "vision.patch_embed.proj.weight",
    usual: Tower {
        token: 129264,
        layers: 32,
        hidden: 1024,
        heads: 16,
        ffn_width: 2816,
        rope_theta: 10000.0,
        patch: 14,
        cell: 3,
        max_tokens: 1024,
        min_pixels: 295936,
        max_aspect: None,
    },
};

/// The epsilon of the tower's norms, which no key states.
const EPS: f64 = 1e-6;

pub(super) fn build(mut builder: ModelBuilder, sizes: &Tower) -> Program {
    let tower = sizes.protocol(builder.architecture.hidden);
    let [mut x] = builder.call("patch_embed", |scope| {
        // The model was trained on pixels in bf16.
        let pixels = (scope.block().input(tower, Input::Pixels) / 127.5 - 1.0).map(Map::Round(Format::Bf16));
        [affine(&scope.at("vision.patch_embed.proj"), pixels, sizes.hidden)]
    });
    let angles = Angles(builder.call("patch_angles", |scope| {
        let count = sizes.hidden / sizes.heads / 4;
        let frequencies = (0..count).map(|i| sizes.rope_theta.powf(-(i as f64) / count as f64) as f32);
        let coordinates = scope.block().input(tower, Input::Coordinates).spread(count); // [2, count]
        let angles = (coordinates * scope.block().constant(frequencies)).reshape(&[2 * count]);
        [Map::Cos, Map::Sin].map(|function| angles.map(function))
    }));
    for layer in 0..sizes.layers {
        let name = format!("vision.blocks.{layer}");
        [x] = builder.call("patch_attention", |scope| [attention(&scope.at(&name), sizes, x, angles)]);
        [x] = builder.call("patch_mlp", |scope| [mlp(&scope.at(&name), sizes, x)]);
    }
    let [normed] =
        builder.call("patch_norm", |scope| [rms_norm(&scope.at("vision.norm"), scope.block().import(x), EPS)]);
    let [embeddings] = builder.call("aligner", |scope| {
        let members = scope.block().import(normed).gather_rows(scope.block().input(tower, Input::Members));
        let cell = members.view(View::Transpose(0, 1)).reshape(&[members.ty().elements()]);
        [affine(&scope.at("aligner.w2"), gelu(affine(&scope.at("aligner.w1"), cell, tower.width)), tower.width)]
    });
    builder.finish_vision(tower, embeddings)
}

fn attention<'b>(scope: &Scope<'_, 'b>, sizes: &Tower, x: Operand, angles: Angles) -> Tensor<'b> {
    let (&Tower { hidden, heads, .. }, x, all) = (sizes, scope.block().import(x), scope.at("attn.wqkv"));
    let (h, bias) = (rms_norm(&scope.at("norm1"), x, EPS), all.tensor("bias", &[3 * hidden]));
    let [queries, keys, values] = [0, hidden, 2 * hidden].map(|first| {
        let rows = first..first + hidden;
        let projected = h.matmul(all.matrix_rows([3 * hidden, hidden], rows.clone()));
        (projected + bias.slice(0, rows)).reshape(&[heads, hidden / heads])
    });
    let rotation = angles.import(scope);
    let (keys, values) = (scope.as_keys(rotation.half_split(keys)), scope.as_keys(values));
    let mixed = rotation.half_split(queries).attend(keys, values, ((hidden / heads) as f32).powf(-0.5));
    x + affine(&scope.at("attn.wo"), mixed.reshape(&[hidden]), hidden)
}

fn mlp<'b>(scope: &Scope<'_, 'b>, &Tower { hidden, ffn_width, .. }: &Tower, x: Operand) -> Tensor<'b> {
    let x = scope.block().import(x);
    let h = rms_norm(&scope.at("norm2"), x, EPS);
    let half = |first| h.matmul(scope.at("mlp.w1").matrix_rows([2 * ffn_width, hidden], first..first + ffn_width));
    x + (silu(half(0)) * half(ffn_width)).matmul(scope.at("mlp.w2").matrix([hidden, ffn_width]))
}

fn affine<'b>(scope: &Scope<'_, 'b>, x: Tensor<'b>, out: usize) -> Tensor<'b> {
    x.matmul(scope.matrix([out, x.width()])) + scope.tensor("bias", &[out])
}
