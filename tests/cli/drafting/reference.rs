//! A reference for the drafters of V3.2 and V4 in f64, written from their formulas. It shares no code with dsc.
//!
//! Each drafter takes the tokens up to the one that the main model has chosen but not read, and drafts greedily.

use std::collections::BTreeMap;
use std::f64::consts::PI;
use std::iter::zip;

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::sandbox::Sandbox;

type Vector = Vec<f64>;
/// A row of logits for each guess.
pub(super) type Drafts = Vec<Vector>;

const EPS: f64 = 1e-6;

pub(super) struct Reference {
    config: Value,
    /// The numbers of each tensor, before any scales, and the length of its rows.
    tensors: BTreeMap<String, (Vector, usize)>,
}

/// The KV cache entry of one position in V3.2's attention.
struct Latent {
    latent: Vector,
    key: Vector,
    index_key: Vector,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    zip(a, b).map(|(a, b)| a * b).sum()
}

/// The sum of vectors, each with its weight.
fn mix<V: AsRef<[f64]>>(parts: impl IntoIterator<Item = (f64, V)>) -> Vector {
    let scaled = parts.into_iter().map(|(weight, part)| Vector::from_iter(part.as_ref().iter().map(|x| weight * x)));
    scaled.reduce(|a, b| zip(a, b).map(|(a, b)| a + b).collect()).unwrap()
}

fn add(a: Vector, b: Vector) -> Vector {
    mix([(1.0, a), (1.0, b)])
}

fn unit(x: &[f64]) -> Vector {
    mix([((dot(x, x) / x.len() as f64 + EPS).powf(-0.5), x)])
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// The softmax of `scores` beside an attention `sink`. A sink of minus infinity takes no probability.
fn softmax(scores: &[f64], sink: f64) -> Vector {
    let total = sink.exp() + scores.iter().map(|score| score.exp()).sum::<f64>();
    scores.iter().map(|score| score.exp() / total).collect()
}

/// The indices of the `count` largest scores.
fn top(scores: &[f64], count: usize) -> Vec<usize> {
    let mut places: Vec<usize> = (0..scores.len()).collect();
    places.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    places.truncate(count);
    places
}

/// Applies RoPE, rotating the pair of elements that `pair` gives for each frequency.
fn rotate(x: &[f64], position: f64, frequencies: &[f64], pair: impl Fn(usize) -> (usize, usize)) -> Vector {
    let mut turned = x.to_vec();
    for (nth, frequency) in frequencies.iter().enumerate() {
        let ((u, v), (sin, cos)) = (pair(nth), (position * frequency).sin_cos());
        (turned[u], turned[v]) = (x[u] * cos - x[v] * sin, x[u] * sin + x[v] * cos);
    }
    turned
}

fn rotate_tail(x: &[f64], position: f64, frequencies: &[f64]) -> Vector {
    let first = x.len() - 2 * frequencies.len();
    rotate(x, position, frequencies, |nth| (first + 2 * nth, first + 2 * nth + 1))
}

fn decode(dtype: Dtype, bytes: &[u8]) -> Vector {
    let signed = |is_negative: bool, size: f64| if is_negative { -size } else { size };
    let e4m3 = |&byte: &u8| match (i32::from(byte >> 3 & 15), f64::from(byte & 7) / 8.0) {
        (0, fraction) => signed(byte > 127, fraction / 64.0),
        (exponent, fraction) => signed(byte > 127, (1.0 + fraction) * 2_f64.powi(exponent - 7)),
    };
    let fp4 = |code: u8| signed(code > 7, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)]);
    match dtype {
        Dtype::F32 => bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it).into()).collect(),
        Dtype::BF16 => bytes.chunks(2).map(|it| f32::from_le_bytes([0, 0, it[0], it[1]]).into()).collect(),
        Dtype::F8_E4M3 => bytes.iter().map(e4m3).collect(),
        Dtype::F8_E8M0 => bytes.iter().map(|&byte| 2_f64.powi(i32::from(byte) - 127)).collect(),
        Dtype::I8 => bytes.iter().flat_map(|byte| [fp4(byte & 15), fp4(byte >> 4)]).collect(),
        _ => Vec::new(),
    }
}

