//! The driver's entry points that launch kernels, and the simulator's own for checking and measuring a launch.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;

use super::execution::unsupported;
use super::{Handle, Out, in_context};
use crate::driver::{Context, Kernel, Work};
use crate::error::{Result, Status};
use crate::machine::counts::Counts;
pub use crate::machine::counts::{Reads, Survey, Totals};
use crate::machine::{Launch, Method, Sample};

const IGNORED: u32 = 0;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
/// The first chip that has `griddepcontrol`.
const FIRST_WITH_DEPENDENT_LAUNCH: u32 = 90;

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: u32,
}

/// A `CUlaunchAttribute` whose value is an `int`. The caller need not have set the rest of the union.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: u32,
    pub padding: MaybeUninit<u32>,
    pub value: MaybeUninit<i32>,
    pub rest: MaybeUninit<[u8; 60]>,
}

thread_local! {
    static NEXT_EXTENTS: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
    static NEXT_SAMPLE: RefCell<Option<Sample>> = const { RefCell::new(None) };
    static NEXT_SURVEY: Cell<Option<Method>> = const { Cell::new(None) };
}

/// Declares, for this thread's next launch, how many bytes each parameter may reach from the address that it holds.
/// Zero means that this is not known.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dscsimDeclareExtents(count: usize, bytes: *const u64) {
    // SAFETY: the caller gives an array of `count` sizes.
    NEXT_EXTENTS.set((0..count).map(|index| unsafe { *bytes.add(index) }).collect());
}

/// Has this thread's next launch run only the blocks from `first` to `end`, and count what they do. Unless the sample
/// `is_whole`, it stops after three blocks that write: the first, the last and a middle one.
#[unsafe(no_mangle)]
pub extern "C" fn dscsimSampleBlocks(first: u32, end: u32, is_whole: bool) {
    let method = NEXT_SURVEY.take().unwrap_or(if is_whole { Method::All } else { Method::Three });
    NEXT_SAMPLE.set(Some(Sample { among: first.into()..end.into(), method }));
}

/// Makes this thread's next sample a survey. That runs blocks which are spread evenly over those that have work, until
/// their warps have executed so many `instructions` and their mean cost has a standard error of at most 2%. They count
/// as in any sample, but compute no products and find no races.
#[unsafe(no_mangle)]
pub extern "C" fn dscsimSurveyBlocks(instructions: u64) {
    NEXT_SURVEY.set(Some(Method::Survey { instructions }));
}

/// Says how many blocks the counts of the last kernel stand for, if it was surveyed.
#[unsafe(no_mangle)]
pub extern "C" fn dscsimLaunchSurvey(survey: Out<Survey>) -> Status {
    in_context(|context| survey.set(last_counts(context)?.survey))
}

fn last_counts(context: &Context) -> Result<&Counts> {
    context.counts.as_ref().ok_or_else(|| Status::InvalidValue.because("no launch was counted"))
}

/// Gives the counts of the last kernel that ran, which must have been sampled. `reads` gets an item for each of its
/// `params`, which counts the reads through it if it has a declared extent, and a last item for all other reads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dscsimLaunchCounts(totals: Out<Totals>, params: usize, reads: *mut Reads) -> Status {
    in_context(|context| {
        let counts = last_counts(context)?;
        for (index, param) in (0..params).map(Some).chain([None]).enumerate() {
            // SAFETY: the caller gives room for one more than the parameters.
            unsafe { reads.add(index).write(counts.reads.get(&param).copied().unwrap_or_default()) };
        }
        totals.set(counts.totals)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Handle,
    params: *const *const u8,
    extra: *const *const u8,
) -> Status {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let config = LaunchConfig { grid, block, shared_bytes, stream, attributes: std::ptr::null(), attribute_count: 0 };
    // SAFETY: this function asks the same of `params` and `extra` as that one, and `config` has no attributes.
    unsafe { cuLaunchKernelEx(&config, function, params, extra) }
}

/// Launches a kernel with attributes, of which only that for programmatic dependent launch is supported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernelEx(
    config: &LaunchConfig,
    function: Handle,
    params: *const *const u8,
    extra: *const *const u8,
) -> Status {
    let (extents, sample) = (NEXT_EXTENTS.take(), NEXT_SAMPLE.take());
    in_context(|context| {
        let mut may_overlap = false;
        for index in 0..config.attribute_count as usize {
            // SAFETY: the caller gives that many attributes.
            let attribute = unsafe { &*config.attributes.add(index) };
            match attribute.id {
                IGNORED => {}
                // SAFETY: the value of this attribute is an `int`.
                PROGRAMMATIC_STREAM_SERIALIZATION => may_overlap = unsafe { attribute.value.assume_init() } != 0,
                other => return Err(unsupported(format!("launch attribute {other}"))),
            }
        }
        let sm = context.config.chip.sm;
        if may_overlap && sm < FIRST_WITH_DEPENDENT_LAUNCH {
            return Err(unsupported(format!("a programmatic dependent launch on sm_{sm}")));
        }
        let loaded = context.functions.get(function)?;
        let sizes = &loaded.program.param_bytes;
        if !extra.is_null() || (params.is_null() && !sizes.is_empty()) {
            return Err(unsupported("parameters other than as an array of pointers".into()));
        }
        // SAFETY: the caller gives a pointer to each of the function's parameters.
        let param = |(index, &bytes)| unsafe { std::slice::from_raw_parts(*params.add(index), bytes) }.to_vec();
        let launch = Launch {
            program: loaded.program.clone(),
            grid: config.grid,
            block: config.block,
            dynamic_shared_bytes: config.shared_bytes as usize,
            params: sizes.iter().enumerate().map(param).collect(),
            extents,
            sample,
        };
        loaded.check(&launch)?;
        context.submit(config.stream, Work::Kernel(Kernel { function, launch, stream: config.stream, may_overlap }))
    })
}
