//! Runs a timed sweep: trial after trial until the budget is spent, and then a last race against the untuned model.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsc_abi::executable::Executable;
use dsc_driver::compile::{self, CompileOptions};
use dsc_driver::load::{self, Instance};
use dsc_driver::tuning::{self, Results};
use dsc_driver::{Compiled, Model, Notice, Notify, Target};
use dsc_ir::Program;
use dsc_passes::{Invocation, Tuning};
use dsc_runtime::{Session, Weights};

use super::candidates::{Candidate, SearchSpace, Trial, entered};
use super::race::{Build, Compilation, DECODE_STEPS, Pairs, ROUNDS, RoundTimes};
use super::runner::{Clock, PlanRunner};
use super::{CandidateResult, Gain, Sweep, USUAL_DEPTH, Verdict, screen, update_store};
use crate::check::{self, CheckError};
use crate::figures::Step;
use crate::machine::Roofline;
use crate::measure::{Phase, Samples};
use crate::workbench::cold;
use crate::{Error, Result, ensure_single_rank};

/// The tolerance for logits, relative to the largest. Within it, they come from the same sums in another order.
const SAME_LOGITS: f32 = 1e-4;

/// Tunes `model`, going on from its stored results. `progress` is given each trial's entries, once they are stored.
pub fn tune(
    model: &Model,
    sweep: &Sweep,
    progress: &mut dyn FnMut(&[CandidateResult]) -> Result<()>,
) -> Result<Vec<Gain>> {
    let (start, options) = (Instant::now(), model.options());
    ensure_single_rank(model, "tuning")?;
    // A bare block is tuned as several copies, so that its weights are out of the CPU's caches as a model's would be.
    let copies = match model.written().filter(|_| model.is_block()) {
        Some(block) => model
            .define()
            .map_err(Error::from)
            .and_then(|whole| Ok(Some(model.of_block(&whole, cold(block, whole.compile_options())?))))?,
        None => None,
    };
    let (model, roofline) = (copies.as_ref().unwrap_or(model), Roofline::of(model.target(), options.thread_count()));
    let instance = load::start(model)?;
    instance.session.touch_weights(|| false);
    // The session keeps the weights on the GPU until the first build shares them.
    let Instance { compiled, session, .. } = instance;
    let (weights, running) = (session.weights().clone(), *session.options());

    let device = tuning::device_name(compiled.target(), options);
    let program = compiled.definition().program();
    let results = tuning::read(&options.tuning, &device, &Notify::new(drop));
    let context = compiled.limits().max_context;
    let depth =
        sweep.depth.unwrap_or(USUAL_DEPTH.min(context.saturating_sub(compiled.prefill_chunk().max(DECODE_STEPS))));
    let chunk = compiled.prefill_chunk().min(context - depth);
    let mut tuner =
        Tuner { model, sweep, depth, chunk, compiled, program, weights, running, device, results, roofline };
    // Writing the store now shows that it can be written, before any time is spent on trials.
    tuner.store(&[])?;

    let began = Instant::now();
    let mut best = tuner.build(&tuner.results.winners)?;
    drop(session);
    let (building, options) = (began.elapsed(), tuner.options(&tuner.results.winners));
    let spaces =
        SearchSpace::of_each_phase(&tuner.program, options, &best.compilation, sweep, [chunk, running.threads])?;
    let mut courses =
        spaces.into_iter().map(|space| PhaseTuning::new(space, &mut best, building)).collect::<Result<Vec<_>>>()?;
    let last_races: Duration = courses.iter().map(|course| course.trial).sum();
    let overhead = start.elapsed() + last_races;
    while let Some(course) = courses
        .iter_mut()
        .filter(|course| !course.is_complete && start.elapsed() + course.trial + last_races < sweep.budget)
        .min_by_key(|course| course.spent.div_f64(tuner.room_in(course, &best.compilation)))
    {
        let began = Instant::now();
        let entries = tuner.trial(course, &mut best)?;
        course.is_complete = entries.is_empty();
        tuner.store(&entries)?;
        progress(&entries)?;
        if entries.iter().any(|entry| entry.verdict == Verdict::Faster) {
            best = tuner.build(&tuner.results.winners)?;
            course.usual = best.lap(course.space.phase, course.space.plan, course.space.tokens, Clock::Calls)?;
        }
        (course.trial, course.spent) = (began.elapsed(), course.spent + began.elapsed());
    }
    if tuner.results.winners == *Tuning::NONE {
        return Ok(courses
            .iter()
            .map(|course| course.gain([course.usual.seconds_per_token; 2], 0, overhead))
            .collect());
    }
    best.runner = tuner.runner(&best.compilation.executable)?;
    let mut untuned = tuner.build(Tuning::NONE)?;
    courses.iter().map(|course| tuner.conclude(course, [&mut untuned, &mut best], overhead)).collect()
}

