//! Tests the errors for ranks that do not belong together, or that die.

use std::fs;
use std::io::{BufRead, BufReader, Read};

use dsc::settings::Device;
use dsc::{Model, Options, Settings};

use crate::launcher::{alone, in_ranks};
use crate::sandbox::{Done, SHORT, Sandbox, data};

#[test]
fn a_layout_for_other_ranks_is_refused_once_with_those_that_would_work() {
    let (_alone, sandbox) = (alone(), Sandbox::with(&["llama"]));
    let done = sandbox.ranks(4, &format!("run llama --tp 2 {SHORT}"));
    assert_eq!(done.stderr.matches("error: ").count(), 1, "{}", done.stderr);
    done.failed(&["is for 2 ranks", "there are 4", "--tp 4 --dp 1, or --tp 2 --dp 2, or --tp 1 --dp 4, with --ep 4"]);
}

#[test]
fn the_first_rank_says_why_another_cannot_start() {
    let (_alone, sandbox) = (alone(), Sandbox::with(&["llama"]));
    let beside = |flags: &str| {
        let line = format!("run llama --tp 2 --max-context 16 {SHORT}");
        let mut command = sandbox.launch(1, &line);
        command.args([":", "-n", "1", env!("CARGO_BIN_EXE_dsc")]).args(format!("{line} {flags}").split(' '));
        Done::of(&mut command)
    };
    beside("--exact").failed(&["rank 1 holds another compiled model"]);
    beside("--random-weights").failed(&["rank 1 holds other weights"]);
    sandbox.copy("llama", "tuned");
    sandbox.edit_tensor("tuned/model.safetensors", "model.layers.1.self_attn.o_proj.weight", |mut tensor| {
        tensor.data[0] ^= 1;
        Some(tensor)
    });
    beside("--checkpoint tuned").failed(&["rank 1 holds other weights"]);
    beside("--checkpoint absent").failed(&["rank 1 failed", "cannot use absent as a checkpoint folder"]);
    // It never joins the others, so it has to speak for itself.
    let misused = beside("--no-such-flag").said(&["rank 1 cannot start: unexpected argument"]);
    assert_eq!(misused.status, Some(2));
}

#[test]
fn bundles_are_compared_whole_whatever_their_packing() {
    let (_alone, sandbox) = (alone(), Sandbox::with(&["llama"]));
    sandbox.copy("llama", "tuned");
    sandbox.edit_tensor("tuned/model.safetensors", "model.layers.1.self_attn.o_proj.weight", |mut tensor| {
        tensor.data[1] ^= 0x80;
        Some(tensor)
    });
    sandbox.dsc("compile llama --tp 2 --max-context 16 --weights q8 --exact --bundle -o base.dsc").succeeded();
    sandbox.dsc("compile base.dsc --isa portable --bundle -o repacked.dsc").succeeded();
    sandbox.dsc("compile base.dsc --checkpoint tuned --bundle -o tuned.dsc").succeeded();
    let beside = |model: &str| {
        let mut command = sandbox.launch(1, &format!("run base.dsc {SHORT}"));
        command.args([":", "-n", "1", env!("CARGO_BIN_EXE_dsc")]).args(format!("run {model} {SHORT}").split(' '));
        Done::of(&mut command)
    };
    assert_eq!(beside("repacked.dsc").json(), beside("base.dsc --checkpoint llama").json());
    beside("tuned.dsc").failed(&["rank 1 holds other weights"]);
}

#[test]
fn a_program_that_mistakes_its_role_is_told_so_and_keeps_nobody_waiting() {
    in_ranks(2, "failures::a_program_that_mistakes_its_role_is_told_so_and_keeps_nobody_waiting", |world| {
        let settings = Settings { device: Some(Device::Cpu), tp: 2.try_into().ok(), ..Settings::default() };
        let open =
            || Model::open(data("llama"), Options { settings, world: Some(world.clone()), ..Options::default() });
        let expected = match world.rank() {
            0 => {
                let refusal = Model::follow(&world, open.clone()).unwrap_err();
                assert_eq!(refusal.to_string(), "rank 0 cannot follow the others");
                "rank 1 failed: it ended without following rank 0"
            }
            _ => "rank 1 cannot lead the others",
        };
        assert_eq!(open().unwrap().load().unwrap_err().to_string(), expected);
    });
}

/// Sends `signal` to the last rank in the middle of a long run, and returns what is then printed.
fn after(signal: i32) -> String {
    let (_alone, sandbox) = (alone(), Sandbox::with(&["llama"]));
    let line = "bench llama --tp 2 --prompt-tokens 0 --gen-tokens 500 --repeat 1000000 --prefill-chunk 1";
    let mut launcher = sandbox.launch(2, line).spawn().unwrap();
    let (mut stderr, mut said) = (BufReader::new(launcher.stderr.take().unwrap()), String::new());
    while stderr.read_line(&mut said).unwrap() > 0 && !said.contains("round 1 ") {}

    let is_last_rank = |process: &fs::DirEntry| {
        let read =
            |file| String::from_utf8_lossy(&fs::read(process.path().join(file)).unwrap_or_default()).into_owned();
        read("status").contains(&format!("PPid:\t{}\n", launcher.id())) && read("environ").contains("WORLD_RANK=1\0")
    };
    let rank = fs::read_dir("/proc").unwrap().flatten().find(is_last_rank).expect(&said);
    // SAFETY: this takes no memory, and the process is one that this test has started.
    assert_eq!(unsafe { libc::kill(rank.file_name().to_str().unwrap().parse().unwrap(), signal) }, 0);
    stderr.read_to_string(&mut said).unwrap();
    assert!(!launcher.wait().unwrap().success());
    said
}

#[test]
fn when_a_rank_dies_the_others_end_with_a_message() {
    let said = after(libc::SIGKILL);
    assert!(said.contains("error: rank 0 was told to end"), "{said}");
}

#[test]
fn a_rank_that_falls_silent_is_given_up() {
    let said = after(libc::SIGSTOP);
    assert!(said.contains("error: rank 1 failed: it has been silent for 20 s"), "{said}");
}
