//! Hashes of tensors, which tell checkpoints apart and find damage in the files that dsc writes.
//!
//! Hashing reads every byte. So the result is kept under `digests/` in the cache, named by the state of the files that
//! it came from, and is used until one of them may have changed. A cache that cannot be written costs only time.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use blake3::{Hash, Hasher};
use dsc_abi::Packings;
use dsc_abi::executable::{Role, Weight};
use dsc_checkpoint::{Checkpoint, Dtype, Listing, Tensor};
use dsc_runtime::Weights;

use crate::{Notice, Notify, Result, cache};

/// The size from which hashing takes long enough to be announced.
const ANNOUNCED_BYTES: u64 = 1 << 30;

/// The size from which the result of a comparison is kept. Smaller tensors are compared within a few milliseconds.
const REMEMBERED_BYTES: usize = 8 << 20;

/// How long to wait for a file that was just written to count as settled. It is a little more than the tick of most
/// file systems' clocks.
const SETTLING: Duration = Duration::from_millis(25);

/// The subject of a [`Record`] that holds the digest of a whole file.
const ALL_TENSORS: &[u8] = b"all";

/// A hash of the names, types, shapes and contents of some tensors, in whichever order they are added.
#[derive(Default)]
pub(crate) struct Digest(BTreeMap<String, Hash>);

impl Digest {
    pub(crate) fn add(&mut self, name: &str, dtype: &Dtype, shape: &[usize], data: &[u8]) {
        let sizes: Vec<String> = shape.iter().map(usize::to_string).collect();
        let heading = format!("{name}\0{dtype}\0{}\0", sizes.join(","));
        self.0.insert(name.to_owned(), Hasher::new().update(heading.as_bytes()).update(data).finalize());
    }

    pub(crate) fn finish(self) -> Hash {
        let mut all = Hasher::new();
        self.0.values().for_each(|hash| _ = all.update(hash.as_bytes()));
        all.finalize()
    }
}

/// The safetensors header of a file with this `checksum`. Its length does not depend on the checksum, so a writer can
/// fill that in last.
pub(crate) fn header(listing: &Listing, checksum: Option<Hash>) -> Vec<u8> {
    listing.header_with_checksum(&checksum.unwrap_or(Hash::from_bytes([0; blake3::OUT_LEN])).to_hex())
}

/// The checksum that the header of `file` states.
pub(crate) fn stated(file: &Checkpoint) -> Option<Hash> {
    Hash::from_hex(file.checksum()?).ok()
}

/// Hashes `tensors`, which are some of those in `checkpoint`, by reading all their bytes.
pub(crate) fn compute<'a>(checkpoint: &Checkpoint, tensors: impl Iterator<Item = Tensor<'a>>, notify: &Notify) -> Hash {
    let mut tensors: Vec<_> = tensors.collect();
    // A disk is fastest if each file is read from its start to its end.
    tensors.sort_by_key(|tensor| tensor.data.as_ptr());
    announce(checkpoint, tensors.iter().copied(), notify);
    let mut digest = Digest::default();
    tensors.iter().for_each(|tensor| digest.add(tensor.name, tensor.dtype, tensor.shape, tensor.data));
    digest.finish()
}

fn announce<'a>(checkpoint: &Checkpoint, tensors: impl Iterator<Item = Tensor<'a>>, notify: &Notify) {
    let bytes = tensors.map(|tensor| tensor.data.len() as u64).sum();
    if bytes >= ANNOUNCED_BYTES {
        notify.send(Notice::Hashing { bytes, path: checkpoint.dir().to_owned() });
    }
}

/// The digest of the tensors of `checkpoint` that have these `names`. A copy of the checkpoint has the same digest.
pub(crate) fn identity(checkpoint: &Checkpoint, names: &[&str], notify: &Notify) -> Hash {
    let record = Record::of(checkpoint, names.join("\0").as_bytes());
    record.read().unwrap_or_else(|| {
        record.renew(checkpoint, || compute(checkpoint, names.iter().filter_map(|name| checkpoint.get(name)), notify))
    })
}

/// The digest of every tensor of `checkpoint`.
pub(crate) fn of_all(checkpoint: &Checkpoint, notify: &Notify) -> Hash {
    let record = Record::of(checkpoint, ALL_TENSORS);
    record.read().unwrap_or_else(|| record.renew(checkpoint, || compute(checkpoint, checkpoint.tensors(), notify)))
}

