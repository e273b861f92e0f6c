//! Runs the vision tower on the images that prefill is about to reach. It does a slice of the work in each step, so
//! that replies keep flowing.
//!
//! The embeddings of the latest images are cached, because a conversation's next turn starts from a page or a snapshot,
//! which may lie before the end of an image.

use std::collections::VecDeque;
use std::sync::Arc;

use dsc_runtime::{Embeddings, Pixels, Result, Session};

use super::Running;
use crate::images::PromptImage;

#[derive(Default)]
pub(super) struct Encoder {
    /// The embeddings under the keys of their images, the most recently used last.
    kept: VecDeque<(blake3::Hash, Arc<Embeddings>)>,
    /// The key of the image that the tower is in the middle of.
    current: Option<blake3::Hash>,
    /// How many images the tower has finished.
    pub(super) finished: u64,
}

impl Encoder {
    /// Gives the `running` requests the embeddings that they lack, as far as a slice of the tower makes those. A slice
    /// takes as many operations as a step of so many `rows`.
    ///
    /// Says whether the tower has run. An error comes with the index of the request whose image it is about.
    pub(super) fn advance(
        &mut self,
        session: &mut Session,
        running: &mut [Running],
        rows: usize,
    ) -> Result<bool, (usize, dsc_runtime::Error)> {
        self.hand_out(session, running)?;
        let chunk = session.options().limits.max_rows;
        let wanted = running.iter().enumerate().filter_map(|(index, it)| Some((index, it.wanted_image(chunk)?)));
        // The tower finishes its image while anyone waits for that, and otherwise serves the oldest request.
        let Some((index, (key, image))) = wanted.min_by_key(|&(_, (key, _))| Some(key) != self.current) else {
            return Ok(false);
        };
        self.run_slice(session, key, image, rows).map_err(|error| (index, error))?;
        self.hand_out(session, running).map(|()| true)
    }

    fn run_slice(&mut self, session: &mut Session, key: blake3::Hash, image: &PromptImage, rows: usize) -> Result<()> {
        if self.current.take() != Some(key) {
            let canvas = &image.decoded.canvas;
            session.begin_encoding(Pixels { width: canvas.width, height: canvas.height, rgb: &canvas.rgb })?;
        }
        let (executable, limits) = (Arc::clone(session.executable()), session.options().limits);
        let chunk = &executable.plans[executable.plan_for(limits.max_rows)];
        let Some(embeddings) =
            session.continue_encoding(chunk.operations as f64 * rows as f64 / chunk.max_rows as f64)?
        else {
            self.current = Some(key);
            return Ok(());
        };
        self.finished += 1;
        self.kept.push_back((key, Arc::new(embeddings)));
        let room = executable.vision.map_or(0, |tower| tower.kept_bytes(limits));
        while self.kept.iter().map(|(_, kept)| size_of_val(&kept.numbers[..])).sum::<usize>() > room {
            self.kept.pop_front();
        }
        Ok(())
    }

    /// Gives each running request the cached embeddings of the images that it waits for.
    fn hand_out(&mut self, session: &mut Session, running: &mut [Running]) -> Result<(), (usize, dsc_runtime::Error)> {
        for (index, running) in running.iter_mut().enumerate() {
            while let Some((key, _)) = running.wanted_image(session.options().limits.max_rows)
                && let Some(found) =
                    self.kept.iter().position(|(kept, _)| *kept == key).and_then(|at| self.kept.remove(at))
            {
                self.kept.push_back(found.clone());
                running.place_image(session, found.1).map_err(|error| (index, error))?;
            }
        }
        Ok(())
    }
}
