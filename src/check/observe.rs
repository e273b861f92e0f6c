//! Reads a kernel's operands and results out of a running step, in the interpreter's terms.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use dsc_ir::interp::{self, Cached, Data, Sorted, Step};
use dsc_ir::{Class, Format, GlobalId, Keep, Program, Source, Type};
use dsc_passes::{Invocation, Kernel, Location, Plan};
use dsc_runtime::abi::PAGE_POSITIONS;
use dsc_runtime::executable::Executable;
use dsc_runtime::{Memory, SequenceId, Weights};

use super::Deviation;

pub(super) struct Observer<'a> {
    program: &'a Program,
    plan: &'a Plan,
    weights: HashMap<&'a str, &'a [u8]>,
    step: &'a Step,
    sequences: &'a [SequenceId],
}

impl<'a> Observer<'a> {
    pub(super) fn new(
        program: &'a Program,
        plan: &'a Plan,
        executable: &'a Executable,
        weights: &'a Weights,
        step: &'a Step,
        sequences: &'a [SequenceId],
    ) -> Self {
        let named = executable.weights.iter().enumerate().map(|(index, weight)| (&*weight.name, weights.bytes(index)));
        Self { program, plan, weights: named.collect(), step, sequences }
    }

    /// How far the results that `invocation` has just left in `memory` are from the interpreter's, unless those have a
    /// NaN.
    pub(super) fn error(&self, kernel: &Kernel, invocation: &Invocation, memory: &Memory) -> Option<Deviation> {
        let body = &kernel.body;
        let read = |(ty, &location): (&Type, &Location)| self.read(ty, location, memory);
        let arguments: Vec<Data> = body.types(body.params()).into_iter().zip(&invocation.inputs).map(read).collect();
        let expected = interp::evaluate(body, &arguments, self.step);

        let mut largest = Deviation::default();
        for ((ty, &location), expected) in body.types(&body.results).into_iter().zip(&invocation.outputs).zip(expected)
        {
            let (actual, expected) = (self.flatten(ty, &self.read(ty, location, memory)), self.flatten(ty, &expected));
            largest = Deviation::between(&actual, &expected, ty.elements(), ty.format)?.max(largest);
        }
        Some(largest)
    }

    fn read(&self, ty: &Type, location: Location, memory: &Memory) -> Data<'a> {
        let buffer = match location {
            Location::Global(id) => return self.global(id, memory),
            Location::Buffer(id) => &memory.arena()[self.plan.buffers[id.0].bytes.clone()],
        };
        match ty.class {
            Class::Rows(rows) => Data::Dense(ty.format.decode(&buffer[..self.step.count(rows) * ty.bytes()]).into()),
            Class::Groups(space) => {
                let numbers: Vec<usize> = ty.format.decode(buffer).into_iter().map(|number| number as usize).collect();
                let (starts, permutation) = numbers.split_at(ty.shape[1] + 1);
                let slots = permutation.iter().step_by(2).take(self.step.count(space.into()) * ty.shape[0]);
                Data::Groups(Rc::new(Sorted { starts: starts.to_vec(), slots: slots.copied().collect() }))
            }
            Class::Fixed | Class::Stack | Class::Cache(_) => unreachable!("these are globals"),
        }
    }

    fn global(&self, id: GlobalId, memory: &Memory) -> Data<'a> {
        let global = &self.program.globals[id.0];
        if global.source != Source::Cache {
            return Data::of_global(global, |name| self.weights[name]);
        }
        let cache = self.program.globals[..id.0].iter().filter(|earlier| earlier.source == Source::Cache).count();
        let (cached, ty) = (Cached::default(), &global.ty);
        let (keep, row_bytes) = (ty.keep().expect("it is a cache"), ty.bytes() / ty.shape[0]);
        for (sequence, new) in self.new_positions() {
            let oldest = if let Keep::Last(window) = keep { new.start.saturating_sub(window - 1) } else { 0 };
            for position in (oldest..new.end).filter(|&position| keep.stores(position)) {
                let bytes = memory.cached(cache, self.sequences[sequence], position);
                let nth = if let Keep::Every(run) = keep { position % PAGE_POSITIONS / run } else { 0 };
                let rows = bytes.chunks(bytes.len() / ty.shape[0]).map(|group| &group[nth * row_bytes..]);
                cached.set(sequence, position, rows.flat_map(|row| ty.format.decode_row(row, ty.shape[1])).collect());
            }
        }
        Data::Cache(cached)
    }

    /// The numbers of a result. For a cache, those of this step.
    fn flatten(&self, ty: &Type, data: &Data) -> Vec<f64> {
        let numbers: Vec<f64> = match data {
            Data::Dense(_) | Data::Stored(_) => data.numbers().into_owned(),
            Data::Groups(sorted) => sorted.starts.iter().chain(&sorted.slots).map(|&index| index as f64).collect(),
            Data::Cache(cached) => {
                let stores = |position| ty.keep().is_some_and(|keep| keep.stores(position));
                let written = |(sequence, new): (usize, Range<usize>)| {
                    new.filter(move |&position| stores(position))
                        .flat_map(move |position| cached.get(sequence, position).to_vec())
                };
                self.new_positions().flat_map(written).collect()
            }
        };
        let halves = |number: &f64| [number.to_bits() >> 32, number.to_bits() & 0xffff_ffff].map(|half| half as f64);
        if ty.format == Format::I64 { numbers.iter().flat_map(halves).collect() } else { numbers }
    }

    fn new_positions(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.step.segments.iter().map(|segment| (segment.sequence, segment.start..segment.start + segment.tokens.len()))
    }
}
