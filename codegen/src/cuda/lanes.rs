//! Translates loops over so few numbers that one warp keeps them all in registers, such as Sinkhorn's iteration.
//!
//! Each stage and each tile is one register, of which lane `i` has element `i`. Views and reductions become shuffles,
//! so an iteration needs no barrier and no memory.

use std::collections::BTreeSet;

use dsc_ir::{Format, Real};
use dsc_passes::Switch;

use super::WARP;
use super::numbers::{function_name, literal, map};
use super::tiles::LEAST_FOR_A_WARP;
use super::translate::{Team, Translator};
use crate::kernel::{Index, Memory, Stage, StageId, Statement, Tile, TileOp, Window, dense_strides};

impl Translator<'_> {
    /// Whether `body` only computes small tiles of f32 from small stages, and stores whole stages.
    pub(super) fn fits_lanes(&self, body: &[Statement]) -> bool {
        let mut defined = BTreeSet::new();
        let fits = |statement: &Statement| match statement {
            Statement::Define(tile, op) => {
                let is_local = match op {
                    TileOp::Load(window) => self.small_stage(window).is_some(),
                    TileOp::Splat(_) => true,
                    TileOp::Map(_, operands) => operands.iter().all(|operand| defined.contains(operand)),
                    // Elsewhere a long axis is summed across lanes, and summing it in order here would give other bits.
                    TileOp::Reduce(_, axis, from) => {
                        defined.contains(from) && self.shape(*from)[*axis] < LEAST_FOR_A_WARP
                    }
                };
                defined.insert(*tile);
                let is_small = self.shape(*tile).iter().product::<usize>() <= WARP;
                is_local && is_small && self.routine.tiles[tile.0].format == Format::F32
            }
            Statement::Store(to, tile) => {
                let is_whole = |(_, count)| count == to.shape.iter().product::<usize>() && is_dense(to);
                defined.contains(tile) && self.small_stage(to).is_some_and(is_whole)
            }
            _ => false,
        };
        self.setting.uses(Switch::WarpLoops) && body.iter().all(fits)
    }

    /// Emits a loop that runs `body` so many `times`. [`Self::fits_lanes`] must have accepted the body.
    pub(super) fn loop_in_lanes(&mut self, times: usize, body: &[Statement]) {
        let (mut given, mut stored) = (BTreeSet::new(), BTreeSet::new());
        for statement in body {
            match statement {
                Statement::Define(_, TileOp::Load(from)) => {
                    given.extend(self.small_stage(from).filter(|stage| !stored.contains(stage)));
                }
                Statement::Store(to, _) => stored.extend(self.small_stage(to)),
                _ => {}
            }
        }
        self.block(if self.team == Team::Block { "if (warp() == 0)" } else { "" }, |this| {
            for entry @ &(stage, count) in given.union(&stored) {
                this.note_use(stage);
                let start = if given.contains(entry) {
                    format!("lane() < {count} ? {stage}[lane()] : ")
                } else {
                    String::new()
                };
                this.line(format!("float {stage}_held = {start}0.0f;"));
            }
            this.line("#pragma unroll 1");
            this.block(format!("for (int turn = 0; turn < {times}; ++turn)"), |this| {
                body.iter().for_each(|statement| this.statement_in_lanes(statement));
            });
            for (stage, count) in &stored {
                this.line(format!("if (lane() < {count}) {stage}[lane()] = {stage}_held;"));
            }
        });
        self.barrier();
    }

    fn statement_in_lanes(&mut self, statement: &Statement) {
        let held = |window| format!("{}_held", self.small_stage(window).expect("the loop fits").0);
        let (tile, op) = match statement {
            Statement::Define(tile, op) => (tile, op),
            Statement::Store(to, tile) => return self.line(format!("{} = {tile};", held(to))),
            _ => unreachable!("the loop fits"),
        };
        let value = match op {
            TileOp::Load(from) if is_dense(from) => held(from),
            TileOp::Load(from) => {
                let Index::Constant(offset) = from.address.offset else { unreachable!("the loop fits") };
                shuffle(&held(from), offset, &from.shape, &from.strides)
            }
            TileOp::Splat(number) => literal(*number),
            TileOp::Map(function, operands) => {
                map(*function, &operands.iter().map(Tile::to_string).collect::<Vec<_>>())
            }
            &TileOp::Reduce(reduction, axis, from) => {
                let (shape, mut strides) = (self.shape(from), dense_strides(self.shape(from)));
                let along = strides.remove(axis);
                (0..shape[axis]).fold(literal(Real::new(reduction.identity())), |total, nth| {
                    let element = shuffle(&from.to_string(), nth * along, self.shape(*tile), &strides);
                    format!("{}({total}, {element})", function_name(reduction))
                })
            }
        };
        self.line(format!("const float {tile} = {value};"));
    }

    fn shape(&self, tile: Tile) -> &[usize] {
        &self.routine.tiles[tile.0].shape
    }

    /// The stage that `window` lies in and its count of numbers, if a warp can hold that stage and the window's offset
    /// is constant.
    fn small_stage(&self, window: &Window) -> Option<(StageId, usize)> {
        let (&Memory::Stage(stage), Index::Constant(_)) = (&window.address.memory, &window.address.offset) else {
            return None;
        };
        match self.routine.stages[stage.0] {
            Stage::Numbers { format: Format::F32, count: count @ ..=WARP } => Some((stage, count)),
            _ => None,
        }
    }
}

fn is_dense(window: &Window) -> bool {
    window.address.offset == Index::ZERO && window.strides == dense_strides(&window.shape)
}

/// The expression that gives each lane its element of a window of `register`. Lanes beyond the last element get some
/// other one.
fn shuffle(register: &str, offset: usize, shape: &[usize], strides: &[usize]) -> String {
    let axes = shape.iter().zip(dense_strides(shape)).zip(strides).filter(|&(_, &stride)| stride > 0);
    let terms: String = axes.map(|((len, inner), stride)| format!(" + lane() / {inner} % {len} * {stride}")).collect();
    format!("from_lane({register}, {offset}{terms})")
}
