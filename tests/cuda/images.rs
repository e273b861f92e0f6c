//! Tests the vision tower, and images in the main model, on the simulator.

use dsc::{Chips, Target};

use crate::pictures::VISION;
use crate::sandbox::Sandbox;
use crate::simulator::isolated;
use crate::tower::assert_tower_conforms;

#[test]
fn the_tower_gives_the_expected_embeddings() {
    isolated("images::the_tower_gives_the_expected_embeddings", || {
        assert_tower_conforms(Target::Cuda(Chips::new(&[90]).unwrap()), true);
    });
}

#[test]
fn chats_with_images_conform_under_any_chunking() {
    let sandbox = Sandbox::with(&[VISION]);
    let limits = "--max-context 256 --prefill-chunk 128 --all-logits";
    sandbox.simulate(&format!("compile {VISION} --exact --target cuda:sm_90 {limits}"), &[]).succeeded();
    for (chat, chunk) in (0..3).flat_map(|chat| [1, 7, 128].map(|chunk| (chat, chunk))) {
        let run = format!("run {VISION}.dsc --prefill-chunk {chunk}");
        sandbox.assert_sees(chat, if chunk == 128 { 16 } else { 2 }, |flags| {
            sandbox.simulate(&format!("{run} {flags}"), &[])
        });
    }
}

#[test]
fn images_are_seen_with_layers_on_the_host_and_two_gpus() {
    let sandbox = Sandbox::with(&[VISION]);
    let run = format!("run {VISION} --exact --target cuda:sm_90 --max-context 128 --prefill-chunk 16 --split 1,1,2");
    sandbox.assert_sees(1, 2, |flags| sandbox.simulate(&format!("{run} {flags}"), &[("DSC_CUDASIM", "2xsm_90")]));
}

#[test]
fn the_tower_passes_the_check_on_tensor_cores() {
    let sandbox = Sandbox::with(&[VISION]);
    let check = format!("check {VISION} --target cuda:sm_90 --max-context 64 --prefill-chunk 1 --json");
    assert!(sandbox.simulate(&check, &[]).json()["kernels"].to_string().contains("patch_attention"));
}
