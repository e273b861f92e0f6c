//! `dsc bench --image`: the time that the vision tower takes for one image, against this machine's arithmetic peak.

use std::time::Instant;

use dsc::{Error, Target};
use dsc_abi::vision::Grid;
use dsc_driver::load::{Instance, start};
use dsc_driver::{Model, is_simulator};
use dsc_tools::machine::Roofline;
use dsc_tools::measure::{Phase, median};
use dsc_tools::noise::Noise;
use dsc_tools::profile::Profile;
use serde_json::json;

use super::Outcome;
use super::bench::{NO_SPEED, Timing, profile_json, profile_table, steps_json};
use super::output::{counted, print, print_json, status};

/// Parses a size such as 1920x1080.
pub(super) fn parse_size(text: &str) -> Result<[u32; 2], String> {
    let side = |text: &str| text.trim().parse().ok().filter(|side| (1..=dsc_images::MAX_SIDE).contains(side));
    let size = text.split_once(['x', 'X', '×']).and_then(|(width, height)| Some([side(width)?, side(height)?]));
    size.ok_or_else(|| {
        format!("it must be a width and a height of 1 to {} pixels, as in 1920x1080", dsc_images::MAX_SIDE)
    })
}

/// Times the tower on an image of this `size`.
pub(super) fn main(
    model: &Model,
    size: [u32; 2],
    Timing { repeat, profile: profiles, json: as_json }: Timing,
) -> Outcome {
    let Instance { compiled, mut session, .. } = start(model)?;
    let image = || format!("--image {}x{}", size[0], size[1]);
    let (tower, format) = (compiled.executable().vision.zip(compiled.definition().image_format()))
        .ok_or_else(|| Error::from(dsc_text::Error::NoVision { image: image() }))?;
    let [columns, rows] = format.sizing.canvas_size(size).map(|side| side / tower.patch);
    let image = Noise::seeded(tower, Grid { rows, columns });
    let (operations, device, threads) =
        (session.tower_operations(image.patches), session.device_name(), session.options().threads);

    let isa = session.options().isa;

    status("warming up");
    session.encode(Noise::seeded(tower, Grid { rows: 1, columns: 1 }).pixels()).map_err(Error::from)?;
    let mut times = Vec::new();
    let rounds = repeat.get();
    for round in 1..=rounds {
        let start = Instant::now();
        session.encode(image.pixels()).map_err(Error::from)?;
        times.push(start.elapsed().as_secs_f64());
        status(format_args!("round {round} of {rounds}"));
    }
    let profile =
        profiles.then(|| Profile::of_tower(&mut session, image.pixels(), [image.patches, tower.cells(image.patches)]));
    let profile = profile.transpose()?.map(|profile| [(Phase::Vision, profile)]);
    // The session's threads have to be gone before the machine is measured.
    drop(session);

    let is_simulated = is_simulator(&device);
    let (seconds, roofline) =
        (median(times).filter(|_| !is_simulated), Roofline::measure(compiled.executable(), threads));
    let (rate, peak) = (seconds.map(|seconds| operations / seconds), roofline.as_ref().map(Roofline::float_peak));
    let (patches, tokens) = (image.patches.count(), tower.cells(image.patches).span_len());
    if as_json {
        return print_json(&json!({
            "patches": patches,
            "tokens": tokens,
            "vision_seconds": seconds,
            "vision_operations_per_s": rate,
            "vision_share_of_peak": rate.zip(peak).map(|(rate, peak)| rate / peak),
            "peak_operations_per_s": peak,
            "threads": threads,
            "isa": (compiled.target() == Target::Cpu).then(|| isa.to_string()),
            "device": device,
            "profile": profile.as_ref().map(|profile| profile_json(profile, roofline.as_ref(), is_simulated)),
            "profile_steps": profile.as_ref().map(|profile| steps_json(profile)),
            "note": is_simulated.then_some(NO_SPEED),
        }));
    }
    let Some((seconds, rate)) = seconds.zip(rate) else {
        return print(format_args!("{} ran on {device}\n{NO_SPEED}\n", model.name()));
    };
    let share = peak
        .map(|peak| format!(", {:.0}% of the measured arithmetic peak, {:.1} Gop/s", 100.0 * rate / peak, peak / 1e9));
    print(format_args!(
        "{} on {device}{}\n{patches} patches give {tokens} tokens in {seconds:.3} s: {:.1} Gop/s{}\n{}",
        model.name(),
        if compiled.target() == Target::Cpu { format!(", {}", counted(threads, "thread")) } else { String::new() },
        rate / 1e9,
        share.unwrap_or_default(),
        profile.map(|[(phase, profile)]| profile_table(phase, &profile, roofline.as_ref())).unwrap_or_default()
    ))
}
