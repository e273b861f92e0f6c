//! Tests the compile cache: when an artifact is reused, and when it is made again.

use std::os::unix::fs::MetadataExt;

use crate::sandbox::{Done, SHORT, Sandbox};

const ENTRIES: &str = "cache/artifacts";

fn only_entry(sandbox: &Sandbox) -> String {
    let [name] = &sandbox.list(ENTRIES)[..] else { panic!("the cache holds {:?}", sandbox.list(ENTRIES)) };
    format!("{ENTRIES}/{name}")
}

#[test]
fn an_entry_is_reused_until_the_definition_changes() {
    let sandbox = Sandbox::with(&["llama"]);
    let inode = || sandbox.path(&only_entry(&sandbox)).metadata().unwrap().ino();
    sandbox.dsc("compile llama").succeeded();
    let first = inode();
    sandbox.copy("llama", "twin");
    let tokens = sandbox.tokens("twin --threads 1");
    assert_eq!(inode(), first);

    sandbox.tokens("llama --max-context 64");
    sandbox.edit_json("llama/config.json", |config| config["rope_theta"] = 2.into());
    assert_ne!(sandbox.tokens("llama"), tokens);
    assert_eq!(sandbox.list(ENTRIES).len(), 3);
}

#[test]
fn a_damaged_entry_is_compiled_again() {
    let sandbox = Sandbox::with(&["llama"]);
    let tokens = sandbox.tokens("llama");
    let entry = only_entry(&sandbox);
    let whole = sandbox.read(&entry);
    sandbox.write(&entry, &whole[..whole.len() / 2]);
    assert_eq!(sandbox.dsc(&format!("run llama {SHORT}")).said(&["warning: ", &entry]).json()["token_ids"], tokens);
    assert!(sandbox.read(&entry) == whole);
}

#[test]
fn an_unwritable_cache_is_a_warning() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("cache", "a file where the folder should be");
    sandbox.dsc(&format!("run llama {SHORT}")).succeeded().said(&["warning: ", "DSC_CACHE_DIR"]);
}

#[test]
fn many_processes_fill_one_cache() {
    let sandbox = Sandbox::with(&["llama"]);
    let children = [(); 6].map(|()| sandbox.command(&format!("run llama --threads 1 {SHORT}")).spawn().unwrap());
    for done in children.map(Done::after) {
        assert!(!done.stderr.contains("warning"), "{}", done.stderr);
        assert_eq!(done.json()["token_ids"], sandbox.tokens("llama"));
    }
    assert!(only_entry(&sandbox).ends_with(".dsc"));
}
