//! Reads a kernel's operands and results out of a running step, in the interpreter's terms.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use dsc_ir::interp::{Cached, Data, Sorted, Step};
use dsc_ir::{Class, GlobalId, Keep, Program, Source, Type};
use dsc_passes::{Invocation, Kernel, Location, Plan};
use dsc_runtime::abi::PAGE_POSITIONS;
use dsc_runtime::executable::Executable;
use dsc_runtime::{Memory, SequenceId, Weights};

use super::KernelReport;
use super::judge::{Verdict, judge};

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

    /// Judges the results that `invocation` has just left in `memory`.
    pub(super) fn judge(
        &self,
        name: &str,
        kernel: &Kernel,
        invocation: &Invocation,
        memory: &Memory,
    ) -> Verdict<KernelReport> {
        if self.step.count(kernel.rows) == 0 {
            return Verdict::NoResults;
        }
        let body = &kernel.body;
        let read = |values, locations: &[Location]| -> Vec<Data> {
            body.types(values)
                .into_iter()
                .zip(locations)
                .map(|(ty, &location)| self.read(ty, location, memory))
                .collect()
        };
        let (arguments, actual) = (read(body.params(), &invocation.inputs), read(&body.results, &invocation.outputs));
        let (plan_rows, depth) = (self.plan.rows, self.step.segments[0].start);
        judge(body, &arguments, &actual, self.step).map(|[error, tolerance]| KernelReport {
            kernel: name.to_owned(),
            plan_rows,
            depth,
            error,
            tolerance,
        })
    }

    pub(super) fn read(&self, ty: &Type, location: Location, memory: &Memory) -> Data<'a> {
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

    fn new_positions(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.step.segments.iter().map(|segment| (segment.sequence, segment.start..segment.start + segment.tokens.len()))
    }
}
