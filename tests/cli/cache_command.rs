//! Tests `dsc cache`, which lists and removes what dsc keeps between runs.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use serde_json::Value;

use crate::sandbox::Sandbox;

const MODEL: &str = "llama --weights q4 --max-context 16 --prefill-chunk 1 --threads 1";
const KEY: &str = "0123456789abcdef0123456789abcdef";

fn entries(sandbox: &Sandbox) -> Vec<Value> {
    serde_json::from_value(sandbox.dsc("cache list --json").json()["entries"].take()).unwrap()
}

fn kinds(sandbox: &Sandbox) -> Vec<String> {
    let mut kinds: Vec<_> = entries(sandbox).iter().map(|entry| entry["kind"].as_str().unwrap().to_owned()).collect();
    kinds.dedup();
    kinds
}

#[test]
fn each_kind_is_listed_and_tuning_is_cleared_only_by_name() {
    let sandbox = Sandbox::with(&["llama"]);
    let tokens = sandbox.tokens(MODEL);
    sandbox.dsc(&format!("tune {MODEL} --budget 0")).succeeded();
    assert_eq!(kinds(&sandbox), ["artifacts", "weights", "digests", "tuning"]);
    let size = |entry: &Value| fs::metadata(entry["path"].as_str().unwrap()).unwrap().len();
    assert_eq!(sandbox.dsc("cache list --json").json()["total_bytes"], entries(&sandbox).iter().map(size).sum::<u64>());
    let table = sandbox.dsc("cache list").succeeded().stdout;
    assert!(table.contains("llama, cpu, q4") && table.contains(".safetensors  q4"), "{table}");
    assert_eq!(table.matches("digests/").count(), 1, "{table}");
    let digests = entries(&sandbox).into_iter().filter(|entry| entry["kind"] == "digests");
    assert_eq!(digests.count(), sandbox.list("cache/digests").len());

    assert!(sandbox.dsc("cache clear weights").succeeded().stdout.starts_with("removed 1 file "));
    assert_eq!(kinds(&sandbox), ["artifacts", "digests", "tuning"]);
    assert_eq!(sandbox.tokens(MODEL), tokens);
    sandbox.dsc("cache clear").succeeded().said(&["dsc cache clear tuning"]);
    assert_eq!(kinds(&sandbox), ["tuning"]);
    assert_eq!(sandbox.dsc("cache clear everything").status, Some(2));
    sandbox.dsc("cache clear tuning").succeeded();
    assert!(kinds(&sandbox).is_empty() && !sandbox.path("cache/tuning.json").exists());
}

#[test]
fn what_dsc_did_not_write_to_the_cache_stays() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc(&format!("compile {MODEL} -o mine.dsc")).succeeded();
    let (notes, other_key) = (b"{\"about\": \"dsc-tuning\"}".to_vec(), "f".repeat(32));
    let files = [
        ("notes.txt".to_owned(), notes.clone()),
        ("tuning.json".to_owned(), notes.clone()),
        ("tuning.json.aside-1".to_owned(), notes.clone()),
        ("artifacts/mine.dsc".to_owned(), sandbox.read("mine.dsc")),
        (format!("artifacts/{KEY}.dsc"), notes.clone()),
        (format!("artifacts/deeper/{KEY}.dsc"), sandbox.read("mine.dsc")),
        (format!("weights/{KEY}.safetensors"), sandbox.read("llama/model.safetensors")),
        (format!("weights/{KEY}.partial"), notes.clone()),
        (format!("digests/{KEY}"), notes.clone()),
        ("digests/sum".to_owned(), KEY.repeat(2).into_bytes()),
        (format!("weights/{other_key}.safetensors"), notes),
    ];
    files.iter().for_each(|(name, contents)| sandbox.write(&format!("cache/{name}"), contents));
    let link = sandbox.path(&format!("cache/artifacts/{other_key}.dsc"));
    symlink(sandbox.path("mine.dsc"), &link).unwrap();

    assert!(sandbox.dsc("cache clear artifacts weights tuning").succeeded().stdout.starts_with("removed 2 files "));
    sandbox.dsc("cache clear digests").succeeded();
    assert_eq!(sandbox.list("cache/digests"), [KEY, "sum"]);
    assert!(files.iter().all(|(name, contents)| sandbox.read(&format!("cache/{name}")) == *contents) && link.exists());
}

#[test]
fn leftovers_are_cleared_unless_they_are_being_written() {
    let sandbox = Sandbox::with(&[]);
    let partial = format!("cache/weights/{KEY}.partial");
    sandbox.write(&partial, "half");
    sandbox.write("cache/artifacts/.dsc-a1b2c3.partial", "half");
    sandbox.write(&format!("cache/artifacts/{KEY}.dsc"), b"\x89DSC\r\n\x1a\n\x01");
    let lock = File::create(sandbox.path(&format!("cache/weights/{KEY}.lock"))).unwrap();
    lock.lock().unwrap();
    assert_eq!(sandbox.dsc("cache clear").said(&[&partial, "another process"]).status, Some(1));
    assert!(sandbox.list("cache/artifacts").is_empty() && sandbox.path(&partial).exists());
    lock.unlock().unwrap();
    sandbox.dsc("cache clear").succeeded();
    assert!(!sandbox.path(&partial).exists());
}

#[test]
fn unfinished_downloads_are_counted_and_are_cleared_only_by_name() {
    let (sandbox, blobs) = (Sandbox::with(&[]), "hub/hub/models--owner--name/blobs");
    let others = [KEY.to_owned(), format!("{KEY}.changed-1"), format!("{KEY}.incomplete")];
    for name in others.iter().chain(&["data", "ledger"].map(|part| format!("{KEY}.{part}.dsc.incomplete"))) {
        sandbox.write(&format!("{blobs}/{name}"), "half");
    }
    assert_eq!(kinds(&sandbox), ["downloads"]);
    assert_eq!(sandbox.dsc("cache list --json").json()["total_bytes"], 2 * "half".len());
    assert!(sandbox.dsc("cache list").succeeded().stdout.contains("unfinished, of owner/name"));
    sandbox.dsc("cache clear").succeeded().said(&["dsc cache clear downloads"]);

    let lock = format!("hub/hub/.locks/models--owner--name/{KEY}.lock");
    sandbox.write(&lock, "");
    let downloader = File::open(sandbox.path(&lock)).unwrap();
    downloader.lock().unwrap();
    assert_eq!(sandbox.dsc("cache clear downloads").said(&["another process"]).status, Some(1));
    assert_eq!(entries(&sandbox).len(), 2);
    downloader.unlock().unwrap();
    sandbox.dsc("cache clear downloads").succeeded();
    assert_eq!(sandbox.list(blobs), others);
}

#[test]
fn an_absent_cache_is_empty_and_a_file_is_no_cache() {
    let sandbox = Sandbox::with(&[]);
    assert!(sandbox.dsc("cache clear").succeeded().stdout.starts_with("removed 0 files"));
    assert!(entries(&sandbox).is_empty() && !sandbox.path("cache").exists());
    sandbox.write("cache", "a file where the folder should be");
    sandbox.dsc("cache clear").failed(&["cannot read", "DSC_CACHE_DIR"]);
}
