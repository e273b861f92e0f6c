//! `dsc plan --fit`: whether a model fits some GPUs, and in which layout.

use dsc::settings::{Device, ExpertPlacement, WeightFormat};
use dsc::{Error, Options, Settings};
use dsc_tools::fit::{Arrangement, Machine, Rates, fit};
use indicatif::DecimalBytes;
use serde_json::json;

use super::Outcome;
use super::flags::ModelFlags;
use super::output::{counted, print, print_json, row, table};

pub(super) fn main(model: ModelFlags, machine: &Machine, as_json: bool) -> Outcome {
    let settings = Settings { device: Some(Device::Cuda(Vec::new())), ..Settings::default() };
    let model = match model.try_open(Options { settings, ..Options::default() })? {
        // The user need not have given that flag.
        Err(Error::Conflict { compiled, .. }) if compiled == "--target cpu" => {
            return Err(dsc_tools::Error::FitNeedsCuda.into());
        }
        opened => opened?,
    };
    let (name, is_q4) = (model.name().to_owned(), model.options().settings.weights == Some(WeightFormat::Q4));
    let all = fit(model, machine)?;
    let best = all.first().filter(|best| best.fits);
    if as_json {
        return print_json(&json!({"fits": best.is_some(), "recommended": best, "layouts": all, "machine": machine}));
    }
    let gpus = format!("{} of {}", counted(machine.gpus, "GPU"), DecimalBytes(machine.gpu_bytes));
    let verdict = match best {
        Some(best) => format!("{name} fits {gpus}. Use {}", flags(best)),
        None if all[0].layout.ranks() > machine.gpus => {
            format!("{name} does not fit {gpus}: it is compiled for {}. Compile it for fewer.", all[0].layout.ranks())
        }
        None if all.iter().any(|it| it.host_bytes > machine.host_bytes) => {
            format!("{name} does not fit: the host cannot hold the ranks' copies of split experts. Leave --ep out.")
        }
        None => {
            let quantize = if is_q4 { "" } else { "--weights q4, or " };
            format!(
                "{name} does not fit {gpus}. Try compiling with {quantize}a lower --max-context or --prefill-chunk."
            )
        }
    };
    let line = |it: &Arrangement| {
        let [device, host, disk] = [it.device_bytes, it.host_bytes, it.disk_bytes].map(DecimalBytes);
        let speed =
            if it.fits { format!("{:.1}", it.predicted_decode_tokens_per_s) } else { "does not fit".to_owned() };
        row![flags(it), device, host, disk, speed]
    };
    let heading = row!["layout", "each GPU", "host", "disk", "predicted tokens/s"];
    let rows: Vec<_> = [heading].into_iter().chain(all.iter().map(line)).collect();
    print(format_args!("{verdict}\n\n{}\n{}", table(&rows, 1), assumptions(machine)))
}

fn flags(Arrangement { layout, experts, .. }: &Arrangement) -> String {
    match (layout.ranks(), experts) {
        (1, _) => format!("--experts {experts}"),
        (_, ExpertPlacement::Device) => layout.to_string(),
        _ => format!("{layout} --experts {experts}"),
    }
}

fn assumptions(machine: &Machine) -> String {
    let Rates { gpu_bytes_per_s, host_bytes_per_s, disk_bytes_per_s, link_bytes_per_s, collective_seconds } =
        machine.rates;
    let [gpu, host, disk, link] =
        [gpu_bytes_per_s, host_bytes_per_s, disk_bytes_per_s, link_bytes_per_s].map(|rate| rate / 1e9);
    format!(
        "A model may take {} of a GPU, and the host has {}.\n\
         Speeds are bounds for one sequence, not measurements; --dp groups share only the host. They assume\n\
         {gpu} GB/s on a GPU, {host} on the host, {disk} from disk, {link} between GPUs, and {:.0} us for a collective.\n",
        DecimalBytes(machine.usable_bytes()),
        DecimalBytes(machine.host_bytes),
        1e6 * collective_seconds
    )
}
