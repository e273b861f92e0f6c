//! Finds a model's vision tower. By default a model has its checkpoint's, and runs on text alone if that has none.

use dsc_models::tower::{NoTower, Tower};

use super::Model;
use crate::{Definition, Error, Notice, Result};

impl Model {
    /// Whether the vision tower may be left out of a model that cannot have it.
    pub(super) fn may_drop_tower(&self) -> bool {
        self.options.settings.vision != Some(true)
    }

    /// Gives `definition` the tower that its configuration describes. The checkpoint's tensors may yet show otherwise,
    /// so this refuses only a family that never has a tower.
    pub(super) fn assume_tower(&self, definition: &mut Definition) -> Result<()> {
        match definition.family().configured_tower() {
            Err(reason) if reason != NoTower::NotInFamily => Ok(()),
            found => self.give_tower(definition, found),
        }
    }

    /// Refuses a finished `definition` that lacks a tower although the options demand one.
    pub(super) fn require_tower(&self, definition: &Definition) -> Result<()> {
        match definition.family().configured_tower() {
            Err(reason) if !self.may_drop_tower() && definition.tower().is_none() => Err(self.no_tower(&reason)),
            _ => Ok(()),
        }
    }

    /// Gives `definition` the tower of a checkpoint with the tensors `names`. Compiled code can only lose its tower.
    pub(super) fn adopt_tower(&self, names: &[&str], definition: &mut Definition) -> Result<()> {
        match definition.architecture().tower_among(names) {
            Ok(_) | Err(NoTower::BadKey { .. }) if self.artifact().is_some() => Ok(()),
            found => self.give_tower(definition, found),
        }
    }

    fn give_tower(&self, definition: &mut Definition, found: Result<Tower, NoTower>) -> Result<()> {
        definition.recipe.tower = None;
        match found {
            _ if self.options.settings.vision == Some(false) => {}
            Ok(tower) => definition.recipe.tower = Some(tower),
            Err(reason) if !self.may_drop_tower() => return Err(self.no_tower(&reason)),
            Err(reason @ NoTower::BadKey { .. }) => self.notify(Notice::UnusableTower(reason.to_string())),
            Err(NoTower::NotInFamily | NoTower::NotConfigured | NoTower::Absent(_)) => {}
        }
        Ok(())
    }

    fn no_tower(&self, reason: &NoTower) -> Error {
        Error::NoTower { model: self.name.clone(), reason: reason.to_string() }
    }
}
