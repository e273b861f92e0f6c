//! Writes a block or a kernel out as files that need no dsc.
//!
//! For CUDA these are the source, its launches, tensors to run it on with the interpreter's results, and a script that runs
//! and checks it. Weights are random.

mod record;
mod tensors;

use std::fmt::Write;

use dsc_abi::executable::{Argument, Code, CudaLaunch};
use dsc_codegen::{cpu, cuda};
use dsc_driver::compile::{CompileError, CompileOptions};
use dsc_driver::{Chips, Model, Target};
use dsc_ir::{Program, Source};
use dsc_passes::{Plan, Planned, Switch};
use serde_json::{Value, json};

use self::record::record;
use self::tensors::Tensors;
use crate::workbench::{Shape, Subject};
use crate::{Error, Result};

const RUN: &str = include_str!("run.py");

/// How many different matrices a stack of experts gets. Its table of addresses repeats them.
const DISTINCT_EXPERTS: usize = 4;

/// The most bytes of weights that are written.
const MOST_BYTES: u64 = 2 << 30;

/// The number of tokens that are cached before the step of a block with a KV cache, unless another is asked for.
const USUAL_DEPTH: usize = 200;

/// A file's name, and its contents.
pub type File = (String, Vec<u8>);

/// The files for `subject`, which is a part of `model`, and the step that they are for. By default that is the shortest
/// step that runs the subject.
pub fn export(
    model: &Model,
    subject: &Subject,
    tokens: Option<usize>,
    depth: Option<usize>,
) -> Result<(Vec<File>, Shape)> {
    let block = with_few_experts(&subject.block);
    let definition = subject.whole.0.with_block(block.clone());
    let options = definition.compile_options();
    let mut planned = subject.plan(&block, options)?;
    let has_calls = |&plan: &usize| subject.calls(&planned, plan).next().is_some();
    let sizes = Vec::from_iter((0..planned.plans.len()).filter(has_calls).map(|plan| planned.plans[plan].rows));
    let tokens = tokens.or(sizes.first().copied()).unwrap_or(1);
    let has_caches = block.globals.iter().any(|global| global.ty.keep().is_some());
    let usual = if has_caches { USUAL_DEPTH.min(options.limits.max_context.saturating_sub(tokens)) } else { 0 };
    let (shape, outline) = (Shape { tokens, depth: depth.unwrap_or(usual), batch: 1 }, definition.clone().outline()?);
    let plan = Some(shape.plan(outline.executable())?).filter(has_calls).ok_or_else(|| Error::NotInStep {
        name: subject.kernel.clone().unwrap_or_else(|| subject.label.clone()),
        tokens,
        sizes: format!("{sizes:?}"),
    })?;
    planned.plans.iter_mut().for_each(spread_buffers);
    let own = own_launches(subject, &planned, plan);

    let stem = subject.kernel.clone().unwrap_or_else(|| subject.label.replace(['@', '.'], "_"));
    let mut files = vec![(format!("{stem}.ir"), subject.block.to_string().into_bytes())];
    let Target::Cuda(chips) = options.target else {
        files.extend(
            cpu_texts(&own, options)?.map(|(extension, text)| (format!("{stem}.{extension}"), text.into_bytes())),
        );
        return Ok((files, shape));
    };
    let bytes = outline.footprint(1).weight_bytes;
    if bytes > MOST_BYTES {
        return Err(Error::TooLargeToExport { bytes, limit: MOST_BYTES });
    }
    let generated = cuda::generate(&block, &own, options.limits, &chips.numbers()).map_err(CompileError::from)?;
    let weights = dsc_driver::load::random_weights(&model.of_block(&subject.whole.0, block.clone()), &outline)?;
    let tensors = record(&block, [&planned, &own], &generated.executable, weights, (plan, shape))?;
    let source = format!("{stem}.cu");
    let description = describe(&source, chips, shape, &generated.executable.code, &tensors);
    files.extend([
        (
            source,
            generated.standalone(&format!("{stem}, for steps of up to {} tokens", own.plans[0].rows)).into_bytes(),
        ),
        ("launch.json".to_owned(), format!("{description:#}\n").into_bytes()),
        ("tensors.safetensors".to_owned(), tensors.into_safetensors()),
        ("run.py".to_owned(), RUN.into()),
    ]);
    Ok((files, shape))
}

fn with_few_experts(block: &Program) -> Program {
    let mut block = block.clone();
    for global in &mut block.globals {
        if let Source::Stack(all) = &mut global.source {
            *all = all.iter().take(DISTINCT_EXPERTS).cycle().take(all.len()).cloned().collect();
        }
    }
    block
}

/// Gives each buffer memory of its own, so that it can become a tensor.
fn spread_buffers(plan: &mut Plan) {
    let mut end = 0;
    for buffer in &mut plan.buffers {
        buffer.bytes = end..end + buffer.bytes.len();
        end = buffer.bytes.end.next_multiple_of(64) + 64;
    }
}

/// Cuts a plan down to the calls that belong to `subject`. They are launched one after another, with no overlap.
fn own_launches(subject: &Subject, planned: &Planned, plan: usize) -> Planned {
    let mut own = planned.plans[plan].clone();
    own.launches.iter_mut().for_each(|calls| calls.retain(|call| subject.owns(planned, call)));
    own.launches.retain(|calls| !calls.is_empty());
    own.launches.iter_mut().flatten().for_each(|call| call.depends_on.clear());
    own.without = own.without.union([Switch::DependentLaunch].into_iter().collect());
    Planned { plans: vec![own], ..planned.clone() }
}

/// The text of each stage of a CPU's kernels, under the name of the stage.
fn cpu_texts(own: &Planned, options: CompileOptions) -> Result<[(&'static str, String); 3], CompileError> {
    let (mut backend, mut seen, [mut lowered, mut clif]) =
        (cpu::Backend::new()?, Vec::new(), [String::new(), String::new()]);
    for call in own.plans[0].launches.iter().flatten() {
        if !seen.contains(&call.kernel) {
            seen.push(call.kernel);
            let kernel = dsc_codegen::lower(&own.kernels[call.kernel.0], options.limits.max_rows)?;
            let written =
                writeln!(lowered, "{kernel}").and(writeln!(clif, "; {}\n{}", kernel.name, backend.clif(&kernel)));
            written.expect("a string takes any text");
        }
    }
    Ok([("fused", own.fused_text().to_string()), ("kernel", lowered), ("clif", clif)])
}

/// The contents of `launch.json`.
fn describe(source: &str, chips: Chips, shape: Shape, code: &Code, tensors: &Tensors) -> Value {
    let Code::Cuda(code) = code else { unreachable!("it was generated for CUDA") };
    let launch = |CudaLaunch { function, blocks, arguments }: &CudaLaunch| {
        let argument = |&argument: &Argument| match argument {
            Argument::Number(number) => json!(number),
            pointer => json!(tensors.name_of(pointer)),
        };
        let function = &code.functions[*function];
        json!({
            "function": function.name,
            "blocks": blocks.iter().sum::<u32>(),
            "threads": function.threads,
            "shared_bytes": function.shared_bytes,
            "arguments": arguments.iter().map(argument).collect::<Value>(),
        })
    };
    json!({
        "source": source,
        "options": cuda::nvrtc_options(chips.numbers()[0]),
        "tokens": shape.tokens,
        "depth": shape.depth,
        "launches": code.launches[0].iter().map(launch).collect::<Value>(),
        "tensors": tensors.descriptions(),
    })
}
