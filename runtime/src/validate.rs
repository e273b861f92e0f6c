//! Checks that an executable's indices and sizes hold together, so that the rest of the runtime can rely on them.
//!
//! What the machine code does with its arguments cannot be checked.

use crate::abi::{BLOCK, GROUP_ROWS};
use crate::executable::{
    Argument, Blocks, Cache, Call, Code, CpuCode, CudaCode, CudaLaunch, Element, Exchange, Executable, Filled, Layout,
    Limits, Part, Plan, Role, Space, Transfer, Weight,
};

/// Tables hold rows, positions, pages and tokens as i32, and work items are counted in 32 bits.
const MAX_COUNT: usize = i32::MAX as usize;

/// No machine has this much, and sums of a few such sizes cannot overflow.
const MAX_BYTES: usize = 1 << 48;

/// The choice of a token sums this many probabilities in fixed point.
const MAX_CUDA_VOCABULARY: usize = 1 << 23;

/// Each costs the first a message in every step.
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

    fn validate_cpu(&self, code: &CpuCode) -> Check {
        equal("the number of compiled kernels", code.kernels.len(), self.kernels.len())?;
        for kernel in &code.kernels {
            at_most("the scratch size of a kernel", kernel.scratch_bytes, MAX_BYTES)?;
        }
        let calls = self.plans.iter().flat_map(|plan| self.cpu_calls(plan));
        calls.clone().try_for_each(|call| count("the size of a kernel", code.kernels[call.kernel].code.len()))?;
        let for_cuda =
            |argument: &&Argument| matches!(argument, Argument::Runs(_) | Argument::Scratch | Argument::Number(_));
        match calls.flat_map(|call| &call.arguments).find(for_cuda) {
            Some(argument) => Err(format!("a CPU kernel is given {argument:?}")),
            None => Ok(()),
        }
    }

    fn validate_cuda(&self, code: &CudaCode) -> Check {
        let modules = &code.chips.first().ok_or("there is code for no chip")?.modules;
        if !code.chips.is_sorted_by(|a, b| a.sm < b.sm) {
            return Err("the chips are out of order".into());
        }
        for chip in &code.chips {
            equal("the number of a chip's modules", chip.modules.len(), modules.len())?;
            // The driver would read anything else as text, up to a zero that might not come.
            if !chip.modules.iter().all(|cubin| cubin.starts_with(b"\x7fELF")) {
                return Err(format!("a module for sm_{} is not a cubin", chip.sm));
            }
        }
        at_most("the vocabulary", self.vocabulary, MAX_CUDA_VOCABULARY)?;
        index("module", code.support_module, modules)?;
        at_most("the size of the scratch", code.scratch_bytes, MAX_BYTES)?;
        for function in &code.functions {
            index("module", function.module, modules)?;
            count("the number of threads in a block", function.threads as usize)?;
            at_most("a function's shared memory", function.shared_bytes as usize, MAX_COUNT)?;
            if function.name.contains('\0') {
                return Err(format!("the function name {:?} holds a zero", function.name));
            }
        }
        match &code.host {
            Some(host) => self.validate_cpu(host)?,
            None => {
                equal("the number of host launches", self.plans.iter().flat_map(|plan| &plan.host_launches).count(), 0)?
            }
        }
        equal("the number of CUDA launch lists", code.launches.len(), self.plans.len())?;
        for (number, (launches, plan)) in code.launches.iter().zip(&self.plans).enumerate() {
            equal("the number of CUDA launches", launches.len(), plan.launches.len() - plan.host_launches.len())
                .and_then(|()| launches.iter().try_for_each(|launch| self.validate_launch(launch, code)))
                .map_err(|problem| format!("in plan {number}, {problem}"))?;
        }
        Ok(())
    }

    fn validate_launch(&self, launch: &CudaLaunch, code: &CudaCode) -> Check {
        index("function", launch.function, &code.functions)?;
        count("the number of blocks in a grid", launch.blocks.iter().map(|&blocks| blocks as usize).sum())?;
        launch.arguments.iter().try_for_each(|&argument| self.validate_argument(argument))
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

impl Limits {
    /// Each limit under the name that users know it by.
    pub(crate) fn by_name(self) -> [(&'static str, usize); 4] {
        [
            ("--max-context", self.max_context),
            ("--max-batch", self.max_batch),
            ("--prefill-chunk", self.max_rows),
            ("the limit on rows of logits", self.max_wanted),
        ]
    }
}

fn count(name: &str, value: usize) -> Check {
    if value == 0 { Err(format!("{name} is 0")) } else { at_most(name, value, MAX_COUNT) }
}

fn at_most(name: &str, value: usize, limit: usize) -> Check {
    if value <= limit { Ok(()) } else { Err(format!("{name} is {value}, which is over {limit}")) }
}

fn equal(name: &str, value: usize, expected: usize) -> Check {
    if value == expected { Ok(()) } else { Err(format!("{name} is {value}, and should be {expected}")) }
}

fn index<T>(name: &str, index: usize, list: &[T]) -> Check {
    if index < list.len() { Ok(()) } else { Err(format!("{name} {index} is named, and there are {}", list.len())) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executable::{Chip, CudaFunction};
    use crate::fixtures;

    #[test]
    fn each_inconsistency_is_named() {
        fn call(executable: &mut Executable) -> &mut Call {
            &mut executable.plans[1].launches[0][0]
        }
        type Spoil = fn(&mut Executable);
        let cases: [(Spoil, &str); 24] = [
            (|e| e.caches[0] = Cache::Paged { page_bytes: 0 }, "the size of a page is 0"),
            (|e| e.caches[0] = Cache::Ring { entry_bytes: 0, positions: 87, window: 8 }, "entry is 0"),
            (|e| e.caches[0] = Cache::Ring { entry_bytes: 4, positions: 87, window: 0 }, "window is 0"),
            (|e| e.caches[0] = Cache::Ring { entry_bytes: 4, positions: 86, window: 8 }, "steps of 80 needs 87"),
            (|e| e.caches[0] = Cache::Ring { entry_bytes: 4, positions: 1 << 30, window: 8 }, "a ring's pool"),
            (|e| e.weights[0].element = Element::E2M1, "do not fill whole bytes"),
            (|e| e.weights[0].role = Role::Scales(1), "weight 1"),
            (|e| e.weights[0].role = Role::Scales(0), "holds scales itself"),
            (|e| e.limits.max_batch = 0, "--max-batch is 0"),
            (|e| e.limits.max_batch = MAX_COUNT, "cache pages"),
            (|e| e.limits.max_rows = 999, "no plan takes 999 rows"),
            (|e| e.plans.reverse(), "out of order"),
            (|e| e.plans[0].output = usize::MAX - 3, "in plan 0, the end of the logits"),
            (|e| e.plans[0].output = 2, "unaligned"),
            (|e| e.stacks[0][0] = 7, "weight 7"),
            (|e| call(e).kernel = 9, "in plan 1, kernel 9"),
            (|e| call(e).rows_per_block = 0, "rows in a block is 0"),
            (|e| call(e).arguments.push(Argument::Cache(1)), "cache 1"),
            (|e| call(e).arguments.push(Argument::Arena { offset: 64, bytes: 4096 }), "a buffer in the arena"),
            (|e| call(e).arguments.push(Argument::Scratch), "a CPU kernel is given Scratch"),
            (|e| e.kernels.push("more".into()), "compiled kernels is 1, and should be 2"),
            (|e| call(e).blocks = Blocks::Rows { fan_out: usize::MAX }, "rows in a call"),
            (|e| call(e).blocks = Blocks::Groups { argument: 99, count: 4 }, "argument 99"),
            (|e| call(e).blocks = Blocks::Groups { argument: 0, count: 1 << 20 }, "groups' starts"),
        ];
        assert_eq!(fixtures::executable().validate(), Ok(()));
        for (spoil, expected) in cases {
            let mut executable = fixtures::executable();
            spoil(&mut executable);
            let problem = executable.validate().unwrap_err();
            assert!(problem.contains(expected), "{problem}");
        }
    }

    #[test]
    fn each_inconsistency_in_cuda_code_is_named() {
        let launch = CudaLaunch { function: 0, blocks: vec![1], arguments: vec![Argument::Scratch] };
        let sound = CudaCode {
            estimates: Vec::new(),
            host: None,
            chips: [80, 90].map(|sm| Chip { sm, modules: vec![b"\x7fELF".to_vec()] }).into(),
            functions: vec![CudaFunction { name: "entry".into(), module: 0, threads: 32, shared_bytes: 0 }],
            launches: vec![vec![launch]; 2],
            support_module: 0,
            scratch_bytes: 0,
        };
        type Spoil = fn(&mut CudaCode);
        let cases: [(Spoil, &str); 13] = [
            (|c| c.chips.clear(), "no chip"),
            (|c| c.chips.reverse(), "out of order"),
            (|c| c.chips[1].modules.clear(), "modules is 0, and should be 1"),
            (|c| c.chips[1].modules[0].clear(), "sm_90 is not a cubin"),
            (|c| c.support_module = 3, "module 3"),
            (|c| c.functions[0].module = 2, "module 2"),
            (|c| c.functions[0].threads = 0, "threads in a block is 0"),
            (|c| c.functions[0].name.push('\0'), "holds a zero"),
            (|c| c.launches.truncate(1), "launch lists is 1"),
            (|c| c.launches[1].clear(), "in plan 1, the number of CUDA launches is 0"),
            (|c| c.launches[0][0].function = 1, "in plan 0, function 1"),
            (|c| c.launches[0][0].blocks = vec![0], "blocks in a grid is 0"),
            (|c| c.launches[0][0].arguments.push(Argument::Stack(4)), "stack 4"),
        ];
        let validate = |code| Executable { code: Code::Cuda(code), ..fixtures::executable() }.validate();
        assert_eq!(validate(sound.clone()), Ok(()));
        for (spoil, expected) in cases {
            let mut code = sound.clone();
            spoil(&mut code);
            let problem = validate(code).unwrap_err();
            assert!(problem.contains(expected), "{problem}");
        }
    }
}
