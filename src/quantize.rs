//! Quantised weights: made once for a checkpoint and a format, kept in the cache as a safetensors file, and mapped.
//!
//! A lock keeps several processes from doing the same work. The file is written under one fixed temporary name, so
//! what a killed process leaves is overwritten by the next.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{panic, thread};

use dsc_checkpoint::{Checkpoint, Listing};
use dsc_codegen::quantize::{NotFinite, quantize};
use dsc_ir::interp::Stored;
use dsc_ir::quantized::GROUP_ROWS;
use dsc_ir::{Format, Named, Program, Scaled};
use dsc_models::blocks::original_name;
use dsc_runtime::Weights;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{Definition, Error, Notice, Options, Result, cache};

/// Goes up whenever the same weights would be quantised to other bytes.
const VERSION: u32 = 1;

/// About this many numbers are quantised at a time, which bounds the memory that it takes.
const PIECE_NUMBERS: usize = 1 << 20;

const BAR: &str = "quantising {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left";

/// The quantised tensors that `definition` reads, if it reads any. They are made unless the cache has them.
pub(crate) fn get_or_make(
    checkpoint: &Checkpoint,
    definition: &Definition,
    options: &Options,
) -> Result<Option<Checkpoint>> {
    if definition.numerics().weights.is_none() {
        return Ok(None);
    }
    let (native, program) = (definition.native_program(), definition.whole_program());
    Weights::check(&dsc_codegen::weight_table(&native), checkpoint)?;
    let (listing, matrices) = lay_out(checkpoint, &native, &program);
    let path = entry_path(checkpoint, &listing)?;
    if let Ok(known) = Checkpoint::open_part(&path, 0) {
        return Ok(Some(known));
    }

    let dir = path.parent().expect("it lies in the cache");
    let failed = |cause| Error::CannotQuantize { dir: dir.to_owned(), cause };
    fs::create_dir_all(dir).map_err(failed)?;
    let lock = File::create(path.with_extension("lock")).map_err(failed)?;
    lock.lock().map_err(failed)?;
    match Checkpoint::open_part(&path, 0) {
        Ok(made_meanwhile) => return Ok(Some(made_meanwhile)),
        Err(problem) if path.exists() => options.notify.send(Notice::DamagedWeights(problem.to_string())),
        Err(_) => {}
    }
    check_kept(checkpoint, &program)?;
    let partial = Partial(path.with_extension("partial"));
    let file = File::create(&partial.0).map_err(failed)?;
    ensure_room(dir, listing.data_bytes())?;
    options.notify.send(Notice::Quantizing { bytes: listing.data_bytes(), path: path.clone() });
    write(&file, dir, &listing, &matrices, options)?;
    file.sync_data().and_then(|()| fs::rename(&partial.0, &path)).map_err(failed)?;
    Ok(Some(Checkpoint::open_part(&path, 0)?))
}

/// Names a number that is not finite among the plain weights that stay as they are.
fn check_kept(checkpoint: &Checkpoint, program: &Program) -> Result<()> {
    for (named, format, shape) in
        weights(program).filter(|(_, format, _)| matches!(format, Format::F32 | Format::F16 | Format::Bf16))
    {
        let (tensor, len) = (checkpoint.require(&named.name)?, shape.last().copied().unwrap_or(1));
        for (row, bytes) in tensor.data.chunks(len * format.bytes()).enumerate() {
            if let Some(column) = format.decode(bytes).iter().position(|number| !number.is_finite()) {
                let (file, name) = (tensor.file.to_owned(), named.name.clone());
                return Err(Error::WeightNotFinite { file, name, place: [row, column] });
            }
        }
    }
    Ok(())
}

/// Refuses to write `needed` bytes where they will not fit.
pub(crate) fn ensure_room(dir: &Path, needed: u64) -> Result<()> {
    match dsc_hub::free_bytes(dir) {
        Some(free) if free < needed => Err(Error::DiskFull { dir: dir.to_owned(), needed, free }),
        _ => Ok(()),
    }
}

/// A file that is removed unless it has been renamed.
struct Partial(PathBuf);

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// A matrix to quantise.
struct Matrix<'a> {
    original: Stored<'a>,
    name: &'a str,
    file: &'a Path,
    format: Scaled,
    shape: [usize; 2],
    /// Of its codes and of its scales, past the header.
    starts: [u64; 2],
}

