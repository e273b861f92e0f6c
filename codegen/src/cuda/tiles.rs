//! Translates operations on tiles to loops that a team's threads share.
//!
//! Only a reduction is ever stored. Any other tile is computed in registers, element by element, inside the loop of the
//! store or the reduction that uses it.

use std::collections::BTreeSet;
use std::iter::zip;

use dsc_ir::{Format, Real, Reduction};
use dsc_passes::Switch;

use super::loops::{AT_ONCE, EachRow, Offset, ResultVar, VECTOR, at_once, has_vectors};
use super::numbers::{function_name, integer_map, literal, map, number_type, rounded, widened};
use super::translate::{Team, Translator};
use super::{THREADS, WARP, WARPS};
use crate::kernel::{Index, Memory, Statement, Tile, TileOp, Var, Window, merged_axes};

/// The shortest axis that a warp reduces together. A shorter one is reduced by one thread for each result.
pub(super) const LEAST_FOR_A_WARP: usize = 16;
/// The shortest axis that is reduced in **strands**, which are one partial sum for each thread of a block. A warp that
/// reduces alone keeps several strands in each lane, and so gets the same bits as a whole block.
const LEAST_FOR_A_BLOCK: usize = 2 * THREADS;

/// The stride of one load along a reduced axis, and whether it can fetch vectors there.
#[derive(Clone, Copy)]
struct Along {
    stride: usize,
    has_vectors: bool,
}

/// The body of a loop that computes one tile with no reduction, and stores it.
#[derive(Clone, Copy)]
pub(super) struct PlainStore<'s> {
    /// The statements that define its indices and its tiles.
    pub(super) before: &'s [Statement],
    pub(super) to: &'s Window,
    pub(super) tile: Tile,
}

impl<'s> PlainStore<'s> {
    pub(super) fn of(body: &'s [Statement]) -> Option<Self> {
        let (&Statement::Store(ref to, tile), before) = body.split_last()? else { return None };
        let is_plain = |statement: &Statement| match statement {
            Statement::Define(_, op) => !matches!(op, TileOp::Reduce(..)),
            other => matches!(other, Statement::Let(..)),
        };
        before.iter().all(is_plain).then_some(Self { before, to, tile })
    }

    pub(super) fn lets(self) -> Vec<Statement> {
        self.before.iter().filter(|statement| matches!(statement, Statement::Let(..))).cloned().collect()
    }
}

