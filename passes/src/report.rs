//! Prints kernels and plans, for `--emit fused` and `--emit plan`.

use std::fmt::{self, Display, Formatter};

use dsc_abi::executable::{Blocks, BufferId, Routing};
use dsc_ir::{GlobalId, Op};

use crate::{Kernel, KernelId, Location, Place, Plan, Planned, Transfer};

impl Planned {
    /// Lists the kernels that each plan uses, in order of first use.
    pub fn fused_text(&self) -> impl Display {
        fmt::from_fn(|f| {
            for plan in &self.plans {
                writeln!(f, "; steps{} of up to {} tokens\n", plan.entry.qualifier(), plan.rows)?;
                let mut shown: Vec<KernelId> = Vec::new();
                for id in plan.launches.iter().flatten().map(|invocation| invocation.kernel) {
                    if !shown.contains(&id) {
                        shown.push(id);
                        writeln!(f, "{id} = {}", self.kernels[id.0])?;
                    }
                }
            }
            Ok(())
        })
    }

    /// Lists the launches and the buffers of each plan.
    pub fn plan_text(&self) -> impl Display {
        fmt::from_fn(|f| self.plans.iter().try_for_each(|plan| self.write_plan(f, plan)))
    }

    fn write_plan(&self, f: &mut Formatter<'_>, plan: &Plan) -> fmt::Result {
        let (entry, rows, launches) = (plan.entry.qualifier(), plan.rows, plan.launches.len());
        let (arena, peak) = (plan.arena_bytes(), plan.peak_live_bytes());
        writeln!(
            f,
            "plan{entry} for up to {rows} tokens: {launches} launches, arena {arena} bytes, peak live {peak} bytes"
        )?;
        let list = |locations: &[Location]| locations.iter().map(Location::to_string).collect::<Vec<_>>().join(", ");
        for (index, launch) in plan.launches.iter().enumerate() {
            for invocation in launch {
                let (id, name) = (invocation.kernel, &self.kernels[invocation.kernel.0].name);
                let (inputs, outputs) = (list(&invocation.inputs), list(&invocation.outputs));
                let site = if plan.host_launches.contains(&index) { " on the host" } else { "" };
                writeln!(f, "  launch {index}{site}: {outputs} = {id} {name}({inputs})")?;
            }
            for (_, transfer) in plan.transfers.iter().filter(|(after, _)| *after == index) {
                writeln!(f, "  {}", transfer_text(transfer))?;
            }
        }
        for (index, buffer) in plan.buffers.iter().enumerate() {
            writeln!(f, "  b{index}: bytes {:?}, launches {:?}", buffer.bytes, buffer.live)?;
        }
        plan.output.map_or(Ok(()), |output| writeln!(f, "  output {output}"))?;
        writeln!(f)
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let schedule = self.schedule;
        write!(f, "kernel {} over {}, blocks of {}", self.name, self.rows, schedule.rows_per_block)?;
        match self.blocks() {
            Blocks::Rows { .. } => {}
            Blocks::Sequences => write!(f, " within sequences")?,
            Blocks::Groups { argument, .. } => write!(f, " within the groups of {}", self.body.params()[argument])?,
        }
        writeln!(f, ", tiles of {} of {} units {{", schedule.units_per_tile, schedule.units)?;
        for ((value, inst), place) in self.body.insts().zip(&self.places) {
            let param = if let Op::Param(index, _) = inst.op { self.params.get(index) } else { None };
            let remark = param.map(|name| format!("  ; {name}")).unwrap_or_default();
            writeln!(f, "  {:<10}{value} = {inst}{remark}", place.to_string())?;
        }
        let results: Vec<String> = self.body.results.iter().map(ToString::to_string).collect();
        writeln!(f, "  store {}\n}}", results.join(", "))
    }
}

fn transfer_text(transfer: &Transfer) -> String {
    let chosen = |Routing { choices, stacks }: &Routing<BufferId, GlobalId>| {
        format!("{} by {}", stacks.iter().map(GlobalId::to_string).collect::<Vec<_>>().join(", "), choices.buffer)
    };
    match transfer {
        Transfer::Collective { collective, from, to } => {
            format!("{to} = {} {}", Op::Collective(*collective), from.buffer)
        }
        Transfer::Fetch { device, rows } => format!("fetch {} from device {device}", rows.buffer),
        Transfer::Send { device, rows } => format!("send {} to device {device}", rows.buffer),
        Transfer::Load(routing) => format!("load {}", chosen(routing)),
        Transfer::Divide { routing, for_device, for_host, .. } => {
            format!("{for_device}, {for_host} = divide {}", chosen(routing))
        }
        Transfer::Stream { routing, .. } => format!("stream {}", chosen(routing)),
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory => f.write_str("memory"),
            Self::Row => f.write_str("row"),
            Self::Whole => f.write_str("whole"),
            Self::Operand(axis) => write!(f, "operand {axis}"),
            Self::Tile(axis) => write!(f, "tile {axis}"),
        }
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Global(id) => id.fmt(f),
            Self::Buffer(id) => id.fmt(f),
        }
    }
}
