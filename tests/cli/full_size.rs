//! Tests DeepSeek-V4.1-Flash at its real size, with every tensor's header in sparse files that are almost all holes.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use dsc_abi::Packing;
use dsc_abi::executable::{Role, Weight};
use dsc_models::families::deepseek_v41::DeepseekV41;
use dsc_models::{Config, Formats, builtin};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::released::public;
use crate::sandbox::Sandbox;

const SHARDS: usize = 48;
const FOLDED_VOCABULARY: usize = 99_092;

#[derive(Deserialize)]
struct Listing {
    tensor_count: usize,
    total_size: u64,
    rows: Vec<Group>,
}

/// Tensors whose names differ in a layer's number and perhaps an expert's.
#[derive(Deserialize)]
struct Group {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    /// The size of all these tensors together.
    bytes: u64,
    n: Option<Vec<usize>>,
    experts: Option<usize>,
}

/// A checkpoint of zeros, and where each of its tensors starts.
struct Hollow {
    files: Vec<File>,
    starts: HashMap<String, (usize, u64)>,
}

impl Hollow {
    fn write(dir: &Path, listing: &Listing) -> Self {
        let (mut headers, mut ends) = (vec![Map::new(); SHARDS], [0; SHARDS]);
        let mut starts = HashMap::new();
        for Group { name, dtype, shape, bytes, n, experts } in &listing.rows {
            let (layers, experts) = (n.clone().unwrap_or(vec![0]), experts.unwrap_or(1));
            let bytes = bytes / (layers.len() * experts) as u64;
            for (layer, expert) in layers.into_iter().flat_map(|layer| (0..experts).map(move |expert| (layer, expert)))
            {
                let name = name.replace("{n}", &layer.to_string()).replace("{e}", &expert.to_string());
                let (shard, start) = (starts.len() % SHARDS, ends[starts.len() % SHARDS]);
                ends[shard] += bytes;
                headers[shard].insert(
                    name.clone(),
                    json!({"dtype": dtype, "shape": shape, "data_offsets": [start, ends[shard]]}),
                );
                starts.insert(name, (shard, start));
            }
        }
        assert_eq!((starts.len(), ends.iter().sum()), (listing.tensor_count, listing.total_size));

        let file_name = |shard: usize| format!("model-{:05}-of-{SHARDS:05}.safetensors", shard + 1);
        let (mut files, mut data_starts) = (Vec::new(), Vec::new());
        for (shard, header) in headers.into_iter().enumerate() {
            let mut header = Value::Object(header).to_string().into_bytes();
            // As in the release, data starts at a multiple of 8 but not of 16.
            header.resize(header.len().next_multiple_of(16), b' ');
            let file = File::create(dir.join(file_name(shard))).unwrap();
            file.write_all_at(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat(), 0).unwrap();
            data_starts.push(8 + header.len() as u64);
            file.set_len(data_starts[shard] + ends[shard]).unwrap();
            files.push(file);
        }
        starts.values_mut().for_each(|(shard, start)| *start += data_starts[*shard]);
        let map: Map<_, _> = starts.iter().map(|(name, &(shard, _))| (name.clone(), file_name(shard).into())).collect();
        fs::write(dir.join("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
        Self { files, starts }
    }

    fn set(&self, tensor: &str, offset: usize, bytes: &[u8]) {
        let (shard, start) = self.starts[tensor];
        self.files[shard].write_all_at(bytes, start + offset as u64).unwrap();
    }
}

/// A tokenizer in which no two tokens fold together, so each is its own folded id.
fn tokenizer() -> Value {
    let vocab: Map<_, _> = (0..FOLDED_VOCABULARY).map(|id| (format!("t{id}"), id.into())).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    json!({"added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes, "model": {"type": "BPE", "vocab": vocab, "merges": []}})
}

#[test]
fn the_built_in_definition_opens_at_full_size_and_decodes_from_the_far_end_of_a_table() {
    let config = Config::from_overrides(&builtin::find("deepseek-v4.1-flash").unwrap().manifest().overrides).unwrap();
    let table = dsc_codegen::weight_table(&dsc_models::build(config.architecture(), Formats::EXACT, &|_| None));
    let group = |weight: &Weight| {
        let (dtype, shape) = (weight.dtypes().remove(0), weight.tensor_shape(Packing::AsStored));
        let bytes = (shape.iter().product::<usize>() * dtype.bytes().unwrap()) as u64;
        Group { name: weight.name.clone(), dtype: dtype.to_string(), shape, bytes, n: None, experts: None }
    };
    let stored = table.iter().filter(|weight| weight.role != Role::Supplied);
    let tensors: BTreeMap<_, _> = stored.map(|weight| (&weight.name, group(weight))).collect();
    let (tensor_count, total_size) = (tensors.len(), tensors.values().map(|group| group.bytes).sum());
    let listing = Listing { tensor_count, total_size, rows: tensors.into_values().collect() };
    assert_decodes_from_the_far_end_of_a_table(&config.canonical(), &listing);
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_checkpoint_opens_and_decodes_from_the_far_end_of_a_table() {
    let [config, listing] =
        ["config.json", "tensors.json"].map(|name| fs::read_to_string(public("deepseek-v41").join(name)).unwrap());
    assert_decodes_from_the_far_end_of_a_table(&config, &serde_json::from_str(&listing).unwrap());
}

/// Runs a checkpoint whose weights are zero except along one path, which leads from the row that the prompt hashes to,
/// near the end of the last Engram table, to one token.
fn assert_decodes_from_the_far_end_of_a_table(config: &str, listing: &Listing) {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("flash/config.json", config);
    sandbox.write("flash/tokenizer.json", tokenizer().to_string());
    let hollow = Hollow::write(&sandbox.path("flash"), listing);

    let config = Config::load(&sandbox.path("flash/config.json"), &Default::default()).unwrap();
    let family: &DeepseekV41 = config.architecture().family().unwrap();
    let table = &family.engram.as_ref().unwrap().tables[1];
    let (prompt, pad, reply) = (54_321, 2, 77_777);
    let hash =
        [prompt, pad, pad, pad].iter().zip(&table.multipliers).fold(0, |hash, (id, factor)| hash ^ (id * factor));
    let row = (table.offsets[23] + hash % table.primes[23]) as usize;

    let (fp8_one, unit_scale, bf16_one, value_row) = ([0x38], [127], [0x80, 0x3f], 4 * 5120);
    hollow.set("layers.14.engram.embed.weight", row * 256, &fp8_one);
    hollow.set("layers.14.engram.embed.scale", row * 8, &unit_scale);
    hollow.set("layers.14.engram.wkv.weight", value_row * 6144 + 23 * 256, &fp8_one);
    hollow.set("layers.14.engram.wkv.scale", value_row / 32 * 192 + 23 * 8, &unit_scale);
    hollow.set("norm.weight", 0, &bf16_one);
    hollow.set("head.weight", reply * 5120 * 2, &bf16_one);

    let done = sandbox.dsc(&format!("run flash --prompt-ids {prompt} --max-tokens 2 --temperature 0 --json"));
    assert!(!done.stderr.contains("has no use for"), "{}", done.stderr);
    // The second token's hashes lead to rows of zeros, so all its logits tie.
    assert_eq!(done.json()["token_ids"], json!([reply, 0]));
}
