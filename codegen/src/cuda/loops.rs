//! Emits the loops in which a team's threads share out the elements of windows.
//!
//! A thread takes a vector of adjacent elements where the windows allow, and loads several before it stores any. The
//! compiler would do neither by itself, as it knows neither how memory is aligned nor that stores and loads do not
//! alias.

use std::iter::zip;

use dsc_passes::Switch;

use super::numbers::number_type;
use super::translate::{Team, Translator};
use super::{THREADS, WARP, WARPS};
use crate::kernel::{Address, Axis, Index, Memory, Statement, Tile, Var, Window, merged_axes};

/// The elements of the prelude's `Vector`. Generated code counts through them with `v`.
pub(super) const VECTOR: usize = 4;
/// The number of elements that a thread loads before it stores any, so that their latencies overlap.
pub(super) const AT_ONCE: usize = 4;
/// The fewest iterations of a thread's loop, in one work item, that are worth the longer code that loads [`AT_ONCE`]
/// elements together.
const LEAST_ITERATIONS_AT_ONCE: usize = 16;
/// The most elements, and the most vectors, that a thread loads together where a whole block shares a loop. Such a
/// block has few others beside it to hide its waits.
const MOST_AT_ONCE: usize = 10;
const MOST_VECTORS_AT_ONCE: usize = 6;
/// The most operands whose vectors a thread has the registers to load before it computes with any.
const MOST_EARLY_OPERANDS: usize = 3;

/// Where a thread's current element lies in a window.
#[derive(Clone)]
pub(super) struct Offset {
    /// The offset as a sum in C++, which is empty for zero.
    sum: String,
    /// Whether `sum` is the offset of an aligned vector, in which the element has the index `v`.
    is_vector: bool,
    /// The number of the array `loaded` that has the vector at the index `u`, if it has been loaded already.
    loaded: Option<usize>,
}

/// The variable in which a thread keeps what it computes for its current element.
#[derive(Clone, Copy)]
pub(super) struct ResultVar<'n> {
    pub(super) name: &'n str,
    /// How many elements `v` the thread computes together.
    pub(super) width: usize,
}

/// The rows that a flattened loop goes through, together with the elements of each.
pub(super) struct EachRow<'s> {
    pub(super) var: Var,
    pub(super) count: &'s Index,
    /// The statements that work out a row's addresses.
    pub(super) lets: &'s [Statement],
}

impl Offset {
    /// The offset that lies `counter` times `stride` further on.
    pub(super) fn moved(&self, counter: &str, stride: usize) -> Self {
        let is_vector = self.is_vector && stride.is_multiple_of(VECTOR);
        let within = term("v", usize::from(self.is_vector && !is_vector));
        Self { sum: sum([self.sum.clone(), term(counter, stride), within]), is_vector, loaded: None }
    }

    /// The offset of the element `v` in a run that starts at this offset and has this `stride`. If the run `is_vector`,
    /// one load fetches all of it.
    pub(super) fn spread(&self, stride: usize, is_vector: bool) -> Self {
        if is_vector { Self { is_vector, ..self.clone() } } else { self.moved("v", stride) }
    }
}

/// Whether the numbers from `address` on, at this `stride`, form aligned vectors, and stay aligned when moved by any of
/// `other_strides`.
pub(super) fn has_vectors(address: &Address, stride: usize, mut other_strides: impl Iterator<Item = usize>) -> bool {
    let is_aligned = address.offset.is_multiple_of(VECTOR) && other_strides.all(|it| it.is_multiple_of(VECTOR));
    address.format.is_real() && stride == 1 && is_aligned
}

/// How many of a thread's `iterations`, of `width` elements each, to batch together, so that there are few batches and
/// all have about the same size.
pub(super) fn at_once(iterations: usize, width: usize) -> usize {
    iterations.div_ceil(iterations.div_ceil(if width == 1 { MOST_AT_ONCE } else { MOST_VECTORS_AT_ONCE }))
}

