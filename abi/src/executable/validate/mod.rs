//! Checks that an executable's indices and sizes hold together, so that the runtime can rely on them.
//!
//! What the machine code does with its arguments cannot be checked.

mod code;

use super::{
    Argument, Blocks, Buffer, Cache, Call, Code, Contents, Executable, Filled, Part, Plan, Role, Routing, Transfer,
    Weight,
};
use crate::vision::VisionTower;
use crate::{Collective, Entry, Format, MAX_RANKS, MAX_SPLIT_DEVICES, NativeDrafter, ParallelConfig, TokenDim};

/// The limit on any count. Tables hold rows, positions, pages and tokens as i32, and work items are counted in 32 bits.
const MAX_COUNT: usize = i32::MAX as usize;

/// The limit on any size. No machine has this much, and sums of a few such sizes cannot overflow.
const MAX_BYTES: usize = 1 << 48;

/// The outcome of a check. An error says what is wrong, as a clause.
type Check = Result<(), String>;

impl Executable {
    /// Finds the first inconsistency, and describes it in a clause.
    pub fn validate(&self) -> Check {
        for (name, limit) in self.limits.by_name() {
            count(name, limit)?;
        }
        count("the number of cache pages", self.limits.pages())?;
        count("the vocabulary", self.vocabulary)?;
        let ParallelConfig { tp, dp, ep } = self.layout;
        [tp, dp, ep].into_iter().try_for_each(|ranks| count("a count of ranks", ranks))?;
        at_most("the number of ranks", self.layout.ranks(), MAX_RANKS)?;
        at_most("the size of the arena", self.arena_bytes, MAX_BYTES)?;
        self.caches.iter().try_for_each(|&cache| self.validate_cache(cache))?;
        validate_weights(&self.weights)?;
        self.stacks.iter().flatten().try_for_each(|&weight| index("weight", weight, &self.weights))?;
        if !self.plans.is_sorted_by_key(|plan| (plan.entry, plan.max_rows)) {
            return Err("the plans are out of order".into());
        }
        if self.plan_of(Entry::Main, self.limits.max_rows).is_none() {
            return Err(format!("no plan takes {} rows", self.limits.max_rows));
        }
        self.validate_drafter()?;
        self.vision.map(|tower| self.validate_tower(tower)).transpose()?;
        for (number, plan) in self.plans.iter().enumerate() {
            self.validate_plan(plan).map_err(|problem| format!("in plan {number}, {problem}"))?;
        }
        match &self.code {
            Code::Cpu(code) => self.validate_cpu(code),
            Code::Cuda(code) => self.validate_cuda(code),
        }
    }

    fn validate_drafter(&self) -> Check {
        self.cache_names.values().try_for_each(|&cache| index("cache", cache, &self.caches))?;
        let entries = self.plans.chunk_by(|one, next| one.entry == next.entry).map(|plans| &plans[0].entry);
        if !entries.eq(NativeDrafter::entries(self.drafter).iter().chain(self.vision.map(|_| &Entry::Vision))) {
            return Err("the entry points are not those of the drafter and the vision tower".into());
        }
        let entry_bytes = |name: &str| match self.cache_names.get(name).map(|&cache| self.caches[cache]) {
            Some(Cache::Ring { entry_bytes, .. }) => Ok(entry_bytes),
            _ => Err(format!("the drafter has no ring called `{name}`")),
        };
        match self.drafter {
            None => Ok(()),
            Some(NativeDrafter::Mtp) => {
                let sizes_agree = entry_bytes(NativeDrafter::STATE)? == entry_bytes(NativeDrafter::NEXT_STATE)?;
                if sizes_agree { Ok(()) } else { Err("the drafter's two states differ in size".into()) }
            }
            Some(NativeDrafter::Dspark { block, .. }) => {
                count("the size of the drafter's block", block)?;
                let is_one_f32 = entry_bytes(NativeDrafter::CONFIDENCE)? == size_of::<f32>();
                if is_one_f32 { Ok(()) } else { Err("the drafter's confidence is not one f32".into()) }
            }
        }
    }

