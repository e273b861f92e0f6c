//! The definition of a model or a block whose program the user has written.
//!
//! Such a program is compiled as it stands. A configuration, if its checkpoint has one, only says how to read the
//! tokenizer, to size images and to quantise weights.

use dsc_abi::{Entry, ParallelConfig};
use dsc_ir::{Encoding, Program};
use dsc_models::Config;
use dsc_models::manifest::{Count, Draft, ExpertPlacement};
use dsc_passes::Experts;

use super::{Definition, Provenance};
use crate::compile::Numerics;
use crate::{Error, Options, Result, Target};

impl Definition {
    /// Defines a model by its written `program`. `name` is what errors call the file.
    pub(crate) fn of_program(
        (name, program): (&str, &Program),
        config: Option<Config>,
        provenance: Provenance,
        target: Target,
        options: &Options,
    ) -> Result<Self> {
        refuse_flags(name, program, options)?;
        let mut definition = Self::new(config, provenance, target, options)?;
        let recipe = &mut definition.recipe;
        let mut encodings = program.globals.iter().filter_map(|global| global.ty.format.encoding());
        recipe.numerics = Numerics { weights: encodings.find(|it| Encoding::has_quantizer(*it)), ..Numerics::EXACT };
        recipe.layout = program.layout;
        if let Some(drafter) = &program.drafter {
            recipe.limits.guesses = true;
            let (needed, limit) = (drafter.kind.tokens_in(Entry::Draft).unwrap_or(0).max(2), recipe.limits.limits());
            if needed > limit.max_outputs {
                let flag = if limit.max_context < needed { "--max-context" } else { "--prefill-chunk" };
                return Err(Error::LimitTooLow { flag, needed, limit: limit.max_outputs });
            }
        }
        recipe.program = Some(program.clone());
        Ok(definition)
    }

    /// The definition of a bare `block` on one device, with the target, the limits and the passes of this model.
    pub fn with_block(&self, block: Program) -> Self {
        let mut alone = Self { provenance: Provenance::default(), ..self.clone() };
        let recipe = &mut alone.recipe;
        (recipe.config, recipe.drafter, recipe.tower, recipe.layout) = (None, None, None, block.layout);
        (recipe.passes.experts, recipe.passes.split, recipe.program) = (Experts::Device, None, Some(block));
        alone
    }

    /// The program, if the user has written it.
    pub fn written(&self) -> Option<&Program> {
        self.recipe.program.as_ref()
    }

    /// Whether the program is a bare block, which gives no logits.
    pub fn is_block(&self) -> bool {
        self.written().is_some_and(Program::is_block)
    }

    /// The definition of the model that the configuration describes, ignoring any written program. There is none
    /// without a configuration.
    pub(crate) fn configured(&self) -> Option<Self> {
        let mut configured = self.config().map(|_| self.clone())?;
        configured.recipe.program = None;
        Some(configured)
    }
}

/// Refuses the options that would change what `program` states.
pub(super) fn refuse_flags(name: &str, program: &Program, options: &Options) -> Result<()> {
    let (stated, ParallelConfig { tp, dp, ep }) = (&options.settings, program.layout);
    let differs = |count: Option<Count>, own| count.is_some_and(|count| count.get() != own);
    let flags = [
        ("--weights", stated.weights.is_some()),
        ("--activations or --exact", stated.activations.is_some()),
        ("--cache", stated.cache.is_some()),
        ("--tp", differs(stated.tp, tp)),
        ("--dp", differs(stated.dp, dp)),
        ("--ep", differs(stated.ep, ep)),
        ("--experts host", program.is_block() && stated.experts == Some(ExpertPlacement::Host)),
        ("--split", program.is_block() && stated.split.is_some()),
        ("--vision", stated.vision == Some(true) && program.vision.is_none()),
        ("--no-vision", stated.vision == Some(false) && program.vision.is_some()),
        ("--draft native", stated.draft == Some(Draft::Native) && program.drafter.is_none()),
    ];
    match flags.into_iter().find(|&(_, is_given)| is_given) {
        Some((flag, _)) => Err(Error::StatedInIr { file: name.to_owned(), flag }),
        None => Ok(()),
    }
}
