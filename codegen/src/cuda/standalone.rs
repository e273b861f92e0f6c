//! Cuts the prelude down to the definitions that some kernels use, so that their exported source is short enough to
//! read.

use std::collections::BTreeSet;

/// The paragraphs of `prelude` that `kernels` need, directly or through others.
pub(super) fn needed_of(prelude: &str, kernels: &str) -> String {
    let paragraphs = Vec::from_iter(paragraphs(prelude).into_iter().map(|text| (text, defined_in(text))));
    let (mut used, mut is_kept) = (BTreeSet::from_iter(words(kernels)), vec![false; paragraphs.len()]);
    let is_needed = |used: &BTreeSet<&str>, names: &Option<Vec<&str>>| {
        names.as_ref().is_none_or(|names| names.iter().any(|name| used.contains(name)))
    };
    while let Some(next) = (0..paragraphs.len()).rfind(|&at| !is_kept[at] && is_needed(&used, &paragraphs[at].1)) {
        is_kept[next] = true;
        used.extend(words(paragraphs[next].0));
    }
    paragraphs.iter().zip(is_kept).filter(|(_, is_kept)| *is_kept).map(|((text, _), _)| *text).collect()
}

/// The pieces of `text` that end with an empty line outside all braces.
fn paragraphs(text: &str) -> Vec<&str> {
    let (mut found, mut start, mut end, mut depth) = (Vec::new(), 0, 0, 0);
    for line in text.split_inclusive('\n') {
        end += line.len();
        depth = depth + code(line).matches('{').count() - code(line).matches('}').count();
        if depth == 0 && line == "\n" || end == text.len() {
            found.push(&text[std::mem::replace(&mut start, end)..end]);
        }
    }
    found
}

/// The names that a paragraph defines, or `None` if it has something, such as a directive, that has to stay anyway.
fn defined_in(paragraph: &str) -> Option<Vec<&str>> {
    let is_heading = |line: &&str| !line.is_empty() && !line.starts_with([' ', '}']) && !line.starts_with("#pragma");
    let headings = paragraph
        .lines()
        .map(code)
        .filter(is_heading)
        .filter(|line| !line.starts_with("template <") || line.contains(['{', ';']));
    let name = |line| match words(line).collect::<Vec<_>>()[..] {
        _ if line.starts_with(['#', 't']) || line.contains("operator") => None,
        ["struct", "alignas", .., name] | ["struct", name, ..] | ["enum", "class", name, ..] => Some(name),
        _ => words(line.split(['(', '=', '[']).next()?).last(),
    };
    headings.map(name).collect()
}

fn code(line: &str) -> &str {
    line.split("//").next().unwrap_or(line)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let pieces =
        text.lines().map(code).flat_map(|line| line.split(|letter: char| !letter.is_alphanumeric() && letter != '_'));
    pieces.filter(|word| !word.is_empty())
}
