//! Hyper-connections: a stack whose residual state is several streams, which each sublayer reads and updates by mixes
//! that it computes from them.
//!
//! A sublayer's block ends before its update. That then meets the next collapse and norm, in one block of their own.

use dsc_ir::{Format, Map, Operand, Program, Reduction, Space, Tensor};

use crate::blocks::{Scope, inverse_rms, rms_norm, sigmoid, softmax};
use crate::config::{Architecture, HyperConfig};
use crate::draft::Draft;

/// A model that is built up to some sublayer.
pub(crate) struct Streams<'a> {
    pub(crate) draft: Draft<'a>,
    config: &'a HyperConfig,
    /// `[streams, hidden]`, before the `pending` update.
    x: Operand,
    pending: Option<Update>,
    /// How much of each stream the next sublayer reads. The very first reads the first stream alone.
    pre: Option<Operand>,
}

#[derive(Clone, Copy)]
struct Update {
    y: Operand,
    /// How much of `y` each stream gets.
    post: Operand,
    /// `[from, to]`: how much of each stream goes to each.
    mix: Operand,
    ends_layer: bool,
}

/// A layer has one of each.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sublayer {
    Attention,
    FeedForward,
}

impl<'a> Streams<'a> {
    pub(crate) fn embed(mut draft: Draft<'a>, config: &'a HyperConfig) -> Self {
        let Architecture { vocab, hidden, .. } = *draft.architecture;
        let [x] = draft.call("embed", |scope| {
            let embedding = scope.tensor("embed.weight", &[vocab, hidden]).gather(scope.block().tokens());
            [embedding.map(Map::Round(Format::F32)).broadcast(0, config.streams)]
        });
        Self { draft, config, x, pending: None, pre: None }
    }

    /// Adds a sublayer. `body` is given its normed input, and returns its output.
    pub(crate) fn sublayer(&mut self, layer: usize, kind: Sublayer, body: impl FnOnce(&mut Draft, Operand) -> Operand) {
        let (name, eps) = (if kind == Sublayer::Attention { "attn" } else { "ffn" }, self.draft.architecture.norm_eps);
        let h = self.collapse(&format!("layers.{layer}.{name}_norm"));
        let [next, post, mix] = self.draft.call("mixes", |scope| {
            let scope = scope.at(&format!("layers.{layer}")).expecting(Format::F32);
            let parameter = |part: &str, shape: &[usize]| scope.tensor(&format!("hc_{name}_{part}"), shape);
            mixes(self.config, scope.block().import(self.x), eps, parameter)
        });
        let y = body(&mut self.draft, h);
        (self.pre, self.pending) =
            (Some(next), Some(Update { y, post, mix, ends_layer: kind == Sublayer::FeedForward }));
    }

    /// Replaces the streams by what `body` makes of them, as a block called `name`.
    pub(crate) fn transform(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) {
        self.x = self.settle(name, body);
    }

    pub(crate) fn head(mut self) -> Program {
        let (h, Architecture { vocab, tied_head, .. }) = (self.collapse("norm"), self.draft.architecture);
        let [logits] = self.draft.call("head", |scope| {
            let h = scope.block().import(h).restrict(Space::Wanted);
            [scope.at(if *tied_head { "embed" } else { "head" }).linear(h, *vocab)]
        });
        self.draft.finish(logits)
    }

    /// `norm(Σ pre[i] · x[i])`.
    fn collapse(&mut self, norm: &str) -> Operand {
        let (pre, eps) = (self.pre, self.draft.architecture.norm_eps);
        self.settle("hc_norm", |scope, x| {
            let collapsed = match pre {
                Some(pre) => (x * scope.block().import(pre).spread(x.width())).reduce(Reduction::Sum, 0),
                None => x.slice(0, 0..1).reshape(&[x.width()]),
            };
            rms_norm(&scope.at(norm), collapsed, eps)
        })
    }

    /// Carries out the pending update, and returns what `body` makes of the streams in the same block.
    fn settle(&mut self, name: &str, body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>) -> Operand {
        let pending = self.pending.take();
        let [x, result] = self.draft.call(name, |scope| {
            let x = scope.block().import(self.x);
            let x = pending.map_or(x, |update| update.apply(x));
            [x, body(scope, x)]
        });
        self.x = x;
        if pending.is_some_and(|update| update.ends_layer) {
            self.draft.end_layer(x);
        }
        result
    }
}

impl Update {
    /// `x'[j] = post[j] · y + Σ mix[i, j] · x[i]`.
    fn apply(self, x: Tensor<'_>) -> Tensor<'_> {
        let [y, post, mix] = [self.y, self.post, self.mix].map(|operand| x.block().import(operand));
        let mixed = (mix.spread(x.width()) * x.broadcast(1, post.width())).reduce(Reduction::Sum, 0);
        post.spread(x.width()) * y + mixed
    }
}

/// The next sublayer's `pre`, and this one's `post` and `mix`.
fn mixes<'b>(
    config: &HyperConfig,
    x: Tensor<'b>,
    eps: f64,
    parameter: impl Fn(&str, &[usize]) -> Tensor<'b>,
) -> [Tensor<'b>; 3] {
    let (n, x) = (config.streams, x.reshape(&[x.ty().elements()]));
    let count = n * (2 + n);
    let m = x.contract(parameter("fn", &[count, x.width()])) * inverse_rms(x, eps);
    let (scale, base) = (parameter("scale", &[3]), parameter("base", &[count]));
    let part = |nth: usize, len: usize| {
        let range = nth * n..nth * n + len;
        m.slice(0, range.clone()) * scale.slice(0, nth..nth + 1).reshape(&[]) + base.slice(0, range)
    };
    let mix = sinkhorn(part(2, n * n).reshape(&[n, n]), config.sinkhorn_iterations, config.eps as f32);
    [sigmoid(part(0, n)) + config.eps as f32, sigmoid(part(1, n)) * 2.0, mix]
}

/// Makes rows and columns sum to about one, the columns last.
fn sinkhorn(logits: Tensor<'_>, iterations: usize, eps: f32) -> Tensor<'_> {
    fn normalized(b: Tensor<'_>, axis: usize, eps: f32) -> Tensor<'_> {
        b / (b.reduce(Reduction::Sum, axis) + eps).broadcast(axis, b.width())
    }
    normalized(softmax(logits) + eps, 0, eps).repeat(iterations - 1, |b| normalized(normalized(b, 1, eps), 0, eps))
}
