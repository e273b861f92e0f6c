//! Finds the block or the kernel that a name stands for.

use std::rc::Rc;

use dsc_abi::Entry;
use dsc_driver::compile::{self, CompileOptions};
use dsc_driver::{Definition, Model, Options, Workload, nearest_names};
use dsc_ir::{BlockId, Program};
use dsc_passes::names::Names;
use dsc_passes::{Invocation, Planned, layers_of_calls};

use crate::{Error, Result, ensure_single_rank};

/// A part of a model, as a user names it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// Each kind of block of the main model, or the whole of a bare block.
    #[default]
    All,
    /// One block. `NAME` means the kind of block of that name which is called most, and `NAME@LAYER` means the call in
    /// that layer.
    Block(String),
    Kernel(String),
}

/// A block that can run alone, and which of its kernels are of interest.
pub struct Subject {
    /// The name by which [`Choice::Block`] finds the block.
    pub label: String,
    pub kernel: Option<String>,
    pub(crate) block: Program,
    /// The number of calls that come before the block's own, to give it indices and KV caches.
    before: usize,
    /// The model that the block is from, and the names of that model's kernels.
    pub(crate) whole: Rc<(Definition, Names)>,
}

/// The label of a block's call: `NAME@LAYER` for the first of that name in its layer, `NAME@LAYER.2` if there is one
/// `earlier` call, and so on.
pub(crate) fn label_in_layer(name: &str, layer: usize, earlier: usize) -> String {
    if earlier == 0 { format!("{name}@{layer}") } else { format!("{name}@{layer}.{}", earlier + 1) }
}

impl Subject {
    /// Finds the blocks of `model` that `choice` names.
    pub fn find(model: &Model, choice: &Choice) -> Result<Vec<Self>> {
        ensure_single_rank(model, "taking out a block")?;
        let definition = model.define()?;
        let program = &definition.program();
        // Other limits may give other kernels, and a name has to mean what it does in `dsc plan`.
        let listed = Model::open(model.name(), Options { workload: Workload::Interactive, ..model.options().clone() })?;
        let listed = listed.define()?;
        let planned = compile::plan(&listed.program(), listed.compile_options())?;
        let (layers, whole) = (Vec::from_iter(layers_of_calls(program)), Rc::new((definition, Names::of(&planned))));
        let name = |call: usize| &program.blocks[program.calls[call].block.0].name;
        let uses = |block: BlockId| program.calls.iter().filter(move |call| call.block == block).count();
        let mut kinds = Vec::from_iter(
            (0..program.blocks.len()).filter_map(|block| program.calls.iter().position(|call| call.block.0 == block)),
        );
        kinds.sort_by_key(|&call| std::cmp::Reverse(uses(program.calls[call].block)));
        let label = |call: usize| {
            let earlier = (0..call).filter(|&other| (name(other), layers[other]) == (name(call), layers[call]));
            label_in_layer(name(call), layers[call], earlier.count())
        };
        let subject = |call: usize, kernel: Option<&String>| {
            let is_usual = kinds
                .iter()
                .find(|&&other| name(other) == name(call))
                .is_some_and(|&usual| program.calls[usual].block == program.calls[call].block);
            let label = if is_usual { name(call).clone() } else { label(call) };
            let block = program.excerpt(call);
            Self { label, kernel: kernel.cloned(), before: block.calls.len() - 1, block, whole: Rc::clone(&whole) }
        };
        match choice {
            Choice::All if program.is_block() => {
                let label = name(program.calls.len() - 1).clone();
                Ok(vec![Self { label, kernel: None, block: program.clone(), before: 0, whole: Rc::clone(&whole) }])
            }
            Choice::All => {
                let main =
                    program.entries().find(|(entry, ..)| *entry == Entry::Main).map_or(0..0, |(_, calls, _)| calls);
                Ok(main.filter(|call| kinds.contains(call)).map(|call| subject(call, None)).collect())
            }
            Choice::Block(wanted) => {
                let found = kinds.iter().copied().find(|&call| name(call) == wanted);
                let found = found.or_else(|| (0..program.calls.len()).find(|&call| label(call) == *wanted));
                let known = (0..program.calls.len())
                    .map(|call| if wanted.contains('@') { label(call) } else { name(call).clone() });
                let missing = || Error::NoSuchBlock { name: wanted.clone(), nearest: nearest_names(wanted, known) };
                Ok(vec![subject(found.ok_or_else(missing)?, None)])
            }
            Choice::Kernel(wanted) => {
                let kernel = planned.kernels.iter().find(|kernel| kernel.name == *wanted);
                let block = &kernel.ok_or_else(|| Error::no_such_kernel(wanted, &planned))?.block;
                for candidate in
                    kinds.iter().filter(|&&call| name(call) == block).map(|&call| subject(call, Some(wanted)))
                {
                    let alone = candidate.plan(&candidate.block, whole.0.compile_options())?;
                    if (0..alone.plans.len()).any(|plan| candidate.calls(&alone, plan).next().is_some()) {
                        return Ok(vec![candidate]);
                    }
                }
                Err(Error::NotAlone { name: wanted.clone() })
            }
        }
    }

    /// Plans `program`, which is the block or copies of it, with the names that its kernels have in the model.
    pub(crate) fn plan(&self, program: &Program, options: CompileOptions) -> Result<Planned> {
        let mut planned = compile::plan(program, options)?;
        self.whole.1.impose(&mut planned);
        Ok(planned)
    }

    /// Whether `call` belongs to the block itself and not to a call that feeds it, and to the named kernel if there is
    /// one.
    pub(crate) fn owns(&self, planned: &Planned, call: &Invocation) -> bool {
        call.call % self.block.calls.len() >= self.before
            && self.kernel.as_ref().is_none_or(|name| planned.kernels[call.kernel.0].name == *name)
    }

    /// The calls of a plan that the subject [owns](Self::owns), each with its index among all.
    pub(crate) fn calls<'a>(
        &'a self,
        planned: &'a Planned,
        plan: usize,
    ) -> impl Iterator<Item = (usize, &'a Invocation)> {
        planned.plans[plan].launches.iter().flatten().enumerate().filter(move |(_, call)| self.owns(planned, call))
    }
}
