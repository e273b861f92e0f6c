//! Fuzzes the reader of GGUF headers. A header must either be refused, or have tensors that lie within the file. Any
//! prefix of a file must give the same result, or ask for more bytes.
#![no_main]

use std::path::Path;

use dsc_checkpoint::gguf::{Header, Part, Reading};
use dsc_models::Config;
use dsc_models::gguf::GgufHeader;

/// The size that the file is said to have, so that an input need not hold the tensors.
const FILE_BYTES: u64 = 1 << 24;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let parse = |bytes, reading| Part::parse(Path::new("fuzz.gguf"), bytes, FILE_BYTES, reading);
    let Ok(Some(part)) = parse(bytes, Reading::Whole) else { return };
    assert!(parse(bytes, Reading::WithoutVocabulary).is_ok_and(|part| part.is_some()));
    assert!(parse(&bytes[..bytes.len() / 2], Reading::Whole).is_ok());
    let Ok(header) = Header::join(vec![part]) else { return };
    let tensors = header.tensors();
    let sizes = tensors.values().map(|(dtype, shape)| shape.iter().fold(dtype.bytes().unwrap(), |all, len| all * len));
    assert!(sizes.sum::<usize>() as u64 <= FILE_BYTES);

    let tensors = &tensors.into_iter().map(|(name, (_, shape))| (name, shape[0])).collect();
    let _ =
        Config::from_gguf(GgufHeader { file: "fuzz.gguf", metadata: &header.metadata, tensors }, &Default::default());
    let _ = dsc_text::files_of_gguf(&header.metadata, &header.file);
});
