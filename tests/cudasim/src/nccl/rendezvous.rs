//! The rendezvous through which the ranks of a communicator exchange data, be they threads or processes. It is a
//! temporary folder that the communicator's id names.
//!
//! | file | holds |
//! |---|---|
//! | `rank-R` | the count of ranks, and R's process and device. R locks it until it leaves or its process ends |
//! | `left-R` | how R left |
//! | `call-N-R-to-P` | R's Nth call on one line, then its data. P removes it |
//!
//! A file is written under another name and then linked, so it appears whole. The last rank to leave removes the
//! folder.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use super::{NcclStatus, POLL_INTERVAL, Result};

const PREFIX: &str = "dsc-cudasim-";

/// An `ncclUniqueId`: the name of the folder, padded with zeros.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

impl UniqueId {
    pub(crate) fn new() -> Self {
        let name =
            format!("{PREFIX}{}-{}", unique_name(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
        Self(std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0)))
    }

    /// The folder in which ranks meet, if `ncclGetUniqueId` made this.
    pub fn folder(&self) -> Option<PathBuf> {
        let name = str::from_utf8(&self.0).ok()?.trim_end_matches('\0');
        let is_ours = name.strip_prefix(PREFIX)?.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        is_ours.then(|| std::env::temp_dir().join(name))
    }
}

fn unique_name() -> String {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    format!("{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

#[derive(Clone, Copy)]
pub(crate) enum Departure {
    Destroyed,
    Aborted,
}

/// One rank's membership of a rendezvous.
pub(crate) struct Rendezvous {
    pub rank: usize,
    pub ranks: usize,
    folder: PathBuf,
    /// This rank's own file, locked.
    presence: File,
}

impl Rendezvous {
    /// Waits until all ranks have joined.
    pub(crate) fn join(id: &UniqueId, rank: usize, ranks: usize, device: i32) -> Result<Self> {
        let unknown = || NcclStatus::InvalidArgument.because("the id is not from ncclGetUniqueId");
        let folder = id.folder().ok_or_else(unknown)?;
        fs::create_dir_all(&folder)?;
        let draft = folder.join(unique_name());
        let mut presence = File::create(&draft)?;
        presence.lock()?;
        write!(presence, "{ranks} ranks\ndevice {device} of process {}", std::process::id())?;
        fs::hard_link(&draft, folder.join(format!("rank-{rank}"))).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => NcclStatus::InvalidUsage.because(format!("rank {rank} has already joined")),
            _ => error.into(),
        })?;
        let rendezvous = Self { rank, ranks, folder, presence };
        match rendezvous.wait_for_peers() {
            Ok(()) => Ok(rendezvous),
            Err(error) => {
                rendezvous.leave(Departure::Aborted);
                Err(error)
            }
        }
    }

    /// Waits for the file of every rank, and checks that they agree on the count and have different devices.
    fn wait_for_peers(&self) -> Result<()> {
        let Self { rank, ranks, .. } = *self;
        let mut places = Vec::new();
        while places.len() < ranks {
            let peer = places.len();
            let Some(card) = self.read(&format!("rank-{peer}"))? else {
                std::thread::sleep(POLL_INTERVAL);
                continue;
            };
            let (count, place) = first_line(card);
            if count != format!("{ranks} ranks") {
                let cause = format!("rank {rank} joins {ranks} ranks and rank {peer} joins {count}");
                return Err(NcclStatus::InvalidUsage.because(cause));
            }
            places.push(String::from_utf8_lossy(&place).into_owned());
        }
        for (second, place) in places.iter().enumerate() {
            if let Some(first) = places[..second].iter().position(|other| other == place) {
                return Err(NcclStatus::InvalidUsage.because(format!("ranks {first} and {second} are both on {place}")));
            }
        }
        Ok(())
    }

    /// Sends this rank's call, and its data, to every peer.
    pub(super) fn post(&self, number: u64, call: &str, data: &[u8]) -> io::Result<()> {
        let draft = self.folder.join(unique_name());
        fs::write(&draft, [call.as_bytes(), b"\n", data].concat())?;
        for peer in (0..self.ranks).filter(|&peer| peer != self.rank) {
            fs::hard_link(&draft, self.folder.join(message_name(number, self.rank, peer)))?;
        }
        fs::remove_file(draft)
    }

    /// The data of a peer's call, which must be the same as this rank's, or `None` if it is yet to come.
    pub(super) fn receive(&self, number: u64, call: &str, peer: usize) -> Result<Option<Vec<u8>>> {
        let name = message_name(number, peer, self.rank);
        let ours = format!("collective {number} does not match: rank {} called {call}", self.rank);
        // This is asked before the file is read, because a peer may make the call and then leave between the two.
        let is_gone = self.is_gone(peer);
        let Some(contents) = self.read(&name)? else {
            if !is_gone {
                return Ok(None);
            }
            let how = fs::read_to_string(self.folder.join(format!("left-{peer}")));
            let how = how.as_deref().unwrap_or("ended its process");
            return Err(
                NcclStatus::RemoteError.because(format!("{ours}, and rank {peer} {how} without making the call"))
            );
        };
        fs::remove_file(self.folder.join(name))?;
        match first_line(contents) {
            (theirs, data) if theirs == call => Ok(Some(data)),
            (theirs, _) => Err(NcclStatus::InvalidUsage.because(format!("{ours}, and rank {peer} called {theirs}"))),
        }
    }

    /// Leaves the rendezvous. Errors are ignored, since peers see the lock released whatever happens, and two ranks may
    /// both remove the folder.
    pub(super) fn leave(self, how: Departure) {
        let how = match how {
            Departure::Destroyed => "called ncclCommDestroy",
            Departure::Aborted => "called ncclCommAbort",
        };
        let _ = fs::write(self.folder.join(format!("left-{}", self.rank)), how);
        let _ = self.presence.unlock();
        if (0..self.ranks).all(|rank| self.is_gone(rank)) {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }

    fn is_gone(&self, rank: usize) -> bool {
        File::open(self.folder.join(format!("rank-{rank}"))).is_ok_and(|file| file.try_lock_shared().is_ok())
    }

    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        match fs::read(self.folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }
}

fn message_name(number: u64, from: usize, to: usize) -> String {
    format!("call-{number}-{from}-to-{to}")
}

/// Splits a file into its first line and the rest.
fn first_line(mut contents: Vec<u8>) -> (String, Vec<u8>) {
    let rest = contents.split_off(contents.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
    (String::from_utf8_lossy(&contents).trim_end().into(), rest)
}
