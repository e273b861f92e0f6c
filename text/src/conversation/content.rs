//! The content of a message: text, and perhaps images between it.
//!
//! Content with no image is held as a string. Any other is held as an array, of strings and of the numbers of the
//! conversation's images.

use std::path::Path;

use dsc_images::Image;
use serde_json::Value;

use crate::Error;
use crate::files::{bad_field, one_or_many};

/// The separator between the parts of a message, as in DeepSeek's own API.
pub const GAP: &str = "\n\n";

/// The names that the common chat APIs have for an image part, as its `type` or as its key.
const IMAGE_PARTS: [&str; 3] = ["image", "image_url", "input_image"];

const PART: &str = r#"{"type": "text", "text": "..."} or {"type": "image_url", "image_url": {"url": "..."}}"#;

/// Where the images of a conversation may come from, besides `data:` URLs.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// There is no other source.
    Nowhere,
    /// Paths that are relative to the conversation's file.
    Files,
    /// The conversation has them already, and a part that is a number names one.
    Attached,
}

/// Reads the `parts` of the message at `place` in the file `path`. Its images are added to `images`.
pub(super) fn read(
    parts: &[Value],
    (path, place): (&Path, &str),
    origin: Origin,
    images: &mut Vec<Image>,
) -> Result<Value, Error> {
    let mut read = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        let place = format!("{place}.content[{index}]");
        let url = part["image_url"].as_str().or(part["image_url"]["url"].as_str());
        read.push(match (part["type"].as_str(), part["text"].as_str(), url, origin) {
            (Some("text"), Some(text), None, _) => text.into(),
            (Some("image_url"), None, Some(url), _) => {
                images.push(match origin {
                    Origin::Files if !url.starts_with("data:") && !url.contains("://") => {
                        Image::open(path.parent().unwrap_or(path).join(url))?
                    }
                    _ => dsc_images::from_data_url(&place, url)?,
                });
                (images.len() - 1).into()
            }
            (.., Origin::Attached) if part.as_u64().is_some_and(|nth| nth < images.len() as u64) => part.clone(),
            _ => return Err(bad_field(path, &place, Some(part), PART)),
        });
    }
    let texts = read.iter().map(Value::as_str).collect::<Option<Vec<_>>>().map(|texts| texts.join(GAP));
    Ok(texts.map_or_else(|| read.into_iter().filter(|part| part != "").collect(), Value::from))
}

/// The numbers of the images in `message`.
pub(super) fn images_in(message: &Value) -> impl Iterator<Item = usize> {
    one_or_many(&message["content"]).iter().filter_map(|part| Some(part.as_u64()? as usize))
}

/// A key of `message` that holds an image which no chat format would write.
pub(super) fn stray_image(message: &Value) -> Option<&'static str> {
    let is_image = |part: &Value| IMAGE_PARTS.iter().any(|&name| part["type"] == name || !part[name].is_null());
    if one_or_many(&message["images"]).iter().any(|image| !image.is_null()) {
        return Some("images");
    }
    one_or_many(&message["content_blocks"]).iter().any(is_image).then_some("content_blocks")
}
