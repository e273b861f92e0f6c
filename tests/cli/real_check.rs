//! Tests `scripts/real-check` on a miniature checkpoint.

use crate::sandbox::{Done, Sandbox};
use crate::shell::bash;

#[test]
fn every_step_is_reported_even_after_one_fails() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    sandbox.edit_json("v2-lite/tokenizer_config.json", |config| config["chat_template"] = "{% broken".into());
    let real_check = |arguments: &str| {
        let mut command = bash(&sandbox, &format!("\"$SCRIPT\" {arguments}"));
        command.env("SCRIPT", concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/real-check"));
        Done::of(command.env("DSC", env!("CARGO_BIN_EXE_dsc")))
    };
    let done = real_check("v2-lite --exact --threads 1 --prefill-chunk 128");
    assert_eq!(done.status, Some(1), "{done:?}");
    let report = String::from_utf8(sandbox.read("real-check-report.txt")).unwrap();
    for words in ["ok       top tokens", "FAILED   chat", "ok       check", "ok       8192 to 128", "--threads 1"] {
        assert!(report.contains(words), "{words:?} is not in:\n{report}");
    }
    let greedy =
        sandbox.dsc("run v2-lite --exact --prompt-ids 5,100,200,300,400 --max-tokens 1 --temperature 0 --json");
    let best = report.lines().skip_while(|line| line.trim() != "dsc").nth(1).unwrap().split_whitespace().next();
    assert_eq!(best, Some(&*greedy.json()["token_ids"][0].to_string()), "{report}");

    assert_eq!(real_check("nowhere").said(&["nowhere", "config.json"]).status, Some(2));
    assert_eq!(real_check("--report v2-lite/config.json v2-lite").said(&["is not a report"]).status, Some(2));
}
