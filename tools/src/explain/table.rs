//! Interns the items of a report. Plans and layers have most things in common, so the report holds each item once and
//! refers to it by number.

use std::collections::BTreeMap;

/// Distinct items, numbered in order of first use.
pub(super) struct Table<T>(BTreeMap<T, usize>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord> Table<T> {
    pub(super) fn number(&mut self, item: impl Into<T>) -> usize {
        let next = self.0.len();
        *self.0.entry(item.into()).or_insert(next)
    }

    pub(super) fn into_items(self) -> Vec<T> {
        let mut items: Vec<(T, usize)> = self.0.into_iter().collect();
        items.sort_by_key(|&(_, number)| number);
        items.into_iter().map(|(item, _)| item).collect()
    }
}
