//! Finds the PTX in a cubin. The driver is given a pointer and no length, so the ELF header is trusted for that.

use std::ffi::CStr;

use crate::error::{Result, Status};

/// Returns the PTX text, with its lines numbered as in the compiler's own output.
///
/// # Safety
/// `image` points to a whole ELF file, or to other bytes that end in NUL.
pub(crate) unsafe fn ptx(image: *const u8) -> Result<String> {
    // SAFETY: reading stops at the first byte that differs, and a NUL differs.
    if !b"\x7fELF\x02".iter().enumerate().all(|(at, &byte)| unsafe { *image.add(at) } == byte) {
        // SAFETY: the image is no ELF file, so the caller promises that it ends in NUL.
        let text = unsafe { CStr::from_ptr(image.cast()) }.to_str().ok().filter(|text| text.contains("\n.target "));
        return text
            .map(Into::into)
            .ok_or_else(|| Status::InvalidImage.because("the image is neither a cubin nor PTX"));
    }
    // SAFETY: the file is whole, so it holds whatever its headers describe.
    let bytes = |at: usize, count: usize| unsafe { std::slice::from_raw_parts(image.add(at), count) };
    let field = |at, count| bytes(at, count).iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte));
    let header = |section: usize| field(40, 8) + section * field(58, 2);
    let contents = |section| bytes(field(header(section) + 24, 8), field(header(section) + 32, 8));
    let name = |section| CStr::from_bytes_until_nul(contents(field(62, 2)).get(field(header(section), 4)..)?).ok();
    let section = (0..field(60, 2))
        .find(|&section| name(section) == Some(c".nv_debug_ptx_txt"))
        .ok_or_else(|| Status::InvalidImage.because("the cubin carries no PTX; compile it with -lineinfo"))?;
    Ok(String::from_utf8_lossy(contents(section)).replace('\0', "\n"))
}

/// Whether code for `target`, such as `sm_90a`, runs on a chip: the same major version and no later minor one, or the
/// very chip for an `a` target.
pub fn runs_on(target: &str, chip: u32) -> bool {
    let digits = target.trim_matches(|c: char| !c.is_ascii_digit());
    digits.parse::<u32>().is_ok_and(|sm| sm == chip || (sm / 10 == chip / 10 && sm < chip && !target.ends_with('a')))
}