/// The model that is being tuned, and the results so far.
struct Tuner<'a> {
    model: &'a Model,
    sweep: &'a Sweep,
    depth: usize,
    /// The number of tokens in a timed prompt.
    chunk: usize,
    compiled: Compiled,
    program: Program,
    weights: Arc<Weights>,
    running: dsc_runtime::SessionOptions,
    device: String,
    results: Results,
    roofline: Option<Roofline>,
}

/// The progress of tuning one phase.
struct PhaseTuning<'a> {
    space: SearchSpace<'a>,
    /// The times of one round of the best build.
    usual: RoundTimes,
    /// How long the last trial took, or the first is expected to.
    trial: Duration,
    spent: Duration,
    is_complete: bool,
}

impl<'a> PhaseTuning<'a> {
    fn new(space: SearchSpace<'a>, best: &mut Build, building: Duration) -> Result<Self> {
        let began = Instant::now();
        let usual = best.lap(space.phase, space.plan, space.tokens, Clock::Calls)?;
        let trial = building + began.elapsed() * 2 * (ROUNDS as u32 + 1);
        Ok(Self { space, usual, trial, spent: Duration::ZERO, is_complete: false })
    }

    fn gain(&self, seconds_per_token: [f64; 2], choices: usize, overhead: Duration) -> Gain {
        let [untuned_tokens_per_s, tuned_tokens_per_s] = seconds_per_token.map(f64::recip);
        Gain {
            phase: self.space.phase,
            untuned_tokens_per_s,
            tuned_tokens_per_s,
            choices,
            is_complete: self.is_complete,
            least_budget: overhead + self.trial,
        }
    }

    /// Runs the two builds in turn, each going first in every other round.
    fn race(&self, mut builds: [&mut Build; 2], clock: Clock) -> Result<Vec<[RoundTimes; 2]>> {
        let round = |round: usize| {
            let mut laps = [RoundTimes::default(), RoundTimes::default()];
            for side in [round % 2, 1 - round % 2] {
                laps[side] = builds[side].lap(self.space.phase, self.space.plan, self.space.tokens, clock)?;
            }
            Ok(laps)
        };
        (0..ROUNDS).map(round).collect()
    }
}

