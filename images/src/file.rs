//! Reads an image from a file, a `data:` URL or base64, checks its header, and decodes it.

use std::fmt;
use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

use crate::error::{Error, Problem};
use crate::limits::{MAX_FILE_MIB, MAX_PIXELS, MAX_SIDE};

/// The bytes of the widest pixel, which has four channels of 16 bits.
const MOST_PIXEL_BYTES: u64 = 8;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A PNG, JPEG, WebP or GIF file, for a model to look at. Of an animation, only the first frame counts.
///
/// Only its header is read at first, so damage further on is an error of the request that it goes with. Clones share
/// its bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    name: String,
    bytes: Arc<[u8]>,
    size: [u32; 2],
    orientation: Orientation,
}

impl Image {
    /// Reads a file, whatever its extension.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let (name, mut bytes) = (path.as_ref().display().to_string(), Vec::new());
        let read = File::open(path).and_then(|file| file.take((MAX_FILE_MIB as u64) << 20 | 1).read_to_end(&mut bytes));
        read.map_err(|cause| url_or(&name, Problem::Unreadable(cause)).of(&name))?;
        Self::from_bytes(&name, bytes)
    }

    /// Takes the contents of a file, which errors will call `name`.
    pub fn from_bytes(name: &str, bytes: impl Into<Arc<[u8]>>) -> Result<Self, Error> {
        let bytes = bytes.into();
        let (size, orientation) = read_header(&bytes).map_err(|problem| problem.of(name))?;
        Ok(Self { name: name.to_owned(), bytes, size, orientation })
    }

    /// The width and the height in pixels, once the image has been turned upright as its EXIF data says.
    pub fn size(&self) -> [u32; 2] {
        let [width, height] = self.size;
        match self.orientation {
            Orientation::NoTransforms | Orientation::Rotate180 => [width, height],
            Orientation::FlipHorizontal | Orientation::FlipVertical => [width, height],
            Orientation::Rotate90 | Orientation::Rotate270 => [height, width],
            Orientation::Rotate90FlipH | Orientation::Rotate270FlipH => [height, width],
        }
    }

    /// The upright pixels. Alpha is dropped, as in training, and colour profiles are ignored.
    pub(crate) fn decode(&self) -> Result<RgbImage, Error> {
        let decoded = decoder(&self.bytes).and_then(|decoder| Ok(DynamicImage::from_decoder(decoder)?));
        let mut pixels = DynamicImage::from(decoded.map_err(|problem| problem.of(&self.name))?.into_rgb8());
        pixels.apply_orientation(self.orientation);
        Ok(pixels.into_rgb8())
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Image").field("name", &self.name).field("size", &self.size()).finish_non_exhaustive()
    }
}

/// The name by which errors refer to `image`.
pub fn name_of(image: &Image) -> &str {
    &image.name
}

/// Finds any damage past the header of `image`, by decoding it.
pub fn verify(image: &Image) -> Result<(), Error> {
    image.decode().map(drop)
}

/// The contents of the file of `image`.
pub fn bytes_of(image: &Image) -> &[u8] {
    &image.bytes
}

/// The image in a `data:` URL, whatever media type that states.
pub fn from_data_url(name: &str, url: &str) -> Result<Image, Error> {
    let data =
        url.trim_start().split_at_checked("data:".len()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("data:"));
    let (_, text) =
        data.and_then(|(_, rest)| rest.split_once(',')).ok_or_else(|| url_or(url, Problem::NotData).of(name))?;
    from_base64(name, text)
}

/// The image whose file is `text` in base64, which may be broken into lines.
pub fn from_base64(name: &str, text: &str) -> Result<Image, Error> {
    let bytes = BASE64.decode(text.split_ascii_whitespace().collect::<String>());
    Image::from_bytes(name, bytes.map_err(|cause| Problem::NotBase64(cause.to_string()).of(name))?)
}

/// The problem to report for a `source` that has given no file: that it is a URL, or else `other`.
fn url_or(source: &str, other: Problem) -> Problem {
    if source.contains("://") { Problem::Url } else { other }
}

fn decoder(bytes: &[u8]) -> Result<impl ImageDecoder, Problem> {
    let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled).ok_or(Problem::Unsupported)?;
    if format == ImageFormat::Jpeg && !is_whole_jpeg(bytes) {
        return Err(Problem::Damaged("the file ends before the image does".to_owned()));
    }
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(bytes), format), Limits::no_limits());
    limits.max_alloc = Some(MAX_PIXELS * MOST_PIXEL_BYTES);
    reader.limits(limits);
    Ok(reader.into_decoder()?)
}

fn read_header(bytes: &[u8]) -> Result<([u32; 2], Orientation), Problem> {
    if bytes.len() > MAX_FILE_MIB << 20 {
        return Err(Problem::TooManyBytes);
    }
    let mut decoder = decoder(bytes)?;
    match decoder.dimensions() {
        (0, _) | (_, 0) => Err(Problem::Damaged("it has no pixels".to_owned())),
        (width, height) if u64::from(width) * u64::from(height) > MAX_PIXELS || width.max(height) > MAX_SIDE => {
            Err(Problem::TooManyPixels { width, height })
        }
        (width, height) => Ok(([width, height], decoder.orientation()?)),
    }
}

/// Whether a JPEG file has the marker that ends its scans. The decoder paints whatever is missing grey, and says
/// nothing.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];
    // The segments before the first scan are passed over by their lengths, as a thumbnail in one has an end of its own.
    let mut rest = &bytes[2..];
    loop {
        rest = match *rest {
            [0xFF, START_OF_SCAN, ..] => return rest.windows(2).any(|pair| pair == END_OF_IMAGE),
            [0xFF, 0xC0..=0xFE, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or(&[])
            }
            [_, ref others @ ..] => others,
            [] => return false,
        };
    }
}