impl Translator<'_> {
    /// The C++ expression for the number at `offset` from `address`, or for the first of a vector there.
    pub(super) fn element_at(&mut self, address: &Address, offset: &Offset) -> String {
        self.element(address, &offset.sum)
    }

    /// The C++ expression for the number that `tile` loads at `offset` from `address`. If that is one of a vector, this
    /// emits the load of the vector.
    pub(super) fn load(&mut self, tile: Tile, address: &Address, offset: &Offset) -> String {
        if self.sums.as_ref() == Some(&address.memory) {
            return "sum".to_owned();
        }
        if let Some(array) = offset.loaded {
            return format!("loaded{array}[u][v]");
        }
        if !offset.is_vector {
            return self.element_at(address, offset);
        }
        let vector = self.vector_at(address, offset);
        self.line(format!("auto {tile}_vector = {vector};"));
        format!("{tile}_vector[v]")
    }

    fn vector_at(&mut self, address: &Address, offset: &Offset) -> String {
        let reader = if let Memory::Stage(_) = address.memory { "vector_at" } else { "load_global" };
        format!("{reader}({})", self.element_at(address, offset))
    }

    /// Emits a loop in which the team stores, in the first of `windows`, what `compute` gives for each element. With
    /// `rows`, the one loop covers all of them. `compute` reads the other windows at the same element if the loop
    /// `is_elementwise`, and otherwise at further offsets too.
    pub(super) fn fill(
        &mut self,
        windows: &[Window],
        is_elementwise: bool,
        rows: Option<&EachRow>,
        compute: impl FnOnce(&mut Self, &[Offset], ResultVar),
    ) {
        let (to, axes) = (&windows[0].address, merged_axes(&windows.iter().collect::<Vec<_>>()));
        let (count, (member, members)) = (axes.iter().map(|axis| axis.len).product::<usize>(), self.team.names());
        let vectors: Vec<bool> = (0..windows.len()).map(|nth| is_in_vectors(windows, &axes, nth)).collect();
        let (width, batch) = self.batches(count * rows.map_or(1, |rows| self.most_rows(rows.count)), vectors[0]);
        let ty = number_type(to.format);
        if width * batch == 1 && rows.is_none() {
            return self.each_element(&axes, windows.len(), (member, members), |this, offsets| {
                this.line(format!("{ty} value;"));
                compute(this, offsets, ResultVar { name: "value", width });
                let element = this.element_at(to, &offsets[0]);
                this.line(format!("{element} = value;"));
            });
        }

        // A division has a branch, across which the assembler moves no load. A few operands are therefore loaded first.
        let is_new = |&nth: &usize| vectors[nth] && !windows[1..nth].contains(&windows[nth]);
        let mut early: Vec<usize> = (1..windows.len()).filter(is_new).collect();
        if !is_elementwise || width == 1 || batch == 1 || early.len() > MOST_EARLY_OPERANDS {
            early.clear();
        }

        let per_row = count / width;
        let (end, is_whole) = match rows {
            Some(rows) => (format!("(int)({}) * {per_row}", self.index(rows.count)), batch == 1),
            None => (per_row.to_string(), batch == 1 || per_row.is_multiple_of(batch * self.team_size())),
        };
        let nth = format!("first + u * {members}");
        let open = |this: &mut Self, nth: &str| {
            this.line(format!("const unsigned nth = {nth};"));
            if let Some(rows) = rows {
                this.line(format!("const int64 {} = nth / {per_row};", rows.var));
                this.lets(rows.lets);
            }
            let within = if rows.is_some() { format!("nth % {per_row}") } else { "nth".to_owned() };
            this.line(format!("const int e = {};", term(&within, width)));
            this.offsets(&axes, windows.len())
        };
        let each = format!("for (int u = 0; u < {batch}; ++u)");
        self.line("#pragma unroll 1");
        self.block(format!("for (int first = {member}; first < {end}; first += {batch} * {members})"), |this| {
            let ty = if width == 1 { ty.to_owned() } else { format!("Vector<{ty}>") };
            this.line(format!("{ty} values[{batch}];"));
            // An iteration past the end repeats the first one, as a branch would keep the loads apart.
            let within = if is_whole { nth.clone() } else { format!("{nth} < {end} ? {nth} : first") };
            for &array in &early {
                this.line(format!("Vector<{}> loaded{array}[{batch}];", number_type(windows[array].address.format)));
            }
            if !early.is_empty() {
                this.line("#pragma unroll");
                this.block(&each, |this| {
                    let offsets = open(this, &within);
                    for &array in &early {
                        let vector = this.vector_at(&windows[array].address, &offsets[array]);
                        this.line(format!("loaded{array}[u] = {vector};"));
                    }
                });
            }
            this.line("#pragma unroll");
            this.block(&each, |this| {
                let offsets = open(this, &within);
                let (mut offsets, name) = match axes.last().filter(|_| width > 1) {
                    Some(inner) => (spread(&offsets, &inner.strides, &vectors), "values[u][v]"),
                    None => (offsets, "values[u]"),
                };
                for (offset, window) in zip(&mut offsets, windows) {
                    offset.loaded = early.iter().copied().find(|&array| windows[array] == *window);
                }
                compute(this, &offsets, ResultVar { name, width });
            });
            this.line("#pragma unroll");
            this.block(&each, |this| {
                if !is_whole {
                    this.line(format!("if ({nth} >= {end}) break;"));
                }
                let offsets = open(this, &nth);
                let first = this.element_at(to, &offsets[0]);
                this.line(match to.memory {
                    _ if width == 1 => format!("{first} = values[u];"),
                    Memory::Stage(_) => format!("vector_at({first}) = values[u];"),
                    _ => format!("store_global({first}, values[u]);"),
                });
            });
        });
    }

    fn team_size(&self) -> usize {
        if self.team == Team::Block { THREADS } else { WARP }
    }

    /// Plans a loop over `count` elements. Returns how many adjacent elements a thread takes in an iteration, and how
    /// many iterations it batches together.
    fn batches(&self, count: usize, has_vectors: bool) -> (usize, usize) {
        let (size, is_wide) = (self.team_size(), self.setting.uses(Switch::WideLoops));
        let width = if is_wide && has_vectors && count >= VECTOR * size { VECTOR } else { 1 };
        let rows = if self.team == Team::Block { 1 } else { self.setting.rows_per_block / WARPS };
        let batch = match self.team {
            Team::Block if is_wide && count >= 2 * THREADS => at_once(count.div_ceil(width * THREADS), width),
            Team::Warp if width > 1 => at_once(count.div_ceil(width * WARP), width),
            _ if count >= AT_ONCE * size && count / size * rows >= LEAST_ITERATIONS_AT_ONCE => AT_ONCE / width,
            _ => 1,
        };
        (width, batch)
    }

    /// Emits `body` for each element `v` of a vector, or once if the `width` is one.
    pub(super) fn each_of_vector(&mut self, width: usize, body: impl FnOnce(&mut Self)) {
        if width == 1 {
            return body(self);
        }
        self.line("#pragma unroll");
        self.block(format!("for (int v = 0; v < {width}; ++v)"), body);
    }

    /// Emits a loop that shares out the elements of `axes` among `members` threads. `body` gets the offset of the
    /// element in each window.
    pub(super) fn each_element(
        &mut self,
        axes: &[Axis],
        windows: usize,
        (member, members): (&str, &str),
        body: impl FnOnce(&mut Self, &[Offset]),
    ) {
        let count: usize = axes.iter().map(|axis| axis.len).product();
        self.line("#pragma unroll 1");
        self.block(format!("for (int e = {member}; e < {count}; e += {members})"), |this| {
            let offsets = this.offsets(axes, windows);
            body(this, &offsets);
        });
    }

    /// The offset of the element `e` in each window.
    pub(super) fn offsets(&mut self, axes: &[Axis], windows: usize) -> Vec<Offset> {
        let mut counters = vec!["e".to_owned()];
        if axes.len() > 1 {
            counters = (0..axes.len()).map(|axis| format!("e{axis}")).collect();
            let mut inner: usize = axes.iter().map(|axis| axis.len).product();
            let mut counter = |(index, axis): (usize, &Axis)| {
                inner /= axis.len;
                let divided = if inner > 1 { format!("e / {inner}u") } else { "e".to_owned() };
                if index == 0 { format!("e0 = {divided}") } else { format!("e{index} = {divided} % {}u", axis.len) }
            };
            let counters: Vec<String> = axes.iter().enumerate().map(&mut counter).collect();
            self.line(format!("const int {};", counters.join(", ")));
        }
        let offset =
            |window| sum(axes.iter().zip(&counters).map(|(axis, counter)| term(counter, axis.strides[window])));
        (0..windows).map(|window| Offset { sum: offset(window), is_vector: false, loaded: None }).collect()
    }
}

/// Whether the `nth` of `windows` has whole vectors along the last of their merged `axes`.
fn is_in_vectors(windows: &[Window], axes: &[Axis], nth: usize) -> bool {
    axes.split_last().is_some_and(|(inner, outer)| {
        let others = outer.iter().map(|axis| axis.strides[nth]);
        inner.len.is_multiple_of(VECTOR) && has_vectors(&windows[nth].address, inner.strides[nth], others)
    })
}

fn spread(offsets: &[Offset], strides: &[usize], vectors: &[bool]) -> Vec<Offset> {
    zip(offsets, zip(strides, vectors))
        .map(|(offset, (&stride, &is_vector))| offset.spread(stride, is_vector))
        .collect()
}

/// The C++ term `counter * stride`, which is empty if the stride is zero.
fn term(counter: &str, stride: usize) -> String {
    match stride {
        0 => String::new(),
        1 => counter.to_owned(),
        _ => format!("{counter} * {stride}"),
    }
}

fn sum(terms: impl IntoIterator<Item = String>) -> String {
    terms.into_iter().filter(|term| !term.is_empty()).collect::<Vec<_>>().join(" + ")
}
