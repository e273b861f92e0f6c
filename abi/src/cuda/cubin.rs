//! Reads what the assembler recorded in a cubin.
//!
//! A cubin is an ELF file. Its sections `.nv.info` and `.nv.info.FUNCTION` are lists of attributes, which
//! `cuobjdump --dump-elf` prints under the names that are used here.

use std::ffi::CStr;
use std::iter;

use super::Version;

const EIATTR_FRAME_SIZE: u8 = 0x11;
const EIATTR_REGCOUNT: u8 = 0x2f;
const EIATTR_CUDA_API_VERSION: u8 = 0x37;

/// The format of an attribute whose header is followed by as many bytes as it says. The others end with their header.
const EIFMT_SVAL: u8 = 4;

const SYMBOL_BYTES: usize = 24;

/// The sections of a cubin, by name.
pub struct Cubin<'a>(Vec<(&'a str, &'a [u8])>);

/// The resources that the assembler gave one `__global__` function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryPoint<'a> {
    pub name: &'a str,
    /// The registers of each thread.
    pub registers: u32,
    /// Each thread's stack frame, which holds spilled registers and any array that is indexed at run time.
    pub frame_bytes: u32,
}

impl<'a> Cubin<'a> {
    /// Returns `None` unless `file` is a 64-bit ELF file with a whole table of sections.
    pub fn read(file: &'a [u8]) -> Option<Self> {
        file.starts_with(b"\x7fELF\x02").then_some(())?;
        let (table, header_bytes) = (file.get(number(file, 40, 8)?..)?, number(file, 58, 2)?);
        let header = |section: usize| table.get(section * header_bytes..);
        let contents = |header| file.get(number(header, 24, 8)?..)?.get(..number(header, 32, 8)?);
        let names = contents(header(number(file, 62, 2)?)?)?;
        let section = |section| {
            let header = header(section)?;
            // A section of shared memory has a size, but no bytes in the file.
            Some((text(names, number(header, 0, 4)?)?, contents(header).unwrap_or_default()))
        };
        (0..number(file, 60, 2)?).map(section).collect::<Option<_>>().map(Self)
    }

    /// The CUDA release of the compiler that made the cubin. Only a cubin with a function records it.
    pub fn compiler(&self) -> Option<Version> {
        let mut of_functions = self.0.iter().filter(|(name, _)| name.starts_with(".nv.info."));
        let value = of_functions.find_map(|(_, list)| attributes(list, EIATTR_CUDA_API_VERSION).next())?;
        number(value, 0, 4).map(|tenths| Version::new(tenths as u32 / 10, tenths as u32 % 10))
    }

    /// The function of this name, if there is one.
    pub fn entry_point(&self, name: &'a str) -> Option<EntryPoint<'a>> {
        let (symbols, names) = (self.section(".symtab")?, self.section(".strtab")?);
        let is_named = |symbol: usize| {
            number(symbols, symbol * SYMBOL_BYTES, 4).and_then(|start| text(names, start)) == Some(name)
        };
        // Each of these attributes is the number of a symbol, and then a value.
        let value = |attribute| {
            let mut all = attributes(self.section(".nv.info")?, attribute);
            number(all.find(|pair| number(pair, 0, 4).is_some_and(is_named))?, 4, 4).map(|value| value as u32)
        };
        Some(EntryPoint { name, registers: value(EIATTR_REGCOUNT)?, frame_bytes: value(EIATTR_FRAME_SIZE)? })
    }

    fn section(&self, name: &str) -> Option<&'a [u8]> {
        self.0.iter().find(|(own, _)| *own == name).map(|&(_, contents)| contents)
    }
}

/// The values in `list` of one kind of attribute.
fn attributes(mut list: &[u8], wanted: u8) -> impl Iterator<Item = &[u8]> {
    let next = move || {
        let (&[format, kind, low, high], rest) = list.split_first_chunk()?;
        let len = if format == EIFMT_SVAL { u16::from_le_bytes([low, high]).into() } else { 0 };
        let (value, rest) = rest.split_at_checked(len)?;
        list = rest;
        Some((kind, value))
    };
    iter::from_fn(next).filter(move |&(kind, _)| kind == wanted).map(|(_, value)| value)
}

/// The little-endian number of `len` bytes at `start`.
fn number(bytes: &[u8], start: usize, len: usize) -> Option<usize> {
    Some(bytes.get(start..)?.get(..len)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
}

fn text(table: &[u8], start: usize) -> Option<&str> {
    CStr::from_bytes_until_nul(table.get(start..)?).ok()?.to_str().ok()
}
