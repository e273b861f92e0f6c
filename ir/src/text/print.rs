//! Prints the text form.

use std::fmt::{self, Display, Formatter};

use super::{PLAIN_OPS, REDUCTIONS, name_in};
use crate::{
    Attend, Cache, Class, Collective, Entry, EntryPoint, Function, Inst, Map, Mask, NativeDrafter, Op, Operand,
    ParallelConfig, Pool, Products, Program, Real, Reduction, Repeat, Retention, Rows, Select, Sets, Source, TokenDim,
    Type, View, Vision, WeightRef,
};

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""))
}

fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let layout @ ParallelConfig { tp, dp, ep } = self.layout
            && layout != ParallelConfig::SINGLE
        {
            writeln!(f, "layout {tp} {dp} {ep}\n")?;
        }
        for (index, global) in self.globals.iter().enumerate() {
            let source = match &global.source {
                Source::Weight(named) => format!("weight {}", reference(named)),
                Source::SparseTable(named) => format!("sparse {}", reference(named)),
                Source::Stack(names) => format!("stack [{}]", list(names.iter().map(reference))),
                Source::Supplied(name) => format!("supplied {}", quoted(name)),
                Source::Integers(values) => format!("integers [{}]", list(values)),
                Source::Constant(values) => format!("constant [{}]", list(values)),
                Source::Input(input) => format!("input {input}"),
                Source::Activation(name) => format!("input {}", quoted(name)),
                Source::Cache(None) => "cache".to_owned(),
                Source::Cache(Some(name)) => format!("cache {}", quoted(name)),
            };
            let cut = global.cut.map(|axis| format!(" cut {axis}")).unwrap_or_default();
            writeln!(f, "${index} = {source}{cut} : {}", global.ty)?;
        }
        for block in &self.blocks {
            write!(f, "\n{block}")?;
            self.names_of_results(block).map_or(Ok(()), |names| writeln!(f, "gives {}", list(names)))?;
        }
        writeln!(f)?;
        for (index, call) in self.calls.iter().enumerate() {
            let name = self.blocks.get(call.block.0).map_or("", |block| &block.name);
            writeln!(f, "call {index} = {} {}  ; {name}", call.block, list(&call.operands))?;
        }
        self.output.map_or(Ok(()), |output| writeln!(f, "output {output}"))?;
        if !self.layers.is_empty() {
            writeln!(f, "layers {}", list(&self.layers))?;
        }
        match self.drafter.as_ref().map(|drafter| drafter.kind) {
            None => {}
            Some(NativeDrafter::Mtp) => writeln!(f, "drafter mtp")?,
            Some(NativeDrafter::Dspark { block, noise }) => writeln!(f, "drafter dspark {block} {noise}")?,
        }
        for (entry, EntryPoint { first_call, output }) in self.later_entries() {
            if let Some(Vision { tower, .. }) = self.vision.filter(|_| entry == Entry::Vision) {
                writeln!(f, "tower {} {} {} {}", tower.patch, tower.cell, tower.max_cells, tower.width)?;
            }
            writeln!(f, "entry {entry} {first_call} output {output}")?;
        }
        Ok(())
    }
}

fn reference(WeightRef { name, scales, slice }: &WeightRef) -> String {
    let scales = scales.as_ref().map(|scales| format!(" * {}", quoted(scales)));
    let slice = slice.as_ref().map(|slice| format!(" from {} of [{}]", slice.first_row, list(&slice.tensor_shape)));
    [Some(quoted(name)), scales, slice].into_iter().flatten().collect()
}

impl Display for Operand {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Global(id) => id.fmt(f),
            Self::Result { call, index } => write!(f, "{call}.{index}"),
        }
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "func {} {{", self.name)?;
        for (value, inst) in self.insts() {
            writeln!(f, "  {value} = {inst}")?;
        }
        writeln!(f, "  return {}\n}}", list(&self.results))
    }
}

