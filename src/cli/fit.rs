//! `dsc plan --fit`: whether a model fits a machine, and the command that runs it there.

use std::env;

use dsc::settings::{Device, ExpertPlacement, WeightFormat};
use dsc::{Error, Options, Settings};
use dsc_tools::fit::{Arrangement, Machine, Rates, fit};
use indicatif::DecimalBytes;
use serde_json::json;

use super::Outcome;
use super::flags::ModelFlags;
use super::output::{counted, print, print_json, row, table};

pub(super) fn main(model: ModelFlags, machine: &Machine, as_json: bool) -> Outcome {
    let device = if machine.gpus == 0 { Device::Cpu } else { Device::Cuda(Vec::new()) };
    let settings = Settings { device: Some(device), ..Settings::default() };
    let model = match model.try_open(Options { settings, ..Options::default() })? {
        // The user need not have given that flag.
        Err(Error::Conflict { compiled, .. })
            if compiled.starts_with("--target") && (compiled == "--target cpu") != (machine.gpus == 0) =>
        {
            return Err(
                if machine.gpus == 0 { dsc_tools::Error::FitNeedsCpu } else { dsc_tools::Error::FitNeedsCuda }.into()
            );
        }
        opened => opened?,
    };
    model.ensure_whole()?;
    let (name, is_compiled) = (model.name().to_owned(), model.artifact().is_some());
    let all = fit(model, machine)?;
    let best = all.first().filter(|best| best.runs);
    let command = best.map(|best| command(&if is_compiled { Vec::new() } else { flags(best, machine) }));
    let (fitting, from_disk) = (best.filter(|best| best.fits), best.filter(|best| !best.fits));
    if as_json {
        return print_json(&json!({
            "fits": fitting.is_some(),
            "recommended": fitting,
            "from_disk": from_disk,
            "command": command,
            "layouts": all,
            "machine": machine,
        }));
    }
    let line = |it: &Arrangement| {
        let [device, cache, host, disk] =
            [it.device_bytes, it.expert_cache_bytes, it.host_bytes, it.disk_bytes].map(DecimalBytes);
        let speed = match (it.runs, it.fits, it.predicted_decode_tokens_per_s) {
            (false, ..) => "does not run".to_owned(),
            (true, false, speed) => format!("from disk, {speed:.1}"),
            (true, true, speed) => format!("{speed:.1}"),
        };
        row![flags(it, machine).join(" "), device, cache, host, disk, speed]
    };
    let heading = row!["layout", "each GPU", "cached experts", "host", "disk", "predicted tokens/s"];
    let rows: Vec<_> = [heading].into_iter().chain(all.iter().map(line)).collect();
    let ending = command.map(|command| format!("\n{command}\n")).unwrap_or_default();
    print(format_args!("{}\n\n{}\n{}{ending}", verdict(&name, &all, machine), table(&rows, 1), assumptions(machine)))
}

fn verdict(name: &str, all: &[Arrangement], machine: &Machine) -> String {
    let (best, memory) = (&all[0], format!("{} of memory", DecimalBytes(machine.host_bytes)));
    let place = match machine.gpus {
        0 => memory,
        gpus if machine.gpu_rooms.iter().all(|&room| room == machine.gpu_rooms[0]) => {
            format!("{} of {} and {memory}", counted(gpus, "GPU"), DecimalBytes(machine.gpu_bytes))
        }
        gpus => format!("{gpus} GPUs and {memory}"),
    };
    let quantized = if best.weights == WeightFormat::Native { String::new() } else { format!(" in {}", best.weights) };
    let devices = best.layout.ranks().max(best.split.map_or(1, |split| split.devices()));
    match best {
        Arrangement { fits: true, .. } => format!("{name} fits {place}{quantized}."),
        Arrangement { runs: true, disk_bytes, predicted_decode_tokens_per_s: speed, .. } => format!(
            "{name} does not fit {place}. It would run{quantized} with {} left on disk, at a predicted {speed:.1} tokens/s.",
            DecimalBytes(*disk_bytes)
        ),
        _ if devices > machine.gpus.max(1) && machine.gpus > 0 => {
            format!("{name} does not fit {place}: it is for {devices}. Use fewer.")
        }
        _ if best.layout.ranks() > 1 && all.iter().any(|it| it.host_bytes > machine.host_room) => {
            format!("{name} does not fit: the host cannot hold the ranks' copies of split experts. Leave --ep out.")
        }
        _ => format!("{name} does not fit {place}. Try compiling with a lower --max-context or --prefill-chunk."),
    }
}

/// The flags that ask for an arrangement, each with its value.
fn flags(&Arrangement { weights, layout, experts, split, .. }: &Arrangement, machine: &Machine) -> Vec<String> {
    let ranks =
        [("tp", layout.tp), ("dp", layout.dp), ("ep", layout.ep)].map(|(name, ranks)| format!("--{name} {ranks}"));
    let mut flags = Vec::from_iter((machine.gpus == 0).then(|| "--target cpu".to_owned()));
    flags.extend(ranks.into_iter().filter(|_| layout.ranks() > 1));
    let names_experts = machine.gpus > 0 && (layout.ranks() == 1 || experts == ExpertPlacement::Host);
    flags.extend(names_experts.then(|| format!("--experts {experts}")));
    flags.extend(split.map(|split| format!("--split {split}")));
    flags.extend((weights != WeightFormat::Native).then(|| format!("--weights {weights}")));
    flags
}

/// Rewrites the user's `dsc plan` command as a `dsc run` command, in which `flags` replace any of the same names.
fn command(flags: &[String]) -> String {
    let names: Vec<&str> = flags.iter().filter_map(|flag| flag.split(' ').next()).chain(["--fit"]).collect();
    let mut given =
        env::args_os().map(|word| word.to_string_lossy().into_owned()).skip_while(|word| word != "plan").skip(1);
    let mut words = vec!["dsc".to_owned(), "run".to_owned()];
    while let Some(word) = given.next() {
        match word.split_once('=').map_or(&word[..], |(name, _)| name) {
            name if names.contains(&name) && name == word => drop(given.next()),
            name if names.contains(&name) || name == "--json" => {}
            _ => words.push(shlex::try_quote(&word).expect("an argument holds no zero").into_owned()),
        }
    }
    [&words, flags, &["--prompt Hello".to_owned()]].concat().join(" ")
}

fn assumptions(machine: &Machine) -> String {
    let Rates { gpu_bytes_per_s, host_bytes_per_s, disk_bytes_per_s, link_bytes_per_s, collective_seconds } =
        machine.rates;
    let [gpu, host, disk, link] =
        [gpu_bytes_per_s, host_bytes_per_s, disk_bytes_per_s, link_bytes_per_s].map(|rate| rate / 1e9);
    let memory = DecimalBytes(machine.host_room);
    let start = "Speeds are bounds for one sequence, not measurements. They assume evenly chosen experts,";
    match machine.gpu_rooms.iter().min() {
        None => format!("A model may take {memory}.\n{start}\n{host} GB/s from memory and {disk} from disk.\n"),
        Some(&room) => format!(
            "A model may take {} of a GPU, and {memory} of the host.\n{start}\n\
             {gpu} GB/s on a GPU, {host} on the host, {disk} from disk, {link} between GPUs, and {:.0} us for a collective.\n",
            DecimalBytes(room),
            1e6 * collective_seconds
        ),
    }
}
