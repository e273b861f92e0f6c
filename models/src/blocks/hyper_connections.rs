//! Hyper-connections: a decoder whose residual state is several streams. Each sublayer reads a weighted sum of them,
//! and writes back to all, with weights that it computes from the streams themselves.
//!
//! A sublayer's block ends before its update of the streams. That update shares the next block with the following
//! sublayer's sum and norm, so that they can fuse. Tensors have the names that DeepSeek's own code gives them.

use dsc_ir::{Format, Map, Operand, Reduction, Tensor, TokenDim};

use super::{Scope, embedding_table, inverse_rms, project_to_logits, rms_norm, sigmoid, softmax};
use crate::builder::ModelBuilder;
use crate::keys::kinds::{Real, Size};
use crate::keys::{ConfigError, Keys};

pub(crate) const HYPER_KEYS: &str = "hc_mult hc_sinkhorn_iters hc_eps";

const STREAMS: Size = Size(1..=16);
const SINKHORN_ITERATIONS: Size = Size(1..=256);

/// The constants of hyper-connections.
#[derive(Clone, Debug, PartialEq)]
pub struct HyperConfig {
    pub streams: usize,
    /// The number of Sinkhorn iterations, which is at least 1.
    pub sinkhorn_iterations: usize,
    pub eps: f64,
}

impl HyperConfig {
    pub(crate) fn read(keys: &mut Keys) -> Result<Self, ConfigError> {
        Ok(Self {
            streams: keys.assume("hc_mult", STREAMS, 4)?,
            sinkhorn_iterations: keys.assume("hc_sinkhorn_iters", SINKHORN_ITERATIONS, 20)?,
            eps: keys.assume("hc_eps", Real(0.0..=1.0), 1e-6)?,
        })
    }
}

/// A decoder with hyper-connections under construction, to which sublayers are added one by one.
pub(crate) struct Streams<'a> {
    pub(crate) builder: ModelBuilder<'a>,
    config: &'a HyperConfig,
    /// The streams, `[streams, hidden]`, before the `pending` update is applied to them.
    x: Operand,
    pending: Option<Update>,
    pre_source: PreSource,
}

/// The source of `pre`, the weights with which a sublayer sums the streams for its input.
#[derive(Clone, Copy)]
pub(crate) enum PreSource {
    /// Each sublayer computes its own, and so has to wait for them.
    Own,
    /// Each sublayer computes them for the next, and this holds the latest. The very first sublayer has none, and reads
    /// only the first stream.
    Lagged(Option<Operand>),
}

/// A sublayer's output `y`, and the weights with which it is written back to the streams.
#[derive(Clone, Copy)]
struct Update {
    y: Operand,
    /// How much of `y` each stream gets.
    post: Operand,
    /// The `[from, to]` matrix that says how much of each stream goes to each.
    mix: Operand,
    ends_layer: bool,
}

/// The two halves of a layer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sublayer {
    Attention,
    FeedForward,
}

impl<'a> Streams<'a> {
    pub(crate) fn embed(builder: ModelBuilder<'a>, config: &'a HyperConfig, pre_source: PreSource) -> Self {
        Self::embed_with(builder, config, pre_source, |_, found| found)
    }

    /// Like [`Self::embed`], but the streams start from what `merge` makes of each token's embedding.
    pub(crate) fn embed_with(
        mut builder: ModelBuilder<'a>,
        config: &'a HyperConfig,
        pre_source: PreSource,
        merge: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) -> Self {
        let model = builder.architecture;
        let [x] = builder.call("embed", |scope| {
            let found = embedding_table(scope, model).gather(scope.block().tokens());
            [merge(scope, found.map(Map::Round(Format::F32))).broadcast(0, config.streams)]
        });
        Self { builder, config, x, pending: None, pre_source }
    }

    /// Adds a sublayer of the `layer` with this name. `body` is given its normed input, and returns its output.
    pub(crate) fn sublayer(
        &mut self,
        layer: &str,
        kind: Sublayer,
        body: impl FnOnce(&mut ModelBuilder, Operand) -> Operand,
    ) {
        let (name, config) = (if kind == Sublayer::Attention { "attn" } else { "ffn" }, self.config);
        let (norm, hc) = (format!("{layer}.{name}_norm"), format!("{layer}.hc_{name}"));
        let eps = self.builder.architecture.norm_eps;
        let [h, post, mix] = match self.pre_source {
            PreSource::Own => {
                let [_, h, post, mix] = self.settle("hc_norm", ["streams", "hidden", "post", "mix"], |scope, x| {
                    let [pre, post, mix] = mixes(scope, &hc, config, x, eps);
                    [x, collapse(&scope.at(&norm), x, Some(pre), eps), post, mix]
                });
                [h, post, mix]
            }
            PreSource::Lagged(pre) => {
                let h = self.collapse_by(&norm, pre);
                let [next, post, mix] = self.builder.call_giving("mixes", ["pre", "post", "mix"], |scope| {
                    mixes(scope, &hc, config, scope.block().import(self.x), eps)
                });
                self.pre_source = PreSource::Lagged(Some(next));
                [h, post, mix]
            }
        };
        let y = body(&mut self.builder, h);
        self.pending = Some(Update { y, post, mix, ends_layer: kind == Sublayer::FeedForward });
    }

