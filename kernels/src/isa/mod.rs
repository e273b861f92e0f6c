//! The instruction sets that the primitives are compiled for.

#[cfg(target_arch = "x86_64")]
mod amx;

use std::fmt;
use std::str::FromStr;

/// An instruction set that the primitives are compiled for.
// Each has the instructions of those before it that its architecture has, but AVX-512 does not imply AVX-VNNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Isa {
    /// Any CPU.
    Portable,
    /// Arm's NEON with products of bytes, from Armv8.2 on.
    Neon,
    /// AVX2, FMA and F16C.
    Avx2,
    /// AVX2 with VNNI's products of bytes.
    AvxVnni,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with VNNI's products of bytes.
    Avx512Vnni,
    /// AVX-512 with VNNI and with products of bf16 pairs.
    Avx512Bf16,
    /// All of those for AVX-512, and matmuls on AMX's tiles.
    Amx,
}

impl Isa {
    pub(crate) const ALL: [Self; 8] = [
        Self::Portable,
        Self::Neon,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
        Self::Amx,
    ];

    /// The fastest instruction set that this CPU can run. That is never [`Self::Amx`], whose speed has not been
    /// measured.
    pub fn detect() -> Self {
        let pays = |isa| isa != Self::Amx && (isa != Self::Avx512Bf16 || has_quick_pairs());
        Self::ALL.into_iter().rfind(|&isa| pays(isa) && isa.is_supported()).unwrap_or(Self::Portable)
    }

    /// The largest instruction set that this CPU can run.
    pub(crate) fn widest() -> Self {
        Self::ALL.into_iter().rfind(|isa| isa.is_supported()).unwrap_or(Self::Portable)
    }

    /// All instruction sets that this CPU can run, starting with the smallest.
    pub fn supported() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_supported()).collect()
    }

    /// Whether this CPU has AMX, but the system does not let programs use it.
    pub fn is_amx_refused() -> bool {
        #[cfg(target_arch = "x86_64")]
        return amx::is_present() && !amx::is_allowed();
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// Whether one instruction multiplies bytes, or pairs of 16-bit integers, and adds the products to a sum.
    pub(crate) fn has_vnni(self) -> bool {
        self == Self::AvxVnni || self >= Self::Avx512Vnni
    }

    /// Whether products of 16-bit integers are faster than those of f32. AVX2 needs an addition after each, but has
    /// ports to spare for that.
    pub fn has_quick_int16(self) -> bool {
        self == Self::Avx2 || self.has_vnni()
    }

    /// Whether a multiply-add is rounded once, as on a GPU.
    pub fn fuses_multiply_adds(self) -> bool {
        self != Self::Portable || cfg!(any(target_arch = "aarch64", target_feature = "fma"))
    }

    /// Whether one instruction multiplies pairs of bf16.
    pub fn has_bf16(self) -> bool {
        self >= Self::Avx512Bf16
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn is_supported(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Portable => true,
            Self::Neon => false,
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            Self::AvxVnni => Self::Avx2.is_supported() && has!("avxvnni"),
            Self::Avx512 => {
                Self::Avx2.is_supported() && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl")
            }
            Self::Avx512Vnni => Self::Avx512.is_supported() && has!("avx512vnni"),
            Self::Avx512Bf16 => Self::Avx512Vnni.is_supported() && has!("avx512bf16"),
            Self::Amx => Self::Avx512Bf16.is_supported() && amx::is_allowed(),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub(crate) fn is_supported(self) -> bool {
        #[cfg(target_arch = "aarch64")]
        if self == Self::Neon {
            return std::arch::is_aarch64_feature_detected!("dotprod");
        }
        self == Self::Portable
    }

    fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Amx => "amx",
        }
    }
}

/// Whether products of bf16 pairs beat those of f32. They are twice as fast on AMD's CPUs, and half as fast on Intel's.
fn has_quick_pairs() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        let vendor = std::arch::x86_64::__cpuid(0);
        [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = UnknownIsa;

    fn from_str(name: &str) -> Result<Self, UnknownIsa> {
        Self::ALL.into_iter().find(|isa| isa.name() == name).ok_or_else(|| UnknownIsa(name.to_owned()))
    }
}

/// The error for a name that no [`Isa`] has.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
#[error("`{0}` is not a known instruction set")]
#[diagnostic(help("use portable, neon, avx2, avx-vnni, avx512, avx512-vnni, avx512-bf16 or amx"))]
pub struct UnknownIsa(String);

/// Evaluates an expression in which a name stands for the vector of f32 that an [`Isa`] has.
macro_rules! with_vector {
    ($isa:expr, $vector:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            isa if isa >= $crate::Isa::Avx512 => {
                type $vector = $crate::simd::Avx512F;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 | $crate::Isa::AvxVnni => {
                type $vector = $crate::simd::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon => {
                type $vector = $crate::simd::Neon;
                $body
            }
            _ => {
                type $vector = $crate::simd::Portable<4>;
                $body
            }
        }
    };
}

/// Like [`with_vector`], for the vector that multiplies 16-bit integers.
macro_rules! with_integers {
    ($isa:expr, $vector:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::AvxVnni => {
                type $vector = $crate::simd::AvxVnni;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            isa if isa.has_vnni() => {
                type $vector = $crate::simd::Avx512Vnni;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 | $crate::Isa::Avx512 => {
                type $vector = $crate::simd::Avx2;
                $body
            }
            _ => {
                type $vector = $crate::simd::Portable<4>;
                $body
            }
        }
    };
}

pub(crate) use {with_integers, with_vector};