impl Reference {
    /// Reads the checkpoint in `dir`, and the main model's states from a file of `--layers-out`.
    pub(super) fn new(sandbox: &Sandbox, dir: &str, layers: &str) -> Self {
        let shards = sandbox.list(dir).into_iter().filter(|name| name.starts_with("model") && !name.ends_with("json"));
        let mut tensors = BTreeMap::new();
        for file in shards.map(|name| format!("{dir}/{name}")).chain([layers.to_owned()]) {
            for (name, view) in SafeTensors::deserialize(&sandbox.read(&file)).unwrap().tensors() {
                let numbers = decode(view.dtype(), view.data());
                let len = numbers.len() / view.shape()[0];
                tensors.insert(name, (numbers, len));
            }
        }
        Self { config: serde_json::from_slice(&sandbox.read(&format!("{dir}/config.json"))).unwrap(), tensors }
    }

    fn real(&self, key: &str) -> f64 {
        self.config[key].as_f64().unwrap()
    }

    fn size(&self, key: &str) -> usize {
        self.real(key) as usize
    }

    fn all(&self, name: &str) -> &[f64] {
        &self.tensors[name].0
    }

    fn rows(&self, name: &str) -> Vec<&[f64]> {
        self.all(name).chunks(self.tensors[name].1).collect()
    }

    /// The rows of the matrix `name`, with its scales applied.
    fn matrix(&self, name: &str) -> Vec<Vector> {
        let rows = self.rows(&format!("{name}.weight"));
        let scales = ["scale", "weight_scale_inv"].map(|suffix| format!("{name}.{suffix}"));
        let scales = scales.iter().find(|name| self.tensors.contains_key(*name)).map(|name| self.rows(name));
        let scale = |row: usize, column: usize| match &scales {
            None => 1.0,
            Some(scales) if scales.len() == rows.len() => scales[row][column / 32],
            Some(scales) => scales[row / 128][column / 128],
        };
        let scaled = |(row, numbers): (usize, &&[f64])| zip(0.., *numbers).map(|(it, x)| x * scale(row, it)).collect();
        rows.iter().enumerate().map(scaled).collect()
    }

    fn linear(&self, name: &str, x: &[f64]) -> Vector {
        self.matrix(name).iter().map(|row| dot(row, x)).collect()
    }

    fn rms(&self, name: &str, x: &[f64]) -> Vector {
        zip(unit(x), self.all(&format!("{name}.weight"))).map(|(x, weight)| x * weight).collect()
    }

    fn last_layer(&self) -> Vec<&[f64]> {
        self.rows(&format!("layer.{}", self.size("num_hidden_layers") - 1))
    }

    fn frequencies(&self) -> Vector {
        let width = self.real("qk_rope_head_dim");
        (0..width as i32 / 2).map(|nth| self.real("rope_theta").powf(-2.0 * f64::from(nth) / width)).collect()
    }

    /// The sum of the shared expert and of the `chosen` ones, weighted by their affinities. Each has the matrices
    /// `names`.
    fn experts(
        &self,
        at: &str,
        names: [&str; 3],
        limit: f64,
        h: &[f64],
        chosen: &[usize],
        affinities: &[f64],
    ) -> Vector {
        let expert = |at: String| {
            let [gate, up] = [0, 1].map(|nth| self.linear(&format!("{at}.{}", names[nth]), h));
            let silu = |x: f64| x * sigmoid(x);
            let inner: Vector =
                zip(gate, up).map(|(gate, up)| silu(gate.min(limit)) * up.clamp(-limit, limit)).collect();
            self.linear(&format!("{at}.{}", names[2]), &inner)
        };
        let scale = self.real("routed_scaling_factor") / chosen.iter().map(|&it| affinities[it]).sum::<f64>();
        let routed = chosen.iter().map(|&it| (scale * affinities[it], expert(format!("{at}.experts.{it}"))));
        add(mix(routed), expert(format!("{at}.shared_experts")))
    }

    /// Runs an MTP layer over the main model's `states` and then over its own. `step` takes a state, the next token and
    /// whether more than its cache entry is needed, and gives its own state and logits.
    fn mtp(
        states: &[Vector],
        tokens: &[usize],
        guesses: usize,
        mut step: impl FnMut(&[f64], usize, bool) -> [Vector; 2],
    ) -> Drafts {
        let last = tokens.len() - 2;
        (0..last).for_each(|position| drop(step(&states[position], tokens[position + 1], false)));
        let (mut state, mut token, mut drafts) = (states[last].clone(), tokens[last + 1], Vec::new());
        for _ in 0..guesses {
            let [own, logits] = step(&state, token, true);
            (state, token) = (own, top(&logits, 1)[0]);
            drafts.push(logits);
        }
        drafts
    }
}

