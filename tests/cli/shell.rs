//! Runs commands through a shell, as a user types them.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use crate::sandbox::Sandbox;

/// A command that runs `script` with Bash in the sandbox, with `dsc` on its path.
pub(crate) fn bash(sandbox: &Sandbox, script: &str) -> Command {
    let mut path = OsString::from(Path::new(env!("CARGO_BIN_EXE_dsc")).parent().unwrap());
    path.extend([":".into(), env::var_os("PATH").unwrap_or_default()]);
    let mut command = sandbox.program("bash");
    command.args(["-c", script]).env("PATH", path);
    command
}
