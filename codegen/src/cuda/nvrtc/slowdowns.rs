//! Reads the assembler's log for signs that correct code will be slow.

use std::fmt;

/// A finding of the assembler that makes a function slower than it was written to be, though its results are right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slowdown {
    pub sm: u16,
    pub function: String,
    pub cause: Cause,
}

/// Why a function is slow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Registers ran out, and so many bytes of them are stored to memory.
    Spill { bytes: u64 },
    /// Each wgmma waits for the one before it, for the reason that the assembler gives.
    SerialWgmma { reason: String },
}

impl Slowdown {
    /// The slowdowns that ptxas reports in the `log` that it writes under `--verbose`.
    pub(super) fn all_in(log: &str, sm: u16) -> Vec<Self> {
        let (mut found, mut current) = (Vec::new(), "");
        for line in log.lines() {
            if let Some((_, function)) = line.split_once("Function properties for ") {
                current = function.trim();
            } else if let Some((before, _)) = line.split_once(" bytes spill stores") {
                let bytes = before.rsplit(' ').next().and_then(|bytes| bytes.parse().ok()).filter(|&bytes| bytes > 0);
                found.extend(bytes.map(|bytes| Self { sm, function: current.into(), cause: Cause::Spill { bytes } }));
            } else if let Some((_, note)) = line.split_once("wgmma.mma_async instructions are serialized") {
                // The note ends with the function's name in quotes.
                let function = note.rsplit('\'').nth(1).unwrap_or_default().into();
                let reason = note.split(" in the function").next().unwrap_or(note).trim().into();
                found.push(Self { sm, function, cause: Cause::SerialWgmma { reason } });
            }
        }
        found
    }
}

impl fmt::Display for Slowdown {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { sm, function, cause } = self;
        match cause {
            Cause::Spill { bytes } => write!(f, "`{function}` spills {bytes} bytes of registers on sm_{sm}"),
            Cause::SerialWgmma { reason } => write!(f, "`{function}` has its wgmma serialised on sm_{sm}, {reason}"),
        }
    }
}
