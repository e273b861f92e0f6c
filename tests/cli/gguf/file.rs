//! Writes GGUF files: changed copies of the miniature ones, and a model that has every encoding.

use std::path::Path;

use dsc_abi::Format;
use dsc_abi::encoding::{Declaration, Ggml};
use dsc_checkpoint::gguf::{Header, Reading};
use dsc_checkpoint::{Checkpoint, Dtype};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

const ALIGNMENT: usize = 32;
const F32: u32 = 0;
const BF16: u32 = 30;

#[derive(Clone)]
pub(crate) struct Gguf {
    pub(crate) metadata: Map<String, Value>,
    pub(crate) tensors: Vec<Tensor>,
}

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) name: String,
    /// The tensor's dimensions, counted in numbers, with the outermost first.
    pub(crate) shape: Vec<usize>,
    pub(crate) type_id: u32,
    pub(crate) data: Vec<u8>,
}

impl Gguf {
    pub(crate) fn read(path: &Path) -> Self {
        let tensor = |tensor: dsc_checkpoint::Tensor| {
            let (type_id, block) = match tensor.dtype {
                Dtype::Block(encoding) => (encoding.id(), encoding.block_len()),
                Dtype::Bf16 => (BF16, 1),
                Dtype::I32 => (26, 1),
                _ => (F32, 1),
            };
            let mut shape = tensor.shape.to_vec();
            *shape.last_mut().unwrap() *= block;
            Tensor { name: tensor.name.to_owned(), shape, type_id, data: tensor.data.to_vec() }
        };
        let tensors = Checkpoint::open(path).unwrap().tensors().map(tensor).collect();
        Self { metadata: Header::open(path, Reading::Whole).unwrap().metadata, tensors }
    }

    /// A V2-Lite of three layers whose matrices take the encodings in turn. `kv_b` is whole unless it `is_split`.
    pub(crate) fn of_every_encoding(is_split: bool) -> Self {
        Self::random(3, is_split, |_| true)
    }

    /// A V2-Lite in Q5_0 but for its experts, which take the encodings in turn.
    #[allow(dead_code, reason = "only the tests of CUDA use it")]
    pub(crate) fn with_experts_of_every_encoding() -> Self {
        Self::random(1 + Ggml::ALL.len().div_ceil(3), true, |name| name.contains("_exps"))
    }

    fn random(layers: usize, is_split: bool, takes_turn: fn(&str) -> bool) -> Self {
        const WIDE: usize = 256;
        let keys = json!({
            "block_count": layers, "context_length": 256, "embedding_length": WIDE, "feed_forward_length": WIDE,
            "attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-6, "attention.kv_lora_rank": WIDE,
            "attention.key_length": 48, "attention.value_length": 128, "rope.dimension_count": 16,
            "leading_dense_block_count": 1, "expert_count": 3, "expert_used_count": 2, "expert_shared_count": 1,
            "expert_feed_forward_length": WIDE,
        });
        let own = |(key, value): (&String, &Value)| (format!("deepseek2.{key}"), value.clone());
        let mut metadata: Map<_, _> = keys.as_object().unwrap().iter().map(own).collect();
        metadata.insert("general.architecture".to_owned(), "deepseek2".into());

        let mut shapes = vec![("token_embd".to_owned(), vec![211, WIDE]), ("output".to_owned(), vec![211, WIDE])];
        shapes.push(("output_norm".to_owned(), vec![WIDE]));
        for layer in 0..layers {
            let mut add = |name: &str, shape: &[usize]| shapes.push((format!("blk.{layer}.{name}"), shape.to_vec()));
            ["attn_norm", "attn_kv_a_norm", "ffn_norm"].into_iter().for_each(|name| add(name, &[WIDE]));
            add("attn_q", &[96, WIDE]);
            add("attn_kv_a_mqa", &[WIDE + 16, WIDE]);
            add("attn_output", &[WIDE, WIDE]);
            if is_split {
                add("attn_k_b", &[2, WIDE, 32]);
                add("attn_v_b", &[2, 128, WIDE]);
            } else {
                add("attn_kv_b", &[320, WIDE]);
            }
            for name in ["ffn_gate", "ffn_up", "ffn_down"] {
                add(&format!("{name}{}", if layer > 0 { "_shexp" } else { "" }), &[WIDE, WIDE]);
                (layer > 0).then(|| add(&format!("{name}_exps"), &[3, WIDE, WIDE]));
            }
            (layer > 0).then(|| add("ffn_gate_inp", &[3, WIDE]));
        }

        let (mut rng, mut encodings) = (ChaCha8Rng::seed_from_u64(0), Ggml::ALL.iter().cycle());
        let tensor = |(name, shape): (String, Vec<usize>)| {
            let (name, count, len) = (name + ".weight", shape.iter().product::<usize>(), shape[shape.len() - 1]);
            if shape.len() == 1 {
                let data = (0..count).flat_map(|_| rng.random_range(0.8f32..1.2).to_le_bytes()).collect();
                return Tensor { name, shape, type_id: F32, data };
            }
            let encoding = if len == WIDE && takes_turn(&name) { *encodings.next().unwrap() } else { Ggml::Q5_0 };
            let mut data: Vec<u8> = (0..encoding.geometry().code_bytes(count)).map(|_| rng.random()).collect();
            let scale = (encoding.typical_mean_square() * len as f64).powf(-0.5) as f32;
            for block in data.chunks_mut(encoding.block_bytes()) {
                encoding.make_typical(block, scale * rng.random_range(0.5..1.5));
            }
            Tensor { name, shape, type_id: encoding.id(), data }
        };
        Self { metadata, tensors: shapes.into_iter().map(tensor).collect() }
    }

