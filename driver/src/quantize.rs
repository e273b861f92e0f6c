//! Quantises a checkpoint's weights. That is done once for each encoding and packing, and the result is kept in the
//! cache as a safetensors file, which runs map.
//!
//! A file is named by a hash of the tensors that it was made from, and has a checksum of its own. A lock keeps several
//! processes from doing the same work, and shows whether a partial file is still being written.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use dsc_abi::executable::{Role, Weight};
use dsc_abi::{Encoding, Packing, Packings, TensorView, WeightRef};
use dsc_checkpoint::{Checkpoint, Listing};
use dsc_codegen::weight_table;
use dsc_runtime::{Weights, with_thread_pool};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::iter::{ParallelBridge, ParallelIterator};

use crate::{Definition, Error, Notice, Options, Result, cache, digest};

/// The quantisers' version, which goes up whenever the same weights would be quantised to other bytes.
const VERSION: u32 = 1;

/// Roughly how many numbers a thread quantises at a time, which bounds the memory that it takes.
const PIECE_NUMBERS: usize = 1 << 20;

const BAR: &str = "quantising {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left";

/// The files of the quantised tensors that `definition` reads. They are made unless the cache has them.
///
/// A drafter has a file of its own, so that the model's serves both with and without it.
pub(crate) fn get_or_make(
    checkpoint: &Checkpoint,
    definition: &Definition,
    options: &Options,
) -> Result<Vec<Checkpoint>> {
    if definition.numerics().weights.is_none() {
        return Ok(Vec::new());
    }
    let [native, mut table] = [definition.native_program(), definition.whole_program()].map(|it| weight_table(&it));
    Weights::check(&native, checkpoint)?;
    let packings = options.packings(definition.target(), &table);
    let file_of = |table: &[Weight]| get_or_make_file(checkpoint, &native, table, &packings, options);
    if definition.drafter().is_none() {
        return Ok(vec![file_of(&table)?]);
    }
    let main = weight_table(&definition.without_drafter().whole_program());
    let labels: BTreeSet<String> = main.iter().map(Weight::label).collect();
    table.retain(|weight| !labels.contains(&weight.label()));
    Ok(vec![file_of(&main)?, file_of(&table)?])
}

/// The file for the quantised weights of `table`. `native` lists the weights as the checkpoint has them.
fn get_or_make_file(
    checkpoint: &Checkpoint,
    native: &[Weight],
    table: &[Weight],
    packings: &Packings,
    options: &Options,
) -> Result<Checkpoint> {
    let (listing, matrices) = lay_out(checkpoint, native, table, packings);
    let path = entry_path(checkpoint, &listing, &matrices, options)?;
    cache::clear_leftovers();
    if let Ok(known) = open_verified(&path, options) {
        return Ok(known);
    }

    let dir = path.parent().expect("it lies in the cache");
    let failed = |cause| Error::CannotQuantize { dir: dir.to_owned(), cause };
    fs::create_dir_all(dir).map_err(failed)?;
    let lock = File::create(path.with_extension("lock")).map_err(failed)?;
    lock.lock().map_err(failed)?;
    match open_verified(&path, options) {
        Ok(made_meanwhile) => return Ok(made_meanwhile),
        Err(problem) if path.exists() => options.notify.send(Notice::DamagedWeights(problem)),
        Err(_) => {}
    }
    check_kept(checkpoint, table)?;
    // The temporary file is named like its lock, by which other processes tell whether its writer is alive.
    let key = path.file_stem().expect("it is named by its hash");
    let partial = tempfile::Builder::new()
        .prefix(key)
        .rand_bytes(0)
        .suffix(".partial")
        .make_in(dir, |it| File::create(it))
        .map_err(failed)?;
    let file = partial.as_file();
    ensure_room(dir, listing.data_bytes())?;
    options.notify.send(Notice::Quantizing { bytes: listing.data_bytes(), path: path.clone() });
    write(file, dir, &listing, &matrices, options)?;
    // Weights from a checkpoint that has changed meanwhile would be kept under the name of the old one.
    checkpoint.ensure_unchanged()?;
    let written = Checkpoint::open_part(partial.path(), 0)?;
    let checksum = digest::compute(&written, written.tensors(), &options.notify);
    drop(written);
    file.write_all_at(&digest::header(&listing, Some(checksum)), 0).map_err(failed)?;
    file.sync_data().map_err(failed)?;
    partial.persist(&path).map_err(|refusal| failed(refusal.error))?;
    let made = Checkpoint::open_part(&path, 0)?;
    digest::remember_written(&made, checksum);
    Ok(made)
}