    fn validate_tower(&self, tower: VisionTower) -> Check {
        let sizes = [tower.patch, tower.width, tower.limits().max_rows];
        sizes.into_iter().try_for_each(|size| count("a size of the vision tower", size))?;
        match self.plan_of(Entry::Vision, tower.limits().max_rows) {
            Some(plan) if self.plans[plan].transfers.is_empty() => Ok(()),
            _ => Err("no plan takes the largest image on one device".into()),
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
                if window > 1 && positions < needed {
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
        self.validate_buffers(plan)?;
        validate_dependencies(plan)?;
        if !plan.host_launches.is_sorted_by(|a, b| a < b) || !plan.transfers.is_sorted_by_key(|(after, _)| after) {
            return Err("host launches or transfers are out of order".into());
        }
        if !plan.device_starts.is_sorted() || 1 + plan.device_starts.len() != self.devices() {
            return Err("its devices are out of order, or are not those of the other plans".into());
        }
        at_most("the number of devices", self.devices(), MAX_SPLIT_DEVICES)?;
        let mut named = plan.host_launches.iter().chain(plan.transfers.iter().map(|(after, _)| after));
        named.try_for_each(|&launch| index("launch", launch, &plan.launches))?;
        plan.transfers.iter().try_for_each(|(_, transfer)| self.validate_transfer(transfer, plan.max_rows))?;
        plan.launches.iter().flatten().try_for_each(|call| self.validate_call(call, plan.max_rows))
    }

    fn validate_buffers(&self, plan: &Plan) -> Check {
        for Buffer { bytes, contents, .. } in &plan.buffers {
            at_most("the end of a buffer", bytes.end, self.arena_bytes)?;
            at_most("the start of a buffer", bytes.start, bytes.end)?;
            if let Contents::Rows { format: Format::Encoded(encoding), .. } = contents {
                return Err(format!("a buffer is encoded as {encoding}"));
            }
        }
        plan.layers.iter().chain(&plan.output).try_for_each(|id| index("buffer", id.0, &plan.buffers))?;
        if !plan.logits_offset().is_multiple_of(align_of::<f32>()) {
            return Err(format!("the logits lie unaligned, at {}", plan.logits_offset()));
        }
        let outputs = plan.max_rows.min(self.limits_of(plan.entry, self.limits).max_outputs);
        for &(input, id) in &plan.inputs {
            index("buffer", id.0, &plan.buffers)?;
            let (dim, format, len) = self.vision.ok_or("there are inputs and no vision tower")?.layout(input);
            let rows = if dim == TokenDim::Outputs { outputs } else { plan.max_rows };
            at_most("the size of an input", len.saturating_mul(rows * format.bytes()), plan.buffers[id.0].bytes.len())?;
        }
        let logits = outputs * self.output_width(plan.entry);
        at_most(
            "the size of the logits",
            logits * size_of::<f32>(),
            plan.output.map_or(0, |output| plan.buffers[output.0].bytes.len()),
        )
    }

    fn validate_transfer(&self, transfer: &Transfer, max_rows: usize) -> Check {
        let fits = |offset: usize, Filled { dim, row_bytes, .. }: Filled, groups: usize| {
            let is_outputs = dim.own() == TokenDim::Outputs;
            let rows = groups * if is_outputs { max_rows.min(self.limits.max_outputs) } else { max_rows };
            if !offset.is_multiple_of(align_of::<f32>()) {
                return Err(format!("a transfer lies unaligned, at {offset}"));
            }
            at_most("the end of a transfer", row_bytes.saturating_mul(rows).saturating_add(offset), self.arena_bytes)
        };
        let groups = |rows: Filled| if let TokenDim::Pooled(_) = rows.dim { self.layout.dp } else { 1 };
        let is_known = |device: usize| at_most("the number of a device", device, self.devices() - 1);
        let is_routing = |Routing { choices, stacks }: &Routing| {
            count("the number of a layer's stacks", stacks.len())?;
            stacks.iter().try_for_each(|&stack| index("stack", stack, &self.stacks))?;
            if stacks.iter().any(|&stack| self.stacks[stack].len() != self.stacks[stacks[0]].len()) {
                return Err("the stacks of a layer differ in length".to_owned());
            }
            fits(choices.buffer, *choices, groups(*choices))
        };
        match *transfer {
            Transfer::Collective { collective, from, to } => {
                let (ranks, to_groups) = match collective {
                    Collective::AllReduce => (self.layout.tp, groups(from)),
                    Collective::AllGather => (self.layout.dp, self.layout.dp),
                    Collective::ReduceScatter(_) => (self.layout.dp, 1),
                };
                count("the number of a collective's other ranks", ranks - 1)?;
                fits(from.buffer, from, groups(from)).and(fits(to, from, to_groups))
            }
            Transfer::Fetch { device, rows } | Transfer::Send { device, rows } => {
                is_known(device).and(fits(rows.buffer, rows, groups(rows)))
            }
            Transfer::Load(ref routing) => is_routing(routing),
            Transfer::Divide { device, ref routing, for_device, for_host, .. } => {
                let choices = routing.choices;
                [for_device, for_host].into_iter().try_for_each(|copy| fits(copy, choices, groups(choices)))?;
                is_known(device).and(is_routing(routing))
            }
            Transfer::Stream { device, ref routing } => is_known(device).and(is_routing(routing)),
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

fn validate_dependencies(plan: &Plan) -> Check {
    for (launch, calls) in plan.launches.iter().enumerate() {
        for earlier in calls.iter().flat_map(|call| &call.depends_on) {
            if earlier.launch >= launch {
                return Err(format!("a call of launch {launch} depends on one of launch {}", earlier.launch));
            }
            index("call", earlier.call, &plan.launches[earlier.launch])?;
        }
    }
    Ok(())
}

/// Finds the first inconsistency in a weight table, and describes it in a clause.
pub fn validate_weights(table: &[Weight]) -> Check {
    for weight in table {
        if let Role::Scales(owner) = weight.role {
            index("weight", owner, table)?;
        }
        validate_weight(weight, table).map_err(|problem| format!("`{}` {problem}", weight.label()))?;
    }
    Ok(())
}

fn validate_weight(weight: &Weight, table: &[Weight]) -> Check {
    let Weight { slice, format, shape, role, part, .. } = weight;
    let mut block = [1, 1];
    if let Format::Encoded(encoding) = format {
        let (&[_, len], true) = (&shape[..], format.block_float().is_none_or(|it| it.is_valid())) else {
            return Err(format!("cannot be {format} {shape:?}"));
        };
        let geometry = encoding.geometry();
        if !geometry.fills_bytes(len) {
            return Err(format!("is {format} {shape:?}, whose rows do not fill whole bytes"));
        }
        block = [geometry.block_rows, geometry.block_columns];
    }
    if *part == Part::Number && (*format != Format::I32 || shape.iter().any(|&len| len != 1)) {
        return Err(format!("is the rank's number, and cannot be {format} {shape:?}"));
    }
    if let Part::Cut { axis, parts } = *part {
        let unit = parts.saturating_mul(block.get(axis).copied().filter(|_| parts > 1).unwrap_or(1));
        if parts == 0 || shape.contains(&0) || shape.get(axis).is_none_or(|len| !len.is_multiple_of(unit)) {
            return Err(format!("is {shape:?}, which has no {parts} parts along axis {axis}"));
        }
    }
    if let Role::Scales(owner) = *role {
        let owner = &table[owner];
        if matches!(owner.role, Role::Scales(_)) {
            return Err(format!("holds the scales of `{}`, which holds scales itself", owner.name));
        }
        let has_scales = format.has_scale_plane();
        if !has_scales || (&owner.format, &owner.shape) != (format, shape) {
            return Err(format!("cannot hold the scales of `{}`", owner.name));
        }
    }
    slice.as_ref().map_or(Ok(()), |slice| slice.check(shape, block[0]))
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
