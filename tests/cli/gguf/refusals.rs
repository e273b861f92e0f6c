//! Tests that GGUF files are refused if they are damaged, or hold what dsc does not read.

use serde_json::json;

use super::file::Gguf;
use super::llama;
use crate::sandbox::{SHORT, Sandbox};

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, words: &[&str]) {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("bad.gguf", bytes);
    sandbox.dsc(&format!("run bad.gguf {SHORT}")).said(&["bad.gguf"]).failed(words);
}

fn with_tensor(name: &str, edit: impl FnOnce(&mut super::file::Tensor)) -> Vec<u8> {
    let mut model = llama();
    edit(model.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap());
    model.bytes()
}

#[test]
fn a_file_that_is_cut_off_or_is_none_is_named() {
    let whole = llama().bytes();
    assert_refused(&whole[..whole.len() - 5000], &["5000 bytes shorter than its header says"]);
    assert_refused(&whole[..700], &["ends within its header"]);
    assert_refused("", &["is empty"]);
    assert_refused("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", &["Git LFS pointer"]);
    assert_refused("<!doctype html>", &["does not start as a GGUF file"]);
    assert_refused([b"GGUF\0\0\0\x03", &whole[8..]].concat(), &["big-endian"]);
    assert_refused([b"GGUF\x01\0\0\0", &whole[8..]].concat(), &["version 1"]);
    Sandbox::with(&[]).dsc("plan out/absent.gguf").failed(&["out/absent.gguf", "check the path"]);
}

#[test]
fn impossible_counts_sizes_and_offsets_are_refused() {
    let with_number = |at: usize, number: u64| {
        let mut bytes = llama().bytes();
        bytes[at..at + 8].copy_from_slice(&number.to_le_bytes());
        bytes
    };
    assert_refused(with_number(8, 1 << 60), &["claims 1152921504606846976 tensors"]);
    assert_refused(with_number(16, u64::MAX), &["keys, and the limit is"]);
    assert_refused(with_number(24, 1 << 40), &["bytes or more, and the limit is"]);
    assert_refused(
        with_tensor("output.weight", |it| it.shape = vec![1 << 40, 1 << 40]),
        &["`output.weight`", "overflows"],
    );
    assert_refused(with_tensor("output.weight", |it| it.shape[0] += 1), &["overlap"]);
    assert_refused(with_tensor("output.weight", |it| it.shape = vec![1; 5]), &["5 axes"]);
    assert_refused(with_tensor("output.weight", |it| it.type_id = 12), &["rows of 96 numbers", "Q4_K"]);
    assert_refused(with_tensor("output.weight", |it| it.name = "token_embd.weight".into()), &["listed twice"]);
    assert_refused(llama().with("general.alignment", 48).bytes(), &["general.alignment"]);
    assert_refused(llama().with("general.alignment", 1 << 20).bytes(), &["impossible offset"]);
}

#[test]
fn an_unknown_encoding_architecture_or_tokenizer_is_never_guessed_at() {
    for (id, name) in
        [(139, "ik_llama.cpp's own IQ4_K"), (212, "ik_llama.cpp's repacked"), (35, "TQ2_0"), (77, "type 77")]
    {
        assert_refused(with_tensor("blk.1.attn_v.weight", |it| it.type_id = id), &["`blk.1.attn_v.weight`", name]);
    }
    for (key, value, known) in [
        ("general.architecture", json!("gemma3"), "deepseek2"),
        ("tokenizer.ggml.pre", json!("tekken"), "deepseek-v3"),
        ("tokenizer.ggml.model", json!("bert"), "gpt2"),
        ("llama.expert_count", json!(8), "only with 0"),
        ("llama.rope.dimension_count", json!(8), "only with 16"),
    ] {
        let (bytes, sandbox) = (llama().with(key, value.clone()).bytes(), Sandbox::with(&[]));
        assert_refused(&bytes, &[key, &value.to_string(), known]);
        sandbox.write("bad.gguf", bytes);
        sandbox.dsc("plan bad.gguf").failed(&[key, known]);
    }
    for key in ["tokenizer.ggml.pre", "tokenizer.ggml.merges", "llama.block_count", "general.architecture"] {
        let mut model = llama();
        model.metadata.remove(key).unwrap();
        assert_refused(model.bytes(), &[key]);
    }
}

#[test]
fn a_setting_that_is_no_number_is_not_taken_for_an_absent_one() {
    let (key, mut bytes) = ("llama.rope.freq_base", llama().with("llama.rope.freq_base", 0.5).bytes());
    let value = bytes.windows(key.len()).position(|window| window == key.as_bytes()).unwrap() + key.len() + 4;
    bytes[value..value + 8].copy_from_slice(&f64::NAN.to_le_bytes());
    assert_refused(bytes, &[key, "not a finite number"]);
}

#[test]
fn tensors_that_do_not_suit_the_model_are_named() {
    assert_refused(
        with_tensor("blk.2.ffn_up.weight", |it| it.name = "other".into()),
        &["no tensor `blk.2.ffn_up.weight`"],
    );
    assert_refused(with_tensor("output_norm.weight", |it| it.type_id = 8), &["`output_norm.weight`", "Q8_0 [96]"]);
    let wider = Gguf::of_every_encoding(true).with("deepseek2.feed_forward_length", 288);
    assert_refused(wider.bytes(), &["`blk.0.ffn_", "[256, 256]"]);
    let mut narrower = Gguf::of_every_encoding(true).with("deepseek2.feed_forward_length", 250);
    for tensor in
        narrower.tensors.iter_mut().filter(|it| ["blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"].contains(&&*it.name))
    {
        tensor.shape[0] = 250;
    }
    assert_refused(narrower.bytes(), &["`blk.0.ffn_down.weight`", "[256, 256]", "[256, 250]"]);

    let (sandbox, mut model) = (Sandbox::with(&[]), llama().with("llama.attention.novelty", 3));
    model.tensors.push(super::file::Tensor { name: "blk.0.novelty.weight".into(), ..model.tensors[0].clone() });
    sandbox.write("more.gguf", model.bytes());
    sandbox.dsc("plan more.gguf").succeeded().said(&["`llama.attention.novelty`", "blk.0.novelty.weight"]);
}

#[test]
fn a_missing_or_renamed_part_is_named() {
    let (sandbox, parts) = (Sandbox::with(&[]), llama().split("tiny", 3));
    parts.iter().step_by(2).for_each(|(name, bytes)| sandbox.write(name, bytes));
    sandbox.dsc("plan tiny-00001-of-00003.gguf").failed(&["tiny-00002-of-00003.gguf is missing", "3 parts"]);
    sandbox.write(&parts[1].0, &parts[2].1);
    sandbox.dsc("plan tiny-00001-of-00003.gguf").failed(&["tiny-00002-of-00003.gguf says that it is part 3 of 3"]);
    assert_refused(&parts[0].1, &["part 1 of 3"]);
}
