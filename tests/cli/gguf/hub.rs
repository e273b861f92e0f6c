//! Tests downloading GGUF models from a mock hub on the loopback interface.

#[path = "../../../hub/tests/hub/server.rs"]
#[expect(dead_code, reason = "the tests of the hub client use the rest")]
mod server;

use serde_json::json;

use self::server::{COMMIT, Reply, Server};
use super::file::Gguf;
use super::llama;
use crate::sandbox::{Done, SHORT, Sandbox};

/// Serves a repository with a split Llama in a folder, and a model of every encoding. Unless it `sends_ranges`, it
/// sends whole files.
fn serve(sends_ranges: bool) -> Server {
    let long = llama().with("general.description", "-".repeat(300_000));
    let mut files = long.split("BF16/tiny-BF16", 3);
    files.push(("tiny-UD-Q2_K_XL.gguf".to_owned(), Gguf::of_every_encoding(true).bytes()));
    let others = [
        "mmproj-BF16.gguf",
        "tiny.mmproj-BF16.gguf",
        "dspark-BF16.gguf",
        "tiny-UD-BF16.gguf",
        "tiny-Q4_0.gguf",
        "other.Q4_0.gguf",
        "../escape-Q8_0.gguf",
        "README.md",
    ];
    let listed = files.iter().map(|(name, _)| name.as_str()).chain(others).map(|name| json!({"rfilename": name}));
    let listing = json!({"sha": COMMIT, "siblings": Vec::from_iter(listed)}).to_string().into_bytes();
    files.extend(["main", COMMIT].map(|revision| (revision.to_owned(), listing.clone())));
    Server::start(move |request| {
        let files = Vec::from_iter(files.iter().map(|(name, bytes)| (name.rsplit('/').next().unwrap(), bytes.clone())));
        Reply::from_files(&files, &if sends_ranges { request.clone() } else { request.without_range() })
    })
}

fn online(sandbox: &Sandbox, hub: &Server, line: &str) -> Done {
    Done::of(sandbox.command(line).env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &hub.url))
}

#[test]
fn planning_reads_only_the_header() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("mixed.gguf", Gguf::of_every_encoding(true).bytes());
    let expected = sandbox.dsc("plan mixed.gguf --json").json();
    for sends_ranges in [true, false] {
        let hub = serve(sends_ranges);
        let plan = online(&sandbox, &hub, "plan owner/tiny:q2_k_xl --json").json();
        assert_eq!(plan["weight_bytes"], expected["weight_bytes"]);
        let gets = hub.take_requests().into_iter().filter(|it| it.is_get && it.path.ends_with(".gguf"));
        assert!(!sends_ranges || gets.map(|it| it.last).eq([Some((256 << 10) - 1)]));
        assert_eq!(sandbox.list("hub/hub/models--owner--tiny/blobs"), [""; 0]);
        online(&sandbox, &hub, "plan owner/tiny:BF16").succeeded();
    }
}

#[test]
fn a_pulled_model_runs_offline() {
    let (sandbox, hub) = (Sandbox::with(&["gguf"]), serve(true));
    sandbox.dsc("pull owner/tiny:BF16").failed(&["owner/tiny", "BF16"]);
    let pulled = online(&sandbox, &hub, "pull owner/tiny:BF16").succeeded().stdout;
    assert!(pulled.ends_with(&format!("{COMMIT}/BF16/tiny-BF16-00001-of-00003.gguf\n")), "{pulled}");
    assert!(!sandbox.path("cache/artifacts").exists());
    let expected = sandbox.tokens("gguf/llama.gguf");
    sandbox.dsc(&format!("compile {} -o code.dsc", pulled.trim())).succeeded();
    for name in ["owner/tiny:bf16", "hf.co/owner/tiny/blob/main/BF16/tiny-BF16-00002-of-00003.gguf", "code.dsc"] {
        assert_eq!(sandbox.tokens(name), expected, "{name}");
    }
}

#[test]
fn a_model_that_is_newer_than_the_cached_branch_is_found_again_offline() {
    let (sandbox, hub) = (Sandbox::with(&[]), serve(true));
    sandbox.write("hub/hub/models--owner--tiny/refs/main", "a".repeat(40));
    let pulled = online(&sandbox, &hub, "pull owner/tiny:Q2_K_XL").succeeded().stdout;
    assert_eq!(sandbox.dsc("pull owner/tiny:Q2_K_XL").succeeded().stdout, pulled);
}

#[test]
fn a_cached_model_with_a_longer_name_is_not_taken_for_the_one_that_is_meant() {
    let (sandbox, hub) = (Sandbox::with(&[]), serve(true));
    sandbox.write("hub/hub/models--owner--tiny/refs/main", COMMIT);
    sandbox.write(&format!("hub/hub/models--owner--tiny/snapshots/{COMMIT}/tiny-UD-BF16.gguf"), llama().bytes());
    assert!(online(&sandbox, &hub, "pull owner/tiny:BF16").succeeded().stdout.contains("BF16/tiny-BF16-00001"));
}

#[test]
fn a_run_fetches_what_it_needs() {
    let (sandbox, hub) = (Sandbox::with(&["gguf"]), serve(true));
    let reply = online(&sandbox, &hub, &format!("run owner/tiny:BF16 {SHORT}")).json();
    assert_eq!(reply["token_ids"], sandbox.tokens("gguf/llama.gguf"));
}

#[test]
fn a_quantisation_that_is_absent_or_ambiguous_gets_the_ones_there_are() {
    let (sandbox, hub) = (Sandbox::with(&[]), serve(true));
    let all = "it has BF16/tiny-BF16, other.Q4_0, tiny-Q4_0, tiny-UD-BF16, tiny-UD-Q2_K_XL\n";
    for absent in ["Q2_K", "K_XL", "Q8_0", "../escape-Q8_0.gguf"] {
        online(&sandbox, &hub, &format!("pull owner/tiny:{absent}")).failed(&[absent, all]);
    }
    online(&sandbox, &hub, "plan owner/tiny:Q4_0").failed(&["several", "other.Q4_0, tiny-Q4_0"]);
    online(&sandbox, &hub, "plan owner/tiny").failed(&["owner/tiny:Q4_K_M"]);
}
