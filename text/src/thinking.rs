//! Whether a model reasons before it answers, and how hard.

use std::str::FromStr;

/// What a conversation asks of a model that can reason.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Thinking {
    /// The default that the model's makers chose.
    #[default]
    Usual,
    /// The model answers at once.
    Off,
    /// The model reasons, with its usual effort.
    On,
    /// The model reasons, with this effort.
    With(Effort),
}

/// How thoroughly to reason, from 1 to 100. It parses from such a number, or from `low`, `high` or `max`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Effort(u8);

/// Text that is not an [`Effort`].
#[derive(Debug, thiserror::Error)]
#[error("it must be low, high, max or a whole number from 1 to 100")]
pub struct ParseEffortError;

impl Effort {
    /// `low`, which is 50.
    pub const LOW: Self = Self(50);
    /// `high`, which is 75.
    pub const HIGH: Self = Self(75);
    /// `max`, which is 100.
    pub const MAX: Self = Self(100);

    const NAMED: [(&str, Self); 3] = [("low", Self::LOW), ("high", Self::HIGH), ("max", Self::MAX)];

    pub(crate) fn score(self) -> u8 {
        self.0
    }

    pub(crate) fn name(self) -> Option<&'static str> {
        Self::NAMED.into_iter().find(|&(_, effort)| effort == self).map(|(name, _)| name)
    }
}

impl FromStr for Effort {
    type Err = ParseEffortError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = Self::NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, effort)| effort);
        named.or_else(|| text.parse().ok().filter(|score| (1..=100).contains(score)).map(Self)).ok_or(ParseEffortError)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_effort_is_a_name_or_a_number_in_range() {
        let score = |text: &str| text.parse().ok().map(Effort::score);
        assert_eq!(["low", "High", "max", "1", "100"].map(score), [50, 75, 100, 1, 100].map(Some));
        assert_eq!(["0", "101", "-5", "7.5", "medium", ""].map(score), [None; 6]);
    }
}