    /// Replaces the streams by what `body` makes of them, as a block called `name`.
    pub(crate) fn transform(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) {
        [_, self.x] = self.settle(name, ["streams", "streams"], |scope, x| [x, body(scope, x)]);
    }

    /// The streams without the pending update: the input of the latest sublayer, or of the head once that has been
    /// added.
    pub(crate) fn settled(&self) -> Operand {
        self.x
    }

    /// Collapses the streams, and applies the final norm and the output head. The weights of the collapse and of the
    /// norm have names that start with `prefix`.
    pub(crate) fn logits(&mut self, prefix: &str) -> Operand {
        let (model, norm) = (self.builder.architecture, format!("{prefix}norm"));
        let h = self.collapse_last(prefix, |scope, y| rms_norm(&scope.at(&norm), y, model.norm_eps));
        let [logits] = self.builder.call("head", |scope| {
            let h = scope.block().import(h).restrict(TokenDim::Outputs);
            [project_to_logits(scope, model, h)]
        });
        logits
    }

    /// Collapses the streams as [`Self::logits`] does, and stops before the final norm.
    pub(crate) fn collapsed(&mut self, prefix: &str) -> Operand {
        self.collapse_last(prefix, |_, y| y)
    }

    fn collapse_last(
        &mut self,
        prefix: &str,
        then: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> Tensor<'b>,
    ) -> Operand {
        let (config, eps) = (self.config, self.builder.architecture.norm_eps);
        match self.pre_source {
            PreSource::Lagged(pre) => self.settle("hc_norm", ["streams", "hidden"], |scope, x| {
                [x, then(scope, weighted_sum(x, pre.map(|pre| scope.block().import(pre))))]
            })[1],
            PreSource::Own => self.settle("hc_head", ["streams", "hidden"], |scope, x| {
                let [logits] = logits(scope, &format!("{prefix}hc_head"), [config.streams], x, eps);
                [x, then(scope, weighted_sum(x, Some(sigmoid(logits) + config.eps as f32)))]
            })[1],
        }
    }

    fn collapse_by(&mut self, norm: &str, pre: Option<Operand>) -> Operand {
        let eps = self.builder.architecture.norm_eps;
        self.settle("hc_norm", ["streams", "hidden"], |scope, x| {
            [x, collapse(&scope.at(norm), x, pre.map(|pre| scope.block().import(pre)), eps)]
        })[1]
    }

    /// Applies the pending update, in one block with `body`. The first result of `body` has to be the streams.
    fn settle<const N: usize>(
        &mut self,
        name: &str,
        names: [&str; N],
        body: impl for<'b> FnOnce(&Scope<'_, 'b>, Tensor<'b>) -> [Tensor<'b>; N],
    ) -> [Operand; N] {
        let pending = self.pending.take();
        let results = self.builder.call_giving(name, names, |scope| {
            let x = scope.block().import(self.x);
            body(scope, pending.map_or(x, |update| update.apply(x)))
        });
        self.x = results[0];
        if pending.is_some_and(|update| update.ends_layer) {
            self.builder.end_layer(self.x);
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
    rms_norm(norm, weighted_sum(x, pre), eps)
}

/// `Σ pre[i] · x[i]`, or with no `pre` the first stream.
fn weighted_sum<'b>(x: Tensor<'b>, pre: Option<Tensor<'b>>) -> Tensor<'b> {
    match pre {
        Some(pre) => (x * pre.spread(x.width())).reduce(Reduction::Sum, 0),
        None => x.slice(0, 0..1).reshape(&[x.width()]),
    }
}

/// Computes `pre`, `post` and `mix` from the streams, with the parameters whose names start with `name`.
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
    let m = x.in_f32().matmul(parameter("fn", &[count, x.width()])) * inverse_rms(x, eps);
    let (scale, base) = (parameter("scale", &[N]), parameter("base", &[count]));
    std::array::from_fn(|nth| {
        let start: usize = lens[..nth].iter().sum();
        let range = start..start + lens[nth];
        m.slice(0, range.clone()) * scale.slice(0, nth..nth + 1).reshape(&[]) + base.slice(0, range)
    })
}

/// Sinkhorn's iteration, which makes rows and columns sum to about one. The columns are normalised last.
fn sinkhorn(logits: Tensor<'_>, iterations: usize, eps: f32) -> Tensor<'_> {
    fn normalized(b: Tensor<'_>, axis: usize, eps: f32) -> Tensor<'_> {
        b / (b.reduce(Reduction::Sum, axis) + eps).broadcast(axis, b.width())
    }
    normalized(softmax(logits, 1) + eps, 0, eps).repeat(iterations - 1, |b| normalized(normalized(b, 1, eps), 0, eps))
}
