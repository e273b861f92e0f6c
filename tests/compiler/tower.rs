//! Compares the vision tower with the reference's, from an image's file to its embeddings.

use std::ops::ControlFlow;

use dsc::{Image, Target};
use dsc_abi::executable::Argument;
use dsc_abi::{Entry, Limits};
use dsc_driver::compile::{CompileOptions, Numerics, compile, debug_info};
use dsc_images::Sizing;
use dsc_ir::Format;
use dsc_passes::{Invocation, Passes};
use dsc_runtime::{Pixels, Segment};
use safetensors::SafeTensors;

use crate::support::{case_weights, data, largest_difference, program_in_formats_of, session, tiny};

const CASE: &str = "v41-vision";
const SIZING: Sizing = Sizing { patch: 14, cell: 3, max_tokens: 28, min_pixels: 4900, max_aspect: None };
const TOLERANCE: f64 = 0.0001;

pub(crate) fn assert_tower_conforms(target: Target, fuse: bool) {
    let limits = Limits { max_context: 256, max_batch: 1, max_rows: 1, max_outputs: 1 };
    let options = CompileOptions { target, limits, passes: Passes::fusing(fuse) };
    let seeing = tiny(CASE).with_tower(tiny(CASE).configured_tower().ok()).unwrap();
    let executable = compile(&program_in_formats_of(CASE, &seeing, Numerics::EXACT), options).unwrap();
    // The reference's tower ends with the final norm.
    let (planned, plan) = (debug_info(&executable).unwrap().planned, executable.plan_of(Entry::Vision, 1).unwrap());
    let is_norm = |calls: &Vec<Invocation>| planned.kernels[calls[0].kernel.0].body.name.starts_with("patch_norm");
    let last_norm = planned.plans[plan].launches.iter().rposition(is_norm).unwrap();
    let norm = &executable.plans[plan].launches[last_norm][0];
    let Argument::Arena { offset, .. } = norm.arguments[0] else { panic!("{norm:?}") };

    let weights = case_weights(CASE, &executable);
    let (mut session, file) =
        (session(executable, weights), std::fs::read(data(CASE).join("expected.safetensors")).unwrap());
    let (expected, sequence) = (SafeTensors::deserialize(&file).unwrap(), session.open().unwrap());
    for name in ["large", "plain", "small", "alpha", "tall", "wide"] {
        let tensor = |part| expected.tensor(&format!("image.{name}.{part}")).unwrap();
        let assert_close = |found: &[f32], part| {
            let error = largest_difference(found, Format::F32.decode(tensor(part).data()).into_iter());
            assert!(error <= TOLERANCE, "{part} of {name} is off by {error}");
        };
        let canvas = SIZING.draw(&Image::open(data(CASE).join(format!("{name}.png"))).unwrap()).unwrap();
        assert_eq!([canvas.height, canvas.width, 3], tensor("pixels").shape(), "{name}");
        assert!(canvas.rgb == tensor("pixels").data(), "the pixels of {name} differ");

        let (pixels, mut patches) =
            (Pixels { width: canvas.width, height: canvas.height, rgb: &canvas.rgb }, Vec::new());
        session
            .encode_observed(pixels, &mut |launch, memory| {
                if launch == last_norm {
                    patches = Format::F32.decode(&memory.arena()[offset..][..tensor("tower").data().len()]);
                }
                ControlFlow::Continue(())
            })
            .unwrap();
        assert_close(&Vec::from_iter(patches.into_iter().map(|number| number as f32)), "tower");
        let whole = session.encode(pixels).unwrap();
        assert_close(&whole.numbers, "embeddings");

        // Other steps between the tower's launches change nothing.
        if name == "small" {
            session.begin_encoding(pixels).unwrap();
            let sliced = std::iter::repeat_with(|| {
                session.step(&[Segment { sequence, tokens: &[5], outputs: 1 }]).unwrap();
                session.continue_encoding(0.0).unwrap()
            });
            let (slices, sliced) = sliced.enumerate().find_map(|(nth, done)| Some((nth, done?))).unwrap();
            assert!(slices > last_norm && sliced == whole);
        }
    }
}
