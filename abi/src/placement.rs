//! How a model is spread over a machine's GPUs, its memory and its disk.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The most GPUs that the layers of a model can be split over.
pub const MAX_SPLIT_DEVICES: usize = 8;

/// The processor that does some work or owns some memory. Layers pass through the sides in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    /// The CPU of a GPU's host.
    Host,
    /// One of the devices of a [`Split`]. A CPU that runs the whole model counts as the only device.
    Device(usize),
}

/// The layers that the host and each GPU take, in that order. The last GPU also has the head and any drafter.
///
/// It is spelled as the counts of layers, as in `7,20`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Split {
    counts: [u16; 1 + MAX_SPLIT_DEVICES],
    devices: u8,
}

impl Split {
    /// The split with these counts of layers, the host's first. Only the host and the last GPU may have none.
    pub fn new(counts: &[usize]) -> Option<Self> {
        let [_, between @ .., _] = counts else { return None };
        let mut split = Self { counts: Default::default(), devices: u8::try_from(counts.len() - 1).ok()? };
        for (own, &count) in split.counts.get_mut(..counts.len())?.iter_mut().zip(counts) {
            *own = count.try_into().ok()?;
        }
        (!between.contains(&0)).then_some(split)
    }

    /// The number of layers of each side, in order.
    pub fn counts(self) -> impl Iterator<Item = usize> {
        self.counts.into_iter().take(1 + self.devices()).map(usize::from)
    }

    pub fn devices(self) -> usize {
        self.devices.into()
    }

    /// The side that runs `layer`. Whatever follows the last layer is on the last device.
    pub fn side_of(self, layer: usize) -> Side {
        let ends = self.counts().scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        match ends.take(self.devices()).filter(|&end| end <= layer).count() {
            0 => Side::Host,
            passed => Side::Device(passed - 1),
        }
    }
}

impl FromStr for Split {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let counts: Option<Vec<usize>> = text.split(',').map(|count| count.trim().parse().ok()).collect();
        counts.and_then(|counts| Self::new(&counts)).ok_or_else(|| {
            format!("the layers of the host and then of 1 to {MAX_SPLIT_DEVICES} GPUs, as in 7,20 or 0,18,9")
        })
    }
}

impl TryFrom<String> for Split {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Split> for String {
    fn from(split: Split) -> Self {
        split.counts().map(|count| count.to_string()).collect::<Vec<_>>().join(",")
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&String::from(*self))
    }
}

/// How much of a model's routed experts a faster memory holds.
///
/// It is spelled as bytes with a unit, as in `12GB`, or as a share of all experts, as in `0.4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertBudget {
    Bytes(u64),
    Millionths(u32),
}

impl ExpertBudget {
    pub const NONE: Self = Self::Bytes(0);

    /// The budget in bytes, for experts that take `all` bytes together.
    pub fn of(self, all: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.min(all),
            Self::Millionths(share) => (u128::from(all) * u128::from(share) / 1_000_000) as u64,
        }
    }
}

impl FromStr for ExpertBudget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text.trim().parse::<f64>(), parse_bytes(text)) {
            (Ok(share @ 0.0..=1.0), _) => Ok(Self::Millionths((share * 1e6).round() as u32)),
            (_, Some(bytes)) => Ok(Self::Bytes(bytes)),
            _ => Err("a size with a unit, as in 12GB, or a share of all experts from 0 to 1, as in 0.4".to_owned()),
        }
    }
}

/// Reads a number with a decimal or a binary unit, such as `24GB` or `24564 MiB`.
pub fn parse_bytes(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|letter: char| letter.is_ascii_alphabetic())?);
    let (prefix, base) =
        unit.strip_suffix("ib").map(|it| (it, 1024_f64)).or(unit.strip_suffix('b').map(|it| (it, 1e3)))?;
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix)?;
    let bytes = number.trim().parse::<f64>().ok()? * base.powi(power as i32);
    (0.0..1e18).contains(&bytes).then_some(bytes.round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layers_go_to_the_sides_in_order_and_the_head_to_the_last() {
        let sides = |text: &str| [0, 1, 2, 3].map(|layer| text.parse::<Split>().unwrap().side_of(layer));
        assert_eq!(sides("1, 1,1"), [Side::Host, Side::Device(0), Side::Device(1), Side::Device(1)]);
        assert_eq!(sides("3,0"), [Side::Host, Side::Host, Side::Host, Side::Device(0)]);
        assert_eq!(sides("0,3"), [Side::Device(0); 4]);
        for bad in ["", "3", "1,0,2", "1,-2", "1,70000", "1,1,1,1,1,1,1,1,1,1"] {
            assert!(bad.parse::<Split>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_budget_is_a_share_or_has_a_unit() {
        let of = |text: &str| text.parse::<ExpertBudget>().ok().map(|budget| budget.of(10_000));
        assert_eq!(
            ["0", "0.4", "1", "2kB", "1.5 KiB", "7B", "3TB"].map(of),
            [0, 4000, 10_000, 2000, 1536, 7, 10_000].map(Some)
        );
        assert_eq!(["", "12", "-1GB", "NaN", "40%", "GB", "1e30TB", "0,4"].map(of), [None; 8]);
    }
}
