//! A model before it is loaded, and its compiled code. These types show only the stable methods of the driver's own.

use std::fmt;
use std::path::Path;

use dsc_driver::{Overwrite, load};

use crate::{Engine, Options, Result, Target, World};

/// A model that has been found, with the options to compile and run it with.
pub struct Model(dsc_driver::Model);

impl Model {
    /// Finds a `model.toml`, a checkpoint folder or one of its files, a `.dsc` file, a built-in definition, or a hub
    /// id or address. Uses no network, and compiles only a `.dsc` file of another format version.
    ///
    /// A `.dsc` file holds machine code: load one only if you would run it as a program.
    pub fn open(name: impl AsRef<Path>, options: Options) -> Result<Self> {
        dsc_driver::Model::open(name, options).map(Self)
    }

    /// Opens `./model.toml` if there is one, or else a small built-in model, and gives notice of which.
    pub fn open_default(options: Options) -> Result<Self> {
        dsc_driver::Model::open_default(options).map(Self)
    }

    /// The name that the model was opened by.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The options that the model was opened with, and the settings of its `model.toml` where those state none.
    pub fn options(&self) -> &Options {
        self.0.options()
    }

    /// Gives the code in the `.dsc` file or in the compile cache, or else compiles the model. Needs no weights.
    pub fn compile(&self) -> Result<Compiled> {
        self.0.compile().map(Compiled)
    }

    /// Downloads what is missing, compiles the model and maps its weights, while another thread reads its tokenizer.
    pub fn load(&self) -> Result<Engine> {
        load::load(&self.0).map(Engine::from)
    }

    /// Writes a `.dsc` file that holds the weights and the tokenizer too, fetching them if need be.
    ///
    /// It replaces only an artifact that has no weights, or a bundle of the same weights. Remove any other file first.
    pub fn save_bundle(&self, path: impl AsRef<Path>) -> Result<Compiled> {
        load::save_bundle(&self.0, path.as_ref(), Overwrite::IfNothingIsLost).map(Compiled)
    }

    /// Runs this rank's part of the model that `open` gives, until rank 0 has finished. Every rank of `world` but 0
    /// calls this. The model's [`Options::world`] need not be set. Rank 0 reports any failure to start.
    pub fn follow(world: &World, open: impl FnOnce() -> Result<Self>) -> Result<()> {
        load::follow(world, || open().map(|model| model.0))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Machine code and its memory plan, with the definition that they were compiled from. It has no weights.
#[derive(Clone)]
pub struct Compiled(dsc_driver::Compiled);

impl Compiled {
    /// Writes a `.dsc` file, which appears only once it is whole. It replaces only an artifact that has no weights.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.0.save(path)
    }

    /// The device that the code is for.
    pub fn target(&self) -> Target {
        self.0.target()
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
