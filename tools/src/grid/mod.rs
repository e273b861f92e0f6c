//! Times a block or a kernel at every point of a grid of shapes and choices, and stores the choices that win.

mod point;
mod spec;

use std::collections::BTreeMap;
use std::path::Path;

use dsc_driver::{Model, Options, Target, tuning};
use dsc_passes::Tuning;

use self::point::tuning_for;
pub use self::spec::Grid;
use self::spec::{CHOICE_COLUMNS, Choices};
use crate::machine::Roofline;
use crate::sweep_file::{SweepFile, percent, plain, seconds};
use crate::tune::{Pairs, ROUNDS, describe, is_refusal, update_store};
use crate::workbench::{Rig, Shape, Subject, Timing};
use crate::{Error, Result, check};

/// The columns after those that say which point a row is for.
const RESULT_COLUMNS: [&str; 7] =
    ["kernel", "calls", "seconds", "spread_percent", "percent_of_limit", "limit", "schedule"];

/// The outcome for one block in one shape.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Outcome {
    pub block: String,
    /// The values of the grid's keys, and its ISA.
    pub variant: String,
    #[serde(flatten)]
    pub shape: Shape,
    /// The time of the block's kernels with the current choices. `seconds` is their time with the grid's best, in the
    /// same final race.
    pub seconds_before: f64,
    pub seconds: f64,
    /// Whether the grid's best choices won that race, and so have been stored.
    pub is_stored: bool,
}

/// The progress of a sweep: the number of points that are done, and the number of all.
pub type Progress = [usize; 2];

/// The kernels of each point with their times, if they have any, by the cells that name the point.
type Times = BTreeMap<Vec<String>, Vec<(String, Option<f64>)>>;

/// Sweeps `grid` over `model` in these `shapes`, skipping the points that the file at `path` has already.
pub fn sweep(
    model: &Model,
    grid: &Grid,
    shapes: &[Shape],
    path: &Path,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<Outcome>> {
    let mut variants = Vec::new();
    for (set, isa) in
        grid.assignments().into_iter().flat_map(|set| grid.isas().into_iter().map(move |isa| (set.clone(), isa)))
    {
        let usual = model.options();
        let options = Options { set: [&usual.set[..], &set].concat(), isa: isa.or(usual.isa), ..usual.clone() };
        // Every variant is defined before any is timed, so that a mistake in the last costs no waiting.
        let variant = Model::open(model.name(), options).and_then(|variant| variant.define().map(|_| variant));
        variants.push((set, variant.map_err(|error| grid.placed(error.into()))?));
    }
    let first = Subject::find(&variants[0].1, &grid.subject()).map_err(|error| grid.placed(error))?;
    let outline = variants[0].1.outline()?;
    shapes.iter().try_for_each(|shape| shape.plan(outline.executable()).map(drop))?;
    let setup = [plain(&tuning::device_name(model.target(), model.options()).replace(',', "")), fingerprint(model)?];
    dsc_driver::load::ensure_device(model)?;

    let keys = grid.keys().map(String::as_str);
    let naming = Vec::from_iter(
        ["model", "device", "fingerprint", "block"]
            .into_iter()
            .chain(keys)
            .chain(["tokens", "depth", "batch", "isa"])
            .chain(CHOICE_COLUMNS),
    );
    let file = SweepFile::open(path, &[&naming[..], &RESULT_COLUMNS].concat())?;
    let mut times = Times::new();
    for (point, results) in file.earlier.iter().map(|row| row.split_at(naming.len())) {
        times.entry(point.to_vec()).or_default().push((results[0].clone(), results[2].parse().ok()));
    }
    let roofline = Roofline::of(model.target(), model.options().thread_count());
    let mut sweeper =
        Sweeper { choices: grid.choices(), file, times, roofline, done: 0, all: first.len() * grid.points(), progress };
    let mut outcomes = Vec::new();
    for (set, variant) in &variants {
        let isa = (variant.target() == Target::Cpu)
            .then(|| variant.options().isa.unwrap_or_else(dsc_kernels::Isa::detect).to_string());
        let words = set.iter().map(|(key, value)| format!("{key}={value}")).chain(isa.clone());
        let name = Vec::from_iter(words).join(" ");
        for subject in Subject::find(variant, &grid.subject())? {
            let rig = Rig::new(variant, &subject)?;
            for &shape in shapes {
                let sizes = [shape.tokens, shape.depth, shape.batch].map(|size| size.to_string());
                let opening = [plain(model.name())]
                    .into_iter()
                    .chain(setup.clone())
                    .chain([subject.label.clone()])
                    .chain(set.iter().map(|(_, value)| plain(value)));
                let cells = Vec::from_iter(opening.chain(sizes).chain([isa.clone().unwrap_or_default()]));
                if let Some(([seconds_before, seconds], is_stored)) = sweeper.sweep(&rig, shape, &cells)? {
                    outcomes.push(Outcome {
                        block: subject.label.clone(),
                        variant: name.clone(),
                        shape,
                        seconds_before,
                        seconds,
                        is_stored,
                    });
                }
            }
        }
    }
    Ok(outcomes)
}

/// A hash of the model's program and flags. A sweep resumes only from the rows that have its own hash.
fn fingerprint(model: &Model) -> Result<String> {
    let definition = model.define()?;
    let text = format!("{}{:?}", definition.program(), definition.compile_options().tuned(Tuning::NONE));
    // A spreadsheet might take digits alone for a number.
    Ok(format!("x{}", &blake3::hash(text.as_bytes()).to_hex()[..8]))
}

/// The state of a running sweep.
struct Sweeper<'a> {
    choices: Vec<Choices>,
    file: SweepFile,
    times: Times,
    roofline: Option<Roofline>,
    done: usize,
    all: usize,
    progress: &'a mut dyn FnMut(Progress),
}

