//! The `.dsc` file.
//!
//! | bytes | holds |
//! |---|---|
//! | 8 | [`MAGIC`] |
//! | 4 | [`FORMAT_VERSION`] |
//! | a section | the definition, in UTF-8 |
//! | a section | the [`Executable`], in postcard's encoding |
//! | in a bundle | [`BUNDLE`], zeros up to a multiple of [`BUNDLE_ALIGNMENT`], and a safetensors file |
//!
//! A section is its length in 8 bytes, the BLAKE3 hash of its contents, then those contents. Numbers are little-endian.
//! Every version keeps this layout and changes only what is within the second section, so that a later release can
//! rebuild any artifact.

#[cfg(test)]
mod inconsistencies;
pub mod partial;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use dsc_abi::executable::Executable;

use crate::error::{Error, Result};

/// The first bytes of every artifact. The high bit and the line ending expose a transfer in text mode.
const MAGIC: &[u8] = b"\x89DSC\r\n\x1a\n";

const BUNDLE: &[u8] = b"bundled:";

/// The alignment of a bundle's tensors: a cache line, on which kernels like their weights to start.
const BUNDLE_ALIGNMENT: u64 = 64;

/// The version of the file format. It goes up with every change to [`dsc_abi`] that affects an encoded executable.
pub(crate) const FORMAT_VERSION: u32 = 6;

/// A compiled model and the definition that it was compiled from. It holds machine code: trust it only as you would a
/// program.
#[derive(Clone, Debug, PartialEq)]
pub struct Artifact {
    /// The resolved model definition, which the runtime stores and never interprets.
    pub definition: String,
    /// The compiled model.
    pub executable: Executable,
}

/// The tensors that follow an artifact in a bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bundled {
    /// The offset in the file at which the tensors start.
    pub start: u64,
    /// The format version of the file.
    pub version: u32,
}

impl Artifact {
    /// Reads and checks a file. Whether this machine can run its code is left to [`crate::Session::new`].
    pub fn load(path: &Path) -> Result<Self> {
        Reader::open(path)?.artifact()
    }

    /// Like [`Self::load`], but also says where in the file its bundled tensors start, if it has any.
    pub fn load_bundle(path: &Path) -> Result<(Self, Option<Bundled>)> {
        let mut reader = Reader::open(path)?;
        let (artifact, is_bundle) = reader.head()?;
        Ok((artifact, is_bundle.then(|| reader.bundled(FORMAT_VERSION)).transpose()?))
    }

    /// Reads the definition of a file of any format version, and where its bundled tensors start. The executable is not
    /// decoded.
    pub fn load_any_version(path: &Path) -> Result<(String, Option<Bundled>)> {
        let mut reader = Reader::open(path)?;
        let version = reader.version()?;
        let definition = reader.definition()?;
        let (_, is_bundle) = reader.body()?;
        Ok((definition, is_bundle.then(|| reader.bundled(version)).transpose()?))
    }

    /// Reads only the definition, which works on a file of any version, whatever has happened to the rest of it.
    pub fn load_definition(path: &Path) -> Result<String> {
        let mut reader = Reader::open(path)?;
        reader.version()?;
        reader.definition()
    }

    /// Whether anything follows the two sections of a file of any version. It verifies no checksum, so it also
    /// recognises a damaged bundle.
    pub fn is_bundle(path: &Path) -> Result<bool> {
        let mut reader = Reader::open(path)?;
        let mut has_tail = || -> Result<bool> {
            reader.version()?;
            reader.unverified_section()?;
            reader.unverified_section()?;
            Ok(!reader.at_most(1)?.is_empty())
        };
        match has_tail() {
            Err(Error::Truncated { .. }) => Ok(false),
            other => other,
        }
    }

    /// Writes the file under a temporary name and renames it, so that `path` never holds part of an artifact.
    pub fn save(&self, path: &Path) -> Result<()> {
        replace(path, |file| file.write_all(&self.to_bytes()))
    }

    /// Like [`Self::save`], with the safetensors file that `tensors` writes.
    pub fn save_bundle(&self, path: &Path, tensors: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let mut head = [&self.to_bytes(), BUNDLE].concat();
        head.resize(head.len().next_multiple_of(BUNDLE_ALIGNMENT as usize), 0);
        replace(path, |file| file.write_all(&head).and_then(|()| tensors(file)))
    }

