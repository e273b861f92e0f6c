//! Reads a grid's TOML file, which lists the shapes and the choices whose every combination is timed.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::Path;

use dsc_kernels::Isa;
use dsc_models::text_file;
use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

use crate::workbench::{Choice, Shape};
use crate::{Error, Result};

/// The most points of a grid, for each block.
const MOST_POINTS: usize = 100_000;

/// The columns that a grid's choices have in its table, in the order of [`Choices::cells`].
pub(super) const CHOICE_COLUMNS: [&str; 7] = ["form", "split", "tile", "rows", "prefetch", "stages", "threads"];

/// The values to try on one axis. With none, the usual one is taken.
#[derive(Debug)]
struct Axis<T>(Vec<T>);

/// A grid of shapes and choices, as its file states it.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grid {
    /// The file's name and its text, for errors.
    #[serde(skip)]
    source: [String; 2],
    block: Option<Spanned<String>>,
    kernel: Option<Spanned<String>>,
    #[serde(default)]
    shapes: ShapeAxes,
    #[serde(default)]
    set: BTreeMap<Spanned<String>, Axis<toml::Value>>,
    #[serde(default)]
    choices: ChoiceAxes,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ShapeAxes {
    tokens: Axis<NonZeroU32>,
    depth: Axis<u32>,
    batch: Axis<NonZeroU32>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ChoiceAxes {
    isa: Axis<SupportedIsa>,
    form: Axis<u32>,
    split: Axis<NonZeroU32>,
    tile: Axis<NonZeroU32>,
    rows: Axis<NonZeroU32>,
    prefetch: Axis<u32>,
    stages: Axis<NonZeroU32>,
    threads: Axis<NonZeroU32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct SupportedIsa(Isa);

/// The choices of one point, where they are not left to the compiler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Choices {
    /// The number of a block's form: 0 for the cost model's, and then those that come close.
    pub(super) form: Option<usize>,
    /// The number of parts that attention is split into (split-KV).
    pub(super) split: Option<usize>,
    pub(super) tile: Option<usize>,
    pub(super) rows: Option<usize>,
    pub(super) prefetch: Option<usize>,
    pub(super) stages: Option<usize>,
    pub(super) threads: Option<usize>,
}

impl Grid {
    pub fn read(path: &Path) -> Result<Self> {
        let file = path.display().to_string();
        let text = text_file::read(path)
            .map_err(|cause| Error::BadGrid { place: file.clone(), problem: cause.to_string() })?;
        let source = [file.clone(), text.to_string()];
        let grid: Self = toml::from_str(&text)
            .map_err(|error| bad(&source, error.span().map_or(0, |span| span.start), error.message()))?;
        if let (Some(_), Some(kernel)) = (&grid.block, &grid.kernel) {
            return Err(bad(&source, kernel.span().start, "expected a `block` or a `kernel`, found both"));
        }
        if !grid.choices.stages.0.is_empty() && !grid.choices.prefetch.0.is_empty() {
            let problem =
                "`stages` and `prefetch` are two measures of one choice, so only one may be listed".to_owned();
            return Err(Error::BadGrid { place: file, problem });
        }
        match grid.points() {
            points if points > MOST_POINTS => Err(Error::BadGrid {
                place: file,
                problem: format!("it has {points} points, and the limit is {MOST_POINTS}"),
            }),
            _ => Ok(Self { source, ..grid }),
        }
    }

    /// Adds the line and column to `error`, if it is about a name in the file.
    pub(super) fn placed(&self, error: Error) -> Error {
        let (name, problem) = match &error {
            Error::NoSuchBlock { nearest, .. } => (self.block.as_ref(), format!("{error}; {nearest}")),
            Error::NoSuchKernel { nearest, .. } => (self.kernel.as_ref(), format!("{error}; {nearest}")),
            Error::Driver(dsc_driver::Error::BadSet { key, .. }) => {
                (self.set.keys().find(|own| own.get_ref() == key), error.to_string())
            }
            _ => return error,
        };
        name.map_or(error, |name| bad(&self.source, name.span().start, &problem))
    }

    /// The number of the grid's points for each block.
    pub fn points(&self) -> usize {
        let (
            ShapeAxes { tokens, depth, batch },
            ChoiceAxes { isa, form, split, tile, rows, prefetch, stages, threads },
        ) = (&self.shapes, &self.choices);
        let counts = [tokens, batch, split, tile, rows, stages, threads].map(|axis| axis.0.len());
        let others = [depth.0.len(), form.0.len(), prefetch.0.len(), isa.0.len()];
        let all = counts.into_iter().chain(others).chain(self.set.values().map(|axis| axis.0.len()));
        all.map(|len| len.max(1)).fold(1, usize::saturating_mul)
    }

    pub(super) fn subject(&self) -> Choice {
        let kernel = self.kernel.as_ref().map(|name| Choice::Kernel(name.get_ref().clone()));
        kernel.or(self.block.clone().map(|name| Choice::Block(name.into_inner()))).unwrap_or_default()
    }

    /// The steps to time. An axis that the file leaves out has its value in `usual`.
    pub fn shapes(&self, usual: Shape) -> Vec<Shape> {
        let ShapeAxes { tokens, depth, batch } = &self.shapes;
        let all = cross(vec![usual], &tokens.0, |shape, tokens| Shape { tokens: tokens.get() as usize, ..shape });
        let all = cross(all, &depth.0, |shape, &depth| Shape { depth: depth as usize, ..shape });
        cross(all, &batch.0, |shape, batch| Shape { batch: batch.get() as usize, ..shape })
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &String> {
        self.set.keys().map(Spanned::get_ref)
    }

    /// Each combination of values for the [keys](Self::keys).
    pub(super) fn assignments(&self) -> Vec<Vec<(String, String)>> {
        self.set.iter().fold(vec![Vec::new()], |all, (key, values)| {
            let spelled = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            cross(all, &values.0, |earlier, value| [earlier, vec![(key.get_ref().clone(), spelled(value))]].concat())
        })
    }

    pub(super) fn isas(&self) -> Vec<Option<Isa>> {
        cross(vec![None], &self.choices.isa.0, |_, &SupportedIsa(isa)| Some(isa))
    }

    pub(super) fn choices(&self) -> Vec<Choices> {
        let ChoiceAxes { form, split, tile, rows, prefetch, stages, threads, .. } = &self.choices;
        let count = |value: &NonZeroU32| Some(value.get() as usize);
        let all = cross(vec![Choices::default()], &form.0, |it, &form| Choices { form: Some(form as usize), ..it });
        let all = cross(all, &split.0, |it, value| Choices { split: count(value), ..it });
        let all = cross(all, &tile.0, |it, value| Choices { tile: count(value), ..it });
        let all = cross(all, &rows.0, |it, value| Choices { rows: count(value), ..it });
        let all = cross(all, &prefetch.0, |it, &bytes| Choices { prefetch: Some(bytes as usize), ..it });
        let all = cross(all, &stages.0, |it, value| Choices { stages: count(value), ..it });
        cross(all, &threads.0, |it, value| Choices { threads: count(value), ..it })
    }
}

impl Choices {
    pub(super) fn cells(self) -> [String; CHOICE_COLUMNS.len()] {
        let Self { form, split, tile, rows, prefetch, stages, threads } = self;
        [form, split, tile, rows, prefetch, stages, threads]
            .map(|value| value.map_or("usual".to_owned(), |it| it.to_string()))
    }
}

/// The error for a `problem` at this `offset` in the text of a file.
fn bad([file, text]: &[String; 2], offset: usize, problem: &str) -> Error {
    let lines = text.get(..offset).unwrap_or(text).split('\n');
    let column = 1 + lines.clone().next_back().map_or(0, |line| line.chars().count());
    Error::BadGrid { place: format!("{file}:{}:{column}", lines.count()), problem: problem.to_owned() }
}

/// The cross product of `points` and `values`. With no values, it is just the points.
fn cross<P: Clone, T>(points: Vec<P>, values: &[T], with: impl Fn(P, &T) -> P) -> Vec<P> {
    if values.is_empty() {
        return points;
    }
    points.iter().flat_map(|point| values.iter().map(|value| with(point.clone(), value))).collect()
}

impl<T> Default for Axis<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de> + PartialEq> Deserialize<'de> for Axis<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const MOST_VALUES: usize = 1000;
        let values = Vec::<T>::deserialize(deserializer)?;
        match values.len() {
            0 | MOST_VALUES.. => Err(de::Error::custom(format!("expected a list of 1 to {} values", MOST_VALUES - 1))),
            len if (1..len).any(|at| values[..at].contains(&values[at])) => {
                Err(de::Error::custom("a value is listed twice"))
            }
            _ => Ok(Self(values)),
        }
    }
}

impl TryFrom<String> for SupportedIsa {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let isa: Isa = name.parse().map_err(|error| format!("{error}"))?;
        if Isa::supported().contains(&isa) { Ok(Self(isa)) } else { Err(format!("this CPU cannot run `{isa}`")) }
    }
}
