//! Runs the commands in the manual's `sh` blocks, on miniature checkpoints and with no network.
//!
//! Each page has a folder of its own, in which its commands run in order. A command is either run or listed in
//! [`NOT_RUN`].

use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::fs::symlink;
use std::process::{Child, ChildStderr, Command};

use super::page::{Page, repository};
use crate::sandbox::{Done, Sandbox, data};
use crate::shell::bash;
use crate::simulator::{driver, equip};

/// Words that mark a command as one that this test does not run, and the reason. Its call of `dsc`, if it has one, must
/// still parse.
const NOT_RUN: &[(&str, &str)] = &[
    ("pip install ", "It installs packages."),
    ("cargo install ", "It builds all of dsc again. `scripts/install-check` does that."),
    ("cargo build ", "It builds what these tests run."),
    ("scripts/test", "It runs this test."),
    ("mpirun ", "It needs MPI. `tests/ranks` runs such commands."),
    ("scripts/real-check ", "`real_check.rs` runs the script."),
    ("gpu-check", "It needs a GPU. `tests/cuda/gpu_check.rs` runs the script on the simulator."),
    ("examples/norm_matmul.ir", "`workbench.rs` runs these lines, and checks what they write."),
    ("/run.py", "It needs PyTorch and a GPU. `tests/cuda/export.rs` runs an export without them."),
    (" codex ", "It needs Codex. `scripts/agents_check.py` runs this line."),
    (" claude", "It needs Claude Code. `scripts/agents_check.py` runs this line."),
    (" lm_eval ", "It needs lm-evaluation-harness. `scripts/harness_check.py` runs this line."),
];

/// The pages that have commands for GPUs. Their commands run with NVRTC, on this many simulated devices.
const GPU_PAGES: &[(&str, &str)] = &[
    ("docs/artifacts.md", "1xsm_90"),
    ("docs/cuda.md", "1xsm_90"),
    ("docs/placement.md", "1xsm_90"),
    ("docs/scaling.md", "8xsm_90"),
];

/// The models that the manual names, and the files of `tests/data` that stand in for them. A path that exists wins over
/// a built-in name and a hub id, so the commands need no change.
const STAND_INS: &[(&str, &str)] = &[
    ("smollm2-135m", "llama"),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "llama"),
    ("granite-3.1-1b-a400m", "granite-moe"),
    ("deepseek-v2-lite", "v2-lite"),
    ("deepseek-v2-lite-chat", "v2-lite"),
    ("deepseek-v4-flash", "v4"),
    ("deepseek-v4.1-flash", "v41-vision"),
    ("MODEL", "llama"),
    ("DIR", "llama"),
    ("model.gguf", "gguf/llama.gguf"),
    ("model-Q4_K_M.gguf", "gguf/llama.gguf"),
    ("unsloth/DeepSeek-R1-GGUF:Q2_K", "gguf/v2.gguf"),
    ("screenshot.png", "v41-vision/small.png"),
];

/// Replacements that keep a command short in time, its model in one file, and a server on loopback.
const REPLACEMENTS: &[(&str, &str)] = &[
    ("--budget 120", "--budget 1"),
    ("--depth 8192", "--depth 16"),
    ("--tokens 1,16 --depth 0,4096", "--tokens 1 --depth 0,16"),
    ("DeepSeek-R1-Q2_K-00001-of-00005.gguf", "model.gguf"),
    ("--host 0.0.0.0", "--host 127.0.0.1"),
];

/// Flags that are added to a command of `dsc` unless it has them, to keep it short in time.
const SMALL: &[(&str, &str)] = &[
    ("run chat", "--max-tokens 2"),
    // This leaves one plan to compile.
    ("run chat serve batch compile plan explain bench check perplexity tune count", "--prefill-chunk 1"),
    ("serve batch", "--max-context 256"),
    ("tune", "--budget 0"),
    // The usual port may be taken.
    ("serve", "--port 0"),
];