/// The layers of V3.2.
impl Reference {
    pub(super) fn v32_mtp(&self, tokens: &[usize], guesses: usize) -> Drafts {
        let at = |name: &str| format!("model.layers.{}.{name}", self.size("num_hidden_layers"));
        let states: Vec<Vector> = self.last_layer().iter().map(|x| self.rms("model.norm", x)).collect();
        let mut cache = Vec::new();
        Self::mtp(&states, tokens, guesses, |state, token, is_whole| {
            let embedding = self.rms(&at("enorm"), self.rows("model.embed_tokens.weight")[token]);
            let x = self.linear(&at("eh_proj"), &[embedding, self.rms(&at("hnorm"), state)].concat());
            let h = self.rms(&at("input_layernorm"), &x);
            cache.push(self.latent(&at("self_attn"), &h, cache.len() as f64));
            if !is_whole {
                return Default::default();
            }
            let x = add(x, self.latent_attention(&at("self_attn"), &h, &cache));
            let y = self.grouped_experts(&at("mlp"), &self.rms(&at("post_attention_layernorm"), &x));
            let state = self.rms(&at("shared_head.norm"), &add(x, y));
            [state.clone(), self.linear("lm_head", &state)]
        })
    }

    fn yarn(&self) -> Vector {
        let (width, key) =
            (self.real("qk_rope_head_dim"), |key: &str| self.config["rope_scaling"][key].as_f64().unwrap());
        let turns = |beta| key("original_max_position_embeddings") / (2.0 * PI * key(beta));
        let [fast, slow] =
            ["beta_fast", "beta_slow"].map(|it| width * turns(it).ln() / (2.0 * self.real("rope_theta").ln()));
        let (low, high) = (fast.floor().max(0.0), slow.ceil().min(width - 1.0));
        let ramp = |nth: i32| ((f64::from(nth) - low) / (high - low)).clamp(0.0, 1.0);
        zip(0.., self.frequencies()).map(|(nth, plain)| plain * (1.0 - ramp(nth) + ramp(nth) / key("factor"))).collect()
    }

    fn rotate_for_index(&self, x: &[f64], position: f64) -> Vector {
        rotate(x, position, &self.yarn(), |nth| (nth, nth + self.size("qk_rope_head_dim") / 2))
    }

    fn latent(&self, at: &str, h: &[f64], position: f64) -> Latent {
        let (both, y) =
            (self.linear(&format!("{at}.kv_a_proj_with_mqa"), h), self.linear(&format!("{at}.indexer.wk"), h));
        let ((latent, key), mean) = (both.split_at(self.size("kv_lora_rank")), y.iter().sum::<f64>() / y.len() as f64);
        let normed = self.rms(&format!("{at}.indexer.k_norm"), &Vector::from_iter(y.iter().map(|y| y - mean)));
        let index_key = add(normed, self.all(&format!("{at}.indexer.k_norm.bias")).to_vec());
        Latent {
            latent: self.rms(&format!("{at}.kv_a_layernorm"), latent),
            key: rotate_tail(key, position, &self.yarn()),
            index_key: self.rotate_for_index(&index_key, position),
        }
    }

    /// The attention of the last position of `cache`.
    fn latent_attention(&self, at: &str, h: &[f64], cache: &[Latent]) -> Vector {
        let (linear, position) =
            (|name: &str, x: &[f64]| self.linear(&format!("{at}.{name}"), x), cache.len() as f64 - 1.0);
        let low_rank = self.rms(&format!("{at}.q_a_layernorm"), &linear("q_a_proj", h));
        let (index_queries, weights) = (linear("indexer.wq_b", &low_rank), linear("indexer.weights_proj", h));
        let index_queries = index_queries.chunks(self.size("index_head_dim"));
        let index_queries: Vec<Vector> = index_queries.map(|query| self.rotate_for_index(query, position)).collect();
        let index = |it: &Latent| zip(&index_queries, &weights).map(|(q, w)| w * dot(q, &it.index_key).max(0.0)).sum();
        let seen = top(&cache.iter().map(index).collect::<Vector>(), self.size("index_topk"));
        let expanded: Vec<Vector> = seen.iter().map(|&it| linear("kv_b_proj", &cache[it].latent)).collect();

        let [plain, turned, value] = ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"].map(|key| self.size(key));
        let amplitude = 1.0 + 0.1 * self.config["rope_scaling"]["factor"].as_f64().unwrap().ln();
        let (scale, mut heads) = (amplitude.powi(2) / ((plain + turned) as f64).sqrt(), Vec::new());
        for (head, query) in linear("q_b_proj", &low_rank).chunks(plain + turned).enumerate() {
            let (query, start) = (rotate_tail(query, position, &self.yarn()), head * (plain + value));
            let key = |(&it, both): (&usize, &Vector)| [&both[start..][..plain], &cache[it].key].concat();
            let scores: Vector = zip(&seen, &expanded).map(|entry| scale * dot(&query, &key(entry))).collect();
            let values = expanded.iter().map(|both| &both[start + plain..][..value]);
            heads.extend(mix(zip(softmax(&scores, f64::NEG_INFINITY), values)));
        }
        linear("o_proj", &heads)
    }

