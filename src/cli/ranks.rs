//! The command line under a launcher such as `mpirun`: rank 0 carries the command out, and only it prints.

use std::ffi::c_int;
use std::sync::OnceLock;

use dsc::{Diagnostic, Launch, Model, Notify, Options, World};

use super::output::complain;
use super::{Failure, Outcome};

/// Whether this process is a rank other than 0.
pub(super) fn is_follower() -> bool {
    Launch::detect().is_some_and(|launch| launch.rank > 0)
}

/// The model that `open` gives, for rank 0 or a lone process. Any other rank follows until the command has ended.
pub(super) fn lead_or_follow(options: Options, open: impl FnOnce(Options) -> dsc::Result<Model>) -> Outcome<Model> {
    dsc_runtime::after_rank_failure(give_up);
    let Some(world) = World::join(give_up)? else { return Ok(open(options)?) };
    explain_termination(world.rank());
    let options = Options { world: Some(world.clone()), ..options };
    if world.rank() == 0 {
        return Ok(open(options)?);
    }
    Model::follow(&world, || open(Options { notify: Notify::new(drop), show_progress: false, ..options }))?;
    Err(Failure::Followed)
}

fn give_up(error: &dyn Diagnostic) -> ! {
    complain(error);
    // Exit handlers might wait for MPI, which waits for the rank that is lost.
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(1) }
}

static LAST_WORDS: OnceLock<String> = OnceLock::new();

/// A launcher ends all ranks with SIGTERM once one has died.
fn explain_termination(rank: usize) {
    LAST_WORDS.get_or_init(|| format!("error: rank {rank} was told to end, as happens when another rank has died\n"));
    // SAFETY: the handler has the signature that `signal` expects, and is safe to run at any moment.
    unsafe { libc::signal(libc::SIGTERM, say_and_exit as extern "C" fn(c_int) as libc::sighandler_t) };
}

extern "C" fn say_and_exit(_: c_int) {
    let words = LAST_WORDS.get().map_or("", String::as_str);
    // SAFETY: both functions are async-signal-safe, `get` never blocks, and the text has that length.
    unsafe {
        libc::write(libc::STDERR_FILENO, words.as_ptr().cast(), words.len());
        libc::_exit(1)
    }
}
