//! The `dsc` command. Its code is in the library, where the Python package finds it too.

fn main() -> std::process::ExitCode {
    dsc::embed::run_command(std::env::args_os().collect()).into()
}