impl Sweeper<'_> {
    /// Times each choice in one shape, whose rows in the file start with these `cells`, and races the best against the
    /// current choices. Returns the times of that race, and whether the best has been stored.
    fn sweep(&mut self, rig: &Rig, shape: Shape, cells: &[String]) -> Result<Option<([f64; 2], bool)>> {
        let usual = rig.build(rig.options().passes.tuning)?;
        let (plan, point) = (shape.plan(&usual.executable)?, |choices: Choices| [cells, &choices.cells()].concat());
        // Choices that exceed a kernel's sizes give the same code, which is timed only once.
        let mut known: Vec<(Tuning, Result<Vec<Timing>, &str>)> = Vec::new();
        for &choices in &self.choices {
            let is_done = |kernels: &Vec<(String, _)>| {
                rig.subject.kernel.as_ref().is_none_or(|name| kernels.iter().any(|it| it.0 == *name))
            };
            if !self.times.get(&point(choices)).is_some_and(is_done) {
                let timings = match tuning_for(rig, plan, choices, |_| Some(choices))? {
                    None => Err("the block has no such form"),
                    Some(tuning) => {
                        if known.iter().all(|(other, _)| *other != tuning) {
                            known.push((tuning.clone(), time(rig, &tuning, shape)?));
                        }
                        known.iter().find(|(other, _)| *other == tuning).map_or(Ok(Vec::new()), |(_, it)| it.clone())
                    }
                };
                let results = rows(rig, timings, self.roofline.as_ref());
                self.file.add(&Vec::from_iter(results.iter().map(|row| [&point(choices), &row[..]].concat())))?;
                self.times
                    .insert(point(choices), results.iter().map(|row| (row[0].clone(), row[2].parse().ok())).collect());
            }
            self.done += 1;
            (self.progress)([self.done, self.all.max(self.done)]);
        }
        let timed = self.choices.iter().flat_map(|&choices| {
            self.times[&point(choices)].iter().map(move |(kernel, time)| (choices, kernel, *time))
        });
        let timed = timed.filter(|(_, kernel, _)| rig.subject.kernel.as_ref().is_none_or(|name| name == *kernel));
        let Some((form, best)) =
            point::best(timed.filter_map(|(choices, kernel, time)| Some((choices, &**kernel, time?))))
        else {
            return Ok(None);
        };
        let Some(tuning) = tuning_for(rig, plan, form, |kernel| best.get(kernel).copied())? else { return Ok(None) };
        let challenger = rig.build(&tuning)?;
        let total =
            |build| Ok::<f64, Error>(rig.time(build, shape)?.iter().filter_map(|it| Some(it.samples?.median)).sum());
        let pairs = Pairs((0..ROUNDS).map(|_| Ok([total(&usual)?, total(&challenger)?])).collect::<Result<_>>()?);
        // A form with other kernels cannot be judged by the time of one.
        let is_won =
            pairs.is_won_by(1) && (rig.subject.kernel.is_none() || tuning.forms == rig.options().passes.tuning.forms);
        if is_won {
            check::check_some(&mut rig.session(&challenger)?, plan, &|call| {
                rig.subject.owns(&challenger.planned, call)
            })?;
            store(rig, tuning)?;
        }
        Ok(Some((pairs.medians(), is_won && rig.model.options().tuning.path().is_some())))
    }
}