fn open_verified(path: &Path, options: &Options) -> Result<Checkpoint, String> {
    let file = Checkpoint::open_part(path, 0).map_err(|problem| problem.to_string())?;
    match digest::is_intact(&file, &options.notify) {
        true => Ok(file),
        false => Err(format!("{} does not match its checksum", path.display())),
    }
}

/// Refuses a checkpoint that has an infinity or a NaN in one of the weights that are not quantised.
fn check_kept(checkpoint: &Checkpoint, table: &[Weight]) -> Result<()> {
    for weight in table.iter().filter(|weight| weight.format.is_real() && weight.role != Role::Supplied) {
        let original = Original::of(checkpoint, weight, None);
        (0..weight.plane_shape().rows).try_for_each(|row| original.finite_row(row).map(drop))?;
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

/// A weight as the checkpoint has it.
struct Original<'a> {
    weight: &'a Weight,
    scales: Option<&'a Weight>,
    file: &'a Path,
    numbers: TensorView<'a>,
}

impl<'a> Original<'a> {
    /// Finds a weight and its `scales` in `checkpoint`, which must have been checked against both.
    fn of(checkpoint: &'a Checkpoint, weight: &'a Weight, scales: Option<&'a Weight>) -> Self {
        let tensor = |weight: &Weight| checkpoint.get(&weight.name).expect("the checkpoint was checked");
        let plane =
            |weight: &Weight| weight.span().map_or(tensor(weight).data, |span| &tensor(weight).data[span]).into();
        let numbers =
            TensorView::new(weight.format, &weight.shape, plane(weight), scales.map(plane).unwrap_or_default());
        Self { weight, scales, file: tensor(weight).file, numbers }
    }

    fn finite_row(&self, row: usize) -> Result<Vec<f64>> {
        let numbers = self.numbers.row(row);
        let Some(column) = numbers.iter().position(|number| !number.is_finite()) else { return Ok(numbers) };
        let place = [self.weight.slice.as_ref().map_or(0, |slice| slice.first_row) + row, column];
        Err(Error::WeightNotFinite { file: self.file.to_owned(), name: self.weight.name.clone(), place })
    }
}

/// A matrix to quantise.
struct Matrix<'a> {
    original: Original<'a>,
    encoding: Encoding,
    packing: Packing,
    /// The matrix's codes and then any scales, each with its offset past the file's header.
    planes: Vec<(&'a Weight, u64)>,
}

impl Matrix<'_> {
    /// Quantises `rows`, which must start one of the packing's groups of rows, and returns their codes and scales.
    fn quantize(&self, rows: Range<usize>) -> Result<[Vec<u8>; 2]> {
        let quantize = self.encoding.declaration().quantizer().expect("only such encodings are made");
        let (geometry, len) = (self.encoding.geometry(), self.original.weight.shape[1]);
        let shapes = [Some(geometry.code_plane(rows.len(), len)), geometry.scale_plane(rows.len(), len)];
        let mut planes = shapes.map(|shape| vec![0; shape.map_or(0, |shape| self.packing.bytes(shape))]);
        let [mut codes, mut scales] = planes.each_mut().map(Vec::as_mut_slice);
        let (mut numbers, block_bytes) =
            (vec![0.0; geometry.padded_len(len)], [geometry.code_bytes(1), geometry.scale_bytes(1)]);
        for row in rows {
            numbers.iter_mut().zip(self.original.finite_row(row)?).for_each(|(to, from)| *to = from as f32);
            for block in numbers.chunks(geometry.block_columns) {
                let next = codes.split_off_mut(..block_bytes[0]).zip(scales.split_off_mut(..block_bytes[1]));
                let (codes, scales) = next.expect("the planes have room for every block");
                quantize(block, codes, scales);
            }
        }
        planes.iter_mut().zip(shapes.into_iter().flatten()).for_each(|(plane, shape)| self.packing.pack(plane, shape));
        Ok(planes)
    }
}

