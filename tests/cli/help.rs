//! Tests `--help`, `--version`, shell completions and colour.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::process::Command;
use std::ptr::null_mut;

use crate::sandbox::{Done, SHORT, Sandbox};
use crate::shell::bash;

/// The indented lines under a heading.
fn section<'a>(help: &'a str, heading: &str) -> Vec<&'a str> {
    let lines = help.lines().skip_while(|&line| line != heading).skip(1);
    lines.map_while(|line| line.strip_prefix("  ")).collect()
}

#[test]
fn every_command_has_examples_whose_flags_it_takes() {
    let sandbox = Sandbox::with(&[]);
    let (mut commands, mut seen) = (vec![String::new()], 0);
    while let Some(command) = commands.pop() {
        let help = sandbox.dsc(&format!("{command} --help")).succeeded().stdout;
        let names = section(&help, "Commands:").into_iter().filter_map(|line| line.split(' ').next());
        commands.extend(names.filter(|&name| name != "help").map(|name| format!("{command} {name}")));
        let examples = section(&help, "Examples:");
        assert!(!examples.is_empty(), "`dsc{command}` needs examples in src/cli/examples.rs");
        for example in examples {
            assert!(example.starts_with(&format!("dsc{command} ")), "{example}");
            // Whatever comes before `--help` is parsed first.
            let line = format!("{} --help", example.split(['#', '>']).next().unwrap());
            Done::of(&mut bash(&sandbox, &line)).succeeded();
        }
        seen += 1;
    }
    assert!(seen > 15, "only {seen} commands were found");
    assert_eq!(sandbox.dsc("run --weights q5 --help").status, Some(2));
}

#[test]
fn the_version_is_the_crates() {
    assert_eq!(
        Sandbox::with(&[]).dsc("--version").succeeded().stdout,
        concat!("dsc ", env!("CARGO_PKG_VERSION"), "\n")
    );
}

#[test]
fn each_shell_gets_completions_and_those_of_bash_work() {
    let sandbox = Sandbox::with(&[]);
    for shell in ["elvish", "fish", "powershell", "zsh"] {
        assert!(sandbox.dsc(&format!("completions {shell}")).succeeded().stdout.contains("max-context"), "{shell}");
    }
    assert_eq!(sandbox.dsc("completions csh").said(&["csh", "bash"]).status, Some(2));
    for (typed, completed) in [("perp", "perplexity"), ("run --max-t", "--max-tokens"), ("cache clear tu", "tuning")] {
        let script = format!(
            r#"eval "$(dsc completions bash)"; COMP_WORDS=(dsc {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _dsc dsc "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        assert_eq!(Done::of(&mut bash(&sandbox, &script)).succeeded().stdout.trim(), completed);
    }
}

/// Runs a command on a pseudo-terminal, and returns all that it writes there. Its input is a pipe that holds one line.
fn on_a_terminal(mut command: Command) -> String {
    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: the two results have places, and the other arguments may be null.
    assert_eq!(unsafe { libc::openpty(&mut screen, &mut terminal, null_mut(), null_mut(), null_mut()) }, 0);
    // SAFETY: both descriptors are open, and nothing else owns them.
    let [mut screen, terminal] = [screen, terminal].map(|descriptor| unsafe { File::from_raw_fd(descriptor) });
    let mut child =
        command.env("TERM", "xterm").stdout(terminal.try_clone().unwrap()).stderr(terminal).spawn().unwrap();
    // The text ends only once no copy of the terminal is open.
    drop(command);
    // Most commands do not read their input, and may have ended already.
    let _ = child.stdin.take().unwrap().write_all(b"Hi\n");
    let mut text = Vec::new();
    // A terminal reports its end as an error.
    let _ = screen.read_to_end(&mut text);
    child.wait().unwrap();
    String::from_utf8_lossy(&text).into_owned()
}

/// Whether an escape sequence sets a colour or a weight. Others move the cursor.
fn is_styled(text: &str) -> bool {
    text.split("\x1b[").skip(1).any(|rest| rest.chars().find(char::is_ascii_alphabetic) == Some('m'))
}

#[test]
fn no_color_is_honoured_on_a_terminal() {
    let sandbox = Sandbox::with(&["llama"]);
    let plain = |line: &str, words: &str| {
        let mut command = sandbox.command(line);
        command.env("NO_COLOR", "1");
        let text = on_a_terminal(command);
        assert!(text.contains(words) && !is_styled(&text), "{line}: {text:?}");
    };
    for (line, words) in [("run --help", "Examples:"), ("nonsense", "error:"), ("chat llama --max-tokens 2", "reply:")]
    {
        assert!(is_styled(&on_a_terminal(sandbox.command(line))), "{line}");
        plain(line, words);
    }
    // A progress bar is still drawn.
    plain(&format!("run llama --weights q8 {SHORT}"), " left");
}