    /// The model with every matrix in Q8_0 that can be, as llama.cpp's quantiser may leave it.
    pub(crate) fn in_q8_0(mut self) -> Self {
        for Tensor { name, shape, type_id, data } in &mut self.tensors {
            let Some((_, format)) =
                [(F32, Format::F32), (BF16, Format::Bf16)].into_iter().find(|(id, _)| id == type_id)
            else {
                continue;
            };
            if shape.len() > 1 && shape[shape.len() - 1] % 32 == 0 && !name.contains("engram_gate") {
                let block = |numbers: &[f64]| {
                    // A power of two above the largest magnitude, over 128, is exact in f16.
                    let exponent =
                        numbers.iter().fold(1e-2f64, |most, it| most.max(it.abs() * 1.01)).log2().ceil() - 7.0;
                    let codes = numbers.iter().map(|number| ((number / exponent.exp2()).round() as i8).cast_unsigned());
                    (((exponent + 15.0) as u16) << 10).to_le_bytes().into_iter().chain(codes).collect::<Vec<_>>()
                };
                (*type_id, *data) = (Ggml::Q8_0.id(), format.decode(data).chunks(32).flat_map(block).collect());
            }
        }
        self
    }

    /// Returns this file with its tensors converted to F32 by the reference decoders.
    pub(crate) fn decoded(mut self) -> Self {
        for Tensor { shape, type_id, data, .. } in &mut self.tensors {
            if let Some(encoding) = Ggml::with_id(*type_id) {
                let numbers = encoding.decode_row(data, &[], shape.iter().product());
                (*type_id, *data) =
                    (F32, numbers.into_iter().flat_map(|number| (number as f32).to_le_bytes()).collect());
            }
        }
        self
    }

    pub(crate) fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.metadata.insert(key.to_owned(), value.into());
        self
    }

    /// Splits the model into so many files, and names them. The first has no tensors, as llama.cpp may leave it.
    pub(crate) fn split(&self, stem: &str, count: usize) -> Vec<(String, Vec<u8>)> {
        let part = |number: usize| {
            let tensors = self.tensors.iter().skip(number.saturating_sub(1)).step_by(count - 1).filter(|_| number > 0);
            let metadata = if number == 0 { self.metadata.clone() } else { Map::new() };
            let part = Self { metadata, tensors: tensors.cloned().collect() };
            let part = part
                .with("split.no", number)
                .with("split.count", count)
                .with("split.tensors.count", self.tensors.len());
            (format!("{stem}-{:05}-of-{count:05}.gguf", number + 1), part.bytes())
        };
        (0..count).map(part).collect()
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let mut bytes = [&b"GGUF\x03\0\0\0"[..], &count(self.tensors.len()), &count(self.metadata.len())].concat();
        for (key, value) in &self.metadata {
            let (kind, value) = typed(value);
            bytes.extend([string(key), kind.to_le_bytes().into(), value].concat());
        }
        let mut data = Vec::new();
        for Tensor { name, shape, type_id, data: own } in &self.tensors {
            let extents = shape.iter().rev().flat_map(|&len| count(len)).collect();
            let axes = (shape.len() as u32).to_le_bytes().into();
            bytes.extend([string(name), axes, extents, type_id.to_le_bytes().into(), count(data.len())].concat());
            data.extend(own);
            data.resize(data.len().next_multiple_of(ALIGNMENT), 0);
        }
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        [bytes, data].concat()
    }
}

fn count(count: usize) -> Vec<u8> {
    (count as u64).to_le_bytes().into()
}

fn string(text: &str) -> Vec<u8> {
    [count(text.len()), text.into()].concat()
}

/// The code of a value's type, and its bytes.
fn typed(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let bytes = items.iter().flat_map(|item| typed(item).1).collect();
            (9, [typed(&items[0]).0.to_le_bytes().into(), count(items.len()), bytes].concat())
        }
        _ => value
            .as_u64()
            .map_or_else(|| (12, value.as_f64().unwrap().to_le_bytes().into()), |whole| (10, count(whole as usize))),
    }
}
