//! A machine as `--fit` describes it, and the nominal rates on which predictions rest.

use std::str::FromStr;

use dsc_abi::{MAX_RANKS, parse_bytes};
use dsc_runtime::available_memory;
use serde::Serialize;

/// The memory that a GPU's driver, or a host's system, is assumed to take.
const RESERVED_BYTES: u64 = 1_000_000_000;
/// The memory size from which a GPU is assumed to have HBM. Smaller ones get about half its bandwidth.
const LARGE_GPU_BYTES: u64 = 40_000_000_000;

/// Some GPUs and their host. It parses from `8x80GB`, `1x24GB,1x16GB` or `cpu`, and perhaps `+512GB` for the host's memory.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Machine {
    /// The number of GPUs.
    pub gpus: usize,
    /// The memory of the smallest GPU.
    pub gpu_bytes: u64,
    /// The memory of the host. Unless it is stated, it is what is available on this machine.
    pub host_bytes: u64,
    /// The bytes that a model may use on each GPU.
    #[serde(skip)]
    pub gpu_rooms: Vec<u64>,
    /// The bytes that a model may use on the host.
    #[serde(skip)]
    pub host_room: u64,
    /// The assumed bandwidths and latency, which follow from the size of a GPU.
    #[serde(skip)]
    pub rates: Rates,
}

/// The nominal bandwidths and latency of a machine, on which predictions rest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// The bandwidth of a GPU's memory.
    pub gpu_bytes_per_s: f64,
    /// The bandwidth of the host's memory.
    pub host_bytes_per_s: f64,
    /// The rate at which weights are read from disk.
    pub disk_bytes_per_s: f64,
    /// The bandwidth between GPUs, each way.
    pub link_bytes_per_s: f64,
    /// The latency of a collective: the least time that one takes.
    pub collective_seconds: f64,
}

impl FromStr for Machine {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(&text.to_lowercase().replace(' ', "")).ok_or_else(|| {
            format!(
                "write 1 to {MAX_RANKS} GPUs and their size, as in 8x80GB or 1x24GB,1x16GB, and perhaps the host's, as in \
                 1x24GB+512GB or cpu+64GB"
            )
        })
    }
}

impl Machine {
    fn parse(text: &str) -> Option<Self> {
        let (size, room) =
            (|text| parse_bytes(text).filter(|&bytes| bytes > 0), |bytes: u64| bytes - RESERVED_BYTES.min(bytes / 8));
        let (gpus, [host_bytes, host_room]) = match text.split_once('+') {
            Some((gpus, host)) => (gpus, [size(host)?, room(size(host)?)]),
            None => (text, [available_memory().unwrap_or(0); 2]),
        };
        let mut sizes = Vec::new();
        for group in gpus.split(',').filter(|_| gpus != "cpu") {
            let (count, each) = group.split_once('x')?;
            let count = count.parse().ok().filter(|count| (1..=MAX_RANKS - sizes.len()).contains(count))?;
            sizes.extend(std::iter::repeat_n(size(each)?, count));
        }
        let gpu_bytes = sizes.iter().copied().min().unwrap_or(0);
        let is_large = gpu_bytes >= LARGE_GPU_BYTES;
        let rates = Rates {
            gpu_bytes_per_s: if is_large { 2e12 } else { 1e12 },
            host_bytes_per_s: 60e9,
            disk_bytes_per_s: 5e9,
            link_bytes_per_s: if is_large { 300e9 } else { 25e9 },
            collective_seconds: if is_large { 10e-6 } else { 25e-6 },
        };
        Some(Self {
            gpus: sizes.len(),
            gpu_bytes,
            host_bytes,
            gpu_rooms: sizes.into_iter().map(room).collect(),
            host_room,
            rates,
        })
    }
}