/// Makes weights of `checkpoint` with `map`, and adds a digest of the tensors that `table` reads. The digest is the
/// same for a checkpoint and for its bundle, in any packing.
pub(crate) fn identified(
    checkpoint: Checkpoint,
    table: &[Weight],
    notify: &Notify,
    map: impl FnOnce(Checkpoint) -> Result<Weights>,
) -> Result<Weights> {
    // Many weights may be slices of one tensor, which is read once.
    let read = table.iter().enumerate().filter(|(_, weight)| weight.role != Role::Supplied);
    let tensors: BTreeMap<&str, usize> = read.map(|(index, weight)| (weight.name.as_str(), index)).collect();
    let record = Record::of(&checkpoint, format!("unpacked\0{:?}", tensors.keys()).as_bytes());
    if let Some(known) = record.read() {
        return Ok(map(checkpoint)?.with_digest(known.into()));
    }
    announce(&checkpoint, tensors.keys().filter_map(|name| checkpoint.get(name)), notify);
    let (is_settled, weights) = (checkpoint.is_settled(), map(checkpoint)?);
    let (packings, unpacked) = (weights.packings().clone(), weights.repacked(Packings::default()));
    let mut digest = Digest::default();
    tensors.iter().for_each(|(name, &index)| digest.add(name, &Dtype::U8, &[], &unpacked.tensor(index)));
    let digest = digest.finish();
    if is_settled {
        record.write(digest);
    }
    Ok(unpacked.repacked(packings).with_digest(digest.into()))
}

/// Whether two tensors of `checkpoint` have the same contents, as a tied head that is stored twice should.
pub(crate) fn are_equal(checkpoint: &Checkpoint, names: [&str; 2]) -> bool {
    let [Some(one), Some(other)] = names.map(|name| checkpoint.get(name)) else { return false };
    let compare = || (one.dtype, one.shape, one.data) == (other.dtype, other.shape, other.data);
    if one.data.len() < REMEMBERED_BYTES {
        return compare();
    }
    let record = Record::of(checkpoint, format!("equal\0{names:?}").as_bytes());
    let verdict = |are_equal: bool| blake3::hash(&[are_equal.into()]);
    record.read().unwrap_or_else(|| record.renew(checkpoint, || verdict(compare()))) == verdict(true)
}

/// Whether the tensors of `file` match the checksum in its header.
pub(crate) fn is_intact(file: &Checkpoint, notify: &Notify) -> bool {
    let (Some(stated), record) = (stated(file), Record::of(file, ALL_TENSORS)) else { return false };
    record.read() == Some(stated) || record.renew(file, || compute(file, file.tensors(), notify)) == stated
}

/// Records the `checksum` of a `file` that this process has just written, so that the next start need not read it all.
pub(crate) fn remember_written(file: &Checkpoint, checksum: Hash) {
    if !file.is_settled() {
        thread::sleep(SETTLING);
    }
    Record::of(file, ALL_TENSORS).renew(file, || checksum);
}

/// The path of the file that caches one digest, or `None` if there is no cache.
struct Record(Option<PathBuf>);

impl Record {
    fn of(checkpoint: &Checkpoint, subject: &[u8]) -> Self {
        let mut key = Hasher::new();
        key.update(blake3::hash(subject).as_bytes());
        checkpoint.describe_state(&mut |bytes| _ = key.update(bytes));
        Self(cache::root().ok().map(|root| root.join("digests").join(&key.finalize().to_hex()[..32])))
    }

    /// Reads the cached digest. It is stored as text, so that a record that a crash has cut short or zeroed does not
    /// parse.
    fn read(&self) -> Option<Hash> {
        Hash::from_hex(fs::read(self.0.as_ref()?).ok()?).ok()
    }

    fn renew(&self, checkpoint: &Checkpoint, compute: impl FnOnce() -> Hash) -> Hash {
        let (is_settled, digest) = (checkpoint.is_settled(), compute());
        if is_settled {
            self.write(digest);
        }
        digest
    }

    fn write(&self, digest: Hash) {
        if let Some(path) = &self.0 {
            let _ = path.parent().map(fs::create_dir_all);
            let _ = fs::write(path, digest.to_hex().as_bytes());
        }
    }
}
