//! `dsc pull`: downloads a model, and does nothing with it.

use std::path::PathBuf;

use dsc::Options;
use dsc_driver::Model;
use dsc_models::manifest::Device;
use serde_json::json;

use super::Outcome;
use super::output::{print, print_json};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A hub id, OWNER/REPO:QUANT for a GGUF model, a built-in model, or a model.toml that names one of those
    model: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn main(args: Args) -> Outcome {
    let mut options = Options::default();
    // Nothing is compiled, so the device that the model is meant for need not be here.
    options.settings.device = Some(Device::Cpu);
    let path = Model::open(&args.model, options)?.pull()?;
    if args.json {
        print_json(&json!({"path": path.display().to_string()}))
    } else {
        print(format!("{}\n", path.display()))
    }
}
