//! Runs an export's step on the CPU, to record the inputs of its launches and the results that they should give.

use std::collections::HashMap;
use std::iter::zip;
use std::ops::ControlFlow;
use std::sync::Arc;

use dsc_abi::executable::{Argument, Code, Executable};
use dsc_abi::{Dtype, Limits, PAGE_POSITIONS};
use dsc_codegen::kernel::Label;
use dsc_driver::compile::CompileError;
use dsc_ir::interp::{self, Data};
use dsc_ir::{Class, Format, Op, Products, Program, Type};
use dsc_passes::{Invocation, Location, Planned};
use dsc_runtime::{Memory, Segment, Session, SessionOptions, Weights};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::tensors::{Tensor, Tensors};
use crate::Result;
use crate::check::Observer;
use crate::noise::random_tokens;
use crate::workbench::Shape;

/// The relative errors that are allowed: for results in f32, and for results after a rounding that may flip.
const TOLERANCES: [f64; 2] = [1e-4, 1e-2];
/// The share of a result's bytes or integers that may differ, as a rounding or a tie may go either way.
const DIFFERING: f64 = 0.05;

/// Records the tensors for the launches of `code`. `planned` is the whole block, and `own` has just the exported calls
/// of its `plan`.
pub(super) fn record(
    block: &Program,
    [planned, own]: [&Planned; 2],
    code: &Executable,
    weights: Weights,
    (plan, Shape { tokens, depth, .. }): (usize, Shape),
) -> Result<Tensors> {
    let stand_in = Arc::new(dsc_codegen::link(block, planned, code.limits).map_err(CompileError::from)?);
    let limits = Limits {
        max_context: (depth + tokens).next_multiple_of(PAGE_POSITIONS).min(code.limits.max_context),
        ..code.limits
    };
    let weights = Arc::new(weights);
    let mut session =
        Session::new(stand_in.clone(), weights.clone(), SessionOptions { limits, ..SessionOptions::new(&stand_in) })?;
    let (sequence, ids) = (session.open()?, random_tokens(&session, depth + tokens, &mut ChaCha8Rng::seed_from_u64(0)));
    let pools = |memory: &Memory| Vec::from_iter((0..code.caches.len()).map(|cache| memory.pool(cache).to_vec()));

    // The KV caches are stored as they are before the first exported launch.
    let mut caches = Vec::new();
    for tokens in ids[..depth].chunks(limits.max_rows) {
        let (history, segment) = (stand_in.plan_for(tokens.len()), Segment { sequence, tokens, outputs: 0 });
        session.step_observed(history, &[segment], &mut |launch, memory| {
            if launch + 1 == stand_in.plans[history].launches.len() {
                caches = pools(memory);
            }
            ControlFlow::Continue(())
        })?;
    }
    let calls = Vec::from_iter(own.plans[0].launches.iter().flatten());
    let has_own = |launch: &Vec<Invocation>| launch.iter().any(|it| calls.iter().any(|own| own.outputs == it.outputs));
    let launches = &planned.plans[plan].launches;
    let [first, last] =
        [launches.iter().position(has_own), launches.iter().rposition(has_own)].map(|it| it.unwrap_or(0));

    let step = interp::Step {
        segments: vec![interp::Segment { sequence: 0, start: depth, tokens: ids[depth..].to_vec(), outputs: 1 }],
    };
    let (sequences, mut tensors) = ([sequence], Ok(Tensors::default()));
    let observer = Observer::new(block, &planned.plans[plan], &stand_in, &weights, &step, &sequences);
    session.step_observed(
        plan,
        &[Segment { sequence, tokens: &ids[depth..], outputs: 1 }],
        &mut |launch, memory| {
            if launch < first {
                caches = pools(memory);
            } else if launch == last {
                tensors = Recorder {
                    own,
                    code,
                    weights: &weights,
                    step: &step,
                    observer: &observer,
                    memory,
                    caches: &caches,
                }
                .all();
            }
            ControlFlow::Continue(())
        },
    )?;
    tensors
}

/// The state of the step once the last exported launch has run.
struct Recorder<'a> {
    own: &'a Planned,
    code: &'a Executable,
    weights: &'a Weights,
    step: &'a interp::Step,
    observer: &'a Observer<'a>,
    memory: &'a Memory<'a>,
    /// The pool of each KV cache before the first exported launch. It is empty if they were all zeros.
    caches: &'a [Vec<u8>],
}

