//! `dsc doctor`: what this machine offers, what it lacks, and how to get that.

use dsc::{Isa, Notify, Options};
use dsc_codegen::cuda::chip_for;
use dsc_driver::choose_target;
use dsc_driver::compile::{self, CompileError};
use dsc_runtime::cuda::{DeviceInfo, chip, driver_version, nccl_version, probe};
use dsc_runtime::{Topology, available_memory, cpu_name};
use indicatif::DecimalBytes;
use miette::Diagnostic;
use serde_json::{Value, json};

use super::Outcome;
use super::advice::advice;
use super::output::{counted, print, print_json, row, table};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// One part of the report, both as rows of a table and as the JSON under its `key`.
struct Finding {
    key: &'static str,
    rows: Vec<Vec<String>>,
    json: Value,
}

/// Prints the report, which succeeds whatever is missing.
pub(super) fn main(args: Args) -> Outcome {
    let findings = [cpu(), topology(), memory(), driver(), nvrtc(), nccl(), mpi(), default_target()?];
    if args.json {
        return print_json(&findings.into_iter().map(|finding| (finding.key, finding.json)).collect());
    }
    print(table(&findings.into_iter().flat_map(|finding| finding.rows).collect::<Vec<_>>(), 2))
}

fn cpu() -> Finding {
    let (name, threads) = (cpu_name(), Options::default().thread_count());
    let supported: Vec<String> = Isa::supported().iter().map(ToString::to_string).collect();
    let (isa, amx_refused) = (Isa::detect().to_string(), Isa::is_amx_refused());
    let refusal = if amx_refused { "; the system does not let programs use this CPU's AMX" } else { "" };
    Finding {
        key: "cpu",
        rows: vec![
            row!["cpu", format!("{name}, {}", counted(threads, "thread"))],
            row!["features", format!("{}; {isa} is used{refusal}", supported.join(", "))],
        ],
        json: json!({"name": name, "threads": threads, "isa": isa, "supported": supported, "amx_refused": amx_refused}),
    }
}

fn topology() -> Finding {
    let topology = Topology::detect();
    let (nodes, cores, efficiency) = (topology.nodes(), topology.cores(), topology.efficiency_cores());
    let (cpus, pinned) = (topology.cpus(), topology.pinned_threads(topology.default_threads()));
    let text = format!(
        "{}, {}{}, {}; {} pinned; huge pages {}",
        counted(nodes, "NUMA node"),
        counted(cores, "core"),
        if efficiency > 0 { format!(" ({efficiency} for efficiency)") } else { String::new() },
        counted(cpus, "CPU"),
        counted(pinned, "thread"),
        if topology.huge_page_bytes().is_some() { "allowed" } else { "off" },
    );
    let json = json!({
        "nodes": nodes,
        "cores": cores,
        "efficiency_cores": efficiency,
        "cpus": cpus,
        "pinned_threads": pinned,
        "huge_page_bytes": topology.huge_page_bytes(),
    });
    Finding { key: "topology", rows: vec![row!["topology", text]], json }
}

fn memory() -> Finding {
    let available = available_memory();
    let text = available.map_or("unknown".to_owned(), |bytes| format!("{} available", DecimalBytes(bytes)));
    Finding { key: "memory", rows: vec![row!["memory", text]], json: json!({"available_bytes": available}) }
}

fn driver() -> Finding {
    let driver = match probe() {
        Ok(driver) => driver,
        Err(problem) => return missing("driver", &problem),
    };
    let version = driver.version.to_string();
    let (mut rows, mut devices) = (vec![row!["driver", format!("CUDA {version}")]], Vec::new());
    for (index, &DeviceInfo { ref name, sm, total_bytes, free_bytes, is_unified }) in driver.devices.iter().enumerate()
    {
        let is_supported = chip_for(sm).is_some();
        let shared = if is_unified { ", shared with the host" } else { "" };
        let memory = format!("{} free of {}{shared}", DecimalBytes(free_bytes), DecimalBytes(total_bytes));
        let verdict = if is_supported { "" } else { "; dsc has no code for this chip" };
        rows.push(row![format!("gpu {index}"), format!("{name}, sm_{sm}, {memory}{verdict}")]);
        devices.push(json!({
            "name": name,
            "sm": sm,
            "total_bytes": total_bytes,
            "free_bytes": free_bytes,
            "unified_memory": is_unified,
            "supported": is_supported,
        }));
    }
    Finding { key: "driver", rows, json: json!({"version": version, "devices": devices}) }
}

fn nvrtc() -> Finding {
    let usable = compile::nvrtc().and_then(|nvrtc| {
        let suits = driver_version().map_or(Ok(()), |driver| nvrtc.ensure_suits(driver));
        let knows = chip().ok().and_then(chip_for).map_or(Ok(()), |sm| nvrtc.ensure_knows(sm));
        suits.and(knows).map(|()| nvrtc).map_err(CompileError::NoNvrtc)
    });
    match usable {
        Ok(nvrtc) => {
            let (version, path) = (nvrtc.version().to_string(), nvrtc.path().display().to_string());
            let rows = vec![row!["nvrtc", format!("{version}, {path}")]];
            Finding { key: "nvrtc", rows, json: json!({"version": version, "path": path}) }
        }
        Err(problem) => missing("nvrtc", &problem),
    }
}

fn nccl() -> Finding {
    match nccl_version() {
        Ok(code) => {
            let version = format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
            Finding { key: "nccl", rows: vec![row!["nccl", version]], json: json!({"version": version}) }
        }
        Err(problem) => missing("nccl", &problem),
    }
}

fn mpi() -> Finding {
    let is_built_in = cfg!(feature = "mpi");
    let text = if is_built_in { "built in" } else { "not built in; ranks under mpirun need `--features mpi`" };
    Finding { key: "mpi", rows: vec![row!["mpi", text]], json: json!({"built_in": is_built_in}) }
}

fn default_target() -> Outcome<Finding> {
    // The findings before this one say why a GPU is unusable.
    let target = choose_target(None, &Notify::new(drop))?.to_string();
    Ok(Finding { key: "default_target", rows: vec![row!["default target", target]], json: json!(target) })
}

fn missing(key: &'static str, problem: &dyn Diagnostic) -> Finding {
    let help = advice(problem);
    let help_row = help.iter().map(|help| row!["", format!("help: {help}")]);
    let rows = [row![key, problem]].into_iter().chain(help_row).collect();
    Finding { key, rows, json: json!({"problem": problem.to_string(), "help": help}) }
}
