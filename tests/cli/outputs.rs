//! Tests which files an output may replace, what a bundle can be made into, and what a killed process leaves.

use std::fs::{self, File};

use crate::sandbox::{SHORT, Sandbox};

const SMALL: &str = "--max-context 16 --prefill-chunk 1";

#[test]
fn a_bundle_is_replaced_only_by_the_same_weights_or_by_force() {
    let sandbox = Sandbox::with(&["llama", "qwen2"]);
    let compile = |words: &str| sandbox.dsc(&format!("compile {SMALL} -o all.dsc {words}"));
    compile("llama").succeeded();
    compile("llama --bundle").succeeded();
    compile("llama --bundle --max-batch 2").succeeded();
    let first = sandbox.read("all.dsc");
    for words in ["qwen2 --bundle", "llama --bundle --weights q4", "llama"] {
        compile(words).failed(&["all.dsc is a bundle", "only copy", "--force"]);
        assert!(sandbox.read("all.dsc") == first, "{words}");
    }
    compile("qwen2 --bundle --force").succeeded();
    assert_eq!(sandbox.tokens("all.dsc"), sandbox.tokens(&format!("qwen2 {SMALL}")));
}

#[test]
fn a_file_of_another_program_stays_whatever_its_name() {
    let (sandbox, debian) = (Sandbox::with(&["llama"]), "Format: 3.0 (quilt)\nSource: llama\n");
    sandbox.write("llama.dsc", debian);
    for flag in ["", "--bundle"] {
        sandbox.dsc(&format!("compile llama {SMALL} {flag}")).failed(&["llama.dsc", "not an artifact", "--force"]);
    }
    assert_eq!(sandbox.read("llama.dsc"), debian.as_bytes());
    sandbox.dsc(&format!("compile llama {SMALL} --force")).succeeded();
    assert!(sandbox.read("llama.dsc").starts_with(b"\x89DSC"));
}

#[test]
fn a_bundle_is_compiled_again_from_its_own_contents() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc(&format!("compile llama {SMALL} --weights q4 --exact --bundle -o old.dsc")).succeeded();
    let tokens = sandbox.tokens("old.dsc");
    ["llama", "cache"].into_iter().for_each(|dir| fs::remove_dir_all(sandbox.path(dir)).unwrap());

    sandbox.dsc("compile old.dsc --max-context 128 --bundle -o new.dsc").succeeded();
    // These flags would conflict if what was not stated had changed.
    assert_eq!(sandbox.tokens("new.dsc --max-context 128 --weights q4 --exact"), tokens);
    sandbox.dsc("compile old.dsc --max-context 128 --bundle").succeeded();
    assert!(sandbox.read("old.dsc") == sandbox.read("new.dsc"));
    sandbox.dsc("compile old.dsc --weights q8 --bundle").failed(&["holds q4 weights", "--checkpoint"]);
}

#[test]
fn leftovers_are_counted_until_a_later_run_clears_them() {
    let (sandbox, key) = (Sandbox::with(&["llama"]), "0123456789abcdef".repeat(2));
    let weights = format!("cache/weights/{key}.partial");
    let dead = [".dsc-a1b2c3.partial", "cache/.dsc-a1b2c3.partial", "cache/artifacts/.dsc-a1b2c3.partial", &weights];
    let kept = [".dsc-d4e5f6.partial", "cache/artifacts/.dsc-d4e5f6.partial", ".dsc-my notes.partial"];
    dead.iter().chain(&kept).for_each(|name| sandbox.write(name, "half"));
    sandbox.write(&format!("cache/weights/{key}.lock"), "");
    let writers = [kept[0], kept[1]].map(|name| File::open(sandbox.path(name)).unwrap());
    writers.iter().for_each(|writer| writer.lock().unwrap());
    assert_eq!(sandbox.dsc("cache list --json").json()["total_bytes"], 4 * "half".len());

    sandbox.dsc(&format!("compile llama {SMALL}")).succeeded();
    assert_eq!(dead.map(|name| sandbox.path(name).exists()), [false; 4]);
    assert_eq!(kept.map(|name| sandbox.path(name).exists()), [true; 3]);
}

#[test]
fn layers_do_not_replace_a_checkpoint_whose_names_start_alike() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.copy("llama", "encoder");
    sandbox.edit_tensors("encoder", |all| {
        *all = std::mem::take(all).into_iter().map(|(name, tensor)| (format!("layer.0.{name}"), tensor)).collect();
    });
    let line = format!("run llama {SMALL} {SHORT} --layers-out encoder/model.safetensors");
    sandbox.dsc(&line).failed(&["not a file of layers"]);
}
