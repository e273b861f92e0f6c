//! The folder in which dsc keeps what it can make again: compiled code, quantised weights, digests, counts of the
//! experts' uses and tuning results.
//!
//! It is `DSC_CACHE_DIR`, or else `dsc` in the user's cache folder. This module finds the folder, lists its entries and
//! removes them. Each kind of entry is written by the module that uses it.

mod entries;

use std::env;
use std::path::PathBuf;

pub(crate) use self::entries::clear_leftovers;
pub use self::entries::{CacheError, Entry, Kind, entries, folder};

/// The subfolder of the cache that holds the counts of how often each expert was chosen.
pub(crate) const USAGE_FOLDER: &str = "usage";

/// The root folder of dsc's cache.
pub(crate) fn root() -> Result<PathBuf, String> {
    match env::var_os("DSC_CACHE_DIR").filter(|dir| !dir.is_empty()) {
        Some(dir) => Ok(PathBuf::from(dir)),
        None => Ok(dirs::cache_dir().ok_or("there is no home folder")?.join("dsc")),
    }
}
