//! A pool of threads that outlive a step, and that all run the same job.

use std::cell::UnsafeCell;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::Padded;
use super::affinity::Affinity;
use super::barrier::Barrier;
use super::wait::Waiter;
use crate::topology::Placement;

/// How long an idle worker yields before it parks: enough for the caller to sample a token and come back.
const PATIENCE: Duration = Duration::from_millis(3);

/// A fixed number of threads, of which the calling thread is number 0.
pub(crate) struct Team {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The pin of the calling thread.
    affinity: Option<Affinity>,
}

/// The handle that a job is given on each thread.
pub(crate) struct Member<'a> {
    pub(crate) thread: usize,
    shared: &'a Shared,
}

type Job<'a> = &'a (dyn Fn(&Member<'_>) + Sync);

struct Shared {
    /// The current job. `None` tells the workers to end.
    job: UnsafeCell<Option<Job<'static>>>,
    /// How many times `job` has been set.
    posted: Padded<AtomicUsize>,
    barrier: Barrier,
    waiter: Waiter,
}

// SAFETY: `job` is written only while no job runs, and is read only between a rise of `posted` and the job's end.
unsafe impl Sync for Shared {}

impl Team {
    pub(crate) fn new(placement: &Placement) -> io::Result<Self> {
        let (threads, affinity) = (placement.threads(), |thread: usize| placement.pins[thread].map(Affinity::new));
        let shared = Shared {
            job: UnsafeCell::new(None),
            posted: Padded::default(),
            barrier: Barrier::new(placement),
            waiter: Waiter::among(threads),
        };
        let mut team = Self { shared: Arc::new(shared), workers: Vec::new(), affinity: affinity(0) };
        for number in 1..threads {
            let (shared, affinity) = (Arc::clone(&team.shared), affinity(number));
            let builder = thread::Builder::new().name(format!("dsc-{number}"));
            team.workers.push(builder.spawn(move || shared.serve(number, affinity))?);
        }
        // A thread allocates as it starts, and that must be over before the first step.
        team.run(&|_| {});
        Ok(team)
    }

    /// Runs `job` on every thread and returns when all have finished. A panic in it aborts the process.
    pub(crate) fn run(&mut self, job: Job<'_>) {
        if let Some(affinity) = &mut self.affinity {
            affinity.visit();
        }
        // SAFETY: workers use the job only until the barrier that ends `perform`, which this thread cannot get past,
        // even by unwinding, before they reach it.
        self.post(Some(unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) }));
        self.shared.perform(job, 0);
    }

    fn post(&mut self, job: Option<Job<'static>>) {
        // SAFETY: no job is running, so no worker reads this before `posted` rises.
        unsafe { self.shared.job.get().write(job) };
        self.shared.posted.0.fetch_add(1, Ordering::Release);
        // This calls the system only for a thread that is parked.
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.post(None);
        for worker in self.workers.drain(..) {
            worker.join().expect("a worker aborts rather than unwinds");
        }
    }
}

impl Shared {
    fn serve(&self, thread: usize, mut affinity: Option<Affinity>) {
        for done in 0.. {
            let is_posted = || self.posted.0.load(Ordering::Acquire) != done;
            if !self.waiter.stay_awake_until(is_posted, PATIENCE) {
                while !is_posted() {
                    thread::park();
                }
            }
            // SAFETY: the job was written before `posted` rose, and stays until this thread has finished it.
            let Some(job) = (unsafe { self.job.get().read() }) else { return };
            if let Some(affinity) = &mut affinity {
                affinity.update();
            }
            self.perform(job, thread);
        }
    }

    fn perform(&self, job: Job<'_>, thread: usize) {
        let member = Member { thread, shared: self };
        if panic::catch_unwind(AssertUnwindSafe(|| job(&member))).is_err() {
            // The others would wait for this thread for ever.
            std::process::abort();
        }
        member.barrier();
    }
}

impl Member<'_> {
    /// Waits at a barrier for all the other threads, which must call this equally often in one job.
    pub(crate) fn barrier(&self) {
        self.shared.barrier.wait(self.thread, self.shared.waiter);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_thread_runs_every_job_even_after_parking() {
        for threads in 1..=5 {
            let mut team = Team::new(&Placement::unpinned(threads)).unwrap();
            let runs: Vec<_> = (0..threads).map(|_| AtomicUsize::new(0)).collect();
            for job in 1..=20 {
                if job % 10 == 0 {
                    thread::sleep(3 * PATIENCE);
                }
                team.run(&|member| _ = runs[member.thread].fetch_add(1, Ordering::Relaxed));
                assert!(runs.iter().all(|count| count.load(Ordering::Relaxed) == job));
            }
        }
    }
}
