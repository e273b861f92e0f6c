//! Turns the choices of a point into the tuning that makes them.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use dsc_driver::compile;
use dsc_passes::{Schedule, Tuning};

use super::spec::Choices;
use crate::Result;
use crate::tune::GPU_STAGE_BYTES;
use crate::workbench::Rig;

/// The rig's tuning, with the form that `whole` chooses for the block, and what `of_kernel` chooses for each of its kernels
/// in `plan`. It is `None` if the block has no such form.
pub(super) fn tuning_for(
    rig: &Rig,
    plan: usize,
    whole: Choices,
    of_kernel: impl Fn(&str) -> Option<Choices>,
) -> Result<Option<Tuning>> {
    let mut tuning = rig.options().passes.tuning.clone();
    if whole.form.is_some() || whole.split.is_some() {
        let planned = rig.plan(&tuning)?;
        let Some(last) = planned.plans[plan].launches.last().and_then(|calls| calls.last()) else { return Ok(None) };
        let mut close =
            compile::close_forms(&rig.program, rig.options().tuned(Tuning::NONE), planned.plans[plan].rows)?;
        let mut forms =
            close.remove(&last.keys.block).unwrap_or_default().into_iter().filter(|form| form.parts == whole.split);
        let key = last.keys.block.to_string();
        // The cost model's own form is not listed among the others.
        match whole.form.unwrap_or(0).checked_sub(usize::from(whole.split.is_none())).map(|nth| forms.nth(nth)) {
            None => tuning.forms.remove(&key),
            Some(Some(form)) => tuning.forms.insert(key, form),
            Some(None) => return Ok(None),
        };
    }
    let planned = rig.plan(&tuning)?;
    for (_, call) in rig.subject.calls(&planned, plan) {
        let kernel = &planned.kernels[call.kernel.0];
        let (Some(Choices { tile, rows, prefetch, stages, threads, .. }), now) =
            (of_kernel(&kernel.name), kernel.schedule)
        else {
            continue;
        };
        let wanted = Schedule {
            units_per_tile: tile.unwrap_or(now.units_per_tile),
            rows_per_block: rows.unwrap_or(now.rows_per_block),
            prefetch: stages.map(|stages| stages * GPU_STAGE_BYTES).or(prefetch).unwrap_or(now.prefetch),
            threads: threads.and_then(NonZeroUsize::new).or(now.threads),
            ..now
        };
        if kernel.fit(wanted, call.rows) != now {
            tuning.schedules.insert(call.keys.kernel.to_string(), kernel.fit(wanted, call.rows));
        }
    }
    Ok(Some(tuning))
}

/// Picks the form of the block whose kernels' best `times` have the least sum, and gives it with each kernel's best choices.
pub(super) fn best<'k>(
    times: impl Iterator<Item = (Choices, &'k str, f64)>,
) -> Option<(Choices, BTreeMap<&'k str, Choices>)> {
    let mut forms = BTreeMap::<_, BTreeMap<&str, (Choices, f64)>>::new();
    for (choices, kernel, seconds) in times {
        let known = forms.entry((choices.form, choices.split)).or_default().entry(kernel).or_insert((choices, seconds));
        *known = if seconds < known.1 { (choices, seconds) } else { *known };
    }
    let total = |kernels: &BTreeMap<_, (Choices, f64)>| kernels.values().map(|(_, seconds)| seconds).sum::<f64>();
    let ((form, split), kernels) = forms.into_iter().min_by(|(_, a), (_, b)| total(a).total_cmp(&total(b)))?;
    Some((
        Choices { form, split, ..Choices::default() },
        kernels.into_iter().map(|(kernel, (choices, _))| (kernel, choices)).collect(),
    ))
}