    fn grouped_experts(&self, at: &str, h: &[f64]) -> Vector {
        let affinities: Vector = self.linear(&format!("{at}.gate"), h).into_iter().map(sigmoid).collect();
        let keys = add(affinities.clone(), self.all(&format!("{at}.gate.e_score_correction_bias")).to_vec());
        let size = keys.len() / self.size("n_group");
        let groups: Vector = keys.chunks(size).map(|group| top(group, 2).iter().map(|&it| group[it]).sum()).collect();
        let kept = top(&groups, self.size("topk_group"));
        let eligible = |(it, key): (usize, f64)| if kept.contains(&(it / size)) { key } else { f64::NEG_INFINITY };
        let chosen = top(&zip(0.., keys).map(eligible).collect::<Vector>(), self.size("num_experts_per_tok"));
        self.experts(at, ["gate_proj", "up_proj", "down_proj"], f64::INFINITY, h, &chosen, &affinities)
    }
}

/// The layers of V4. The residual streams of a token lie one after another.
impl Reference {
    pub(super) fn v4_mtp(&self, tokens: &[usize], guesses: usize) -> Drafts {
        let (states, mut window) = (Vec::from_iter(self.last_layer().iter().map(|x| x.to_vec())), Vec::new());
        Self::mtp(&states, tokens, guesses, |state, token, is_whole| {
            let embedding = self.linear("mtp.0.e_proj", &self.rms("mtp.0.enorm", self.rows("embed.weight")[token]));
            let stream = |x| add(embedding.clone(), self.linear("mtp.0.h_proj", &self.rms("mtp.0.hnorm", x)));
            let (x, position) = (Vector::from_iter(self.streams(state).flat_map(stream)), window.len());
            window.push(self.window_row("mtp.0", &self.read("mtp.0", "attn", &x), position));
            if !is_whole {
                return Default::default();
            }
            let x =
                self.layer("mtp.0", &x, position, &window[window.len().saturating_sub(self.size("sliding_window"))..]);
            [x.clone(), self.head("mtp.0", &x)]
        })
    }

    /// The drafts of V4's DSpark, which has two stages.
    pub(super) fn v4_dspark(&self, tokens: &[usize], guesses: usize) -> Drafts {
        let (first, streams) = (tokens.len() - 1, self.real("hc_mult"));
        let context = |position: usize| {
            let mean =
                |layer| mix(self.streams(self.rows(&format!("layer.{layer}"))[position]).map(|x| (1.0 / streams, x)));
            let means: Vector =
                self.config["dspark_target_layer_ids"].as_array().unwrap().iter().flat_map(mean).collect();
            (position, self.rms("mtp.0.main_norm", &self.linear("mtp.0.main_proj", &means)))
        };
        let context: Vec<_> = (first.saturating_sub(self.size("sliding_window"))..first).map(context).collect();
        let token = |slot| if slot == 0 { tokens[first] } else { self.size("dspark_noise_token_id") };
        let embed = |slot| self.rows("embed.weight")[token(slot)].repeat(streams as usize);
        let mut block: Vec<Vector> = (0..self.size("dspark_block_size")).map(embed).collect();
        for at in ["mtp.0", "mtp.1"] {
            let inputs = context.iter().cloned().chain(zip(first.., block.iter().map(|x| self.read(at, "attn", x))));
            let seen: Vec<Vector> = inputs.map(|(position, h)| self.window_row(at, &h, position)).collect();
            block = zip(first.., &block).map(|(position, x)| self.layer(at, x, position, &seen)).collect();
        }
        let mut before = tokens[first];
        let guess = |x: &Vector| {
            let markov = self.rows("mtp.1.markov_head.markov_w1.weight")[before];
            let logits = add(self.head("mtp.1", x), self.linear("mtp.1.markov_head.markov_w2", markov));
            before = top(&logits, 1)[0];
            logits
        };
        block[..guesses].iter().map(guess).collect()
    }

