//! Places a kernel's wait for the previous launch as late as is safe, under programmatic dependent launch.
//!
//! A launch lets its successor start only after its own wait, so at most two launches run at once. A kernel may
//! therefore read, before it waits, anything that the previous launch does not write. The wait goes before the first
//! statement that reads one of that launch's results, or that writes to a parameter.

use std::mem::replace;

use dsc_abi::executable::{Argument, Call};

use super::translate::Translator;
use crate::kernel::{Kernel, Param};

/// The call of the prelude's wait. Waiting a second time costs nothing.
pub(super) const WAIT: &str = "follow_previous_launch();";

/// How far a kernel overlaps the launch before its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Overlap {
    /// The kernel starts when the previous launch has finished.
    None,
    /// The kernel starts early, but only prefetches its weights before it waits.
    Prefetch,
    /// The kernel starts early, and before it waits may also read the parameters whose bits are set here. The previous
    /// launch does not write those.
    Settled(u64),
}

impl Overlap {
    /// The overlap of a call that may read whatever the launch `before` its own does not write.
    pub(super) fn beside(call: &Call, before: &[Call], kernels: &[Kernel]) -> Self {
        let params = |call: &Call| std::iter::zip(&kernels[call.kernel].routine.params, call.arguments.clone());
        let is_written = |(param, argument): &(&Param, Argument)| {
            matches!(param, Param::Output(_)) || matches!(argument, Argument::Cache(_))
        };
        let written: Vec<Argument> = before.iter().flat_map(params).filter(is_written).map(|(_, it)| it).collect();
        let settled = params(call).zip(0..u64::BITS).filter(|((_, argument), _)| !written.contains(argument));
        Self::Settled(settled.fold(0, |bits, (_, nth)| bits | 1 << nth))
    }

    /// Whether a parameter can be read before the wait.
    pub(super) fn is_settled(self, param: usize) -> bool {
        match self {
            Self::None => true,
            Self::Prefetch => false,
            Self::Settled(bits) => bits.checked_shr(param as u32).is_some_and(|bits| bits & 1 == 1),
        }
    }
}

/// The state of the wait at the current point of the generated code.
#[derive(Clone, Copy, Default)]
pub(super) struct Waiting {
    /// Whether every thread that gets here has waited.
    pub(super) is_over: bool,
    /// Whether the current statement has done something that must follow the wait.
    pub(super) is_due: bool,
}

impl Translator<'_> {
    /// Emits a statement, after a wait if it needs one.
    pub(super) fn after_any_wait(&mut self, emit: impl FnOnce(&mut Self)) {
        let (start, outer) = (self.body.len(), self.waiting);
        self.waiting.is_due = false;
        emit(self);
        let waits = replace(&mut self.waiting, outer).is_due && !outer.is_over;
        if waits {
            self.insert(start, |this| this.line(WAIT));
            self.waiting.is_over = true;
        }
    }
}
