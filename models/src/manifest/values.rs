//! The values of settings. Each parses from, and prints as, the text that a key or a flag holds.

use std::fmt;
use std::str::FromStr;

use dsc_ir::MAX_GUESSES;
use miette::Diagnostic;
use serde::{Deserialize, Serialize};
use thiserror::Error;

/// Text that is not a value of its setting. The caller knows the key or flag and the text, and names them.
#[derive(Debug, Diagnostic, Error)]
#[error("expected {expected}")]
pub struct ValueError {
    pub(super) expected: String,
}

/// Declares an enum whose values are words.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$meta])* #[serde(rename = $word)] $variant,)+
        }

        impl FromStr for $name {
            type Err = ValueError;

            fn from_str(text: &str) -> Result<Self, ValueError> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(ValueError { expected: format!("one of {}", [$($word),+].join(", ")) }),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)+ })
            }
        }
    };
}

words! {
    /// How weights are held.
    WeightFormat {
        /// Weights stay as the checkpoint stores them.
        #[default]
        Native = "native",
        Q8 = "q8",
        Q4 = "q4",
    }
}

words! {
    /// The precision of the values between kernels.
    Activations {
        /// Activations take the fastest precision that suits the weights and the device.
        #[default]
        Auto = "auto",
        F32 = "f32",
    }
}

words! {
    /// The precision of the KV cache.
    CacheFormat {
        /// The model's own cache format, or else 16 bits.
        #[default]
        Auto = "auto",
        F32 = "f32",
    }
}

words! {
    /// Where routed experts live and run.
    ExpertPlacement {
        /// Experts live on the device if they fit there, and else on its host.
        #[default]
        Auto = "auto",
        Device = "device",
        Host = "host",
    }
}

words! {
    /// The source of draft tokens for speculative decoding. They make a reply faster, and never change it.
    Draft {
        /// Whichever source is fastest in each round, or none.
        #[default]
        Auto = "auto",
        None = "none",
        /// Earlier occurrences of the last tokens, in the prompt or the reply.
        Lookup = "lookup",
        /// The checkpoint's own drafter, MTP or DSpark.
        Native = "native",
    }
}

/// A number of guesses for each round: from 1 to 8.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct DraftTokens(usize);

impl DraftTokens {
    /// The number.
    pub fn get(self) -> usize {
        self.0
    }
}

impl TryFrom<usize> for DraftTokens {
    type Error = ValueError;

    fn try_from(number: usize) -> Result<Self, ValueError> {
        match number {
            1..=MAX_GUESSES => Ok(Self(number)),
            _ => Err(ValueError { expected: format!("a whole number from 1 to {MAX_GUESSES}") }),
        }
    }
}

impl FromStr for DraftTokens {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        text.trim().parse::<usize>().unwrap_or(0).try_into()
    }
}

/// What to compile for: `cpu`, `cuda` or `cuda:sm_80,sm_90`.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Device {
    Cpu,
    /// The chips that were named, in rising order and each once. With none, the compiler chooses.
    Cuda(Vec<CudaChip>),
}

/// A CUDA compute capability: 90 is `sm_90`.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct CudaChip(pub u16);

impl FromStr for Device {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let chip = |name: &str| {
            let number = name.trim().strip_prefix("sm_")?.parse().ok()?;
            (80..1000).contains(&number).then_some(CudaChip(number))
        };
        match text.trim().to_ascii_lowercase().as_str() {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(Vec::new())),
            other => {
                let chips = other.strip_prefix("cuda:").and_then(|list| list.split(',').map(chip).collect());
                let mut chips: Vec<CudaChip> = chips.ok_or_else(|| ValueError {
                    expected: "cpu, cuda, or cuda with chips from sm_80 on, as in cuda:sm_80,sm_90".to_owned(),
                })?;
                chips.sort_unstable();
                chips.dedup();
                Ok(Self::Cuda(chips))
            }
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(chips) if chips.is_empty() => f.pad("cuda"),
            Self::Cuda(chips) => {
                let names: Vec<String> = chips.iter().map(CudaChip::to_string).collect();
                f.pad(&format!("cuda:{}", names.join(",")))
            }
        }
    }
}

impl fmt::Display for CudaChip {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sm_{}", self.0)
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        device.to_string()
    }
}

impl TryFrom<String> for Device {
    type Error = ValueError;

    fn try_from(text: String) -> Result<Self, ValueError> {
        text.parse()
    }
}

/// A limit or a number of ranks: from 1 to [`Count::MAX`].
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(into = "usize", try_from = "usize")]
pub struct Count(usize);

impl Count {
    /// The longest context that a configuration may claim.
    pub const MAX: usize = 1 << 27;

    /// The number.
    pub fn get(self) -> usize {
        self.0
    }
}

impl TryFrom<usize> for Count {
    type Error = ValueError;

    fn try_from(number: usize) -> Result<Self, ValueError> {
        match number {
            1..=Self::MAX => Ok(Self(number)),
            _ => Err(ValueError { expected: format!("a whole number from 1 to {}", Self::MAX) }),
        }
    }
}

impl From<Count> for usize {
    fn from(count: Count) -> Self {
        count.0
    }
}

impl FromStr for Count {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        // Text that is no number counts as zero, whose error message suits it too.
        text.trim().parse::<usize>().unwrap_or(0).try_into()
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