/// The commands of a page, each on one line and without its comment.
fn commands(page: &Page) -> Vec<String> {
    let code = String::from_iter(page.blocks_in("sh").map(|block| block.code)).replace("\\\n", "");
    let lines = code.lines().filter(|line| !line.starts_with('#')).map(|line| line.split(" #").next().unwrap().trim());
    lines.filter(|line| !line.is_empty()).map(str::to_owned).collect()
}

fn is_listed(line: &str) -> bool {
    NOT_RUN.iter().any(|(words, _)| line.contains(words))
}

/// The words of a command from the name of its program on, which leaves out any variables that it sets.
fn program_and_arguments(line: &str) -> Vec<&str> {
    line.split(' ').skip_while(|word| word.contains('=')).collect()
}

#[test]
fn each_command_is_run_or_listed_and_a_listed_call_of_dsc_parses() {
    let (sandbox, lines) = (Sandbox::with(&[]), Vec::from_iter(Page::all().iter().flat_map(commands)));
    for line in &lines {
        if !is_listed(line) {
            assert!(["dsc", "curl"].contains(&program_and_arguments(line)[0]), "`{line}` needs a row in `NOT_RUN`");
        } else if let Some((_, arguments)) = format!(" {line}").split_once(" dsc ") {
            // Whatever comes before `--help` is parsed first.
            Done::of(&mut bash(&sandbox, &format!("dsc {arguments} --help"))).succeeded();
        }
    }
    for (words, _) in NOT_RUN.iter().chain(STAND_INS).chain(REPLACEMENTS) {
        assert!(lines.iter().any(|line| line.contains(words)), "no command has `{words}`, so its row can go");
    }
}

#[test]
fn the_commands_for_a_cpu_work() {
    for page in Page::all().iter().filter(|page| GPU_PAGES.iter().all(|&(name, _)| name != page.name)) {
        Reader::new(page, None).follow();
    }
}

#[test]
fn the_commands_for_gpus_work_on_the_simulator() {
    for &(name, devices) in GPU_PAGES {
        Reader::new(&Page::read(name), Some(devices)).follow();
    }
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct, 270 MB, unless the hub's cache has it; scripts/test runs it"]
fn the_readmes_first_prompt_is_answered_from_an_empty_folder() {
    let (sandbox, lines) = (Sandbox::with(&[]), commands(&Page::read("README.md")));
    let first = lines.iter().find(|line| line.starts_with("dsc ")).unwrap();
    // Sampling would make the answer a matter of luck.
    let mut command = bash(&sandbox, &format!("{first} --temperature 0"));
    // The command gets the user's own hub cache, and the way to the hub.
    let is_for_the_hub = |name: &str| !["PATH", "DSC_CACHE_DIR", "CUDA_VISIBLE_DEVICES"].contains(&name);
    command.env_remove("HF_HOME").env_remove("HF_HUB_OFFLINE");
    command.envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_for_the_hub)));
    let reply = Done::of(&mut command).succeeded().said(&["smollm2-135m"]).stdout;
    assert!(reply.contains("Paris"), "{reply}");
}

/// Someone who types the commands of one page, in a folder that has the files which they name.
struct Reader<'a> {
    page: &'a Page,
    /// The simulated GPUs, if there are any.
    devices: Option<&'a str>,
    /// The latest server, which runs on so that later commands can call it.
    server: Option<Server>,
    sandbox: Sandbox,
}

impl<'a> Reader<'a> {
    fn new(page: &'a Page, devices: Option<&'a str>) -> Self {
        let sandbox = Sandbox::with(&[]);
        let link = |name: &str, target| {
            fs::create_dir_all(sandbox.path(name).parent().unwrap()).unwrap();
            symlink(target, sandbox.path(name)).unwrap();
        };
        for &(name, stand_in) in STAND_INS {
            // NVRTC's time grows with the number of kernels, and this mixture of experts has the fewest.
            link(name, data(if devices.is_some() && name.starts_with("deepseek") { "granite-moe" } else { stand_in }));
        }
        link("tests/data", repository("tests/data"));
        if devices.is_some() {
            link("target/release/libdsc_cudasim.so", driver());
        }
        sandbox.write("book.txt", "It was the best of times, it was the worst of times.");
        if let Some(block) = page.blocks_in("toml").next() {
            sandbox.write("model.toml", block.code);
        }
        if let Some(block) = page.blocks_in("json").next() {
            sandbox.write("requests.jsonl", block.code);
        }
        Self { page, devices, server: None, sandbox }
    }

