//! Prints the kernel IR as text, for `--emit kernel`. Nothing parses it back.

use std::fmt::{self, Display, Formatter};

use dsc_ir::Op;

use super::{
    Address, Dot, DotEncoded, Encoded, Index, Item, Kernel, Label, Memory, Stage, Statement, Strided, TileOp, Window,
};

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel {} {{", self.name)?;
        for (index, Label { name, holds }) in self.params.iter().enumerate() {
            writeln!(f, "  param{index} = {name} : {holds}")?;
        }
        for (index, stage) in self.routine.stages.iter().enumerate() {
            match stage {
                Stage::Numbers { format, count } => writeln!(f, "  stage{index} = {count} x {format}")?,
                Stage::Softmax { queries, key_width, value_width, products, .. } => {
                    let widths = format_args!("widths {key_width} and {value_width}");
                    writeln!(f, "  stage{index} = softmax of {queries} queries in {products}, {widths}")?;
                }
                Stage::Best { k } => writeln!(f, "  stage{index} = best {k}")?,
            }
        }
        if !self.routine.prologue.is_empty() {
            nested(f, 1, format_args!("once per block"), &self.routine.prologue)?;
        }
        self.routine.body.iter().try_for_each(|statement| write_statement(f, 1, statement))?;
        writeln!(f, "}}")
    }
}

fn nested(f: &mut Formatter<'_>, depth: usize, header: fmt::Arguments, body: &[Statement]) -> fmt::Result {
    let indent = "  ".repeat(depth);
    writeln!(f, "{indent}{header} {{")?;
    body.iter().try_for_each(|statement| write_statement(f, depth + 1, statement))?;
    writeln!(f, "{indent}}}")
}

fn write_statement(f: &mut Formatter<'_>, depth: usize, statement: &Statement) -> fmt::Result {
    let line = match statement {
        Statement::Loop { var, start, end, step, body } => {
            return nested(f, depth, format_args!("for {var} in {start}..{end} step {step}"), body);
        }
        Statement::Parallel { var, count, body, .. } => {
            return nested(f, depth, format_args!("for {var} in 0..{count} at once"), body);
        }
        Statement::IfLess { left, right, then, otherwise } => {
            nested(f, depth, format_args!("if {left} < {right}"), then)?;
            return nested(f, depth, format_args!("else"), otherwise);
        }
        Statement::Composite(composite) => {
            return composite.parts.iter().try_for_each(|part| write_statement(f, depth, part));
        }
        Statement::Let(var, index) => format!("{var} = {index}"),
        Statement::Define(tile, TileOp::Load(window)) => format!("{tile} = load {window}"),
        Statement::Define(tile, TileOp::Splat(value)) => format!("{tile} = splat {value}"),
        Statement::Define(tile, TileOp::Map(function, operands)) => {
            let operands: Vec<String> = operands.iter().map(ToString::to_string).collect();
            format!("{tile} = {} {}", Op::Map(*function), operands.join(", "))
        }
        Statement::Define(tile, TileOp::Reduce(reduction, axis, x)) => {
            format!("{tile} = reduce {reduction} {axis} {x}")
        }
        Statement::Store(window, tile) => format!("store {window} = {tile}"),
        Statement::Dot(Dot { input, weights, output, rows }) => {
            format!("{output} = dot {rows} rows of {input}, {weights}")
        }
        Statement::DotEncoded(DotEncoded { input, matrix, first_row, first_column, is_transposed, output, rows }) => {
            let turned = if *is_transposed { ", transposed" } else { "" };
            format!("{output} = dot {rows} rows of {input}, {matrix} from [{first_row}, {first_column}]{turned}")
        }
        Statement::Pack { numbers, to } => format!("{to} = pack {numbers}"),
        Statement::Unpack { from, numbers } => format!("{numbers} = unpack {from}"),
        Statement::RoundToInt8 { numbers, len, to } => format!("{to} = int8 of {len} at {numbers}"),
        Statement::DecodeRow { matrix, row, numbers } => format!("{numbers} = decode row {row} of {matrix}"),
        Statement::BestBegin { state } => format!("{state} = none"),
        Statement::BestOffer { state, scores, count, first } => format!("{state} += {count} from {first}: {scores}"),
        Statement::BestEnd { state, output } => format!("{output} = best of {state}"),
        Statement::TopK { values, len, k, output } => format!("{output} = top {k} of {len} at {values}"),
        Statement::Sort { choices, slots, groups, output } => {
            format!("{output} = sort {slots} at {choices} into {groups}")
        }
        Statement::AttendBegin { state, queries, rows, position, scale } => {
            format!("{state} = attend from {rows} rows of {queries}, at {position}, scale {scale}")
        }
        Statement::AttendTile { state, keys, values, count, position } => {
            format!("{state} += {count} positions from {position}: {keys}, {values}")
        }
        Statement::AttendNextPart { state } => format!("next part of {state}"),
        Statement::AttendEnd { state, output } => format!("{output} = finish {state}"),
    };
    writeln!(f, "{}{line}", "  ".repeat(depth))
}

impl Display for Encoded {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} * {}<{} {}>", self.codes, self.scales, self.format, self.len)
    }
}

impl Display for Strided {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} every {}", self.first, self.row_stride)
    }
}

impl Display for Window {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let axes: Vec<String> = self.shape.iter().zip(&self.strides).map(|(len, by)| format!("{len}:{by}")).collect();
        write!(f, "{}<{} {}>", self.address, self.address.format, axes.join(" "))
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.memory {
            Memory::Param(index) => write!(f, "param{index}")?,
            Memory::Stage(stage) => stage.fmt(f)?,
            Memory::Stacked(index, entry) => write!(f, "param{index}[{entry}]")?,
        }
        write!(f, "[{}]", self.offset)
    }
}

impl Display for Index {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant(constant) => constant.fmt(f),
            Self::Var(var) => var.fmt(f),
            Self::Item(Item::FirstRow) => f.write_str("first_row"),
            Self::Item(Item::Rows) => f.write_str("rows"),
            Self::Item(Item::Group) => f.write_str("group"),
            Self::Item(Item::Tile) => f.write_str("tile"),
            Self::Read(address) => address.fmt(f),
            Self::Binary(operator, operands) => {
                let [left, right] = &**operands;
                match operator.symbol() {
                    Some(symbol) => write!(f, "({left} {symbol} {right})"),
                    None => write!(f, "min({left}, {right})"),
                }
            }
        }
    }
}
