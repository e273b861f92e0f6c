//! Tests `DSC_CUDA_WITHOUT`, and the forms that plans take at real widths.

use dsc_passes::Switch;

use crate::sandbox::Sandbox;

const WITHOUT: &str = "DSC_CUDA_WITHOUT";

/// The generated CUDA C++ of `model`, without the prelude.
fn source(sandbox: &Sandbox, model: &str, without: &str) -> String {
    let line = format!("compile {model} --target cuda:sm_90 --emit cuda");
    let text = sandbox.simulate(&line, &[(WITHOUT, without)]).succeeded().stdout;
    text.strip_prefix(dsc_codegen::cuda::PRELUDE).unwrap().to_owned()
}

#[test]
fn each_switch_changes_the_code() {
    let sandbox = Sandbox::with(&[]);
    let text = |without: &str, streams: bool| {
        let model =
            if streams { "deepseek-v4.1-flash --prefill-chunk 1" } else { "deepseek-v2-lite --prefill-chunk 128" };
        source(&sandbox, model, without)
    };
    let usual = [false, true].map(|streams| text("", streams));
    for switch in Switch::all() {
        let name = [switch].into_iter().collect::<dsc_passes::Switches>().to_string();
        let streams =
            matches!(switch, Switch::SplitDepth | Switch::SplitRows | Switch::WarpLoops | Switch::SharedMemory);
        assert!(text(&name, streams) != usual[usize::from(streams)], "{name} changes nothing");
    }
}

#[test]
fn switches_key_the_compile_cache_and_an_unknown_one_is_refused() {
    let sandbox = Sandbox::with(&["llama"]);
    let line = "run llama --target cuda --max-context 64 --prefill-chunk 1 --prompt-ids 5 --max-tokens 1";
    for (without, entries) in [("", 1), ("wgmma,split-k", 2), ("split-k, wgmma", 2)] {
        sandbox.simulate(line, &[(WITHOUT, without)]).succeeded();
        assert_eq!(sandbox.path("cache/artifacts").read_dir().unwrap().count(), entries, "{without}");
    }
    sandbox.simulate(line, &[(WITHOUT, "wgmma,tma")]).failed(&[WITHOUT, "`tma`", "split-kv"]);
}

#[test]
fn an_f32_cache_is_not_rounded_whatever_a_file_was_first_compiled_with() {
    let sandbox = Sandbox::with(&["llama"]);
    let rounds = |model: &str| {
        let ir = sandbox.simulate(&format!("compile {model} --emit ir"), &[]).succeeded().stdout;
        ir.contains(" in f16 ")
    };
    let fresh = "llama --target cuda --max-context 64 --prefill-chunk 1";
    for first in ["auto", "f32"] {
        sandbox.simulate(&format!("compile {fresh} --cache {first} -o {first}.dsc"), &[]).succeeded();
    }
    assert!(rounds(fresh) && rounds("f32.dsc --cache auto"));
    for model in [&format!("{fresh} --cache f32"), "auto.dsc --cache f32", "f32.dsc --activations auto"] {
        assert!(!rounds(model), "{model}");
    }
}

#[test]
fn attention_at_real_widths_is_flash_attention() {
    let sandbox = Sandbox::with(&[]);
    for model in ["v2-lite", "v2-lite --no-invariant", "v3 --tp 8 --ep 8 --no-invariant", "v4.1-flash"] {
        let text = source(&sandbox, &format!("deepseek-{model}"), "");
        assert!(text.contains("Flash<") && !text.contains("Softmax<"), "{model}");
    }
}
