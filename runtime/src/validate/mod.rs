//! Checks that an executable's indices and sizes hold together, so that the rest of the runtime can rely on them.
//!
//! What the machine code does with its arguments cannot be checked.

mod code;
#[cfg(test)]
mod tests;

use crate::abi::{BLOCK, GROUP_ROWS};
use crate::executable::{
    Argument, Blocks, Cache, Call, Code, Element, Exchange, Executable, Filled, Layout, Part, Plan, Role, Space,
    Transfer, Weight,
};

/// Tables hold rows, positions, pages and tokens as i32, and work items are counted in 32 bits.
const MAX_COUNT: usize = i32::MAX as usize;

/// No machine has this much, and sums of a few such sizes cannot overflow.
const MAX_BYTES: usize = 1 << 48;

/// The most ranks of one model. Each costs the first a message in every step.
pub const MAX_RANKS: usize = 1024;

/// What is wrong, as a clause.
type Check = Result<(), String>;

impl Executable {
    pub(crate) fn validate(&self) -> Check {
        for (name, limit) in self.limits.by_name() {
            count(name, limit)?;
        }
        count("the number of cache pages", self.limits.pages())?;
        count("the vocabulary", self.vocabulary)?;
        let Layout { tp, dp, ep } = self.layout;
        [tp, dp, ep].into_iter().try_for_each(|ranks| count("a count of ranks", ranks))?;
        at_most("the number of ranks", self.layout.ranks(), MAX_RANKS)?;
        at_most("the size of the arena", self.arena_bytes, MAX_BYTES)?;
        self.caches.iter().try_for_each(|&cache| self.validate_cache(cache))?;
        validate_weights(&self.weights)?;
        self.stacks.iter().flatten().try_for_each(|&weight| index("weight", weight, &self.weights))?;
        if !self.plans.is_sorted_by_key(|plan| plan.max_rows) {
            return Err("the plans are out of order".into());
        }
        if self.plans.last().is_none_or(|plan| plan.max_rows < self.limits.max_rows) {
            return Err(format!("no plan takes {} rows", self.limits.max_rows));
        }
        for (number, plan) in self.plans.iter().enumerate() {
            self.validate_plan(plan).map_err(|problem| format!("in plan {number}, {problem}"))?;
        }
        match &self.code {
            Code::Cpu(code) => self.validate_cpu(code),
            Code::Cuda(code) => self.validate_cuda(code),
        }
    }

    fn validate_cache(&self, cache: Cache) -> Check {
        match cache {
            Cache::Paged { page_bytes } => count("the size of a page", page_bytes),
            Cache::Ring { entry_bytes, positions, window } => {
                count("the size of a ring's entry", entry_bytes)?;
                count("a ring's window", window)?;
                count("the number of entries in a ring's pool", positions.saturating_mul(self.limits.max_batch))?;
                let (rows, needed) = (self.limits.max_rows, window - 1 + self.limits.max_rows);
                if positions < needed {
                    return Err(format!(
                        "a ring has {positions} positions, and a window of {window} with steps of {rows} needs {needed}"
                    ));
                }
                Ok(())
            }
        }
    }

    fn validate_plan(&self, plan: &Plan) -> Check {
        count("max_rows", plan.max_rows)?;
        if !plan.output.is_multiple_of(align_of::<f32>()) {
            return Err(format!("the logits lie unaligned, at {}", plan.output));
        }
        let logits = plan.max_rows.min(self.limits.max_wanted) * self.vocabulary;
        at_most("the end of the logits", plan.output.saturating_add(logits * size_of::<f32>()), self.arena_bytes)?;
        if !plan.host_launches.is_sorted_by(|a, b| a < b) || !plan.transfers.is_sorted_by_key(|(after, _)| after) {
            return Err("host launches or transfers are out of order".into());
        }
        let mut named = plan.host_launches.iter().chain(plan.transfers.iter().map(|(after, _)| after));
        named.try_for_each(|&launch| index("launch", launch, &plan.launches))?;
        plan.transfers.iter().try_for_each(|(_, transfer)| self.validate_transfer(transfer, plan.max_rows))?;
        plan.launches.iter().flatten().try_for_each(|call| self.validate_call(call, plan.max_rows))
    }

