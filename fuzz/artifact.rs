//! Fuzzes the reader of artifacts. A file must either be refused, or answer all that `dsc plan` asks of it without a
//! panic.
#![no_main]

use dsc_runtime::{Artifact, Footprint};

/// The bytes that the magic number and the version take.
const HEAD: usize = 12;
/// The bytes that a section's length and checksum take.
const FRAME: usize = 8 + blake3::OUT_LEN;

/// Corrects the checksums of `file`, which would otherwise turn nearly every input away.
fn sealed(mut file: Vec<u8>) -> Vec<u8> {
    let mut start = HEAD;
    for is_last in [false, true] {
        let Some((frame, rest)) = file.get_mut(start..).and_then(|rest| rest.split_at_mut_checked(FRAME)) else {
            break;
        };
        let stated = u64::from_le_bytes(frame[..8].try_into().unwrap()) as usize;
        let len = if is_last { rest.len() } else { stated.min(rest.len()) };
        frame[..8].copy_from_slice(&(len as u64).to_le_bytes());
        frame[8..].copy_from_slice(blake3::hash(&rest[..len]).as_bytes());
        start += FRAME + len;
    }
    file
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in [input.to_vec(), sealed(input.to_vec())] {
        std::fs::write(&file, bytes).unwrap();
        let of_any_version = Artifact::load_any_version(file.path());
        let Ok(Artifact { definition, executable }) = Artifact::load(file.path()) else { continue };
        assert_eq!(of_any_version.unwrap().0, definition);
        let footprint = Footprint::of(&executable, executable.limits, 4);
        assert!(executable.host_weights(1).tables <= footprint.total().saturating_add(footprint.host_weight_bytes));
        executable.plans.iter().for_each(|plan| _ = plan.exchanged_bytes(executable.layout));
    }
});
