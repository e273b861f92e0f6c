//! Tests that the code and the output which the manual quotes are real.

use std::fs;

use super::page::{Block, Page, repository};
use crate::sandbox::Sandbox;

fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Asserts that `whole` has the parts of `excerpt` in order, whatever their spacing. `...` stands for any text.
#[track_caller]
fn assert_quotes(excerpt: &str, whole: &str, source: &str) {
    let whole = words(whole);
    let mut rest = &*whole;
    for part in excerpt.split("...") {
        rest = rest.split_once(&words(part)).unwrap_or_else(|| panic!("{source} does not have:\n{part}")).1;
    }
}

#[test]
#[should_panic = "does not have"]
fn an_excerpt_whose_parts_are_out_of_order_is_refused() {
    assert_quotes("b ... a", "a b", "the text");
}

#[test]
fn each_block_is_in_a_language_that_has_a_meaning_here() {
    for page in Page::all() {
        for Block { language, code, .. } in page.blocks() {
            // A block of `bash`, for example, would escape the test of commands.
            let known = ["sh", "console", "rust", "python", "toml", "json", "text"];
            assert!(known.contains(&language), "{} has a block of `{language}`:\n{code}", page.name);
        }
    }
}

#[test]
fn each_excerpt_of_source_is_in_the_file_named_last_before_it() {
    for page in Page::all() {
        let quotes_toml = page.name == "docs/adding-a-model.md";
        let is_source = |block: &Block| block.language == "rust" || quotes_toml && block.language == "toml";
        for Block { before, code, .. } in page.blocks().into_iter().filter(is_source) {
            let file = before.rsplit('`').find(|it| it.ends_with(".rs") || it.ends_with(".toml")).expect(code);
            assert_quotes(code, &fs::read_to_string(repository(file)).expect(file), file);
        }
    }
}

/// A `console` block is a command after `$`, and then some of what it prints.
#[test]
fn each_console_block_is_what_its_command_prints() {
    let (sandbox, pages) = (Sandbox::with(&[]), Page::all());
    let blocks = Vec::from_iter(pages.iter().flat_map(|page| page.blocks_in("console")));
    assert!(!blocks.is_empty());
    for Block { code, .. } in blocks {
        let (command, excerpt) = code.strip_prefix("$ dsc ").and_then(|it| it.split_once('\n')).expect(code);
        assert_quotes(excerpt, &sandbox.dsc(command).succeeded().stdout, command);
    }
}

/// The tests of the Python package run the code on that page.
#[test]
fn all_python_code_is_from_the_page_on_python() {
    let tested = Page::read("docs/python.md");
    for page in Page::all() {
        page.blocks_in("python").for_each(|block| assert_quotes(block.code, &tested.text, &tested.name));
    }
}

#[test]
fn each_model_toml_can_be_planned() {
    let (sandbox, pages) = (Sandbox::with(&[]), Page::all());
    // The guide quotes only the start of a built-in definition.
    let whole = pages.iter().filter(|page| page.name != "docs/adding-a-model.md");
    let blocks = whole.flat_map(|page| page.blocks_in("toml")).filter(|block| block.code.starts_with("[model]"));
    let blocks = Vec::from_iter(blocks);
    assert!(!blocks.is_empty());
    for Block { code, .. } in blocks {
        sandbox.write("model.toml", code);
        sandbox.dsc("plan --prefill-chunk 1").succeeded();
    }
}
