//! `model.toml`: its keys, its paths, its encodings and its errors.

use dsc_models::manifest::{Activations, CacheFormat, Count, CudaChip, Device, Draft, ExpertPlacement, WeightFormat};
use dsc_models::{Settings, Source};

use super::*;

const EVERY_KEY: &str = r#"# Café
[model]
source = "deepseek-ai/DeepSeek-V2-Lite"
revision = "v2"
[architecture]
num_hidden_layers = 27
[target]
device = "cuda:sm_90,sm_80"
[numerics]
weights = "q8"
activations = "f32"
cache = "auto"
invariant = true
[limits]
max_context = 16_384
max_batch = 5
prefill_chunk = 0x200
[parallel]
tp = 2
dp = 3
ep = 4
[placement]
experts = "host"
expert_cache = 0.4
resident_experts = "12GB"
split = "7,20"
[drafting]
draft = "lookup"
draft_tokens = 3
[images]
vision = false
"#;

fn count(number: usize) -> Option<Count> {
    Some(number.try_into().unwrap())
}

fn hub(id: &str, revision: &str) -> Source {
    Source::Hub { id: id.to_owned(), revision: revision.to_owned() }
}

#[test]
fn every_key_is_read_however_the_file_is_saved() {
    let expected = Settings {
        device: Some(Device::Cuda(vec![CudaChip(80), CudaChip(90)])),
        weights: Some(WeightFormat::Q8),
        activations: Some(Activations::F32),
        cache: Some(CacheFormat::Auto),
        invariant: Some(true),
        max_context: count(16384),
        max_batch: count(5),
        prefill_chunk: count(512),
        tp: count(2),
        dp: count(3),
        ep: count(4),
        experts: Some(ExpertPlacement::Host),
        expert_cache: Some(dsc_abi::ExpertBudget::Millionths(400_000)),
        resident_experts: Some(dsc_abi::ExpertBudget::Bytes(12_000_000_000)),
        split: dsc_abi::Split::new(&[7, 20]),
        vision: Some(false),
        draft: Some(Draft::Lookup),
        draft_tokens: Some(3.try_into().unwrap()),
    };
    let windows = format!("\u{FEFF}{}", EVERY_KEY.replace('\n', "\r\n"));
    let files: [Vec<u8>; 7] = [
        EVERY_KEY.into(),
        windows.clone().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        EVERY_KEY.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        EVERY_KEY.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        EVERY_KEY.chars().map(|latin1| latin1 as u8).collect(),
    ];
    for bytes in files {
        let manifest = load_manifest(bytes).unwrap();
        assert_eq!(manifest.source, Some(hub("deepseek-ai/DeepSeek-V2-Lite", "v2")));
        assert_eq!(manifest.settings, expected);
    }
}

#[test]
fn flags_replace_only_what_they_state() {
    let file = load_manifest(EVERY_KEY).unwrap().settings;
    let flags = Settings { device: Some(Device::Cpu), max_batch: count(1), ..Settings::default() };
    assert_eq!(file.clone().overridden_by(flags), Settings { device: Some(Device::Cpu), max_batch: count(1), ..file });
}

#[test]
fn devices_print_as_they_parse() {
    for text in ["cpu", "cuda", "cuda:sm_80", "cuda:sm_90,sm_120"] {
        assert_eq!(text.parse::<Device>().unwrap().to_string(), text);
    }
    for text in ["", "gpu", "cuda:", "cuda:0", "cuda:sm_75", "cuda:sm_80,"] {
        assert!(text.parse::<Device>().is_err(), "{text}");
    }
}

#[test]
fn sources_are_folders_or_repositories() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    std::fs::create_dir_all(root.join("models/here")).unwrap();
    for (text, expected) in [
        ("models/here", Source::Folder(root.join("models/here"))),
        ("./absent/model", Source::Folder(root.join("absent/model"))),
        ("modèle un", Source::Folder(root.join("modèle un"))),
        ("/data/model", Source::Folder("/data/model".into())),
        ("~/model", Source::Folder(std::env::home_dir().unwrap().join("model"))),
        ("owner/name-1.5B", hub("owner/name-1.5B", "main")),
        ("https://huggingface.co/owner/name/", hub("owner/name", "main")),
        ("https://huggingface.co/owner/name/blob/v2/config.json", hub("owner/name", "v2")),
        ("https://huggingface.co/owner/name/tree/refs%2Fpr%2F1", hub("owner/name", "refs/pr/1")),
    ] {
        std::fs::write(root.join("model.toml"), format!("[model]\nsource = '{text}'")).unwrap();
        assert_eq!(Manifest::load(&root.join("model.toml")).unwrap().source, Some(expected));
    }
}

#[test]
fn errors_point_at_the_line_and_say_what_to_do() {
    for (text, expected) in [
        ("[model]\nsorce = 'a/b'", "model.toml:2: unknown key `sorce` in [model] | the nearest known key is `source`"),
        ("\n[limit]", "model.toml:2: unknown section [limit] | the nearest known section is [limits]"),
        ("source = 'a/b'", "`source` belongs under [model]"),
        ("sorce = 'a/b'", "the nearest known key is `source`, under [model]"),
        ("model = 'a/b'", "must be a section, written [model]"),
        ("[target]\nmax_batch = 1", "`max_batch` belongs under [limits]"),
        ("[architecture]\nnum_layers = 2", ":2: unknown key `num_layers` in [architecture]"),
        ("[architecture]\nnum_layers = 2", "the nearest known key is `num_hidden_layers`"),
        ("[architecture.rope_scaling]\nfacter = 2", "[architecture.rope_scaling] | the nearest known key is `factor`"),
        ("[architecture]\nrope_theta = nan", ":2: `rope_theta` is nan"),
        ("[architecture]\nq_lora_rank = null", "write \"none\""),
        ("[limits]\nmax_context = 0", ":2: `max_context` is 0, but must be a whole number from 1"),
        ("[limits]\nmax_context = -4", "`max_context` is -4"),
        ("[parallel]\ntp = '2'", "`tp` is '2'"),
        ("[numerics]\nweights = 8", "`weights` is 8, but must be one of native, q8, q4"),
        ("[numerics]\ninvariant = 'yes'", "true or false"),
        ("[model]\nsource = ''", "a hub id or a folder"),
        ("[model]\nsource = 'https://example.com/a/b'", "address on huggingface.co"),
        ("[model]\nsource = './a'\nrevision = 'v2'", ":3: `revision` is 'v2'"),
        ("[model]\nsource = \"C:\\Users\"", "single quotes"),
        ("[model]\nsource = 'a/b'\nsource = 'c/d'", "model.toml:3: not valid TOML"),
        ("[architecture]\n[limits]\nmax_batch = 1", "has neither a `source` nor an [architecture]"),
        ("", "has neither"),
    ] {
        assert_says(load_manifest(text).unwrap_err(), expected);
    }
    assert_says(load_manifest(b"[model]\nsource = 'caf\xE9'").unwrap_err(), "saved as UTF-8");
    assert_says(Manifest::load(Path::new("absent.toml")).unwrap_err(), "cannot read absent.toml");
}