    fn follow(mut self) {
        for line in commands(self.page).iter().filter(|line| !is_listed(line)) {
            let line = shrunk(line);
            match program_and_arguments(&line)[..] {
                ["dsc", "serve", ..] => self.serve(&line),
                ["dsc", "chat", ..] => drop(self.run(&line, b"Hello\n").said(&["reply: "])),
                ["dsc", ..] => drop(self.run(&line, b"")),
                ["curl", ..] => self.call(&line),
                _ => panic!("`{line}` needs a row in `NOT_RUN`"),
            }
        }
    }

    fn command(&self, line: &str) -> Command {
        let mut command = bash(&self.sandbox, line);
        if let Some(devices) = self.devices {
            equip(&mut command).env("DSC_CUDASIM", devices);
        }
        command
    }

    /// Asserts that a command succeeds and prints something.
    fn run(&self, line: &str, input: &[u8]) -> Done {
        let done = Done::fed(&mut self.command(line), input);
        let is_silent = done.stdout.is_empty() && done.stderr.is_empty() && !line.contains(" > ");
        assert!(done.status == Some(0) && !is_silent, "{}: {line}: {done:#?}", self.page.name);
        done
    }

    /// Starts a server, and asserts that it answers a request.
    fn serve(&mut self, line: &str) {
        self.server = Some(Server::start(&mut self.command(&format!("exec {line}"))));
        let key = line.split(' ').skip_while(|&word| word != "--api-key").nth(1).unwrap_or("none");
        let body = r#"{"prompt": "Hi", "max_tokens": 2}"#;
        self.call(&format!("curl http://127.0.0.1:8000/v1/completions -H 'x-api-key: {key}' -d '{body}'"));
    }

    /// Asserts that a `curl` command gets a reply from the latest server.
    fn call(&self, line: &str) {
        assert!(line.starts_with("curl http://127.0.0.1:8000/"), "`{line}` is not for the server");
        let address = &self.server.as_ref().expect("a server was started before").address;
        let response = self.run(&line.replace("127.0.0.1:8000", address), b"").stdout;
        assert!(response.contains("\"choices\""), "{}: {line}: {response}", self.page.name);
    }
}

/// Applies [`REPLACEMENTS`] and [`SMALL`] to a command.
fn shrunk(line: &str) -> String {
    let mut line = REPLACEMENTS.iter().fold(line.to_owned(), |line, (from, to)| line.replace(from, to));
    let name = program_and_arguments(&line).get(1).copied().unwrap_or_default().to_owned();
    for (names, flag) in SMALL {
        if names.split(' ').any(|it| it == name) && !line.contains(flag.split(' ').next().unwrap()) {
            line = format!("{line} {flag}");
        }
    }
    line
}

/// A server that is listening. It is stopped when this is dropped.
struct Server {
    process: Child,
    address: String,
    /// The rest of the server's standard error, which stays open for its log.
    _log: Lines<BufReader<ChildStderr>>,
}

impl Server {
    fn start(command: &mut Command) -> Self {
        let mut process = command.spawn().unwrap();
        let (mut log, mut remarks) = (BufReader::new(process.stderr.take().unwrap()).lines(), Vec::new());
        while let Some(Ok(remark)) = log.next() {
            if let Some(address) = remark.strip_prefix("listening on http://") {
                return Self { process, address: address.into(), _log: log };
            }
            remarks.push(remark);
        }
        panic!("{command:?} ended with {:?}: {remarks:#?}", process.wait());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}
