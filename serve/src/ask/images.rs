//! The images of a request. They come only as data within it: no URL is fetched, and no path is opened.

use dsc_images::{Error, Image, Problem};
use serde_json::{Value, json};

use super::GAP;
use crate::error::Result;
use crate::field::Field;

/// The images that the messages of a request name by their numbers.
#[derive(Default)]
pub(crate) struct Images(Vec<Attached>);

struct Attached {
    place: String,
    /// The protocol's word for the part.
    kind: String,
    /// A fault counts only if the model is to see the image.
    image: Result<Image>,
    /// Whether the fault is only that it is a file of another type.
    is_foreign: bool,
}

impl Images {
    /// Takes `part` if it is an image in any of the protocols, and gives what stands for it in a message.
    pub(crate) fn take(&mut self, part: &Field) -> Option<Value> {
        let kind = part.get("type").as_str().filter(|kind| matches!(*kind, "image" | "image_url" | "input_image"))?;
        let found = read(part, kind);
        let is_foreign = matches!(found, Ok(Err(Error { problem: Problem::Unsupported, .. })));
        let image = found.and_then(|image| image.map_err(|error| dsc_text::Error::from(error).into()));
        self.0.push(Attached { place: part.place.clone(), kind: kind.to_owned(), image, is_foreign });
        Some((self.0.len() - 1).into())
    }

    /// Gives the images that `messages` name, and numbers them anew.
    ///
    /// For a model that `is_blind`, an image in a tool's result becomes a note, and for any model so does a file of
    /// another type. Such an image is the model's own doing and stays in the history, so refusing it would end an agent's
    /// work for good.
    pub(crate) fn resolve(&self, messages: &mut [Value], is_blind: bool) -> Result<Vec<Image>> {
        let mut images = Vec::new();
        for message in messages {
            let is_result = message["role"] == "tool";
            for part in message["content"].as_array_mut().into_iter().flatten() {
                let Some(Attached { place, kind, image, is_foreign }) = part.as_u64().map(|nth| &self.0[nth as usize])
                else {
                    continue;
                };
                *part = match (is_blind, is_result) {
                    (true, true) => text(&format!("[{kind} left out: this model reads only text]")),
                    (true, false) => return Err(dsc_text::Error::NoVision { image: place.clone() }.into()),
                    (false, true) if *is_foreign => text("[image left out: it is no PNG, JPEG, WebP or GIF file]"),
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

/// The content of a message with these `parts`, each a string or the number of an image.
pub(crate) fn content(parts: Vec<Value>) -> Value {
    match parts.iter().map(Value::as_str).collect::<Option<Vec<_>>>() {
        Some(texts) => texts.join(GAP).into(),
        None => parts.iter().map(|part| part.as_str().map_or_else(|| part.clone(), text)).collect(),
    }
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn read(part: &Field, kind: &str) -> Result<Result<Image, Error>> {
    let (url, source) = (part.get("image_url"), part.get("source"));
    Ok(match (kind, source.get("type").as_str()) {
        _ if part.get("file_id").is_given() => return Err(part.get("file_id").unsupported("it stores no files")),
        ("image", Some("base64")) => dsc_images::from_base64(&part.place, source.get("data").required_text()?),
        ("image", Some("url")) => dsc_images::from_data_url(&part.place, source.get("url").required_text()?),
        ("image", _) => return Err(source.get("type").bad("base64")),
        _ => dsc_images::from_data_url(&part.place, url.as_str().map_or_else(|| url.get("url").required_text(), Ok)?),
    })
}
