//! A tiny executable that the tests of this crate and of the engine start from.

use dsc_abi::cpu::Primitive;
use dsc_abi::executable::{
    Argument, Blocks, Buffer, BufferId, Cache, Call, Code, Contents, CpuCode, CpuKernel, Executable, Part, Plan, Role,
    Weight,
};
use dsc_abi::{Entry, Format, Limits, ParallelConfig, TokenDim};

/// An executable with two plans, each of one call to a kernel that does nothing.
pub fn executable() -> Executable {
    let code = if cfg!(target_arch = "x86_64") { vec![0xc3] } else { 0xd65f_03c0_u32.to_le_bytes().to_vec() };
    let call = Call {
        kernel: 0,
        arguments: vec![Argument::Arena { offset: 0, bytes: 64 }],
        dim: TokenDim::Tokens,
        blocks: Blocks::Rows { fan_out: 1 },
        rows_per_block: 4,
        tiles: 2,
        threads: None,
        depends_on: Vec::new(),
    };
    let logits = Contents::Rows { dim: TokenDim::Outputs, fan_out: 1, format: Format::F32, shape: vec![50] };
    let plan = |max_rows| Plan {
        entry: Entry::Main,
        max_rows,
        launches: vec![vec![call.clone()]],
        buffers: vec![Buffer { contents: logits.clone(), bytes: 64..4096, live: 0..=1 }],
        inputs: Vec::new(),
        output: Some(BufferId(0)),
        layers: Vec::new(),
        weight_traffic: 0,
        host_weight_traffic: 0,
        host_launches: Vec::new(),
        device_starts: Vec::new(),
        transfers: Vec::new(),
        operations: 0,
        attention_operations: 0,
    };
    Executable {
        code: Code::Cpu(CpuCode {
            architecture: std::env::consts::ARCH.to_owned(),
            features: Vec::new(),
            imports: vec![Primitive::TopK],
            kernels: vec![CpuKernel { code, scratch_bytes: 100 }],
        }),
        kernels: vec!["return".to_owned()],
        weights: vec![weight("matrix", Format::Bf16, &[2, 3])],
        stacks: vec![vec![0, 0]],
        constants: vec![vec![5]],
        caches: vec![Cache::Paged { page_bytes: 256 }],
        cache_names: Default::default(),
        plans: vec![plan(1), plan(80)],
        drafter: None,
        vision: None,
        arena_bytes: 4096,
        vocabulary: 50,
        limits: Limits { max_context: 100, max_batch: 3, max_rows: 80, max_outputs: 4 },
        layout: ParallelConfig::SINGLE,
        debug_info: Vec::new(),
    }
}

pub fn cpu_code(executable: &mut Executable) -> &mut CpuCode {
    let Code::Cpu(code) = &mut executable.code else { panic!("the fixture is for a CPU") };
    code
}

pub fn weight(name: &str, format: Format, shape: &[usize]) -> Weight {
    Weight { name: name.to_owned(), slice: None, format, shape: shape.to_vec(), role: Role::Plain, part: Part::Whole }
}

pub fn with_role(role: Role, name: &str, format: Format, shape: &[usize]) -> Weight {
    Weight { role, ..weight(name, format, shape) }
}