impl Display for Inst {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let gap = if self.operands.is_empty() { "" } else { " " };
        write!(f, "{}{gap}{} : {}", self.op, list(&self.operands), self.ty)
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Param(index, _) => write!(f, "param {index}"),
            Self::Token(dim) => write!(f, "token {dim}"),
            Self::Position(dim) => write!(f, "position {dim}"),
            Self::Scalar(value) => write!(f, "scalar {value}"),
            Self::Map(Map::Round(format)) => write!(f, "round {format}"),
            Self::Reduce(reduction, axis) => write!(f, "reduce {reduction} {axis}"),
            Self::View(View::Reshape(shape)) => write!(f, "reshape [{}]", list(shape)),
            Self::View(View::Slice { axis, start, len }) => write!(f, "slice {axis} {start} {len}"),
            Self::View(View::Broadcast { axis, len }) => write!(f, "broadcast {axis} {len}"),
            Self::View(View::Transpose(a, b)) => write!(f, "transpose {a} {b}"),
            Self::Concat(axis) => write!(f, "concat {axis}"),
            Self::TopK(k) => write!(f, "top_k {k}"),
            Self::Sort(count) => write!(f, "sort {count}"),
            Self::Restrict(dim) => write!(f, "restrict {dim}"),
            Self::Attend(Attend { scale, value_width, products, split, joined }) => {
                write!(f, "attend {scale} {value_width}")?;
                write_products(f, *products)?;
                [("split", split), ("joined", joined)].into_iter().try_for_each(|(word, split)| {
                    split.map_or(Ok(()), |split| write!(f, " {word} {} {}", split.parts, split.span))
                })
            }
            Self::Quantize(rounding) => write!(f, "quantize {rounding}"),
            Self::Repeat(Repeat { times, body }) => {
                write!(f, "repeat {times} {}", body.to_string().trim_end().replace('\n', "\n    "))
            }
            Self::Recall(dim) => write!(f, "recall {dim}"),
            Self::AttendSets(Sets { scale, value_width, products, mask }) => {
                write!(f, "attend_sets {scale} {value_width}")?;
                write_products(f, *products)?;
                if *mask == Mask::Block { f.write_str(" block") } else { Ok(()) }
            }
            Self::Select(Select { k, within, picks }) => {
                write!(f, "select {k}")?;
                [("within", within), ("picks", picks)].into_iter().try_for_each(|(word, pool)| {
                    pool.map_or(Ok(()), |Pool { older, size }| write!(f, " {word} {older} {size}"))
                })
            }
            Self::Collective(Collective::ReduceScatter(dim)) => write!(f, "reduce_scatter {dim}"),
            Self::Collective(Collective::AllReduce | Collective::AllGather) => self.plain(f),
            Self::Map(_) | Self::Take | Self::Gather | Self::GatherRows | Self::Matmul | Self::RoutedMatmul => {
                self.plain(f)
            }
            Self::Dispatch | Self::GroupedMatmul | Self::Collect | Self::Merge | Self::Write => self.plain(f),
        }
    }
}

impl Op {
    fn plain(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(name_in(&PLAIN_OPS, self))
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let class = match self.class {
            Class::Fixed => "fixed".to_owned(),
            Class::Rows(rows) => rows.to_string(),
            Class::Stack(None) => "stack".to_owned(),
            Class::Stack(Some(count)) => format!("share({count})"),
            Class::Cache(cache) => cache.to_string(),
            Class::Groups(dim) => format!("groups {dim}"),
        };
        write!(f, "{} {class}[{}]", self.format, list(&self.shape))
    }
}

impl Display for Cache {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.keep {
            Retention::ALL => f.write_str("cache")?,
            Retention::Every(run) => write!(f, "cache every({run})")?,
            Retention::Last(window) => write!(f, "cache last({window})")?,
            Retention::Handover(None) => f.write_str("cache handover")?,
            Retention::Handover(Some(positions)) => write!(f, "cache handover({positions})")?,
        }
        if self.written == TokenDim::Tokens { Ok(()) } else { write!(f, " of {}", self.written) }
    }
}

impl Display for Rows {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.dim.fmt(f)?;
        self.choices.map_or(Ok(()), |choices| write!(f, "*{choices}"))
    }
}

impl Display for Reduction {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(name_in(&REDUCTIONS, self))
    }
}

impl Display for Real {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // `Debug` gives the shortest digits that read back exactly.
        write!(f, "{:?}", self.get())
    }
}

fn write_products(f: &mut fmt::Formatter<'_>, products: Products) -> fmt::Result {
    if products == Products::F32 { Ok(()) } else { write!(f, " in {products}") }
}
