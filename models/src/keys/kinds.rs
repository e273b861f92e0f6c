//! The kinds of value that a key can hold, and the limits on sizes.

use std::ops::RangeInclusive;

use serde_json::Value;

// Each limit is several times what any released model uses. Together they keep a model's size in bytes within 64 bits,
// and each tensor below the 2^48 elements that the IR allows.
pub(crate) const LAYERS: Size = Size(1..=256);
pub(crate) const VOCAB: Size = Size(1..=1 << 22);
pub(crate) const HIDDEN: Size = Size(1..=1 << 17);
pub(crate) const FFN_WIDTH: Size = Size(1..=1 << 18);
pub(crate) const HEADS: Size = Size(1..=1024);
pub(crate) const HEAD_DIM: Size = Size(1..=4096);
pub(crate) const EXPERTS: Size = Size(1..=4096);
/// The length of a run of positions, of compressed entries or of blocks of entries.
pub(crate) const SPAN: Size = Size(1..=1 << 20);
pub(crate) const POSITIONS: Size = Size(1..=1 << 27);

/// A kind of value that a key can hold.
pub(crate) trait Kind {
    type Value: Clone + Into<Value>;

    fn parse(&self, value: &Value) -> Option<Self::Value>;

    /// Completes "must be ...".
    fn expected(&self) -> String;
}

/// A whole number, which may be written as a float.
pub(crate) struct Size(pub(crate) RangeInclusive<usize>);

impl Size {
    pub(crate) const fn or_zero(self) -> Self {
        Self(0..=*self.0.end())
    }
}

impl Kind for Size {
    type Value = usize;

    fn parse(&self, value: &Value) -> Option<usize> {
        let size = value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0)? as usize;
        self.0.contains(&size).then_some(size)
    }

    fn expected(&self) -> String {
        format!("a whole number from {} to {}", self.0.start(), self.0.end())
    }
}

/// A list of whole numbers.
pub(crate) struct List(pub(crate) Size);

impl Kind for List {
    type Value = Vec<usize>;

    fn parse(&self, value: &Value) -> Option<Vec<usize>> {
        value.as_array()?.iter().map(|item| self.0.parse(item)).collect()
    }

    fn expected(&self) -> String {
        format!("a list in which each item is {}", self.0.expected())
    }
}

/// A real number, which may be written as an integer.
pub(crate) struct Real(pub(crate) RangeInclusive<f64>);

impl Kind for Real {
    type Value = f64;

    fn parse(&self, value: &Value) -> Option<f64> {
        value.as_f64().filter(|number| self.0.contains(number))
    }

    fn expected(&self) -> String {
        format!("a number from {:?} to {:?}", self.0.start(), self.0.end())
    }
}

/// A boolean, which may not be written as anything else.
pub(crate) struct Flag;

impl Kind for Flag {
    type Value = bool;

    fn parse(&self, value: &Value) -> Option<bool> {
        value.as_bool()
    }

    fn expected(&self) -> String {
        "true or false".to_owned()
    }
}
