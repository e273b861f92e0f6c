//! Tests that neither the cache nor damage can make a model run with other weights than were asked for.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::time::{Duration, UNIX_EPOCH};

use crate::sandbox::{Done, SHORT, Sandbox, Tensor};

const Q4: &str = "--weights q4 --max-context 16 --prefill-chunk 1 --threads 1";

fn quantized_files(sandbox: &Sandbox) -> Vec<String> {
    let names = sandbox.list("cache/weights").into_iter().filter(|name| name.ends_with(".safetensors"));
    names.map(|name| format!("cache/weights/{name}")).collect()
}

fn writable(sandbox: &Sandbox, name: &str) -> File {
    File::options().write(true).open(sandbox.path(name)).unwrap()
}

/// Flips one bit among the tensors, and leaves the file's inode, size and time of modification as they were.
fn damage(sandbox: &Sandbox, name: &str) {
    let (bytes, file) = (sandbox.read(name), writable(sandbox, name));
    let (place, modified) = (bytes.len() - 50_000, file.metadata().unwrap().modified().unwrap());
    file.write_all_at(&[bytes[place] ^ 1], place as u64).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn fine_tunes_that_differ_in_one_number_share_no_weights_and_copies_do() {
    let sandbox = Sandbox::with(&[]);
    for (dir, flipped) in [("base", 0), ("tuned", 0x80), ("copy", 0)] {
        let file = format!("{dir}/model.safetensors");
        sandbox.copy("llama", dir);
        sandbox.edit_tensor(&file, "model.layers.1.self_attn.o_proj.weight", |mut tensor: Tensor| {
            tensor.data[1001] ^= flipped;
            Some(tensor)
        });
        writable(&sandbox, &file).set_modified(UNIX_EPOCH + Duration::from_secs(1)).unwrap();
        let done = sandbox.dsc(&format!("run {dir} {Q4} {SHORT}")).succeeded();
        assert_eq!(done.stderr.contains("quantising once"), dir != "copy", "{dir}: {}", done.stderr);
    }
    assert_eq!(quantized_files(&sandbox).len(), 2);
}

#[test]
fn damaged_cached_weights_are_made_again() {
    let sandbox = Sandbox::with(&["llama"]);
    let (tokens, file) = (sandbox.tokens(&format!("llama {Q4}")), quantized_files(&sandbox).remove(0));
    let whole = sandbox.read(&file);
    damage(&sandbox, &file);
    let done = sandbox.dsc(&format!("run llama {Q4} {SHORT}")).said(&["warning: ", &file, "checksum"]);
    assert_eq!(done.json()["token_ids"], tokens);
    assert!(sandbox.read(&file) == whole);
}

#[test]
fn a_warm_start_hashes_nothing_and_a_damaged_record_is_renewed() {
    let sandbox = Sandbox::with(&["llama"]);
    let run = || assert!(!sandbox.dsc(&format!("run llama {Q4} {SHORT}")).succeeded().stderr.contains("uantis"));
    sandbox.tokens(&format!("llama {Q4}"));
    run();
    // Whatever is hashed has its record written.
    let records = || {
        let names = sandbox.list("cache/digests").into_iter().map(|name| format!("cache/digests/{name}"));
        names.map(|name| (sandbox.path(&name).metadata().unwrap().modified().unwrap(), name)).collect::<Vec<_>>()
    };
    let before = records();
    run();
    assert_eq!((records(), before.len()), (before.clone(), 2));

    before.iter().for_each(|(_, name)| sandbox.write(name, [0; 64]));
    run();
    assert!(before.iter().all(|(_, name)| sandbox.read(name) != [0; 64]));
}

#[test]
fn a_damaged_bundle_is_refused_with_or_without_a_cache() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc(&format!("compile llama {Q4} --bundle")).succeeded();
    damage(&sandbox, "llama.dsc");
    let words = ["llama.dsc is damaged", "checksum"];
    sandbox.dsc(&format!("run llama.dsc {SHORT}")).failed(&words);
    sandbox.dsc("compile llama.dsc --bundle -o other.dsc").failed(&words);
    fs::remove_dir_all(sandbox.path("cache")).unwrap();
    sandbox.write("cache", "a file where the folder should be");
    sandbox.dsc(&format!("run llama.dsc {SHORT}")).failed(&words);
}

#[test]
fn a_checkpoint_that_is_cut_short_during_a_run_is_named() {
    let sandbox = Sandbox::with(&["llama"]);
    let line = "run llama --prompt-ids 5 --ignore-eos --max-tokens 100000 --max-context 131072 --prefill-chunk 1";
    let mut child = sandbox.command(&format!("{line} --threads 2")).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    writable(&sandbox, "llama/model.safetensors").set_len(0).unwrap();
    // The first character may have lost a byte to the read above, so the rest is not taken for text.
    let mut reply = child.stdout.take().unwrap();
    reply.read_to_end(&mut Vec::new()).unwrap();
    let done = Done::after(child).said(&["llama/model.safetensors can no longer be read", "\n  help: "]);
    assert_eq!((done.status, done.stderr.matches("error: ").count()), (Some(1), 1), "{}", done.stderr);
}