/// Times the kernels under `tuning`. The inner error says why the point cannot be timed.
fn time(rig: &Rig, tuning: &Tuning, shape: Shape) -> Result<Result<Vec<Timing>, &'static str>> {
    match rig.build(tuning) {
        Err(Error::Driver(dsc_driver::Error::Compile(error))) if is_refusal(&error) => {
            Ok(Err("it does not fit a thread block"))
        }
        built => {
            Ok(Some(rig.time(&built?, shape)?).filter(|all| !all.is_empty()).ok_or("this step does not run the kernel"))
        }
    }
}

/// The [`RESULT_COLUMNS`] for each kernel of a point.
fn rows(rig: &Rig, timings: Result<Vec<Timing>, &str>, roofline: Option<&Roofline>) -> Vec<Vec<String>> {
    let row = |Timing { kernel, figures, samples, schedule }: Timing| {
        let bound = roofline.map(|roofline| roofline.bound(&figures));
        let share = bound.zip(samples).map(|((least, _), samples)| least / samples.median);
        let [median, spread] = [seconds(samples.map(|it| it.median)), percent(samples.map(|it| it.spread))];
        vec![
            kernel,
            figures.calls.to_string(),
            median,
            spread,
            percent(share),
            bound.map_or("", |it| it.1).to_owned(),
            describe(schedule),
        ]
    };
    timings.map_or_else(
        |reason| {
            let mut row = vec![String::new(); RESULT_COLUMNS.len()];
            (row[0], row[RESULT_COLUMNS.len() - 1]) =
                (rig.subject.kernel.clone().unwrap_or_default(), reason.to_owned());
            vec![row]
        },
        |timings| timings.into_iter().map(row).collect(),
    )
}

/// Adds to the tuning store the choices in which `tuning` differs from the rig's own.
fn store(rig: &Rig, mut tuning: Tuning) -> Result<()> {
    let (options, usual) = (rig.model.options(), rig.options().passes.tuning);
    let dropped = Vec::from_iter(usual.forms.keys().filter(|&key| !tuning.forms.contains_key(key)));
    tuning.forms.retain(|key, form| usual.forms.get(key) != Some(form));
    tuning.schedules.retain(|key, schedule| usual.schedules.get(key) != Some(schedule));
    update_store(options, &tuning::device_name(rig.model.target(), options), |results| {
        results.winners.forms.retain(|key, _| !dropped.contains(&key));
        results.winners.forms.extend(tuning.forms);
        results.winners.schedules.extend(tuning.schedules);
    })
}
