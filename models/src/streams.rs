//! Hyper-connections: a stack whose residual state is several streams, which each sublayer reads and updates by mixes
//! that it computes from them.
//!
//! A sublayer's block ends before its update. That then meets the next collapse and norm, in one block of their own.

use dsc_ir::{Format, Map, Operand, Program, Reduction, Space, Tensor};

use crate::blocks::{Scope, embedding, inverse_rms, project_to_logits, rms_norm, sigmoid, softmax};
use crate::config::{Architecture, HyperConfig};
use crate::draft::Draft;

/// A model that is built up to some sublayer.
pub(crate) struct Streams<'a> {
    pub(crate) draft: Draft<'a>,
    config: &'a HyperConfig,
    /// `[streams, hidden]`, before the `pending` update.
    x: Operand,
    pending: Option<Update>,
    reading: Reading,
}

/// Where a sublayer gets `pre`: how much of each stream it reads.
#[derive(Clone, Copy)]
pub(crate) enum Reading {
    /// From its own mixes, which it then has to wait for.
    Own,
    /// From those of the sublayer before it. The very first reads the first stream alone.
    Lagged(Option<Operand>),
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
    pub(crate) fn embed(mut draft: Draft<'a>, config: &'a HyperConfig, reading: Reading) -> Self {
        let Architecture { vocab, hidden, tied_head, .. } = *draft.architecture;
        let [x] = draft.call("embed", |scope| {
            let found = embedding(scope, "embed", tied_head).table([vocab, hidden]).gather(scope.block().tokens());
            [found.map(Map::Round(Format::F32)).broadcast(0, config.streams)]
        });
        Self { draft, config, x, pending: None, reading }
    }

    /// Adds a sublayer. `body` is given its normed input, and returns its output.
    pub(crate) fn sublayer(&mut self, layer: usize, kind: Sublayer, body: impl FnOnce(&mut Draft, Operand) -> Operand) {
        let (name, config) = (if kind == Sublayer::Attention { "attn" } else { "ffn" }, self.config);
        let (norm, hc) = (format!("layers.{layer}.{name}_norm"), format!("layers.{layer}.hc_{name}"));
        let eps = self.draft.architecture.norm_eps;
        let [h, post, mix] = match self.reading {
            Reading::Own => {
                let [_, h, post, mix] = self.settle("hc_norm", |scope, x| {
                    let [pre, post, mix] = mixes(scope, &hc, config, x, eps);
                    [x, collapse(&scope.at(&norm), x, Some(pre), eps), post, mix]
                });
                [h, post, mix]
            }
            Reading::Lagged(pre) => {
                let h = self.collapse_by(&norm, pre);
                let [next, post, mix] =
                    self.draft.call("mixes", |scope| mixes(scope, &hc, config, scope.block().import(self.x), eps));
                self.reading = Reading::Lagged(Some(next));
                [h, post, mix]
            }
        };
        let y = body(&mut self.draft, h);
        self.pending = Some(Update { y, post, mix, ends_layer: kind == Sublayer::FeedForward });
    }

    /// Replaces the streams by what `body` makes of them, as a block called `name`.
    pub(crate) fn transform(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) {
        [_, self.x] = self.settle(name, |scope, x| [x, body(scope, x)]);
    }

    pub(crate) fn head(mut self) -> Program {
        let (&Architecture { vocab, tied_head, norm_eps: eps, .. }, config) = (self.draft.architecture, self.config);
        let h = match self.reading {
            Reading::Lagged(pre) => self.collapse_by("norm", pre),
            Reading::Own => self.settle("hc_head", |scope, x| {
                let [logits] = logits(scope, "hc_head", [config.streams], x, eps);
                [x, collapse(&scope.at("norm"), x, Some(sigmoid(logits) + config.eps as f32), eps)]
            })[1],
        };
        let [logits] = self.draft.call("head", |scope| {
            let h = scope.block().import(h).restrict(Space::Wanted);
            [project_to_logits(scope, if tied_head { "embed" } else { "head" }, tied_head, h, vocab)]
        });
        self.draft.finish(logits)
    }

    fn collapse_by(&mut self, norm: &str, pre: Option<Operand>) -> Operand {
        let eps = self.draft.architecture.norm_eps;
        self.settle("hc_norm", |scope, x| {
            [x, collapse(&scope.at(norm), x, pre.map(|pre| scope.block().import(pre)), eps)]
        })[1]
    }

    /// Carries out the pending update, in one block with `body`. That returns the streams, and then what else it likes.
    fn settle<const N: usize>(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> [Tensor<'b>; N],
    ) -> [Operand; N] {
        let pending = self.pending.take();
        let results = self.draft.call(name, |scope| {
            let x = scope.block().import(self.x);
            body(scope, pending.map_or(x, |update| update.apply(x)))
        });
        self.x = results[0];
        if pending.is_some_and(|update| update.ends_layer) {
            self.draft.end_layer(self.x);
        }
        results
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

/// `norm(Σ pre[i] · x[i])`.
fn collapse<'b>(norm: &Scope<'_, 'b>, x: Tensor<'b>, pre: Option<Tensor<'b>>, eps: f64) -> Tensor<'b> {
    let collapsed = match pre {
        Some(pre) => (x * pre.spread(x.width())).reduce(Reduction::Sum, 0),
        None => x.slice(0, 0..1).reshape(&[x.width()]),
    };
    rms_norm(norm, collapsed, eps)
}

/// `pre`, `post` and `mix`, by the parameters whose names start with `name`.
fn mixes<'b>(scope: &Scope<'_, 'b>, name: &str, config: &HyperConfig, x: Tensor<'b>, eps: f64) -> [Tensor<'b>; 3] {
    let n = config.streams;
    let [pre, post, mix] = logits(scope, name, [n, n, n * n], x, eps);
    let mix = sinkhorn(mix.reshape(&[n, n]), config.sinkhorn_iterations, config.eps as f32);
    [sigmoid(pre) + config.eps as f32, sigmoid(post) * 2.0, mix]
}

/// `scale · (fn · rms(x)) + base` over all streams at once, in parts of these lengths. Each part has its own scale.
fn logits<'b, const N: usize>(
    scope: &Scope<'_, 'b>,
    name: &str,
    lens: [usize; N],
    x: Tensor<'b>,
    eps: f64,
) -> [Tensor<'b>; N] {
    let parameter = |part: &str, shape: &[usize]| scope.tensor_in(Format::F32, &format!("{name}_{part}"), shape);
    let (count, x) = (lens.iter().sum(), x.reshape(&[x.ty().elements()]));
    let m = x.contract(parameter("fn", &[count, x.width()])) * inverse_rms(x, eps);
    let (scale, base) = (parameter("scale", &[N]), parameter("base", &[count]));
    std::array::from_fn(|nth| {
        let start: usize = lens[..nth].iter().sum();
        let range = start..start + lens[nth];
        m.slice(0, range.clone()) * scale.slice(0, nth..nth + 1).reshape(&[]) + base.slice(0, range)
    })
}

/// Makes rows and columns sum to about one, the columns last.
fn sinkhorn(logits: Tensor<'_>, iterations: usize, eps: f32) -> Tensor<'_> {
    fn normalized(b: Tensor<'_>, axis: usize, eps: f32) -> Tensor<'_> {
        b / (b.reduce(Reduction::Sum, axis) + eps).broadcast(axis, b.width())
    }
    normalized(softmax(logits, 1) + eps, 0, eps).repeat(iterations - 1, |b| normalized(normalized(b, 1, eps), 0, eps))
}
