//! Pins a thread to the CPUs of its [`Pin`], and unpins it while other programs compete for them.
//!
//! Nothing here allocates, as it runs at the start of a step. On systems other than Linux it does nothing.

use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

use crate::topology::{Mask, Pin};

/// How often a thread checks whether its CPUs are crowded.
const REVIEW_PERIOD: Duration = Duration::from_millis(200);

/// The threshold of crowding: a thread is crowded if it spends more than one part in this many waiting for a CPU.
const WAITING_PARTS: u32 = 10;

/// The time for which a crowded thread stays unpinned, as a multiple of the time that it took to notice. So trying
/// again costs little.
const BACK_OFF: u32 = 50;

const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);

/// The state of one thread's pin.
pub(super) struct Affinity {
    pin: Pin,
    /// The mask that the thread had before, while it is pinned.
    inherited: Option<Mask>,
    /// The time of the last review, and how long the thread had waited for a CPU by then.
    reviewed: Option<(Instant, Duration)>,
    /// The earliest time of a review that may pin the thread again.
    unpinned_until: Instant,
    /// Whether the last review found that the pin should hold.
    holds: bool,
}

/// The operating system's figures on the competition for CPUs.
#[derive(Clone, Copy)]
struct Load {
    /// How long the calling thread has been runnable but not running, since it started.
    waited: Duration,
    /// The number of runnable threads on the machine.
    runnable: usize,
}

impl Affinity {
    pub(super) fn new(pin: Pin) -> Self {
        Self { pin, inherited: None, reviewed: None, unpinned_until: Instant::now(), holds: false }
    }

    /// Pins or unpins the calling thread, which must be one of the team's own.
    pub(super) fn update(&mut self) {
        match (self.review(Instant::now(), Load::read), self.inherited) {
            (true, None) => self.inherited = system::narrow(self.pin.cpus),
            (false, Some(inherited)) => {
                system::set(&inherited);
                self.inherited = None;
            }
            (true, Some(_)) | (false, None) => {}
        }
    }

    /// Moves the calling thread to the pin's CPUs if it is elsewhere, and leaves its mask as it was. This is for a
    /// thread that belongs to the library's user. The scheduler has no reason to move it back.
    pub(super) fn visit(&mut self) {
        if self.review(Instant::now(), Load::read)
            && system::current_cpu().is_some_and(|cpu| !self.pin.cpus.contains(cpu))
            && let Some(inherited) = system::narrow(self.pin.cpus)
        {
            system::set(&inherited);
        }
    }

    /// Decides whether the thread should be pinned. It never is on a system that does not report its load.
    fn review(&mut self, now: Instant, load: impl FnOnce() -> Option<Load>) -> bool {
        if self.reviewed.is_some_and(|(then, _)| now - then < REVIEW_PERIOD) {
            return self.holds;
        }
        let load = load();
        let waited = load.map_or(Duration::ZERO, |load| load.waited);
        let (then, waited_then) = self.reviewed.replace((now, waited)).unwrap_or((now, waited));
        if waited.saturating_sub(waited_then) > (now - then) / WAITING_PARTS {
            self.unpinned_until = now + ((now - then) * BACK_OFF).min(LONGEST_BACK_OFF);
        }
        let is_quiet = load.is_some_and(|load| self.pin.max_runnable.is_none_or(|most| load.runnable <= most));
        self.holds = is_quiet && now >= self.unpinned_until;
        self.holds
    }
}

impl Load {
    fn read() -> Option<Self> {
        // The files read "RUNNING_NS WAITING_NS SLICES" and "LOAD LOAD LOAD RUNNABLE/THREADS PID".
        let waited = Duration::from_nanos(field("/proc/thread-self/schedstat", 1)?);
        Some(Self { waited, runnable: field("/proc/loadavg", 3)? as usize })
    }
}

