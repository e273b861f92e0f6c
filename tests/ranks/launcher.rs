//! Helpers that start ranks with `mpirun`.

use std::env;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dsc::World;
use dsc_runtime::Launch;

use crate::sandbox::{Done, Sandbox};

/// Takes the lock that keeps other tests from running. It is held for the length of a test.
pub(crate) fn alone() -> MutexGuard<'static, ()> {
    static MACHINE: Mutex<()> = Mutex::new(());
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sandbox {
    /// An `mpirun` command that lacks only the program to start.
    pub(crate) fn mpirun(&self) -> Command {
        let mut command = self.program("mpirun");
        command.env("PATH", env::var_os("PATH").unwrap()).env("TMPDIR", self.path(""));
        command.args("--oversubscribe --bind-to none --mca mpi_yield_when_idle 1".split(' '));
        // All ranks are here, so no network need be looked for.
        command.args("--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo".split(' '));
        // SAFETY: it has no preconditions.
        command.args((unsafe { libc::geteuid() } == 0).then_some("--allow-run-as-root"));
        command
    }

    /// Like [`Sandbox::command`], but starts so many `ranks`.
    pub(crate) fn launch(&self, ranks: usize, line: &str) -> Command {
        let mut command = self.mpirun();
        command.args(["-n", &ranks.to_string(), env!("CARGO_BIN_EXE_dsc")]).args(line.split_whitespace());
        command
    }

    pub(crate) fn ranks(&self, ranks: usize, line: &str) -> Done {
        Done::of(&mut self.launch(ranks, line))
    }
}

/// Runs `body` in each of so many processes, where the test of this `name` is the only one.
pub(crate) fn in_ranks(ranks: usize, name: &str, body: impl FnOnce(World)) {
    if Launch::detect().is_some() {
        let give_up = |error: &dyn dsc::Diagnostic| -> ! {
            eprintln!("{error}");
            std::process::abort()
        };
        return body(World::join(give_up).unwrap().unwrap());
    }
    let (_alone, sandbox) = (alone(), Sandbox::with(&[]));
    let mut command = sandbox.mpirun();
    command.envs(env::vars().filter(|(name, _)| name.starts_with("DSC_TEST_")));
    command.args(["-n", &ranks.to_string()]).arg(env::current_exe().unwrap()).args(["--exact", "--nocapture", name]);
    let done = Done::of(&mut command).succeeded();
    assert_eq!(done.stdout.matches(" 1 passed").count(), ranks, "{}", done.stdout);
    eprint!("{}", done.stderr);
}
