//! Keeps small tables on the device up to date by sending only what has changed.

use std::ops::Range;
use std::sync::Arc;

use super::context::{Context, DeviceRange, Stream};
use super::memory::Pinned;
use crate::error::Result;

/// The longest gap between changed entries that one copy covers. Sending this many unchanged entries costs less than
/// another call to the driver.
const BRIDGED_ENTRIES: usize = 1024;

/// The host's copy of tables that lie on the device.
pub(super) struct Mirror {
    /// The tables' entries. Code that has a kernel change the device's tables must make the same change here.
    pub(super) entries: Pinned<i32>,
    /// Whether the device is known to hold the same entries.
    pub(super) is_in_sync: bool,
    device: DeviceRange,
}

impl Mirror {
    pub(super) fn new(context: &Arc<Context>, device: DeviceRange) -> Result<Self> {
        let entries = Pinned::new(context, device.bytes as usize / size_of::<i32>())?;
        Ok(Self { entries, is_in_sync: false, device })
    }

    /// Makes the device's entries equal to `wanted` in the ranges that are `in_use`, which come in order.
    ///
    /// # Safety
    /// The device's tables must be alive, and the mirror left alone, until the stream has been waited for.
    pub(super) unsafe fn update(
        &mut self,
        stream: &Stream,
        wanted: &[i32],
        in_use: impl Iterator<Item = Range<usize>>,
    ) -> Result<()> {
        let was_in_sync = std::mem::replace(&mut self.is_in_sync, false);
        let mut unsent = (!was_in_sync).then_some(0..self.entries.len());
        for entry in in_use.flatten() {
            if self.entries[entry] == wanted[entry] {
                continue;
            }
            self.entries[entry] = wanted[entry];
            if let Some(near) = unsent.as_mut().filter(|unsent| entry <= unsent.end + BRIDGED_ENTRIES) {
                near.end = near.end.max(entry + 1);
            } else if let Some(far) = unsent.replace(entry..entry + 1) {
                // SAFETY: the caller meets this function's conditions, and only later entries are still to change.
                unsafe { self.send(stream, far)? };
            }
        }
        if let Some(last) = unsent {
            // SAFETY: the caller meets this function's conditions, which cover those of the calls.
            unsafe { self.send(stream, last)? };
        }
        self.is_in_sync = true;
        Ok(())
    }

    /// Enqueues a copy of some `entries` to the device.
    ///
    /// # Safety
    /// The device's tables must be alive, and these entries left alone, until the stream has been waited for.
    unsafe fn send(&self, stream: &Stream, entries: Range<usize>) -> Result<()> {
        let (offset, source) = (entries.start * size_of::<i32>(), &self.entries[entries]);
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        unsafe { stream.upload(source, self.device.part(offset, size_of_val(source))) }
    }
}
