//! `dsc compile`: writes an artifact, or prints one stage of the compiler.

use std::path::{Path, PathBuf};

use dsc::Options;
use dsc_abi::cuda::{Cubin, EntryPoint};
use dsc_abi::executable::{Code, CudaCode};
use dsc_codegen::cuda::resident_blocks;
use dsc_driver::compile::{Stage, emit};
use dsc_driver::load::{quantize_ahead, save_bundle};
use dsc_driver::{Compiled, Model, Overwrite};
use serde_json::{Value, json};

use super::Outcome;
use super::flags::ModelFlags;
use super::output::{counted, print, print_json};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The file to write [default: the model's name with .dsc, in the current folder]
    #[arg(short, long, value_name = "FILE.dsc")]
    output: Option<PathBuf>,
    /// Print this stage instead of writing a file
    #[arg(long, value_name = "STAGE", conflicts_with = "output")]
    emit: Option<Stage>,
    /// Put the weights and the tokenizer in the file too, so that it needs no checkpoint
    #[arg(long, conflicts_with_all = ["emit", "random_weights"])]
    bundle: bool,
    /// Replace the output even if it is a bundle of other weights, or not an artifact
    #[arg(long, conflicts_with = "emit")]
    force: bool,
    /// Plan memory for the logits of a whole chunk, which makes `run --logits-out` fast
    #[arg(long)]
    all_logits: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

pub(super) fn main(args: Args) -> Outcome {
    let model = args.model.open_to_compile(Options { all_logits: args.all_logits, ..Options::default() })?;
    if let Some(stage) = args.emit {
        let definition = model.define()?;
        let text = emit(&definition.program(), definition.compile_options(), stage)?;
        return if args.json { print_json(&json!({"text": text})) } else { print(text) };
    }

    let path = args.output.unwrap_or_else(|| default_output(&model));
    let overwrite = if args.force { Overwrite::Always } else { Overwrite::IfNothingIsLost };
    let compiled = if args.bundle { save_bundle(&model, &path, overwrite)? } else { save(&model, &path, overwrite)? };

    let executable = compiled.executable();
    if args.json {
        let mut report = json!({
            "artifact": path.display().to_string(),
            "target": compiled.target(),
            "kernels": executable.kernels.len(),
        });
        match &executable.code {
            Code::Cpu(code) => {
                report["architecture"] = json!(code.architecture);
                report["features"] = json!(code.features);
            }
            Code::Cuda(code) => report["entry_points"] = entry_points(code),
        }
        return print_json(&report);
    }
    let kernels = counted(executable.kernels.len(), "kernel");
    print(format_args!("wrote {}: {kernels} for {}\n", path.display(), target(&compiled)))
}

/// The resources of each entry point on each chip, as its cubin records them.
fn entry_points(code: &CudaCode) -> Value {
    let pairs = code.chips.iter().flat_map(|chip| code.functions.iter().map(move |function| (chip, function)));
    let described = pairs.filter_map(|(chip, function)| {
        let cubin = Cubin::read(chip.modules.get(function.module)?)?;
        let EntryPoint { name, registers, frame_bytes } = cubin.entry_point(&function.name)?;
        Some(json!({
            "name": name,
            "sm": chip.sm,
            "registers": registers,
            "frame_bytes": frame_bytes,
            "shared_bytes": function.shared_bytes,
            "resident_blocks": resident_blocks(chip.sm, registers, function.shared_bytes),
        }))
    });
    described.collect()
}

fn save(model: &Model, path: &Path, overwrite: Overwrite) -> dsc::Result<Compiled> {
    // A file that must not be replaced is found out before the model is compiled.
    overwrite.allow_artifact(path)?;
    let compiled = model.define()?.compile(&model.options().notify)?;
    quantize_ahead(model, compiled.definition())?;
    compiled.save_over(path, overwrite).map(|()| compiled)
}

/// Describes the machines that `compiled` runs on.
pub(super) fn target(compiled: &Compiled) -> String {
    match &compiled.executable().code {
        Code::Cpu(code) if code.features.is_empty() => format!("cpu ({})", code.architecture),
        Code::Cpu(code) => format!("cpu ({} with {})", code.architecture, code.features.join(", ")),
        Code::Cuda(_) => compiled.target().to_string(),
    }
}

/// The default name of the output file. A model given as a file gives its stem, except that a checkpoint's files give
/// their folder's name. Any other model's name keeps its dots.
fn default_output(model: &Model) -> PathBuf {
    let given = Path::new(model.name());
    let path = std::path::absolute(given).unwrap_or_else(|_| given.to_owned());
    let name = match path.extension().filter(|_| path.is_file()) {
        Some(extension) if extension == "json" || extension == "safetensors" => path.parent().and_then(Path::file_name),
        Some(_) => path.file_stem(),
        None => path.file_name(),
    };
    Path::new(name.unwrap_or("model".as_ref())).with_added_extension("dsc")
}
