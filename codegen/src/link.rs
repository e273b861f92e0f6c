//! Links compiled kernels and planned launches into the executable that the runtime loads.

use dsc_abi::Limits;
use dsc_abi::executable::{self, Argument, Blocks, Code, Executable};
use dsc_ir::{GlobalId, Program, Type, intern};
use dsc_passes::{DebugInfo, Invocation, Location, Planned, Transfer};

use crate::globals::{Declared, Globals};
use crate::kernel::{Kernel, Param, Routine};
use crate::{Error, cpu, lower};

/// The number of token ids that a bare block may be given.
const BLOCK_VOCABULARY: usize = 1 << 15;

/// Compiles `planned` for this machine's CPU architecture. The executable keeps its launches and calls in their order.
pub fn link(program: &Program, planned: &Planned, limits: Limits) -> Result<Executable, Error> {
    let lowered = LoweredProgram::new(planned, limits)?;
    lowered.link(program, limits, |_| cpu::compile(&lowered.distinct, |_| true).map(Code::Cpu))
}

/// The kernel IR of a planned program. Kernels of one name that differ only in their arguments share one routine, which
/// is compiled once.
pub(crate) struct LoweredProgram<'p> {
    planned: &'p Planned,
    /// The distinct kernels. Each has the parameters of its first use.
    pub(crate) distinct: Vec<Kernel>,
    /// For each fused kernel, the distinct kernel that serves it.
    uses: Vec<Use>,
}

/// The distinct kernel that serves a fused kernel, and the parameters to call it with.
struct Use {
    index: usize,
    params: Vec<Param>,
}

impl<'p> LoweredProgram<'p> {
    pub(crate) fn new(planned: &'p Planned, limits: Limits) -> Result<Self, Error> {
        let (mut anonymous, mut distinct, mut uses) = (Vec::new(), Vec::<Kernel>::new(), Vec::new());
        for fused in &planned.kernels {
            let kernel = lower(fused, limits.max_rows)?;
            let params = kernel.routine.params.clone();
            // Each call binds the parameters itself, so routines are compared with those blanked out.
            let unbound = vec![Param::Pages; params.len()];
            let index =
                intern(&mut anonymous, (kernel.name.clone(), Routine { params: unbound, ..kernel.routine.clone() }));
            if index == distinct.len() {
                distinct.push(kernel);
            }
            uses.push(Use { index, params });
        }
        Ok(Self { planned, distinct, uses })
    }

    /// The executable with the code that `compile` makes for its plans.
    pub(crate) fn link(
        &self,
        program: &Program,
        limits: Limits,
        compile: impl FnOnce(&[executable::Plan]) -> Result<Code, Error>,
    ) -> Result<Executable, Error> {
        let Globals { weights, stacks, constants, caches, cache_names, arguments } =
            Globals::of(program, limits.max_rows);
        let linker = Linker { planned: self.planned, globals: arguments, uses: &self.uses };
        let plans: Vec<_> = self.planned.plans.iter().map(|plan| linker.plan(plan)).collect();
        Ok(Executable {
            code: compile(&plans)?,
            kernels: self.distinct.iter().map(|kernel| kernel.name.clone()).collect(),
            weights,
            stacks,
            constants,
            caches,
            cache_names,
            plans,
            drafter: program.drafter.as_ref().map(|drafter| drafter.kind),
            vision: program.vision.map(|vision| vision.tower),
            arena_bytes: self.planned.arena_bytes(),
            vocabulary: program
                .output
                .and_then(|logits| program.type_of(logits))
                .map_or(BLOCK_VOCABULARY, Type::elements),
            limits,
            layout: program.layout,
            debug_info: DebugInfo::encode(program, self.planned),
        })
    }
}

/// Translates the plans of the passes to those of the executable, whose calls have their arguments resolved.
struct Linker<'p> {
    planned: &'p Planned,
    globals: Vec<Option<Declared>>,
    uses: &'p [Use],
}

impl Linker<'_> {
    fn global(&self, id: GlobalId) -> &Declared {
        self.globals[id.0].as_ref().expect("a plan finds its inputs in buffers")
    }

    fn plan(&self, plan: &dsc_passes::Plan) -> executable::Plan {
        let launch = |launch: &Vec<Invocation>| launch.iter().map(|invocation| self.call(plan, invocation)).collect();
        let work = || plan.launches.iter().flatten().map(|invocation| invocation.work);
        let hosted = plan.host_launches.iter().flat_map(|&launch| &plan.launches[launch]);
        executable::Plan {
            entry: plan.entry,
            host_launches: plan.host_launches.clone(),
            device_starts: plan.device_starts.clone(),
            transfers: plan.transfers.iter().map(|(after, transfer)| (*after, self.transfer(plan, transfer))).collect(),
            host_weight_traffic: hosted.map(|invocation| invocation.work.weight_bytes).sum::<f64>().round() as u64,
            max_rows: plan.rows,
            launches: plan.launches.iter().map(launch).collect(),
            buffers: plan.buffers.clone(),
            inputs: plan.inputs.clone(),
            output: plan.output,
            layers: plan.layers.clone(),
            weight_traffic: work().map(|work| work.weight_bytes).sum::<f64>().round() as u64,
            operations: work().map(|work| 2.0 * work.multiply_adds).sum::<f64>().round() as u64,
            attention_operations: work().map(|work| 2.0 * work.cache_multiply_adds).sum::<f64>().round() as u64,
        }
    }

    fn transfer(&self, plan: &dsc_passes::Plan, transfer: &Transfer) -> executable::Transfer {
        let stacks = |ids: &[GlobalId]| {
            let arguments = ids.iter().flat_map(|&id| [Some(self.global(id).numbers), self.global(id).scales]);
            arguments.filter_map(|it| if let Some(Argument::Stack(stack)) = it { Some(stack) } else { None }).collect()
        };
        transfer.renamed(|buffer| plan.buffers[buffer.0].bytes.start, stacks)
    }

    fn call(&self, plan: &dsc_passes::Plan, invocation: &Invocation) -> executable::Call {
        let (fused, used) = (&self.planned.kernels[invocation.kernel.0], &self.uses[invocation.kernel.0]);
        let locate = |location| match location {
            Location::Global(id) => self.global(id).numbers,
            Location::Buffer(id) => {
                let bytes = &plan.buffers[id.0].bytes;
                Argument::Arena { offset: bytes.start, bytes: bytes.len() }
            }
        };
        let argument = |param: &Param| match *param {
            Param::Input(index) => locate(invocation.inputs[index]),
            Param::Scales(index) => match invocation.inputs[index] {
                Location::Global(id) => self.global(id).scales.expect("the encoding has a plane of scales"),
                Location::Buffer(_) => unreachable!("no buffer is encoded"),
            },
            Param::Output(index) => locate(invocation.outputs[index]),
            Param::Pages => Argument::Pages,
            Param::Table(of, what) => Argument::Table(of, what),
        };
        let mut arguments: Vec<Argument> = used.params.iter().map(argument).collect();
        let mut blocks = fused.blocks();
        if let Blocks::Groups { argument, .. } = &mut blocks {
            *argument = intern(&mut arguments, locate(invocation.inputs[*argument]));
        }
        executable::Call {
            kernel: used.index,
            arguments,
            dim: fused.rows.dim,
            blocks,
            rows_per_block: fused.schedule.rows_per_block,
            tiles: fused.schedule.tiles(),
            threads: fused.schedule.threads,
            depends_on: invocation.depends_on.clone(),
        }
    }
}
