//! Runs the vision tower, and gives sequences their images.
//!
//! Only rank 0 runs the tower. Its buffers have a part of the arena to themselves, so it can stop after any launch and
//! let other steps run.

use std::ops::ControlFlow;

use dsc_abi::Entry;
use dsc_abi::vision::{Grid, VisionTower};

use super::Session;
use crate::backend::Portion;
use crate::buffers::Memory;
use crate::error::{Error, Result};
use crate::images::{Embeddings, Pixels, Span};
use crate::kv::SequenceId;

/// The tower's progress through an image.
#[derive(Clone, Copy)]
pub(super) struct TowerProgress {
    patches: Grid,
    next_launch: usize,
}

impl Session {
    /// Runs the tower on a whole image.
    pub fn encode(&mut self, pixels: Pixels<'_>) -> Result<Embeddings> {
        self.begin_encoding(pixels)?;
        Ok(self.continue_encoding(f64::INFINITY)?.expect("nothing cuts it short"))
    }

    /// Gives the tower an image, in place of any that it has not finished.
    pub fn begin_encoding(&mut self, pixels: Pixels<'_>) -> Result<()> {
        let (tower, plan) = self.tower()?;
        let patches = pixels.patches(tower)?;
        self.tower_progress = None;
        for (input, bytes) in pixels.inputs(tower, patches) {
            let supplied = self.backend.supply(&self.executable.plans[plan], input, 0, &bytes);
            self.propagate_failure(supplied)?;
        }
        self.tower_progress = Some(TowerProgress { patches, next_launch: 0 });
        Ok(())
    }

    /// Runs the tower's next launches, as many as take about this many `operations` and at least one. After the last,
    /// it returns the embeddings. An error ends the encoding.
    ///
    /// # Panics
    /// If no encoding has been begun, or it has ended.
    pub fn continue_encoding(&mut self, operations: f64) -> Result<Option<Embeddings>> {
        let TowerProgress { patches, next_launch: first } =
            self.tower_progress.take().expect("an encoding is under way");
        let plan = self.resume_encoding(patches)?;
        let launches = self.executable.plans[plan].launches.len();
        let share = operations / self.tower_operations(patches);
        let end = launches.min(first.saturating_add(((share * launches as f64) as usize).max(1)));
        // SAFETY: the tables describe an image that fits the plan, and only the tower's earlier launches, which have run,
        // write to its buffers.
        unsafe {
            match (first, end == launches) {
                (0, true) => self.run(plan, Portion::Whole)?,
                _ => (first..end).try_for_each(|launch| self.run(plan, Portion::Launch(launch)))?,
            }
        }
        if end < launches {
            self.tower_progress = Some(TowerProgress { patches, next_launch: end });
            return Ok(None);
        }
        self.embeddings(patches).map(Some)
    }

    /// Like [`Self::step_observed`], for the tower.
    pub fn encode_observed(
        &mut self,
        pixels: Pixels<'_>,
        observe: &mut dyn FnMut(usize, &Memory<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        self.begin_encoding(pixels)?;
        let TowerProgress { patches, .. } = self.tower_progress.take().expect("it has just been begun");
        let plan = self.resume_encoding(patches)?;
        for launch in 0..self.executable.plans[plan].launches.len() {
            // SAFETY: the tables describe an image that fits the plan, and its launches run in order.
            unsafe { self.run(plan, Portion::Launch(launch))? };
            if observe(launch, &self.memory(plan, launch)?).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// The FLOPs of the tower for an image with these `patches`, or 0 if there is no tower.
    pub fn tower_operations(&self, patches: Grid) -> f64 {
        self.tower().map_or(0.0, |(_, plan)| self.executable.plans[plan].operations_on(patches.count()))
    }

    /// Says where the images lie among the positions that a sequence has yet to compute. Steps ignore the tokens there.
    ///
    /// # Panics
    /// If the sequence is not open in this session.
    pub fn place_images(&mut self, sequence: SequenceId, spans: Vec<Span>) -> Result<()> {
        for Embeddings { cells, numbers } in spans.iter().map(|span| &*span.embeddings) {
            if numbers.len() != cells.count() * self.tower()?.0.width {
                return Err(Error::UnfitImage { width: cells.columns, height: cells.rows });
            }
        }
        self.kv_managers[sequence.group()].place_images(sequence, spans);
        Ok(())
    }

    /// The tower, and the number of its plan.
    fn tower(&self) -> Result<(VisionTower, usize)> {
        let tower = self.executable.vision.ok_or(Error::NoEntryPoint { entry: Entry::Vision, rows: 1 })?;
        Ok((tower, self.executable.plan_of(Entry::Vision, tower.limits().max_rows).expect("validation found it")))
    }

    /// Fills the tables, which other steps may have used meanwhile, and gives the number of the tower's plan.
    fn resume_encoding(&mut self, patches: Grid) -> Result<usize> {
        let (tower, plan) = self.tower()?;
        self.watch_weights()?;
        self.tables.fill_for_image(plan, patches.count(), tower.cells(patches).count());
        Ok(plan)
    }

    fn embeddings(&mut self, patches: Grid) -> Result<Embeddings> {
        let (tower, plan) = self.tower()?;
        let (cells, start) = (tower.cells(patches), self.executable.plans[plan].logits_offset());
        let read = self.backend.read_arena(start..start + cells.count() * tower.width * size_of::<f32>());
        let numbers =
            Vec::from_iter(self.propagate_failure(read)?.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)));
        match numbers.iter().all(|number| number.is_finite()) {
            true => Ok(Embeddings { cells, numbers }),
            false => Err(Error::NonFiniteEmbeddings),
        }
    }
}