    fn streams<'x>(&self, x: &'x [f64]) -> impl Iterator<Item = &'x [f64]> + use<'x> {
        x.chunks(self.size("hidden_size"))
    }

    /// The logits of the weights by which the block `kind` reads, writes and mixes the streams.
    fn mixing(&self, at: &str, kind: &str, x: &[f64]) -> Vector {
        let ([matrix, scale, base], x) = (["fn", "scale", "base"].map(|it| format!("{at}.hc_{kind}_{it}")), unit(x));
        let scale = |nth: usize| self.all(&scale)[(nth / self.size("hc_mult")).min(2)];
        zip(0.., self.rows(&matrix)).map(|(nth, row)| scale(nth) * dot(row, &x) + self.all(&base)[nth]).collect()
    }

    /// The normed input of the block `kind`.
    fn read(&self, at: &str, kind: &str, x: &[f64]) -> Vector {
        let weights = self.mixing(at, kind, x).into_iter().map(|logit| sigmoid(logit) + self.real("hc_eps"));
        let norm = if kind == "head" { format!("{at}.norm") } else { format!("{at}.{kind}_norm") };
        self.rms(&norm, &mix(zip(weights, self.streams(x))))
    }

    /// The streams after the block `kind` has given `y`.
    fn write(&self, at: &str, kind: &str, x: &[f64], y: &[f64]) -> Vector {
        let (logits, count, eps) = (self.mixing(at, kind, x), self.size("hc_mult"), self.real("hc_eps"));
        let rows = logits[2 * count..].chunks(count).flat_map(|row| softmax(row, f64::NEG_INFINITY));
        let mut flows: Vector = rows.map(|flow| flow + eps).collect();
        for pass in 0..2 * self.size("hc_sinkhorn_iters") - 1 {
            let (line, mut sums) = (|it: usize| if pass % 2 == 0 { it % count } else { it / count }, vec![eps; count]);
            zip(0.., &flows).for_each(|(it, flow)| sums[line(it)] += flow);
            zip(0.., &mut flows).for_each(|(it, flow)| *flow /= sums[line(it)]);
        }
        let stream = |to: usize| {
            let kept = zip(flows.iter().copied().skip(to).step_by(count), self.streams(x));
            mix(kept.chain([(2.0 * sigmoid(logits[count + to]), y)]))
        };
        (0..count).flat_map(stream).collect()
    }

    fn head(&self, at: &str, x: &[f64]) -> Vector {
        self.linear("head", &self.read(at, "head", x))
    }

    fn window_row(&self, at: &str, h: &[f64], position: usize) -> Vector {
        let row = self.rms(&format!("{at}.attn.kv_norm"), &self.linear(&format!("{at}.attn.wkv"), h));
        rotate_tail(&row, position as f64, &self.frequencies())
    }

    /// A layer whose attention sees the rows `seen`.
    fn layer(&self, at: &str, x: &[f64], position: usize, seen: &[Vector]) -> Vector {
        let (name, position, width) =
            (|name: &str| format!("{at}.attn.{name}"), position as f64, self.size("head_dim"));
        let low_rank = self.rms(&name("q_norm"), &self.linear(&name("wq_a"), &self.read(at, "attn", x)));
        let mut heads = Vec::new();
        for (query, &sink) in zip(self.linear(&name("wq_b"), &low_rank).chunks(width), self.all(&name("attn_sink"))) {
            let query = rotate_tail(&unit(query), position, &self.frequencies());
            let scores: Vector = seen.iter().map(|row| dot(&query, row) / (width as f64).sqrt()).collect();
            heads.extend(rotate_tail(&mix(zip(softmax(&scores, sink), seen)), -position, &self.frequencies()));
        }
        let (matrix, parts) = (self.matrix(&name("wo_a")), heads.chunks(heads.len() / self.size("o_groups")));
        let groups = zip(matrix.chunks(self.size("o_lora_rank")), parts);
        let grouped: Vector = groups.flat_map(|(rows, part)| rows.iter().map(move |row| dot(row, part))).collect();
        let x = self.write(at, "attn", x, &self.linear(&name("wo_b"), &grouped));

        let (h, ffn) = (self.read(at, "ffn", &x), format!("{at}.ffn"));
        let affinities: Vector =
            self.linear(&format!("{ffn}.gate"), &h).iter().map(|z| z.exp().ln_1p().sqrt()).collect();
        let keys = add(affinities.clone(), self.all(&format!("{ffn}.gate.bias")).to_vec());
        let chosen = top(&keys, self.size("num_experts_per_tok"));
        self.write(
            at,
            "ffn",
            &x,
            &self.experts(&ffn, ["w1", "w3", "w2"], self.real("swiglu_limit"), &h, &chosen, &affinities),
        )
    }
}
