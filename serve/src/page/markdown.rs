//! Parses Markdown for the chat page.
//!
//! The page gets no HTML. It gets steps that open an element of a fixed list, add text or close an element, so nothing
//! that a model writes can become markup.

use pulldown_cmark::{Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TextMergeWithOffset};
use serde::Deserialize;
use serde_json::{Value, json};

use super::colours::coloured;
use crate::error::Result;
use crate::json::Node;

/// The longest text that is parsed, since the steps take many times its memory. A longer one stays as it is.
const MAX_BYTES: usize = 1 << 20;
/// The most code that is coloured in one text, since that takes the model's cores.
const MAX_COLOURED_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
struct MarkdownFields<'a> {
    text: &'a str,
    colours: Option<bool>,
}

/// Answers a request whose `text` is Markdown with its `steps`: a string is text, an object opens the element `tag`
/// with the other keys as attributes, and null closes the latest. Code has colours if the request's `colours` is true.
pub(crate) fn render_markdown(root: &Node) -> Result<Value> {
    let MarkdownFields { text, colours } = root.parse()?;
    let coloured_bytes = if colours == Some(true) { MAX_COLOURED_BYTES } else { 0 };
    Ok(json!({"steps": if text.len() > MAX_BYTES { vec![text.into()] } else { steps(text, coloured_bytes) }}))
}

fn steps(markdown: &str, mut coloured_bytes: usize) -> Vec<Value> {
    let options =
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS | Options::ENABLE_MATH;
    let (mut steps, mut table) = (Vec::new(), Table::default());
    for (event, source) in TextMergeWithOffset::new(Parser::new_ext(markdown, options).into_offset_iter()) {
        // A block's code is one text, which comes right after the block's start.
        let language = steps.last().and_then(|step: &Value| step["data-language"].as_str()).unwrap_or_default();
        match event {
            Event::Start(tag) => steps.push(element(tag, &mut table)),
            Event::End(_) => steps.push(Value::Null),
            Event::Text(code) if !language.is_empty() && code.len() <= coloured_bytes => {
                coloured_bytes -= code.len();
                steps.extend(coloured(&code, language).unwrap_or_else(|| vec![json!(*code)]));
            }
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => steps.push(json!(*text)),
            Event::Code(text) => steps.extend([json!({"tag": "code"}), json!(*text), Value::Null]),
            // A formula is shown as it was written, with no `*` or `_` of it taken for emphasis.
            Event::InlineMath(_) | Event::DisplayMath(_) | Event::FootnoteReference(_) => {
                steps.push(json!(markdown[source]))
            }
            // Models break a line only where they mean to.
            Event::SoftBreak | Event::HardBreak => steps.extend([json!({"tag": "br"}), Value::Null]),
            Event::Rule => steps.extend([json!({"tag": "hr"}), Value::Null]),
            Event::TaskListMarker(is_done) => steps.push(json!(if is_done { "☑ " } else { "☐ " })),
        }
    }
    steps
}

/// The position within the latest table, which decides the tag and the alignment of a cell.
#[derive(Default)]
struct Table {
    alignments: Vec<Alignment>,
    column: usize,
    in_head: bool,
}

fn element(tag: Tag, table: &mut Table) -> Value {
    let plain = |name: &str| json!({"tag": name});
    match tag {
        Tag::Paragraph => plain("p"),
        Tag::Heading { level, .. } => plain(&level.to_string()),
        Tag::BlockQuote(_) => plain("blockquote"),
        Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
            json!({"tag": "pre", "data-language": info.split_whitespace().next().unwrap_or_default()})
        }
        Tag::CodeBlock(CodeBlockKind::Indented) => plain("pre"),
        Tag::HtmlBlock => json!({"tag": "p", "class": "plain"}),
        Tag::List(Some(start)) => json!({"tag": "ol", "start": start}),
        Tag::List(None) => plain("ul"),
        Tag::Item => plain("li"),
        Tag::Table(alignments) => {
            table.alignments = alignments;
            plain("table")
        }
        Tag::TableHead | Tag::TableRow => {
            (table.column, table.in_head) = (0, tag == Tag::TableHead);
            plain("tr")
        }
        Tag::TableCell => {
            table.column += 1;
            let class = match table.alignments.get(table.column - 1) {
                Some(Alignment::Center) => "centre",
                Some(Alignment::Right) => "right",
                Some(Alignment::Left | Alignment::None) | None => "left",
            };
            json!({"tag": if table.in_head { "th" } else { "td" }, "class": class})
        }
        Tag::Emphasis => plain("em"),
        Tag::Strong => plain("strong"),
        Tag::Strikethrough => plain("del"),
        Tag::Link { link_type: LinkType::Email, dest_url, .. } => link(&format!("mailto:{dest_url}")),
        // Loading an image would tell its host whatever the model has put in the address, so it becomes a link.
        Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => link(&dest_url),
        _ => plain("span"),
    }
}

fn link(address: &str) -> Value {
    let has_scheme = |scheme: &str| address.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    match ["https://", "http://", "mailto:"].into_iter().any(has_scheme) {
        true => {
            json!({"tag": "a", "href": address, "title": address, "target": "_blank", "rel": "noopener noreferrer"})
        }
        false => json!({"tag": "span"}),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn html_stays_text_and_only_web_addresses_become_links() {
        let all = steps("<script>x</script>\n\n[a](JavaScript:x) [b](//x) ![c](https://x/c) <b onclick=x> $a*b*c$", 0);
        let tags: Vec<_> = all.iter().filter_map(|step| step["tag"].as_str()).collect();
        assert_eq!(tags, ["p", "p", "span", "span", "a"]);
        let text: String = all.iter().filter_map(Value::as_str).collect();
        assert_eq!(text, "<script>x</script>\na b c <b onclick=x> $a*b*c$");
    }

    #[test]
    fn blocks_of_code_are_coloured_as_far_as_the_limit_goes() {
        let markdown = "> ```c\n> /* a\n> b */\n> ```\n\n```c\n// c\n```";
        let spans = |limit| steps(markdown, limit).iter().filter(|step| step["class"] == "comment").count();
        assert_eq!([0, 10, 15].map(spans), [0, 1, 2]);
    }
}
