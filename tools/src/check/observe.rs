//! Reads a kernel's operands and results out of a running step, in the interpreter's terms.

use std::collections::HashMap;
use std::iter::zip;
use std::ops::Range;
use std::rc::Rc;

use dsc_abi::executable::{Argument, Executable};
use dsc_abi::{PAGE_POSITIONS, PlaneBytes};
use dsc_ir::interp::{Cached, Data, Sorted, Step};
use dsc_ir::{Class, GlobalId, Program, Retention, Source, Type};
use dsc_passes::{Invocation, Kernel, Location, Plan};
use dsc_runtime::cuda::{CallSite, SpotChecker};
use dsc_runtime::{Memory, SequenceId, Weights};

use super::judge::{Verdict, judge, judge_part};
use super::sample::{Coverage, Written};
use super::{CheckError, Deviation, KernelReport};

/// A reader of one step's tensors.
pub(crate) struct Observer<'a> {
    program: &'a Program,
    plan: &'a Plan,
    weights: HashMap<String, PlaneBytes<'a>>,
    step: &'a Step,
    sequences: &'a [SequenceId],
}

impl<'a> Observer<'a> {
    pub(crate) fn new(
        program: &'a Program,
        plan: &'a Plan,
        executable: &'a Executable,
        weights: &'a Weights,
        step: &'a Step,
        sequences: &'a [SequenceId],
    ) -> Self {
        let named = executable.weights.iter().enumerate().map(|(index, weight)| (weight.label(), weights.plane(index)));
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
        let arguments = self.read_all(body.types(body.params()), &invocation.inputs, memory);
        let actual = self.read_all(body.types(&body.results), &invocation.outputs, memory);
        judge(body, &arguments, &actual, self.step).map(|found| self.report(name, found, None))
    }

    /// Has `spot_checker` repeat a call on the simulator, and judges what that writes. The call is named by its plan,
    /// its launch and its index in that.
    pub(super) fn judge_sample(
        &self,
        name: &str,
        kernel: &Kernel,
        [plan, launch, call]: [usize; 3],
        memory: &Memory,
        spot_checker: &mut SpotChecker,
    ) -> Result<Verdict<KernelReport>, CheckError> {
        if self.step.count(kernel.rows) == 0 {
            return Ok(Verdict::NoResults);
        }
        let (body, invocation) = (&kernel.body, &self.plan.launches[launch][call]);
        let results: Vec<Argument> =
            invocation.outputs.iter().filter_map(|&location| self.argument(location)).collect();
        let sampled = spot_checker.repeat(CallSite { plan, launch, call, results: &results }, memory)?;

        let types = body.types(&body.results);
        let [before, after] =
            [sampled.before, sampled.after].map(|memory| self.read_all(types.clone(), &invocation.outputs, &memory));
        let between = |(ty, (before, after))| Written::between(ty, before, after, self.step);
        let written: Vec<Written> = zip(types, zip(&before, &after)).map(between).collect();
        let mut total = Coverage { compared: 0, numbers: 0 };
        for Coverage { compared, numbers } in written.iter().map(Written::coverage) {
            if compared == 0 && numbers > 0 {
                return Err(CheckError::NothingWritten(name.to_owned()));
            }
            total = Coverage { compared: total.compared + compared, numbers: total.numbers + numbers };
        }
        let arguments = self.read_all(body.types(body.params()), &invocation.inputs, memory);
        let verdict = judge_part(body, &arguments, &after, Some(&written), self.step);
        Ok(verdict.map(|found| self.report(name, found, Some(total))))
    }

    fn report(&self, name: &str, [error, tolerance]: [Deviation; 2], sample: Option<Coverage>) -> KernelReport {
        let (plan_rows, depth) = (self.plan.rows, self.step.segments[0].start);
        KernelReport { kernel: name.to_owned(), plan_rows, depth, error, tolerance, sample }
    }

    /// The runtime's argument for `location`, if kernels can write there.
    pub(crate) fn argument(&self, location: Location) -> Option<Argument> {
        match location {
            Location::Global(id) => {
                self.program.globals[id.0].ty.keep().map(|_| Argument::Cache(self.cache_number(id)))
            }
            Location::Buffer(id) => {
                let bytes = &self.plan.buffers[id.0].bytes;
                Some(Argument::Arena { offset: bytes.start, bytes: bytes.len() })
            }
        }
    }

    fn cache_number(&self, id: GlobalId) -> usize {
        self.program.globals[..id.0].iter().filter(|earlier| matches!(earlier.source, Source::Cache(_))).count()
    }

    fn read_all(&self, types: Vec<&Type>, locations: &[Location], memory: &Memory) -> Vec<Data<'a>> {
        zip(types, locations).map(|(ty, &location)| self.read(ty, location, memory)).collect()
    }

    pub(crate) fn read(&self, ty: &Type, location: Location, memory: &Memory) -> Data<'a> {
        let buffer = match location {
            Location::Global(id) => return self.global(id, memory),
            Location::Buffer(id) => &memory.arena()[self.plan.buffers[id.0].bytes.clone()],
        };
        match ty.class {
            Class::Rows(rows) => Data::Dense(ty.format.decode(&buffer[..self.step.count(rows) * ty.bytes()]).into()),
            Class::Groups(dim) => {
                let numbers: Vec<usize> = ty.format.decode(buffer).into_iter().map(|number| number as usize).collect();
                let (starts, permutation) = numbers.split_at(ty.shape[1] + 1);
                let slots = permutation.iter().step_by(2).take(self.step.count(dim.into()) * ty.shape[0]);
                Data::Groups(Rc::new(Sorted { starts: starts.to_vec(), slots: slots.copied().collect() }))
            }
            Class::Fixed | Class::Stack(_) | Class::Cache(_) => unreachable!("these are globals"),
        }
    }

    fn global(&self, id: GlobalId, memory: &Memory) -> Data<'a> {
        let global = &self.program.globals[id.0];
        if let (Source::Activation(name), Some(rows)) = (&global.source, global.ty.rows()) {
            return Data::Dense(
                global.ty.format.decode(&self.weights[name].bytes[..self.step.count(rows) * global.ty.bytes()]).into(),
            );
        }
        if !matches!(global.source, Source::Cache(_)) {
            return Data::of_global(global, |name| self.weights[name]);
        }
        let cache = self.cache_number(id);
        let (cached, ty) = (Cached::default(), &global.ty);
        let (keep, row_bytes) = (ty.keep().expect("it is a cache"), ty.bytes() / ty.shape[0]);
        for (sequence, new) in self.new_positions() {
            let oldest = keep.window().map_or(0, |window| new.start.saturating_sub(window - 1));
            for position in (oldest..new.end).filter(|&position| keep.stores(position)) {
                let bytes = memory.cached(cache, self.sequences[sequence], position);
                let nth = if let Retention::Every(run) = keep { position % PAGE_POSITIONS / run } else { 0 };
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
