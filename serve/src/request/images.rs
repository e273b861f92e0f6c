//! The images of a request. They come only as data within it: no URL is fetched, and no path is opened.

use dsc_images::{Error, Image, Problem};
use dsc_text::GAP;
use serde_json::{Value, json};

use crate::error::Result;
use crate::json::Node;

/// The images of a request. In a message, each stands as its index in this list.
#[derive(Default)]
pub(crate) struct Images(Vec<Attached>);

/// One image part of a request.
struct Attached {
    path: String,
    /// The part's `type`, which differs between the protocols.
    kind: String,
    /// The image, or the error that is reported only if the model is to see it.
    image: Result<Image>,
    /// Whether the error is only that the file has an unsupported format.
    is_other_format: bool,
}

impl Images {
    /// Adds `part` if it is an image in any of the protocols, and returns the index that stands for it in a message.
    pub(crate) fn take(&mut self, part: &Node) -> Option<Value> {
        let kind = part.tag().filter(|kind| matches!(*kind, "image" | "image_url" | "input_image"))?;
        let found = read(part, kind);
        let is_other_format = matches!(found, Ok(Err(Error { problem: Problem::Unsupported, .. })));
        let image = found.and_then(|image| image.map_err(|error| dsc_text::Error::from(error).into()));
        self.0.push(Attached { path: part.path.clone(), kind: kind.to_owned(), image, is_other_format });
        Some((self.0.len() - 1).into())
    }

    /// Returns the images that `messages` refer to, and renumbers them to match.
    ///
    /// An image in a tool's result becomes a note if the model `is_text_only`, or if its format is unsupported. An
    /// agent sends its history again with every request, so an error would end its work for good.
    pub(crate) fn resolve(&self, messages: &mut [Value], is_text_only: bool) -> Result<Vec<Image>> {
        let mut images = Vec::new();
        for message in messages {
            let is_result = message["role"] == "tool";
            for part in message["content"].as_array_mut().into_iter().flatten() {
                let Some(Attached { path, kind, image, is_other_format }) =
                    part.as_u64().map(|nth| &self.0[nth as usize])
                else {
                    continue;
                };
                *part = match (is_text_only, is_result) {
                    (true, true) => text(&format!("[{kind} left out: this model reads only text]")),
                    (true, false) => return Err(dsc_text::Error::NoVision { image: path.clone() }.into()),
                    (false, true) if *is_other_format => text("[image left out: it is no PNG, JPEG, WebP or GIF file]"),
                    (false, _) => {
                        images.push(image.clone()?);
                        (images.len() - 1).into()
                    }
                };
            }
        }
        Ok(images)
    }
}

/// The content of a message with these `parts`, each of which is a string or the index of an image.
pub(crate) fn content(parts: Vec<Value>) -> Value {
    match parts.iter().map(Value::as_str).collect::<Option<Vec<_>>>() {
        Some(texts) => texts.join(GAP).into(),
        None => parts.iter().map(|part| part.as_str().map_or_else(|| part.clone(), text)).collect(),
    }
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// Reads an image part. The outer error is about the part's fields, and the inner one about the image's file.
fn read(part: &Node, kind: &str) -> Result<Result<Image, Error>> {
    let (url, source, file) = (part.get("image_url"), part.get("source"), part.get("file_id"));
    Ok(match (kind, source.tag()) {
        _ if file.is_given() => return Err(file.unsupported("it stores no files")),
        ("image", Some("base64")) => dsc_images::from_base64(&part.path, source.get("data").parse()?),
        ("image", Some("url")) => dsc_images::from_data_url(&part.path, source.get("url").parse()?),
        ("image", _) => return Err(source.get("type").bad("base64")),
        _ => dsc_images::from_data_url(&part.path, url.value.as_str().map_or_else(|| url.get("url").parse(), Ok)?),
    })
}