    fn validate_transfer(&self, transfer: &Transfer, max_rows: usize) -> Check {
        let fits = |offset: usize, Filled { space, row_bytes, .. }: Filled, groups: usize| {
            let is_wanted = matches!(space, Space::Wanted | Space::Pooled(Some(0)));
            let rows = groups * if is_wanted { max_rows.min(self.limits.max_wanted) } else { max_rows };
            if !offset.is_multiple_of(align_of::<f32>()) {
                return Err(format!("a transfer lies unaligned, at {offset}"));
            }
            at_most("the end of a transfer", row_bytes.saturating_mul(rows).saturating_add(offset), self.arena_bytes)
        };
        let groups = |rows: Filled| if let Space::Pooled(_) = rows.space { self.layout.dp } else { 1 };
        let known = |stacks: &[usize]| stacks.iter().try_for_each(|&stack| index("stack", stack, &self.stacks));
        match *transfer {
            Transfer::Collective { exchange, from, to } => {
                let (ranks, to_groups) = match exchange {
                    Exchange::Sum => (self.layout.tp, groups(from)),
                    Exchange::Pool => (self.layout.dp, self.layout.dp),
                    Exchange::Return => (self.layout.dp, 1),
                };
                count("the number of a collective's other ranks", ranks - 1)?;
                fits(from.offset, from, groups(from)).and(fits(to, from, to_groups))
            }
            Transfer::Fetch(rows) | Transfer::Send(rows) => fits(rows.offset, rows, groups(rows)),
            Transfer::ReadAhead { choices, ref stacks } => {
                fits(choices.offset, choices, groups(choices)).and(known(stacks))
            }
            Transfer::Stream { ref stacks, .. } => known(stacks),
        }
    }

    fn validate_call(&self, call: &Call, max_rows: usize) -> Check {
        index("kernel", call.kernel, &self.kernels)?;
        count("the number of rows in a block", call.rows_per_block)?;
        count("the number of tiles", call.tiles)?;
        call.arguments.iter().try_for_each(|&argument| self.validate_argument(argument))?;
        match call.blocks {
            Blocks::Rows { fan_out } => count("the number of rows in a call", fan_out.saturating_mul(max_rows)),
            Blocks::Sequences => Ok(()),
            Blocks::Groups { argument, count: groups } => {
                count("the number of groups", groups)?;
                let Some(Argument::Arena { offset, .. }) = call.arguments.get(argument) else {
                    return Err(format!(
                        "argument {argument} should hold the starts of groups, and is not in the arena"
                    ));
                };
                at_most("the end of the groups' starts", offset + (groups + 1) * size_of::<u32>(), self.arena_bytes)
            }
        }
    }

    fn validate_argument(&self, argument: Argument) -> Check {
        match argument {
            Argument::Arena { offset, bytes } => {
                at_most("the end of a buffer in the arena", offset.saturating_add(bytes), self.arena_bytes)
            }
            Argument::Weight(weight) => index("weight", weight, &self.weights),
            Argument::Stack(stack) => index("stack", stack, &self.stacks),
            Argument::Constant(constant) => index("constant", constant, &self.constants),
            Argument::Cache(cache) => index("cache", cache, &self.caches),
            Argument::Pages | Argument::Table(..) | Argument::Runs(_) | Argument::Scratch | Argument::Number(_) => {
                Ok(())
            }
        }
    }
}

pub(crate) fn validate_weights(table: &[Weight]) -> Check {
    for Weight { name, element, shape, role, part } in table {
        if let Part::Cut { axis, parts } = *part
            && (parts == 0 || shape.contains(&0) || shape.get(axis).is_none_or(|len| !len.is_multiple_of(parts)))
        {
            return Err(format!("`{name}`, which is {shape:?}, has no {parts} parts along axis {axis}"));
        }
        if *element == Element::E2M1 && shape.last().is_none_or(|columns| !columns.is_multiple_of(2)) {
            return Err(format!("the rows of `{name}`, which is E2M1 {shape:?}, do not fill whole bytes"));
        }
        let is_padded =
            matches!(shape[..], [rows, len] if rows.is_multiple_of(GROUP_ROWS) && len.is_multiple_of(BLOCK));
        if matches!(element, Element::Q8 | Element::Q4) && !is_padded {
            return Err(format!("`{name}`, which is {element:?} {shape:?}, is not whole groups and blocks"));
        }
        if let Role::Scales(owner) = *role {
            index("weight", owner, table)?;
            if matches!(table[owner].role, Role::Scales(_)) {
                return Err(format!("`{name}` holds the scales of `{}`, which holds scales itself", table[owner].name));
            }
        }
    }
    Ok(())
}

fn count(name: &str, value: usize) -> Check {
    if value == 0 { Err(format!("{name} is 0")) } else { at_most(name, value, MAX_COUNT) }
}

fn at_most(name: &str, value: usize, limit: usize) -> Check {
    if value <= limit { Ok(()) } else { Err(format!("{name} is {value}, which is over {limit}")) }
}

fn index<T>(name: &str, index: usize, list: &[T]) -> Check {
    if index < list.len() { Ok(()) } else { Err(format!("{name} {index} is named, and there are {}", list.len())) }
}