/// The number at this `index` in a file of one short line.
fn field(path: &str, index: usize) -> Option<u64> {
    let mut line = [0; 128];
    let len = File::open(path).ok()?.read(&mut line).ok()?;
    str::from_utf8(&line[..len]).ok()?.split([' ', '/']).nth(index)?.parse().ok()
}

#[cfg(target_os = "linux")]
mod system {
    use super::Mask;

    pub(super) fn current_cpu() -> Option<usize> {
        // SAFETY: `sched_getcpu` has no preconditions.
        usize::try_from(unsafe { libc::sched_getcpu() }).ok()
    }

    pub(super) fn get() -> Option<Mask> {
        let mut mask = Mask::EMPTY;
        // SAFETY: the call writes no more than the size that it is given.
        let status = unsafe { libc::sched_getaffinity(0, size_of_val(&mask.0), mask.0.as_mut_ptr().cast()) };
        (status == 0).then_some(mask)
    }

    /// Sets the calling thread's mask. A refusal changes only speed.
    pub(super) fn set(mask: &Mask) {
        // SAFETY: the call reads no more than the size that it is given.
        unsafe { libc::sched_setaffinity(0, size_of_val(&mask.0), mask.0.as_ptr().cast()) };
    }

    /// Confines the calling thread to those of `cpus` that it may use, if there are any, and returns its former mask.
    pub(super) fn narrow(cpus: Mask) -> Option<Mask> {
        get().filter(|&former| !(former & cpus).is_empty()).inspect(|&former| set(&(former & cpus)))
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::Mask;

    pub(super) fn current_cpu() -> Option<usize> {
        None
    }

    pub(super) fn set(_: &Mask) {}

    pub(super) fn narrow(_: Mask) -> Option<Mask> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a pin holds at each of some reviews, given as milliseconds, milliseconds waited and runnable threads.
    fn verdicts<const N: usize>(max_runnable: Option<usize>, reviews: [(u64, u64, usize); N]) -> [bool; N] {
        let (mut affinity, start) = (Affinity::new(Pin { cpus: Mask::EMPTY, max_runnable }), Instant::now());
        reviews.map(|(time, waited, runnable)| {
            let load = Load { waited: Duration::from_millis(waited), runnable };
            affinity.review(start + Duration::from_millis(time), || Some(load))
        })
    }

    #[test]
    fn a_thread_that_waits_for_its_cpus_is_unpinned_for_a_while() {
        let reviews = [(0, 900, 9), (200, 905, 9), (300, 999, 9), (400, 1000, 9), (9000, 1000, 9), (11000, 1000, 9)];
        assert_eq!(verdicts(None, reviews), [true, true, true, false, false, true]);
    }

    #[test]
    fn a_pin_with_a_limit_holds_only_on_a_quiet_machine() {
        assert_eq!(verdicts(Some(10), [(0, 0, 11), (200, 0, 10), (400, 0, 30)]), [false, true, false]);
    }

    #[test]
    fn nothing_is_pinned_without_the_schedulers_figures() {
        assert!(!Affinity::new(Pin { cpus: Mask::EMPTY, max_runnable: None }).review(Instant::now(), || None));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_worker_is_pinned_and_let_go_and_a_caller_keeps_its_mask() {
        let inherited = system::get().unwrap();
        // A review that lies in the future keeps its verdict, however busy this machine is.
        let reviewed = Some((Instant::now() + Duration::from_secs(3600), Duration::ZERO));
        for cpu in inherited.iter().take(2) {
            let pin = Pin { cpus: Mask::from_iter([cpu]), max_runnable: None };
            let mut affinity = Affinity { reviewed, holds: true, ..Affinity::new(pin) };
            affinity.visit();
            assert_eq!(system::get(), Some(inherited));
            affinity.update();
            assert_eq!((system::get(), system::current_cpu()), (Some(pin.cpus), Some(cpu)));
            affinity.holds = false;
            affinity.update();
            assert_eq!(system::get(), Some(inherited));
        }
    }
}