fn lay_out<'a>(checkpoint: &'a Checkpoint, native: &'a Program, program: &Program) -> (Listing, Vec<Matrix<'a>>) {
    let originals: HashMap<&str, _> = weights(native).map(|weight| (&*weight.0.name, weight)).collect();
    let table = dsc_codegen::weight_table(program);
    let declarations: HashMap<&str, _> = table.iter().map(|weight| (&*weight.name, weight.declaration())).collect();
    let mut listing = Listing::default();
    let mut add = |name: &str| listing.add(name, &declarations[name].0, &declarations[name].1);

    let quantized = weights(program).filter_map(|(named, format, _)| match format {
        Format::Scaled(scaled) if scaled.is_quantized() => Some((named, scaled)),
        _ => None,
    });
    // All codes come first, so that each matrix of them starts on a cache line.
    let with_codes: Vec<_> = quantized.map(|(named, format)| (named, format, add(&named.name))).collect();
    let matrix = |(named, format, codes): (&Named, Scaled, u64)| {
        let (original, stored, shape) = originals[original_name(named)];
        let tensor = |name: &str| checkpoint.get(name).expect("the checkpoint was checked");
        let (numbers, scales) = (tensor(&original.name), original.scales.as_deref().map(tensor));
        Matrix {
            original: Stored::new(stored, shape, numbers.data, scales.map_or(&[], |scales| scales.data)),
            name: numbers.name,
            file: numbers.file,
            format,
            shape: [shape[0], shape[1]],
            starts: [codes, add(named.scales.as_deref().expect("codes have scales"))],
        }
    };
    let matrices = with_codes.into_iter().map(matrix).collect();
    (listing, matrices)
}

fn weights(program: &Program) -> impl Iterator<Item = (&Named, Format, &[usize])> {
    program.globals.iter().flat_map(|global| {
        let (all, shape) = global.weights();
        all.iter().map(move |named| (named, global.ty.format, shape))
    })
}

fn entry_path(checkpoint: &Checkpoint, listing: &Listing) -> Result<PathBuf> {
    let mut key = blake3::Hasher::new();
    key.update(&VERSION.to_le_bytes()).update(&listing.header());
    checkpoint.identify(&mut |bytes| _ = key.update(bytes));
    let root = cache::root()
        .map_err(|problem| Error::CannotQuantize { dir: "the cache".into(), cause: io::Error::other(problem) })?;
    Ok(root.join("weights").join(format!("{}.safetensors", &key.finalize().to_hex()[..32])))
}

fn write(file: &File, dir: &Path, listing: &Listing, matrices: &[Matrix], options: &Options) -> Result<()> {
    let (header, failed) = (listing.header(), |cause| Error::CannotQuantize { dir: dir.to_owned(), cause });
    file.write_all_at(&header, 0).map_err(failed)?;
    let bar = if options.show_progress { ProgressBar::new(listing.data_bytes()) } else { ProgressBar::hidden() };
    let bar =
        bar.with_style(ProgressStyle::with_template(BAR).expect("it is valid")).with_finish(ProgressFinish::AndClear);

    let write_piece = |matrix: &Matrix, rows: Range<usize>| {
        let &Matrix { format, shape: [_, len], starts, .. } = matrix;
        let piece = quantize(format, len, rows.clone().map(|row| matrix.original.row(row)));
        let piece = piece.map_err(|NotFinite { row, column }| Error::WeightNotFinite {
            file: matrix.file.to_owned(),
            name: matrix.name.to_owned(),
            place: [rows.start + row, column],
        })?;
        let row_bytes = [format.code_bytes(len), format.scale_bytes(1, len)];
        for ((bytes, start), row_bytes) in [piece.codes, piece.scales].iter().zip(starts).zip(row_bytes) {
            file.write_all_at(bytes, start + (header.len() + rows.start * row_bytes) as u64).map_err(failed)?;
            bar.inc(bytes.len() as u64);
        }
        Ok(())
    };
    let pieces = matrices.iter().flat_map(|matrix| {
        let [rows, len] = matrix.shape;
        let step = PIECE_NUMBERS.div_ceil(len).next_multiple_of(GROUP_ROWS);
        (0..rows).step_by(step).map(move |first| (matrix, first..rows.min(first + step)))
    });
    let queue = Mutex::new(Some(pieces));
    let queue = || queue.lock().expect("taking a piece does not panic");
    let work = || {
        let mut pieces = std::iter::from_fn(|| queue().as_mut()?.next());
        pieces.try_for_each(|(matrix, rows)| write_piece(matrix, rows)).inspect_err(|_| *queue() = None)
    };
    thread::scope(|scope| {
        // If a thread cannot start, the others take its pieces.
        let others = (1..options.thread_count()).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok());
        let others: Vec<_> = others.collect();
        let own = work();
        others
            .into_iter()
            .try_for_each(|other| other.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
            .and(own)
    })
}
