//! The builder of the kernel IR, which appends statements and numbers the variables, tiles, stages and parameters.

use dsc_ir::{Format, Map, Real, Reduction, intern};

use crate::kernel::{
    Address, Index, Memory, Param, Routine, Stage, StageId, Statement, Strided, Tile, TileOp, TileType, Var, Window,
};

const CACHE_LINE: usize = 64;
/// A stride between rows that is a multiple of this is avoided, since such rows compete for the same few sets of a
/// processor's cache.
const ALIASING_STRIDE: usize = 1024;

#[derive(Default)]
pub(super) struct Emitter {
    routine: Routine,
    statements: Vec<Statement>,
}

impl Emitter {
    /// Returns the routine with its parameters, stages and tiles. The caller adds the statements.
    pub(super) fn finish(self) -> Routine {
        self.routine
    }

    pub(super) fn push(&mut self, statement: Statement) {
        self.statements.push(statement);
    }

    /// Makes `statements` the list to append to, and returns the previous list.
    pub(super) fn swap(&mut self, statements: Vec<Statement>) -> Vec<Statement> {
        std::mem::replace(&mut self.statements, statements)
    }

    pub(super) fn var(&mut self) -> Var {
        self.routine.vars += 1;
        Var(self.routine.vars - 1)
    }

    /// Computes `index` once, at this point, and returns the variable that holds it.
    pub(super) fn bind(&mut self, index: Index) -> Index {
        let var = self.var();
        self.push(Statement::Let(var, index));
        var.into()
    }

    pub(super) fn param(&mut self, param: Param) -> Memory {
        Memory::Param(intern(&mut self.routine.params, param))
    }

    /// The index of the fused kernel's input that the routine's parameter `param` stands for.
    pub(super) fn input_of(&self, param: usize) -> usize {
        let Param::Input(index) = self.routine.params[param] else { unreachable!("only inputs are asked about") };
        index
    }

    /// The address of the i32 at `offset` in a parameter.
    pub(super) fn address(&mut self, param: Param, offset: Index) -> Address {
        Address { memory: self.param(param), format: Format::I32, offset }
    }

    pub(super) fn stage(&mut self, stage: Stage) -> StageId {
        self.routine.stages.push(stage);
        StageId(self.routine.stages.len() - 1)
    }

    pub(super) fn stage_count(&self) -> usize {
        self.routine.stages.len()
    }

    /// A new stage for one tensor.
    pub(super) fn window(&mut self, format: Format, shape: &[usize]) -> Window {
        let stage = self.stage(Stage::Numbers { format, count: shape.iter().product() });
        Window::dense(Memory::Stage(stage), format, shape)
    }

    /// A new stage with a tensor of `shape` for each of `rows` rows.
    pub(super) fn rows(&mut self, rows: usize, format: Format, shape: &[usize]) -> Strided {
        let bytes = (shape.iter().product::<usize>() * format.bytes()).next_multiple_of(CACHE_LINE);
        let row_stride = (bytes + if bytes.is_multiple_of(ALIASING_STRIDE) { CACHE_LINE } else { 0 }) / format.bytes();
        let stage = self.stage(Stage::Numbers { format, count: rows * row_stride });
        Strided { first: Window::dense(Memory::Stage(stage), format, shape), row_stride }
    }

    pub(super) fn define(&mut self, op: TileOp, shape: &[usize], format: Format) -> Tile {
        self.routine.tiles.push(TileType { shape: shape.to_vec(), format: format.widened() });
        let tile = Tile(self.routine.tiles.len() - 1);
        self.push(Statement::Define(tile, op));
        tile
    }

    pub(super) fn type_of(&self, tile: Tile) -> &TileType {
        &self.routine.tiles[tile.0]
    }

    pub(super) fn load(&mut self, window: &Window) -> Tile {
        self.define(TileOp::Load(window.clone()), &window.shape, window.address.format)
    }

    /// An element-wise function of real tiles.
    pub(super) fn map(&mut self, function: Map, operands: &[Tile]) -> Tile {
        let shape = self.type_of(operands[0]).shape.clone();
        self.define(TileOp::Map(function, operands.to_vec()), &shape, Format::F32)
    }

    pub(super) fn splat(&mut self, number: f32, shape: &[usize]) -> Tile {
        self.define(TileOp::Splat(Real::new(number)), shape, Format::F32)
    }

    /// Reduces the one-dimensional tile `list` to a number, and stores that.
    pub(super) fn reduce_to(&mut self, to: Window, reduction: Reduction, list: Tile) {
        let total = self.define(TileOp::Reduce(reduction, 0, list), &[], Format::F32);
        self.push(Statement::Store(to, total));
    }

    pub(super) fn copy(&mut self, to: &Window, from: &Window) {
        let tile = self.load(from);
        self.push(Statement::Store(to.clone(), tile));
    }

    /// Fills `window` with zeros.
    pub(super) fn clear(&mut self, window: Window) {
        let zeros = self.splat(0.0, &window.shape);
        self.push(Statement::Store(window, zeros));
    }

    /// Stores `tile` in a new stage.
    pub(super) fn spill(&mut self, tile: Tile) -> Window {
        let TileType { shape, format } = self.type_of(tile).clone();
        let window = self.window(format, &shape);
        self.push(Statement::Store(window.clone(), tile));
        window
    }
}
