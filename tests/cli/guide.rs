//! `docs/adding-a-model.md` quotes the files that it names, and its commands work.

use std::fs;
use std::path::Path;

use crate::sandbox::Sandbox;

const GUIDE: &str = include_str!("../../docs/adding-a-model.md");

/// The guide's code blocks in one of `languages`, each with the text that leads up to it.
fn blocks(languages: &[&str]) -> Vec<(&'static str, &'static str)> {
    let pieces: Vec<&str> = GUIDE.split("```").collect();
    let block = |&[before, fenced]: &[&'static str; 2]| {
        let (language, code) = fenced.split_once('\n').unwrap();
        languages.contains(&language).then_some((before, code))
    };
    let blocks: Vec<_> = pieces.as_chunks().0.iter().filter_map(block).collect();
    assert!(!blocks.is_empty());
    blocks
}

#[test]
fn each_excerpt_is_in_the_file_named_last_before_it() {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    for (before, code) in blocks(&["rust", "toml"]) {
        let file = before.rsplit('`').find(|quoted| quoted.ends_with(".rs") || quoted.ends_with(".toml")).expect(code);
        let source = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).expect(file);
        assert!(words(&source).contains(&words(code)), "{file} does not have:\n{code}");
    }
}

#[test]
fn each_command_succeeds() {
    let sandbox = Sandbox::with(&[]);
    sandbox.copy("granite-moe", "tests/data/granite-moe");
    for line in blocks(&["sh"]).into_iter().flat_map(|(_, code)| code.lines()) {
        sandbox.dsc(line.split('#').next().unwrap().strip_prefix("dsc ").unwrap()).succeeded();
    }
}
