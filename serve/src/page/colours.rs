//! Colours code for the chat page, with the grammars that syntect has built in.

use std::sync::LazyLock;

use serde_json::{Value, json};
use syntect::easy::ScopeRegionIterator;
use syntect::parsing::{ParseState, Scope, ScopeStack, SyntaxSet};

/// The longest line that is coloured. A grammar's regular expressions can take far more than linear time in its length.
const MAX_LINE_BYTES: usize = 500;

/// Languages that have no grammar under this name, each with the one that is most like it.
const ALIASES: [(&str, &str); 10] = [
    ("ts", "js"),
    ("typescript", "js"),
    ("jsx", "js"),
    ("tsx", "js"),
    ("cuda", "cpp"),
    ("cu", "cpp"),
    ("csharp", "cs"),
    ("golang", "go"),
    ("shell", "sh"),
    ("jsonl", "json"),
];

/// The scopes that have a colour, each with its class in the page's style. The first that fits counts.
const CLASSES: [(&str, &str); 12] = [
    ("comment", "comment"),
    ("string", "string"),
    ("constant", "constant"),
    ("keyword.operator.logical", "keyword"),
    ("keyword.operator", "operator"),
    ("keyword", "keyword"),
    ("storage", "keyword"),
    ("entity.name", "name"),
    ("support.function", "name"),
    ("support.type", "name"),
    ("markup.inserted", "string"),
    ("markup.deleted", "deleted"),
];

static GRAMMARS: LazyLock<SyntaxSet> = LazyLock::new(SyntaxSet::load_defaults_newlines);

/// The steps that show `code` in colours, unless its `language` is unknown or a line is too long.
pub(super) fn coloured(code: &str, language: &str) -> Option<Vec<Value>> {
    let alias = ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(language));
    let grammar = GRAMMARS.find_syntax_by_token(alias.map_or(language, |(_, name)| name))?;
    let classes = CLASSES.map(|(scope, class)| (Scope::new(scope).expect("it is a valid name"), class));
    let class_of = |scope: &Scope| classes.iter().find_map(|(kind, class)| kind.is_prefix_of(*scope).then_some(*class));

    let (mut parser, mut scopes) = (ParseState::new(grammar), ScopeStack::new());
    let mut runs: Vec<(Option<&str>, String)> = Vec::new();
    for line in code.split_inclusive('\n') {
        if line.len() > MAX_LINE_BYTES {
            return None;
        }
        for (text, change) in ScopeRegionIterator::new(&parser.parse_line(line, &GRAMMARS).ok()?, line) {
            scopes.apply(change).ok()?;
            let class = scopes.as_slice().iter().rev().find_map(class_of);
            match runs.last_mut() {
                _ if text.is_empty() => {}
                Some((last, run)) if *last == class => *run += text,
                _ => runs.push((class, text.into())),
            }
        }
    }
    let steps = |(class, text): (Option<&str>, String)| match class {
        Some(class) => vec![json!({"tag": "span", "class": class}), text.into(), Value::Null],
        None => vec![text.into()],
    };
    Some(runs.into_iter().flat_map(steps).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_gets_classes_and_keeps_all_of_its_text() {
        let code = "if x: # é <b>\n    y = '''a\nb''' + 12";
        let steps = coloured(code, "Python").unwrap();
        assert_eq!(steps.iter().filter_map(Value::as_str).collect::<String>(), code);
        let spans: Vec<_> =
            steps.windows(2).filter_map(|pair| Some((pair[0]["class"].as_str()?, pair[1].as_str()?))).collect();
        for span in [("keyword", "if"), ("comment", "# é <b>\n"), ("string", "'''a\nb'''"), ("constant", "12")] {
            assert!(spans.contains(&span), "{spans:?}");
        }
    }

    #[test]
    fn only_short_lines_of_a_known_language_are_coloured() {
        assert!(ALIASES.iter().all(|(alias, _)| coloured("1\n", alias).is_some()));
        assert_eq!(coloured("1\n", "unheard-of"), None);
        assert_eq!(coloured(&"1".repeat(MAX_LINE_BYTES + 1), "python"), None);
    }
}
