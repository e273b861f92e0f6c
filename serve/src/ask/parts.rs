//! The content of a message, which is a string or a list of parts.

use serde_json::Value;

use super::{GAP, Images, content};
use crate::error::Result;
use crate::field::Field;

/// The text of a string, or of all its parts, which have one of these `types`.
pub(crate) fn joined_text(content: &Field, types: &[&str]) -> Result<String> {
    text_parts(content, types).map(join)
}

/// Like [`joined_text`], for content that may have images too.
pub(crate) fn question(field: &Field, types: &[&str], images: &mut Images) -> Result<Value> {
    let Some(Value::Array(_)) = field.value else { return joined_text(field, types).map(Value::from) };
    let read = |part: Field| images.take(&part).map_or_else(|| text_part(&part, types).map(Value::from), Ok);
    let parts = field.items()?.map(read).filter(|part| !part.as_ref().is_ok_and(|part| part == ""));
    parts.collect::<Result<_>>().map(content)
}

/// The parts of what a tool gave. One that cannot be read is the model's own doing and stays in the history, so refusing
/// it would end an agent's work for good.
pub(crate) fn result(field: &Field, images: &mut Images) -> Result<Vec<Value>> {
    let Some(Value::Array(_)) = field.value else { return Ok(vec![joined_text(field, &[])?.into()]) };
    let read = |part: Field| {
        Ok(match (part.get("type").required_text()?, images.take(&part)) {
            (_, Some(image)) => image,
            ("text" | "input_text" | "output_text", _) => part.get("text").required_text()?.into(),
            ("tool_reference", _) => part.get("tool_name").required_text()?.into(),
            (kind, _) => {
                document(&part)?.map_or_else(|| format!("[{kind} left out: this model cannot read it]"), join).into()
            }
        })
    };
    field.items()?.map(read).collect()
}

/// The texts of Anthropic's `document` or `search_result`, if `part` is one and is all text.
pub(crate) fn document<'a>(part: &Field<'a>) -> Result<Option<Vec<&'a str>>> {
    let source = part.get("source");
    let (about, body) = match (part.get("type").as_str(), source.get("type").as_str()) {
        (Some("document"), Some("text")) => ("context", Some(vec![source.get("data").required_text()?])),
        (Some("document"), Some("content")) => ("context", text_parts(&source.get("content"), &["text"]).ok()),
        (Some("search_result"), _) => ("source", text_parts(&part.get("content"), &["text"]).ok()),
        _ => return Ok(None),
    };
    let heading = [part.get("title").text()?, part.get(about).text()?];
    Ok(body.map(|body| heading.into_iter().flatten().chain(body).collect()))
}

/// The text of a string, or of each of its parts, which have one of these `types`.
pub(crate) fn text_parts<'a>(content: &Field<'a>, types: &[&str]) -> Result<Vec<&'a str>> {
    if let Some(text) = content.as_str() {
        return Ok(vec![text]);
    }
    let parts = content.items().map_err(|_| content.bad("a string or an array of parts"))?;
    parts.map(|part| text_part(&part, types)).collect()
}

pub(crate) fn text_part<'a>(part: &Field<'a>, types: &[&str]) -> Result<&'a str> {
    let kind = part.get("type");
    match kind.required_text()? {
        "refusal" => part.get("refusal").required_text(),
        _ if part.get("image_url").is_given() && kind.as_str() != Some("image_url") => {
            Err(kind.bad("that of an image"))
        }
        name if types.contains(&name) => part.get("text").required_text(),
        _ => Err(kind.unsupported("it reads only text here")),
    }
}

fn join(mut texts: Vec<&str>) -> String {
    texts.retain(|text| !text.is_empty());
    texts.join(GAP)
}