impl Translator<'_> {
    /// Defines the tiles among `statements`, and ignores the other statements.
    pub(super) fn define_all(&mut self, statements: &[Statement]) {
        for statement in statements {
            if let Statement::Define(tile, op) = statement {
                self.define(*tile, op);
            }
        }
    }

    pub(super) fn define(&mut self, tile: Tile, op: &TileOp) {
        let op = match op {
            TileOp::Reduce(reduction, axis, operand) => {
                let shape = &self.routine.tiles[tile.0].shape;
                let totals = Window::dense(Memory::Stage(self.add_stage(shape.iter().product())), Format::F32, shape);
                self.reduce(&self.own_part(&totals), *reduction, *axis, *operand);
                TileOp::Load(totals)
            }
            other => other.clone(),
        };
        self.tiles.insert(tile, op);
    }

    pub(super) fn store(&mut self, to: &Window, tile: Tile) {
        self.store_rows(to, tile, None);
    }

    /// Emits a loop of `var` over `count` rows as one loop over all their elements, if its `body` is a [`PlainStore`].
    /// A thread then has loads of several rows in flight. Returns whether it has done so.
    pub(super) fn flatten(&mut self, var: Var, count: &Index, body: &[Statement]) -> bool {
        let Some(store) = PlainStore::of(body).filter(|_| self.setting.uses(Switch::WideLoops)) else { return false };
        self.define_all(store.before);
        self.store_rows(store.to, store.tile, Some(&EachRow { var, count, lets: &store.lets() }));
        true
    }

    fn store_rows(&mut self, to: &Window, tile: Tile, rows: Option<&EachRow>) {
        let windows: Vec<Window> = std::iter::once(self.own_part(to)).chain(self.loads_for(tile)).collect();
        self.note_write(&to.address);
        self.fill(&windows, true, rows, |this, offsets, ResultVar { name, width }| {
            this.evaluate(tile, &offsets[1..], width, |value| {
                format!("{name} = {};", rounded(to.address.format, value))
            });
        });
        self.barrier();
    }

    fn reduce(&mut self, totals: &Window, reduction: Reduction, axis: usize, operand: Tile) {
        let (len, results) = (self.routine.tiles[operand.0].shape[axis], totals.shape.iter().product::<usize>());
        let (mut windows, mut along) = (vec![totals.clone()], Vec::new());
        for mut window in self.loads_for(operand) {
            window.shape.remove(axis);
            let stride = window.strides.remove(axis);
            let others = zip(&window.shape, &window.strides).filter(|&(&len, _)| len > 1).map(|(_, &stride)| stride);
            let has_vectors = self.setting.uses(Switch::WideLoops) && has_vectors(&window.address, stride, others);
            along.push(Along { stride, has_vectors });
            windows.push(window);
        }
        let axes = merged_axes(&windows.iter().collect::<Vec<_>>());

        // The cases below decide which threads share out the results, which share out the axis, and how the latter
        // combine.
        let combine = function_name(reduction);
        let is_free = !self.setting.is_invariant;
        if len <= AT_ONCE && results >= THREADS / 2 {
            self.fill(&windows, false, None, |this, offsets, total| {
                this.each_of_vector(total.width, |this| {
                    this.line(format!("{} = {};", total.name, identity(reduction)))
                });
                this.line("#pragma unroll");
                this.block(format!("for (int r = 0; r < {len}; ++r)"), |this| {
                    this.add_iteration(total, reduction, operand, len, &offsets[1..], &along);
                });
            });
            return self.barrier();
        }
        let by_warps = if self.team == Team::Block { ("warp()", "WARPS") } else { ("0", "1") };
        let is_alone = self.team == Team::Block && results == 1 && self.setting.uses(Switch::WideLoops);
        let has_strands = len >= LEAST_FOR_A_BLOCK && !is_alone;
        let (outer, (member, members), gathered) = if has_strands {
            (by_warps, Team::Warp.names(), Some(format!("across_strands<{combine}>(strands)")))
        } else if len >= LEAST_FOR_A_BLOCK {
            let partial = self.workspace(THREADS);
            (("0", "1"), Team::Block.names(), Some(format!("across_block<{combine}>(total, {partial})")))
        } else if len >= LEAST_FOR_A_WARP && (results < THREADS / 2 || !is_free) {
            (by_warps, Team::Warp.names(), Some(format!("across_lanes<{combine}>(total)")))
        } else {
            (self.team.names(), ("0", "1"), None)
        };

        self.each_element(&axes, windows.len(), outer, |this, offsets| {
            if has_strands {
                this.add_up_strands(reduction, operand, len, &offsets[1..], &along);
            } else {
                this.add_up(reduction, operand, len, (member, members), &offsets[1..], &along);
            }
            let element = this.element_at(&totals.address, &offsets[0]);
            match gathered {
                Some(gathered) => {
                    this.line(format!("const float whole = {gathered};"));
                    this.line(format!("if ({member} == 0) {element} = whole;"));
                }
                None => this.line(format!("{element} = total;")),
            }
        });
        self.barrier();
    }

    /// Declares `total`, and reduces this thread's share of the axis into it. `offsets` and `along` have an item for
    /// each load.
    fn add_up(
        &mut self,
        reduction: Reduction,
        operand: Tile,
        len: usize,
        team: (&str, &str),
        offsets: &[Offset],
        along: &[Along],
    ) {
        self.line(format!("float total = {};", identity(reduction)));
        let add = |this: &mut Self| {
            this.add_iteration(ResultVar { name: "total", width: 1 }, reduction, operand, len, offsets, along)
        };
        if len >= LEAST_FOR_A_BLOCK {
            let (width, iterations) = (iteration_width(len), len / iteration_width(len));
            self.line(format!("#pragma unroll {}", at_once(iterations.div_ceil(THREADS), width)));
            return self.block(format!("for (int first = 0; first < {iterations}; first += THREADS)"), |this| {
                this.line("const int r = first + thread();");
                this.skip_beyond(iterations);
                add(this);
            });
        }
        let is_wide = self.setting.uses(Switch::WideLoops);
        let is_unrolled = if team.1 == "1" { len <= WARP } else { is_wide && len > 2 * WARP };
        self.line(format!("#pragma unroll {}", if is_unrolled { AT_ONCE } else { 1 }));
        self.block(format!("for (int r = {}; r < {len}; r += {})", team.0, team.1), add);
    }

    /// Like [`Self::add_up`], but for a warp that stands in for a block. It declares `strands`, the partial sums that
    /// this lane of each of the block's warps would have.
    fn add_up_strands(&mut self, reduction: Reduction, operand: Tile, len: usize, offsets: &[Offset], along: &[Along]) {
        let (identity, iterations) = (identity(reduction), len / iteration_width(len));
        self.line(format!("float strands[WARPS] = {{{}}};", [identity.as_str(); WARPS].join(", ")));
        self.line("#pragma unroll 1");
        self.block(format!("for (int first = lane(); first < {iterations}; first += THREADS)"), |this| {
            this.line("#pragma unroll");
            this.block("for (int u = 0; u < WARPS; ++u)", |this| {
                this.line("const int r = first + u * WARP;");
                this.skip_beyond(iterations);
                this.add_iteration(ResultVar { name: "strands[u]", width: 1 }, reduction, operand, len, offsets, along);
            });
        });
    }

    /// Adds to `total` the elements of the iteration `r` along a reduced axis of `len`. A short axis may have a vector
    /// of totals and a long one a vector of elements, so there are never both.
    fn add_iteration(
        &mut self,
        total: ResultVar,
        reduction: Reduction,
        operand: Tile,
        len: usize,
        offsets: &[Offset],
        along: &[Along],
    ) {
        let width = iteration_width(len);
        let moved = |(outer, &Along { stride, has_vectors }): (&Offset, _)| {
            let first = outer.moved("r", width * stride);
            if width == 1 { first } else { first.spread(stride, has_vectors) }
        };
        let (offsets, name): (Vec<Offset>, _) = (zip(offsets, along).map(moved).collect(), total.name);
        let add = |value: &str| format!("{name} = {}({name}, {value});", function_name(reduction));
        self.evaluate(operand, &offsets, width.max(total.width), add);
    }

    /// Skips each iteration `r` that is past the last of `iterations`, if the threads of a block do not divide those.
    fn skip_beyond(&mut self, iterations: usize) {
        if !iterations.is_multiple_of(THREADS) {
            self.line(format!("if (r >= {iterations}) continue;"));
        }
    }

    /// `tile` and all that it is computed from, in order of definition.
    fn needed_for(&self, tile: Tile) -> BTreeSet<Tile> {
        let (mut needed, mut pending) = (BTreeSet::new(), vec![tile]);
        while let Some(tile) = pending.pop() {
            if let (true, TileOp::Map(_, operands)) = (needed.insert(tile), &self.tiles[&tile]) {
                pending.extend(operands);
            }
        }
        needed
    }

    /// This block's part of each window that `result` is computed from.
    pub(super) fn loads_for(&self, result: Tile) -> Vec<Window> {
        let window =
            |tile| if let TileOp::Load(window) = &self.tiles[&tile] { Some(self.own_part(window)) } else { None };
        self.needed_for(result).into_iter().filter_map(window).collect()
    }

    /// The C++ expression for an element of `tile` that has been evaluated.
    fn name(&self, tile: Tile) -> String {
        match self.tiles[&tile] {
            TileOp::Splat(number) if number.get().is_sign_negative() => format!("({})", literal(number)),
            TileOp::Splat(number) => literal(number),
            _ => tile.to_string(),
        }
    }

    /// Emits the computation of `width` elements of `result`, given the offset in each of its loads. `using` gives the
    /// statement that consumes each element.
    pub(super) fn evaluate(
        &mut self,
        result: Tile,
        offsets: &[Offset],
        width: usize,
        using: impl FnOnce(&str) -> String,
    ) {
        let (mut offsets, mut declarations) = (offsets.iter(), Vec::new());
        for tile in self.needed_for(result) {
            let value = match self.tiles[&tile].clone() {
                TileOp::Load(window) => {
                    let address = self.own_part(&window).address;
                    widened(address.format, self.load(tile, &address, offsets.next().expect("one for each load")))
                }
                TileOp::Splat(_) => continue,
                TileOp::Map(function, operands) => {
                    let operands: Vec<String> = operands.iter().map(|&tile| self.name(tile)).collect();
                    if self.routine.tiles[tile.0].format.is_integer() {
                        integer_map(function, &operands)
                    } else {
                        map(function, &operands)
                    }
                }
                TileOp::Reduce(..) => unreachable!("a reduction is listed as a load"),
            };
            declarations.push(format!("const {} {tile} = {value};", number_type(self.routine.tiles[tile.0].format)));
        }
        self.each_of_vector(width, |this| {
            declarations.iter().for_each(|declaration| this.line(declaration));
            this.line(using(&this.name(result)));
        });
    }
}

fn identity(reduction: Reduction) -> String {
    literal(Real::new(reduction.identity()))
}

/// The number of adjacent elements that a thread adds in one iteration along a reduced axis. This decides the order of
/// the sum, so it depends on nothing but `len`.
fn iteration_width(len: usize) -> usize {
    if len >= LEAST_FOR_A_BLOCK && len.is_multiple_of(VECTOR) { VECTOR } else { 1 }
}