    /// The contents of the file. Equal artifacts give equal bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let body = postcard::to_stdvec(&self.executable).expect("postcard encodes every type in an executable");
        let mut bytes = [MAGIC, &FORMAT_VERSION.to_le_bytes()].concat();
        for section in [self.definition.as_bytes(), &body] {
            bytes.extend((section.len() as u64).to_le_bytes());
            bytes.extend(blake3::hash(section).as_bytes());
            bytes.extend(section);
        }
        bytes
    }
}

/// A hash that is equal for equal executables.
pub(crate) fn fingerprint(executable: &Executable) -> [u8; blake3::OUT_LEN] {
    blake3::hash(&postcard::to_stdvec(executable).expect("postcard encodes every type in an executable")).into()
}

fn replace(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    partial::replace(path, |file| write(file).and_then(|()| file.sync_data()))
        .map_err(|cause| Error::Unwritable { path: path.to_owned(), cause })
}

/// Reads an artifact section by section, so that a large file of some other kind is refused after a few bytes.
struct Reader<'a, R> {
    path: &'a Path,
    source: R,
}

impl<'a> Reader<'a, File> {
    fn open(path: &'a Path) -> Result<Self> {
        let source = File::open(path).map_err(|cause| Error::Unreadable { path: path.to_owned(), cause })?;
        Ok(Self { path, source })
    }

    fn bundled(&mut self, version: u32) -> Result<Bundled> {
        let end =
            self.source.stream_position().map_err(|cause| Error::Unreadable { path: self.path.to_owned(), cause })?;
        Ok(Bundled { start: end.next_multiple_of(BUNDLE_ALIGNMENT), version })
    }
}

impl<R: Read> Reader<'_, R> {
    fn artifact(mut self) -> Result<Artifact> {
        Ok(self.head()?.0)
    }

    /// Reads the artifact, and whether tensors follow it.
    fn head(&mut self) -> Result<(Artifact, bool)> {
        let found = self.version()?;
        if found != FORMAT_VERSION {
            return Err(Error::OtherVersion { path: self.path.to_owned(), found, current: FORMAT_VERSION });
        }
        let definition = self.definition()?;
        let (body, is_bundle) = self.body()?;
        let executable: Executable = postcard::from_bytes(&body)
            .map_err(|cause| self.damaged(format!("its compiled model cannot be decoded ({cause})")))?;
        executable.validate().map_err(|problem| self.damaged(problem))?;
        Ok((Artifact { definition, executable }, is_bundle))
    }

    /// Reads the encoded executable, and whether tensors follow it.
    fn body(&mut self) -> Result<(Vec<u8>, bool)> {
        let body = self.section("compiled model")?;
        let next = self.at_most(BUNDLE.len() as u64)?;
        if !next.is_empty() && next != BUNDLE {
            return Err(self.damaged("it has bytes past its end"));
        }
        Ok((body, next == BUNDLE))
    }

    fn version(&mut self) -> Result<u32> {
        if !MAGIC.starts_with(&self.at_most(MAGIC.len() as u64)?) {
            return Err(Error::NotAnArtifact { path: self.path.to_owned() });
        }
        self.array().map(u32::from_le_bytes)
    }

    fn definition(&mut self) -> Result<String> {
        String::from_utf8(self.section("definition")?).map_err(|_| self.damaged("its definition is not UTF-8"))
    }

    fn section(&mut self, name: &str) -> Result<Vec<u8>> {
        let (checksum, contents) = self.unverified_section()?;
        if blake3::hash(&contents) != checksum {
            return Err(self.damaged(format!("its {name} does not match its checksum")));
        }
        Ok(contents)
    }

    fn unverified_section(&mut self) -> Result<([u8; blake3::OUT_LEN], Vec<u8>)> {
        let length = u64::from_le_bytes(self.array()?);
        let checksum = self.array()?;
        let contents = self.at_most(length)?;
        if (contents.len() as u64) < length { Err(self.truncated()) } else { Ok((checksum, contents)) }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.at_most(N as u64)?.try_into().map_err(|_| self.truncated())
    }

    /// Reads up to `length` bytes. It allocates only for the bytes that exist, as `length` may come from a damaged
    /// file.
    fn at_most(&mut self, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        match self.source.by_ref().take(length).read_to_end(&mut bytes) {
            Ok(_) => Ok(bytes),
            Err(cause) => Err(Error::Unreadable { path: self.path.to_owned(), cause }),
        }
    }

    fn truncated(&self) -> Error {
        Error::Truncated { path: self.path.to_owned() }
    }

    fn damaged(&self, problem: impl Into<String>) -> Error {
        Error::Damaged { path: self.path.to_owned(), problem: problem.into() }
    }
}