/// Lists the tensors of the quantised file, and the matrices that fill it. The header names the packings too, so each
/// packing has a file of its own in the cache.
fn lay_out<'a>(
    checkpoint: &'a Checkpoint,
    native: &'a [Weight],
    table: &'a [Weight],
    packings: &Packings,
) -> (Listing, Vec<Matrix<'a>>) {
    let originals: HashMap<String, _> = with_scales(native).map(|planes| (planes.0.label(), planes)).collect();
    let mut listing = Listing::default();
    let mut add = |plane: &'a Weight| {
        (plane, listing.add(&plane.name, &plane.dtypes()[0], &plane.tensor_shape(packings.of(plane.format))))
    };
    // All codes come first, so that each matrix of them starts on a cache line.
    let mut quantized = Vec::new();
    for (codes, scales) in with_scales(table) {
        let encoding = codes.format.encoding().filter(|encoding| encoding.has_quantizer());
        quantized.extend(encoding.map(|encoding| (encoding, add(codes), scales)));
    }
    let matrices = quantized.into_iter().map(|(encoding, codes, scales)| {
        let (weight, original_scales) = originals[WeightRef::original_label(&codes.0.name)];
        let planes = std::iter::once(codes).chain(scales.map(&mut add)).collect();
        let original = Original::of(checkpoint, weight, original_scales);
        Matrix { original, encoding, packing: packings.of(codes.0.format), planes }
    });
    let matrices = matrices.collect();
    (listing, matrices)
}

/// Pairs each weight of a table with the entry of its scales, which follows it if there is one.
fn with_scales(table: &[Weight]) -> impl Iterator<Item = (&Weight, Option<&Weight>)> {
    table.chunk_by(|_, next| matches!(next.role, Role::Scales(_))).map(|planes| (&planes[0], planes.get(1)))
}

fn entry_path(checkpoint: &Checkpoint, listing: &Listing, matrices: &[Matrix], options: &Options) -> Result<PathBuf> {
    let sources = || matrices.iter().flat_map(|it| std::iter::once(it.original.weight).chain(it.original.scales));
    let names = Vec::from_iter(sources().map(|weight| weight.name.as_str()).collect::<BTreeSet<_>>());
    let mut key = blake3::Hasher::new();
    key.update(&VERSION.to_le_bytes()).update(&listing.header());
    key.update(digest::identity(checkpoint, &names, &options.notify).as_bytes());
    // The configuration says how the same bytes are to be read, as with the size of a block of scales.
    sources().for_each(|weight| _ = key.update(format!("{} {}\n", weight.label(), weight.format).as_bytes()));
    let root = cache::root()
        .map_err(|problem| Error::CannotQuantize { dir: "the cache".into(), cause: io::Error::other(problem) })?;
    Ok(root.join("weights").join(format!("{}.safetensors", &key.finalize().to_hex()[..32])))
}

/// Quantises `matrices` into `file`, on as many threads as `options` allow.
fn write(file: &File, dir: &Path, listing: &Listing, matrices: &[Matrix], options: &Options) -> Result<()> {
    let (header, failed) =
        (digest::header(listing, None), |cause| Error::CannotQuantize { dir: dir.to_owned(), cause });
    file.write_all_at(&header, 0).map_err(failed)?;
    let bar = if options.show_progress { ProgressBar::new(listing.data_bytes()) } else { ProgressBar::hidden() };
    let bar =
        bar.with_style(ProgressStyle::with_template(BAR).expect("it is valid")).with_finish(ProgressFinish::AndClear);

    let write_piece = |matrix: &Matrix, rows: Range<usize>| {
        for (bytes, (plane, start)) in matrix.quantize(rows.clone())?.iter().zip(&matrix.planes) {
            let before = header.len() + rows.start * plane.plane_shape().row_bytes;
            file.write_all_at(bytes, start + before as u64).map_err(failed)?;
            bar.inc(bytes.len() as u64);
        }
        Ok(())
    };
    let pieces = matrices.iter().flat_map(|matrix| {
        let [rows, len] = [0, 1].map(|axis| matrix.original.weight.shape[axis]);
        let step = PIECE_NUMBERS.div_ceil(len).next_multiple_of(matrix.packing.group_rows());
        (0..rows).step_by(step).map(move |first| (matrix, first..rows.min(first + step)))
    });
    // Pieces are handed out in order, so that the checkpoint is read from its start to its end.
    with_thread_pool(options.thread_count(), || {
        pieces.par_bridge().try_for_each(|(matrix, rows)| write_piece(matrix, rows))
    })?
}
