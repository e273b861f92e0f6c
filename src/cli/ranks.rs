//! The command line under a launcher such as `mpirun`: rank 0 carries the command out, and only it prints.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use dsc::{Diagnostic, Notify, Options, World};
use dsc_driver::{Model, load};
use dsc_runtime::Launch;

use super::output::{complain, status};
use super::{Failure, MISUSE, Outcome};

/// Whether this process is a rank other than 0.
pub(super) fn is_follower() -> bool {
    Launch::detect().is_some_and(|launch| launch.rank > 0)
}

/// Reports a follower's wrong flags after a wait, and returns the exit status. Usually all ranks have the same flags,
/// so rank 0 reports them and the launcher ends this rank during the wait. Otherwise only this rank knows the cause.
pub(super) fn report_misuse(problem: &str) -> u8 {
    const TIME_FOR_RANK_0: Duration = Duration::from_secs(5);
    thread::sleep(TIME_FOR_RANK_0);
    let rank = Launch::detect().map_or(0, |launch| launch.rank);
    status(format_args!("error: rank {rank} cannot start: {}", problem.trim_end()));
    MISUSE
}

/// Returns the model that `open` gives, if this is rank 0 or a lone process. Any other rank runs its part of that model
/// until the command has ended.
pub(super) fn lead_or_follow(options: Options, open: impl FnOnce(Options) -> dsc::Result<Model>) -> Outcome<Model> {
    let Some(world) = World::join(give_up)? else { return Ok(open(options)?) };
    explain_termination(world.rank());
    if world.rank() == 0 {
        return Ok(open(Options { world: Some(world), ..options })?);
    }
    load::follow(&world, || open(Options { notify: Notify::new(drop), show_progress: false, ..options }))?;
    // Rank 0 has ended the job and given any reason, so a launcher that now ends this rank needs no explaining.
    // SAFETY: the default disposition is always valid.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_DFL) };
    Err(Failure::Followed)
}

fn give_up(error: &dyn Diagnostic) -> ! {
    complain(error);
    // Exit handlers might wait for MPI, which waits for the rank that is lost.
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

static TERMINATION_MESSAGE: OnceLock<String> = OnceLock::new();

/// Has the rank say why it ends on SIGTERM. A launcher sends that to all ranks once one has died, and also when it is
/// stopped itself.
fn explain_termination(rank: usize) {
    TERMINATION_MESSAGE
        .get_or_init(|| format!("error: rank {rank} was told to end: the job was stopped, or another rank has died\n"));
    // SAFETY: the handler has the signature that `signal` expects, and is safe to run at any moment.
    unsafe { libc::signal(libc::SIGTERM, say_and_exit as extern "C" fn(c_int) as libc::sighandler_t) };
}

extern "C" fn say_and_exit(_: c_int) {
    let words = TERMINATION_MESSAGE.get().map_or("", String::as_str);
    // SAFETY: both functions are async-signal-safe, `get` never blocks, and the text has that length.
    unsafe {
        libc::write(libc::STDERR_FILENO, words.as_ptr().cast(), words.len());
        libc::_exit(1)
    }
}
