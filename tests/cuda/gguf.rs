//! Tests the CUDA decoders for the encodings of GGUF files.

#[path = "../cli/gguf/file.rs"]
#[expect(dead_code, reason = "the tests of the command line use the rest")]
pub(crate) mod file;

use self::file::Gguf;
use crate::sandbox::Sandbox;

#[test]
fn every_encoding_passes_the_check_with_kv_b_whole_and_split() {
    let sandbox = Sandbox::with(&[]);
    for is_split in [false, true] {
        sandbox.write("mixed.gguf", Gguf::of_every_encoding(is_split).bytes());
        sandbox.simulate("check mixed.gguf --target cuda --max-context 8 --prefill-chunk 1", &[]).succeeded();
    }
    // Prefill decodes the blocks in another way.
    sandbox.simulate("check mixed.gguf --target cuda --max-context 128 --prefill-chunk 128 --sample", &[]).succeeded();
}
