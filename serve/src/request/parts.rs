//! Reads the content of a message, which is a string or a list of parts.

use dsc_text::GAP;
use serde_json::Value;

use super::images::{Images, content};
use crate::error::Result;
use crate::json::Node;

/// Reads content that is all text, and joins its parts. Each must have one of these `types`.
pub(crate) fn joined_text(content: &Node, types: &[&str]) -> Result<String> {
    text_parts(content, types).map(join)
}

/// Like [`joined_text`], for content that may have images too. Those are added to `images`.
pub(crate) fn mixed_content(node: &Node, types: &[&str], images: &mut Images) -> Result<Value> {
    if !node.value.is_array() {
        return joined_text(node, types).map(Value::from);
    }
    let read = |part: Node| images.take(&part).map_or_else(|| text_part(&part, types).map(Value::from), Ok);
    let parts = node.items()?.map(read).filter(|part| !part.as_ref().is_ok_and(|part| part == ""));
    parts.collect::<Result<_>>().map(content)
}

/// Reads the parts of a tool's result. A part of an unknown type becomes a note, because an agent sends its history
/// again with every request, so an error would end its work for good.
pub(crate) fn tool_result(node: &Node, images: &mut Images) -> Result<Vec<Value>> {
    if !node.value.is_array() {
        return Ok(vec![joined_text(node, &[])?.into()]);
    }
    let read = |part: Node| {
        Ok(match (part.get("type").parse::<&str>()?, images.take(&part)) {
            (_, Some(image)) => image,
            ("text" | "input_text" | "output_text", _) => part.get("text").parse::<&str>()?.into(),
            ("tool_reference", _) => part.get("tool_name").parse::<&str>()?.into(),
            (kind, _) => {
                document(&part)?.map_or_else(|| format!("[{kind} left out: this model cannot read it]"), join).into()
            }
        })
    };
    node.items()?.map(read).collect()
}

/// The texts of Anthropic's `document` or `search_result`, if `part` is one and is all text.
pub(crate) fn document<'a>(part: &Node<'a>) -> Result<Option<Vec<&'a str>>> {
    let source = part.get("source");
    let (about, body) = match (part.tag(), source.tag()) {
        (Some("document"), Some("text")) => ("context", Some(vec![source.get("data").parse()?])),
        (Some("document"), Some("content")) => ("context", text_parts(&source.get("content"), &["text"]).ok()),
        (Some("search_result"), _) => ("source", text_parts(&part.get("content"), &["text"]).ok()),
        _ => return Ok(None),
    };
    let heading: [Option<&str>; 2] = [part.get("title").parse()?, part.get(about).parse()?];
    Ok(body.map(|body| heading.into_iter().flatten().chain(body).collect()))
}

/// Reads content that is all text, part by part. Each must have one of these `types`.
pub(crate) fn text_parts<'a>(content: &Node<'a>, types: &[&str]) -> Result<Vec<&'a str>> {
    if let Some(text) = content.value.as_str() {
        return Ok(vec![text]);
    }
    let parts = content.items().map_err(|_| content.bad("a string or an array of parts"))?;
    parts.map(|part| text_part(&part, types)).collect()
}

pub(crate) fn text_part<'a>(part: &Node<'a>, types: &[&str]) -> Result<&'a str> {
    let kind = part.get("type");
    match kind.parse::<&str>()? {
        "refusal" => part.get("refusal").parse(),
        name if name != "image_url" && part.get("image_url").is_given() => Err(kind.bad("that of an image")),
        name if types.contains(&name) => part.get("text").parse(),
        _ => Err(kind.unsupported("it reads only text here")),
    }
}

fn join(mut texts: Vec<&str>) -> String {
    texts.retain(|text| !text.is_empty());
    texts.join(GAP)
}
