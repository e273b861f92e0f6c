//! The simulated hardware, as environment variables describe it. The crate's documentation lists them.

use std::str::FromStr;

use crate::error::{Result, Status};

/// The shared memory that a block may have without opting in to more.
pub(crate) const DEFAULT_SHARED_BYTES: usize = 48 << 10;
pub(crate) const MAX_THREADS: u32 = 1024;
pub(crate) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(crate) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];

#[derive(Clone, Copy)]
pub(crate) struct Chip {
    pub sm: u32,
    pub multiprocessors: u32,
    /// The shared memory that a block may opt in to.
    pub max_shared_bytes: usize,
}

const CHIPS: [Chip; 10] = [
    Chip { sm: 75, multiprocessors: 40, max_shared_bytes: 64 << 10 },
    Chip { sm: 80, multiprocessors: 108, max_shared_bytes: 163 << 10 },
    Chip { sm: 86, multiprocessors: 82, max_shared_bytes: 99 << 10 },
    Chip { sm: 87, multiprocessors: 16, max_shared_bytes: 163 << 10 },
    Chip { sm: 89, multiprocessors: 128, max_shared_bytes: 99 << 10 },
    Chip { sm: 90, multiprocessors: 132, max_shared_bytes: 227 << 10 },
    Chip { sm: 100, multiprocessors: 148, max_shared_bytes: 227 << 10 },
    Chip { sm: 110, multiprocessors: 20, max_shared_bytes: 227 << 10 },
    Chip { sm: 120, multiprocessors: 170, max_shared_bytes: 99 << 10 },
    Chip { sm: 121, multiprocessors: 48, max_shared_bytes: 99 << 10 },
];

impl Chip {
    /// Whether the chip shares its host's memory, as Orin, Thor and GB10 do.
    pub(crate) fn is_integrated(self) -> bool {
        matches!(self.sm, 87 | 110 | 121)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub devices: usize,
    pub chip: Chip,
    pub memory_bytes: u64,
    pub driver_version: i32,
    /// The kernel execution that is made to fail, counted from 1.
    pub fail_at: Option<u64>,
    /// The device that fails to join any communicator.
    pub cut_off: Option<i32>,
    /// The seed of the order in which blocks run.
    pub seed: u64,
}

impl Config {
    pub(crate) fn from_environment() -> Result<Self> {
        let text = std::env::var("DSC_CUDASIM").unwrap_or_else(|_| "1xsm_90".into());
        let (devices, chip) = devices(&text).ok_or_else(|| {
            let known = CHIPS.map(|chip| chip.sm);
            Status::InvalidValue
                .because(format!("DSC_CUDASIM is `{text}`; write it like 1xsm_80, with one of {known:?}"))
        })?;
        Ok(Self {
            devices,
            chip,
            memory_bytes: number("DSC_CUDASIM_MEMORY")?.unwrap_or(80_000_000_000),
            driver_version: number("DSC_CUDASIM_DRIVER")?.unwrap_or(13000),
            fail_at: number("DSC_CUDASIM_FAIL_AT")?,
            cut_off: number("DSC_CUDASIM_CUT_OFF")?,
            seed: number("DSC_CUDASIM_SEED")?.unwrap_or(0),
        })
    }
}

fn devices(text: &str) -> Option<(usize, Chip)> {
    let (count, sm) = text.split_once("xsm_")?;
    let chip = CHIPS.into_iter().find(|chip| sm.parse() == Ok(chip.sm))?;
    Some((count.parse::<u8>().ok()?.into(), chip))
}

fn number<T: FromStr>(variable: &str) -> Result<Option<T>> {
    let Ok(text) = std::env::var(variable) else { return Ok(None) };
    let refuse = |_| Status::InvalidValue.because(format!("{variable} is `{text}`, which is not a whole number"));
    text.parse().map(Some).map_err(refuse)
}
