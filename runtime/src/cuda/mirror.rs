//! Keeps small tables on the device up to date by sending only what has changed.

use std::sync::Arc;

use super::context::{Context, Span, Stream};
use super::memory::Pinned;
use crate::error::Result;

/// The host's copy of tables that lie on the device.
pub(super) struct Mirror {
    /// Whoever has a kernel change the tables must make the same change here.
    pub(super) entries: Pinned<i32>,
    /// Whether the device is known to hold the same.
    pub(super) is_faithful: bool,
    device: Span,
    table_len: usize,
}

impl Mirror {
    pub(super) fn new(context: &Arc<Context>, device: Span, table_len: usize) -> Result<Self> {
        let entries = Pinned::new(context, device.bytes as usize / size_of::<i32>())?;
        Ok(Self { entries, is_faithful: false, device, table_len })
    }

    /// Sends each table's entries from the first that differs to the last.
    ///
    /// # Safety
    /// The device's tables must be alive, and the mirror left alone, until the stream has been waited for.
    pub(super) unsafe fn update(&mut self, stream: &Stream, wanted: &[i32]) -> Result<()> {
        let was_faithful = std::mem::replace(&mut self.is_faithful, false);
        let tables = self.entries.chunks_mut(self.table_len).zip(wanted.chunks(self.table_len));
        for (number, (held, wanted)) in tables.enumerate() {
            if was_faithful && held == wanted {
                continue;
            }
            let mut stale = (0..held.len()).filter(|&entry| !was_faithful || held[entry] != wanted[entry]);
            let first = stale.next().expect("the tables differ");
            let changed = first..=stale.next_back().unwrap_or(first);
            held.copy_from_slice(wanted);
            let offset = (number * self.table_len + first) * size_of::<i32>();
            let source = &held[changed];
            // SAFETY: the caller's promise.
            unsafe { stream.upload(source, self.device.part(offset, size_of_val(source)))? };
        }
        self.is_faithful = true;
        Ok(())
    }
}