impl Tuner<'_> {
    fn options<'t>(&'t self, tuning: &'t Tuning) -> CompileOptions<'t> {
        self.compiled.definition().compile_options().tuned(tuning)
    }

    fn session(&self, build: &Arc<Executable>) -> Result<Session> {
        Ok(Session::new(build.clone(), self.weights.clone(), self.running)?)
    }

    fn runner(&self, build: &Arc<Executable>) -> Result<PlanRunner> {
        Ok(PlanRunner::new(self.session(build)?, self.chunk, self.sweep.batch, self.depth)?)
    }

    fn build(&self, tuning: &Tuning) -> Result<Build> {
        let planned = compile::plan(&self.program, self.options(tuning))?;
        let executable = Arc::new(compile::generate(&self.program, &planned, self.options(tuning))?);
        Ok(Build { runner: self.runner(&executable)?, compilation: Compilation { planned, executable } })
    }

    /// The label under which a tried candidate is stored. It names the depth and batch, as others may favour another
    /// candidate.
    fn label(&self, candidate: &Candidate) -> String {
        format!("{candidate} at depth {} batch {}", self.depth, self.sweep.batch)
    }

    /// The least times of a round of `course`, by the machine's limits.
    fn roofs(&self, PhaseTuning { space, .. }: &PhaseTuning, compilation: &Compilation) -> RoundTimes {
        let (depth, batch) = (self.depth, self.sweep.batch);
        let round = match space.phase {
            Phase::Prefill => (Step::of(1, depth..depth + self.chunk, 1), batch),
            Phase::Decode => (Step::of(batch, depth..depth + 1, 1), space.tokens),
            Phase::Draft | Phase::Vision => return RoundTimes::default(),
        };
        self.roofline.as_ref().map(|roofline| compilation.roofs(space.plan, &round, roofline)).unwrap_or_default()
    }

    /// The share of the time of `course` that lies beyond its roofline. Phases get the budget in that proportion.
    fn room_in(&self, course: &PhaseTuning, compilation: &Compilation) -> f64 {
        let step = compilation.planned.plans[course.space.plan].key();
        (course.usual.excess(&step, &self.roofs(course, compilation)) / course.usual.seconds[&step]).max(f64::EPSILON)
    }

    /// Picks the next candidates. A GPU times whole launches, so there only one kernel of a launch may change at a
    /// time.
    fn next_trial(&self, course: &PhaseTuning, best: &Compilation) -> Trial {
        let is_tried = |key: &str, candidate: &Candidate| {
            self.results.tried.get(key).is_some_and(|tried| tried.contains(&self.label(candidate)))
        };
        let mut trial = course.space.next(best, [&course.usual, &self.roofs(course, best)], is_tried);
        if self.compiled.target() != Target::Cpu {
            for launch in &best.planned.plans[course.space.plan].launches {
                let changed: BTreeSet<_> =
                    launch.iter().map(|call| &call.keys.kernel).filter(|&key| trial.contains_key(key)).collect();
                changed.into_iter().skip(1).for_each(|key| _ = trial.remove(key));
            }
        }
        trial
    }

    /// Runs one trial, and returns an entry for each of its candidates: none if no candidate is left.
    fn trial(&self, course: &PhaseTuning, best: &mut Build) -> Result<Vec<CandidateResult>> {
        let (candidates, &SearchSpace { phase, plan, .. }) =
            (self.next_trial(course, &best.compilation), &course.space);
        if candidates.is_empty() {
            return Ok(Vec::new());
        }
        let is_of_step = candidates.values().any(|candidate| matches!(candidate, Candidate::Step(_)));
        if is_of_step {
            best.runner = self.runner(&best.compilation.executable)?;
        }
        let clock = if is_of_step { Clock::Steps } else { Clock::Calls };
        let tuning = entered(self.results.winners.clone(), &candidates);
        let mut challenger = match self.build(&tuning) {
            Err(Error::Driver(dsc_driver::Error::Compile(error))) if screen::is_refusal(&error) => {
                // Only the candidates that NVRTC refuses are dropped, and the others stay untried. If none is refused
                // alone, all are dropped.
                let refused = screen::refused(&self.program, self.options(&self.results.winners), plan, &candidates)?;
                let (seconds, verdict) = ([f64::NAN; 2], Verdict::Dropped);
                let entry = |(key, candidate): (Arc<str>, _)| {
                    let name = best.compilation.name_of(plan, &key);
                    CandidateResult { phase, key, name, candidate, seconds, spread: None, least_seconds: None, verdict }
                };
                return Ok(if refused.is_empty() { candidates } else { refused }.into_iter().map(entry).collect());
            }
            built => built?,
        };
        let is_right = self.is_right(course, best, &mut challenger, &candidates)?;
        let laps = if is_right { course.race([best, &mut challenger], clock)? } else { Vec::new() };
        let roofs = self.roofs(course, &best.compilation);
        let entry = |(key, candidate): (Arc<str>, Candidate)| {
            let pairs = Pairs(laps.iter().map(|laps| laps.each_ref().map(|lap| lap.seconds[&key])).collect());
            let verdict = match [0, 1].map(|side| pairs.is_won_by(side)) {
                _ if !is_right => Verdict::Wrong,
                [_, true] => Verdict::Faster,
                [true, _] => Verdict::Slower,
                _ => Verdict::WithinNoise,
            };
            let (name, least_seconds) =
                (best.compilation.name_of(plan, &key), roofs.seconds.get(&key).copied().filter(|&it| it > 0.0));
            let spread = Samples::of(pairs.0.iter().map(|pair| pair[1]).collect()).map(|it| it.spread);
            CandidateResult { phase, key, name, candidate, seconds: pairs.medians(), spread, least_seconds, verdict }
        };
        Ok(candidates.into_iter().map(entry).collect())
    }

    /// Whether the challenger is correct. It is if it gives the best build's logits. One flipped rounding can change
    /// those, so otherwise each of its changed kernels must agree with the interpreter.
    fn is_right(
        &self,
        course: &PhaseTuning,
        best: &mut Build,
        challenger: &mut Build,
        candidates: &Trial,
    ) -> Result<bool> {
        let expected = best.runner.logits(course.space.phase)?;
        let bound = SAME_LOGITS * expected.iter().fold(0.0, |largest, logit| logit.abs().max(largest));
        let is_same =
            |found: Vec<f32>| found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= bound);
        // A bare block gives no logits.
        if !expected.is_empty() && challenger.runner.logits(course.space.phase).is_ok_and(is_same) {
            return Ok(true);
        }
        let known: BTreeSet<_> =
            best.compilation.calls(course.space.plan).map(|(_, call)| call.keys.kernel.clone()).collect();
        let is_changed =
            |call: &Invocation| candidates.contains_key(&call.keys.kernel) || !known.contains(&call.keys.kernel);
        let mut session = self.session(&challenger.compilation.executable)?;
        match check::check_some(&mut session, course.space.plan, &is_changed) {
            Ok(()) => Ok(true),
            Err(
                problem @ (CheckError::Differs(_)
                | CheckError::Runtime(
                    dsc_runtime::Error::NonFiniteLogits { .. } | dsc_runtime::Error::NonFiniteEmbeddings,
                )),
            ) => {
                self.model.notify(Notice::WrongCandidate(problem.to_string()));
                Ok(false)
            }
            Err(other) => Err(other.into()),
        }
    }

    fn store(&mut self, entries: &[CandidateResult]) -> Result<()> {
        let labels: Vec<String> = entries.iter().map(|entry| self.label(&entry.candidate)).collect();
        self.change_results(|results| {
            for (entry, label) in entries.iter().zip(&labels) {
                results.tried.entry(entry.key.to_string()).or_default().insert(label.clone());
                if entry.verdict == Verdict::Faster {
                    entry.candidate.enter(&mut results.winners, &entry.key);
                }
            }
        })
    }

    fn change_results(&mut self, change: impl Fn(&mut Results)) -> Result<()> {
        change(&mut self.results);
        update_store(self.model.options(), &self.device, change)
    }

    /// Races whole steps, and drops the phase's choices if together they lose.
    fn conclude(&mut self, course: &PhaseTuning, builds: [&mut Build; 2], overhead: Duration) -> Result<Gain> {
        let used: BTreeSet<_> = builds.iter().flat_map(|build| build.compilation.keys(course.space.plan)).collect();
        let laps = course.race(builds, Clock::Steps)?;
        let pairs = Pairs(laps.iter().map(|laps| laps.each_ref().map(|lap| lap.seconds_per_token)).collect());
        let [before, after] = pairs.medians();
        let is_used = |key: &String| used.contains(key.as_str());
        if after > before {
            self.change_results(|results| {
                results.winners.forms.retain(|key, _| !is_used(key));
                results.winners.schedules.retain(|key, _| !is_used(key));
                results.winners.steps.retain(|key, _| !is_used(key));
                // The race may have been unlucky, so a later sweep may try again.
                results.tried.retain(|key, _| !is_used(key));
            })?;
        }
        let Tuning { forms, schedules, steps } = &self.results.winners;
        let choices = forms.keys().chain(schedules.keys()).chain(steps.keys()).filter(|key| is_used(key)).count();
        Ok(course.gain([before, if choices == 0 { before } else { after }], choices, overhead))
    }
}
