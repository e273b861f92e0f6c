//! Prepares the images of a prompt: finds the span of positions that each takes, and decodes its pixels.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use dsc_abi::vision::Grid;
use dsc_images::{Canvas, Image, Sizing, bytes_of, name_of};

use crate::error::{Error, Result};

/// The most images of one prompt.
const MAX_IMAGES: usize = 1000;

/// The bytes of recent canvases that are kept, since each turn of a conversation brings all its images again.
const KEPT_CANVAS_BYTES: usize = 128 << 20;

/// The fewest positions of an image, which are one cell and three markers.
const SHORTEST_SPAN: usize = 4;

/// The way in which a model with a vision tower takes images.
#[derive(Clone, Copy, Debug)]
pub struct ImageFormat {
    /// The id at every position of an image's span.
    pub token: u32,
    pub sizing: Sizing,
}

/// An image in its prompt.
pub(crate) struct PromptImage {
    /// The first position of its span.
    pub(crate) start: usize,
    pub(crate) cells: Grid,
    pub(crate) decoded: DecodedImage,
}

/// An image that has been decoded and drawn on its canvas. Clones share that.
#[derive(Clone)]
pub struct DecodedImage {
    pub(crate) canvas: Arc<Canvas>,
    /// A hash of the canvas, so that a picture is the same in any file.
    digest: blake3::Hash,
}

/// The image preprocessor of one model, with a cache of decoded images.
#[derive(Default)]
pub(crate) struct ImageReader {
    /// The model's image format, which is absent if it has no vision tower.
    pub(crate) format: Option<ImageFormat>,
    /// Recent images, each under a hash of its file and of its request's salt. The most recently used comes last.
    kept: Mutex<VecDeque<(blake3::Hash, DecodedImage)>>,
}

impl PromptImage {
    /// The position after its span.
    pub(crate) fn end(&self) -> usize {
        self.start + self.cells.span_len()
    }

    /// The hash by which caches know the image, among the requests with this `salt`.
    pub(crate) fn key(&self, salt: [u32; 8]) -> blake3::Hasher {
        let mut key = blake3::Hasher::new();
        key.update(salt.map(u32::to_le_bytes).as_flattened()).update(self.decoded.digest.as_bytes());
        key
    }
}

impl ImageFormat {
    fn cells(self, image: &Image) -> Grid {
        let Sizing { patch, cell, .. } = self.sizing;
        let [columns, rows] = self.sizing.canvas_size(image.size()).map(|side| side.div_ceil(patch * cell));
        Grid { rows, columns }
    }
}

impl ImageReader {
    /// The ids that stand for each of `images` in a prompt. It decodes none of them.
    pub(crate) fn spans(&self, images: &[Image]) -> Result<Vec<Vec<u32>>> {
        let Some(format) = self.format_for(images)? else { return Ok(Vec::new()) };
        Ok(images.iter().map(|image| vec![format.token; format.cells(image).span_len()]).collect())
    }

    pub(crate) fn cached_image(&self, image: &Image, salt: &[u8]) -> Option<DecodedImage> {
        let key = file_key(image, salt);
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let found = kept.iter().position(|(known, _)| *known == key).and_then(|at| kept.remove(at))?;
        kept.push_back(found.clone());
        Some(found.1)
    }

    pub(crate) fn decode_image(&self, image: &Image, salt: &[u8]) -> Result<DecodedImage> {
        if let Some(known) = self.cached_image(image, salt) {
            return Ok(known);
        }
        let format = self.format.ok_or_else(|| no_vision(image))?;
        let canvas = format.sizing.draw(image).map_err(dsc_text::Error::from)?;
        let digest = blake3::Hasher::new().update(&canvas.width.to_le_bytes()).update(&canvas.rgb).finalize();
        let (key, decoded) = (file_key(image, salt), DecodedImage { canvas: Arc::new(canvas), digest });
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        kept.push_back((key, decoded.clone()));
        while kept.iter().map(|(_, it)| it.canvas.rgb.len()).sum::<usize>() > KEPT_CANVAS_BYTES {
            kept.pop_front();
        }
        Ok(decoded)
    }

    /// Finds the span of each of `images` in `prompt`. `decoded` may have the first few, and the others are decoded
    /// here.
    pub(crate) fn read(&self, prompt: &[u32], images: &[Image], decoded: &[DecodedImage]) -> Result<Vec<PromptImage>> {
        let Some(format) = self.format_for(images)? else { return Ok(Vec::new()) };
        let find = |from: usize| {
            let mut windows = prompt[from..].windows(SHORTEST_SPAN);
            windows.position(|ids| ids == [format.token; SHORTEST_SPAN]).map(|offset| from + offset)
        };
        let (mut starts, mut end, unmatched) = (Vec::new(), 0, || Error::UnmatchedImages { images: images.len() });
        for image in images {
            let start = find(end).ok_or_else(unmatched)?;
            end = start + format.cells(image).span_len();
            prompt.get(start..end).filter(|ids| ids.iter().all(|&id| id == format.token)).ok_or_else(unmatched)?;
            starts.push(start);
        }
        // A span with no image would be read as text, and the caller would never learn that the model was blind.
        if find(end).is_some() {
            return Err(unmatched());
        }
        let read = |(nth, (image, start))| {
            let decoded = decoded.get(nth).cloned().map_or_else(|| self.decode_image(image, &[]), Ok)?;
            Ok(PromptImage { start, cells: format.cells(image), decoded })
        };
        images.iter().zip(starts).enumerate().map(read).collect()
    }

    fn format_for(&self, images: &[Image]) -> Result<Option<ImageFormat>> {
        match (self.format, images) {
            (None, [first, ..]) => Err(no_vision(first)),
            _ if images.len() > MAX_IMAGES => Err(Error::TooManyImages { found: images.len(), limit: MAX_IMAGES }),
            (format, _) => Ok(format),
        }
    }
}

fn no_vision(image: &Image) -> Error {
    dsc_text::Error::NoVision { image: name_of(image).to_owned() }.into()
}

fn file_key(image: &Image, salt: &[u8]) -> blake3::Hash {
    blake3::Hasher::new().update(blake3::hash(salt).as_bytes()).update(bytes_of(image)).finalize()
}