impl Recorder<'_> {
    fn all(&self) -> Result<Tensors> {
        let calls = || zip(self.own.plans[0].launches.iter().flatten(), self.code.plans[0].launches.iter().flatten());
        let (mut tensors, mut interpreted) = (Tensors::default(), HashMap::<Argument, (Type, Data)>::new());
        let mut types = HashMap::new();
        for (call, _) in calls() {
            let body = &self.own.kernels[call.kernel.0].body;
            let mut argument = |(ty, &location): (&Type, &Location)| {
                let place = self.observer.argument(location);
                types.extend(place.map(|place| (place, ty.clone())));
                let earlier = place.and_then(|place| interpreted.get(&place));
                earlier.map_or_else(|| self.observer.read(ty, location, self.memory), |(_, data)| data.clone())
            };
            let arguments = Vec::from_iter(zip(body.types(body.params()), &call.inputs).map(&mut argument));
            let results = zip(body.types(&body.results), interp::evaluate(body, &arguments, self.step));
            for (place, (ty, data)) in zip(call.outputs.iter().filter_map(|&it| self.observer.argument(it)), results) {
                types.insert(place, ty.clone());
                interpreted.insert(place, (ty.clone(), data));
            }
        }
        for (call, linked) in calls() {
            let fused = &self.own.kernels[call.kernel.0];
            let labels = dsc_codegen::lower(fused, self.code.limits.max_rows).map_err(CompileError::from)?.params;
            let unlabelled = Label { name: "groups_0".to_owned(), holds: "the result of a sort".to_owned() };
            for (&argument, Label { name, holds }) in zip(&linked.arguments, labels.iter().chain([&unlabelled])) {
                let stem = name.rsplit_once('_').map_or(&**name, |(stem, _)| stem);
                let stem = stem.strip_prefix("out_").unwrap_or(stem);
                self.add(
                    &mut tensors,
                    argument,
                    (stem, holds),
                    types.get(&argument),
                    interpreted.get(&argument).map(|it| &it.1),
                )?;
            }
            self.add(
                &mut tensors,
                Argument::Runs(linked.dim),
                ("runs", "the count of rows, and their runs by sequence"),
                None,
                None,
            )?;
        }
        let Code::Cuda(code) = &self.code.code else { unreachable!("it was generated for CUDA") };
        tensors.add(
            Argument::Scratch,
            "scratch",
            Tensor::new("scratch memory", &Dtype::U8, &[code.scratch_bytes.max(1)]),
        );
        Ok(tensors)
    }

    /// Adds the tensor for `argument`, unless it is known. A buffer or a cache has a `ty`, and a result has its
    /// `value`.
    fn add(
        &self,
        tensors: &mut Tensors,
        argument: Argument,
        (stem, holds): (&str, &str),
        ty: Option<&Type>,
        value: Option<&Data>,
    ) -> Result<()> {
        if tensors.name_of(argument).is_some() {
            return Ok(());
        }
        let (dtype, shape, bytes) = match argument {
            Argument::Stack(stack) => {
                let mut addresses = Vec::new();
                for &weight in &self.code.stacks[stack] {
                    self.add(
                        tensors,
                        Argument::Weight(weight),
                        (&format!("{stem}_matrix"), "one matrix of a stack"),
                        None,
                        None,
                    )?;
                    addresses.extend(tensors.name_of(Argument::Weight(weight)).map(str::to_owned));
                }
                tensors.add(
                    argument,
                    stem,
                    Tensor { addresses, ..Tensor::new(holds, &Dtype::I64, &[self.code.stacks[stack].len()]) },
                );
                return Ok(());
            }
            Argument::Weight(index) => {
                let (weight, bytes) = (&self.code.weights[index], self.weights.bytes(index));
                match weight.format.dtype() {
                    // A block's inputs have rows for the longest step, so they are cut down to the rows of this plan.
                    Some(dtype) if weight.role == dsc_abi::executable::Role::Supplied && holds.contains("tokens[") => {
                        let shape = [&[self.own.plans[0].rows], &weight.shape[1..]].concat();
                        (dtype, shape.clone(), bytes[..bytes.len() / weight.shape[0] * shape[0]].to_vec())
                    }
                    Some(dtype) => (dtype, weight.shape.clone(), bytes.to_vec()),
                    None => {
                        (Dtype::U8, vec![weight.plane_shape().rows, weight.plane_shape().row_bytes], bytes.to_vec())
                    }
                }
            }
            _ => {
                let bytes = self.memory.contents(self.code, 0, argument)?;
                let format = ty.map_or(Format::I32, |ty| ty.format);
                let (dtype, width) = format.dtype().map_or((Dtype::U8, 1), |dtype| (dtype, format.bytes()));
                let shape = match ty.filter(|ty| ty.rows().is_some()) {
                    Some(ty) => [&[bytes.len() / ty.bytes()], &ty.shape[..]].concat(),
                    None => vec![bytes.len() / width],
                };
                (dtype, shape, bytes)
            }
        };
        let tolerance = ty.zip(value).map(|(ty, _)| if ty.format.is_real() { self.tolerance() } else { DIFFERING });
        let name = tensors.add(argument, stem, Tensor { tolerance, ..Tensor::new(holds, &dtype, &shape) });
        match (argument, value) {
            (Argument::Cache(cache), _) => {
                self.caches.get(cache).into_iter().for_each(|before| tensors.store(&name, &dtype, &shape, before));
            }
            (_, None) => tensors.store(&name, &dtype, &shape, &bytes),
            (_, Some(_)) => {}
        }
        match ty.zip(value) {
            Some((ty @ Type { class: Class::Rows(rows), .. }, value)) if ty.format.is_real() => {
                let bytes = Vec::from_iter(value.numbers().iter().flat_map(|&number| (number as f32).to_le_bytes()));
                let shape = [&[self.step.count(*rows)], &ty.shape[..]].concat();
                tensors.store(&format!("expected.{name}"), &Dtype::F32, &shape, &bytes);
            }
            // The interpreter does not know how pages and sorts lie in memory, so these are as the CPU has left them.
            Some(_) => tensors.store(&format!("expected.{name}"), &dtype, &shape, &bytes),
            None => {}
        }
        Ok(())
    }

    fn tolerance(&self) -> f64 {
        let rounds = |(_, inst): (_, &dsc_ir::Inst)| match inst.op {
            Op::Param(..) | Op::View(_) => false,
            Op::Quantize(_) => true,
            Op::Attend(options) => options.products != Products::F32,
            Op::AttendSets(options) => options.products != Products::F32,
            _ => inst.ty.format != Format::F32 && !inst.ty.format.is_integer(),
        };
        let mut calls = self.own.plans[0].launches.iter().flatten();
        TOLERANCES[usize::from(calls.any(|call| self.own.kernels[call.kernel.0].body.insts().any(rounds)))]
    }
}
