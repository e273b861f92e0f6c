//! A hand-written model with the real support module, compiled by NVRTC and run on the simulator.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, fs};

use cudarc::nvrtc::{result, sys};
use dsc_abi::executable::{
    Argument, Buffer, BufferId, Cache, Chip, Code, Contents, CudaCode, CudaFunction, CudaLaunch, Executable, Field,
    Part, Plan, Role, Weight,
};
use dsc_abi::{Format, Limits, PAGE_POSITIONS, ParallelConfig, TokenDim};
use dsc_checkpoint::Checkpoint;
use dsc_runtime::{Result, Sampling, Segment, Session, SessionOptions, Weights};
use libloading::Library;

/// Odd, and more than a block has threads.
pub(crate) const VOCABULARY: usize = 2501;
/// The logits for a token are row `token % ROWS` of the model's matrix.
pub(crate) const ROWS: usize = 8;
pub(crate) const LIMITS: Limits = Limits { max_context: 200, max_batch: 2, max_rows: 64, max_outputs: 64 };

pub(crate) const SUPPORT: &str = include_str!("../../../codegen/src/cuda/support.cuh");

/// Cargo builds the simulator, as a dependency, into the folder of this program.
fn simulator_path() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libdsc_cudasim.so")
}

/// Exclusive use of the simulator, whose counters are for the whole process.
pub(crate) struct Simulator(MutexGuard<'static, Library>);

impl Simulator {
    pub(crate) fn lock() -> Self {
        static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(|| {
            // SAFETY: every test passes here before it does anything, and the library is our own.
            unsafe {
                env::set_var("DSC_CUDA_DRIVER", simulator_path());
                env::set_var("DSC_CUDASIM", "1xsm_90");
                Mutex::new(Library::new(simulator_path()).unwrap())
            }
        });
        Self(LIBRARY.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// What `work` adds to the kernel launches outside graphs, graph launches, device and host allocations, and bytes
    /// to and from the device.
    pub(crate) fn count(&self, work: impl FnOnce()) -> [u64; 6] {
        let read = || {
            let mut counters = [0; 8];
            // SAFETY: the simulator exports the function with this signature.
            unsafe { self.0.get::<extern "C" fn(*mut [u64; 8])>("dscsimCounters").unwrap()(&mut counters) };
            counters
        };
        let before = read();
        work();
        let after = read();
        std::array::from_fn(|counter| after[counter] - before[counter])
    }
}

/// Panics if a function spills.
pub(crate) fn compile(source: &str, sm: u16) -> Vec<u8> {
    static NVRTC: LazyLock<[Library; 2]> = LazyLock::new(|| {
        let installed = || simulator_path().ancestors().nth(3).unwrap().join("nvrtc/nvidia/cu13/lib");
        let named = env::var_os("DSC_NVRTC").map_or_else(installed, PathBuf::from);
        let folder = if named.is_file() { named.parent().unwrap() } else { Path::new(&named) };
        // SAFETY: loading NVRTC has no preconditions.
        let load = |file| unsafe { Library::new(folder.join(file)) }.expect("scripts/test installs NVRTC");
        ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13"].map(load)
    });
    LazyLock::force(&NVRTC);
    let (source, arch) = (CString::new(source).unwrap(), format!("-arch=sm_{sm}"));
    let program = result::create_program(&source, None).unwrap();
    let options = [&arch, "-lineinfo", "--ptxas-options=--warn-on-spills", "--ptxas-options=-Werror"];
    // SAFETY: the program is alive until the end, and the buffer has the size that NVRTC asks for.
    unsafe {
        if result::compile_program(program, &options).is_err() {
            let log: Vec<u8> = result::get_program_log(program).unwrap().into_iter().map(|byte| byte as u8).collect();
            panic!("{}", String::from_utf8_lossy(&log));
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program, &mut size).result().unwrap();
        let mut cubin = vec![0u8; size];
        sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().unwrap();
        result::destroy_program(program).unwrap();
        cubin
    }
}

pub(crate) fn executable() -> Executable {
    static MODULES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
        [&format!("#define VOCABULARY {VOCABULARY}\n{}", include_str!("lookup.cu")), SUPPORT]
            .map(|source| compile(source, 90))
    });
    let logit_bytes = |rows| rows * VOCABULARY * size_of::<f32>();
    let cached = |dim| {
        let [first_pages, positions] = [Field::FirstPage, Field::Position].map(|field| Argument::Table(dim, field));
        vec![Argument::Cache(0), Argument::Pages, first_pages, positions, Argument::Runs(dim)]
    };
    let launches = |rows| {
        let logits = Argument::Arena { offset: 64, bytes: logit_bytes(rows) };
        let own =
            vec![logits, Argument::Stack(0), Argument::Constant(0), Argument::Table(TokenDim::Outputs, Field::Token)];
        vec![
            CudaLaunch { function: 0, blocks: vec![1], arguments: cached(TokenDim::Tokens) },
            CudaLaunch { function: 1, blocks: vec![rows as u32], arguments: [own, cached(TokenDim::Outputs)].concat() },
        ]
    };
    let function =
        |name: &str| CudaFunction { name: name.into(), module: 0, threads: 64, shared_bytes: 0, is_dependent: false };
    let weight = |name: &str, shape: &[usize]| Weight {
        name: name.into(),
        slice: None,
        format: Format::F32,
        shape: shape.into(),
        role: Role::Plain,
        part: Part::Whole,
    };
    let logits = Contents::Rows { dim: TokenDim::Outputs, fan_out: 1, format: Format::F32, shape: vec![VOCABULARY] };
    let plan = |max_rows| Plan {
        entry: dsc_abi::Entry::Main,
        max_rows,
        launches: vec![Vec::new(); 2],
        buffers: vec![Buffer { contents: logits.clone(), bytes: 64..64 + logit_bytes(max_rows), live: 1..=2 }],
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
    let sizes = [1, LIMITS.max_rows];
    Executable {
        code: Code::Cuda(CudaCode {
            estimates: Vec::new(),
            host: None,
            chips: vec![Chip { sm: 90, modules: MODULES.to_vec() }],
            functions: ["remember", "look_up", "keep_in_ring"].map(function).into(),
            launches: sizes.map(launches).into(),
            support_module: 1,
            scratch_bytes: 0,
        }),
        kernels: Vec::new(),
        layout: ParallelConfig::SINGLE,
        debug_info: Vec::new(),
        cache_names: Default::default(),
        drafter: None,
        vision: None,
        weights: vec![weight("padding", &[1]), weight("rows", &[ROWS, VOCABULARY])],
        stacks: vec![vec![0, 1]],
        constants: vec![vec![1f32.to_bits()]],
        caches: vec![Cache::Paged { page_bytes: PAGE_POSITIONS * size_of::<f32>() }],
        plans: sizes.map(plan).into(),
        arena_bytes: 64 + logit_bytes(LIMITS.max_rows),
        vocabulary: VOCABULARY,
        limits: LIMITS,
    }
}

/// A session whose model has these [`ROWS`] rows of logits.
pub(crate) fn start(_: &Simulator, executable: Executable, rows: &[Vec<f32>]) -> Result<Session> {
    let data: Vec<u8> = [0.0].iter().chain(rows.iter().flatten()).flat_map(|logit| logit.to_le_bytes()).collect();
    let header = format!(
        r#"{{"padding": {{"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}},
            "rows": {{"dtype": "F32", "shape": [{ROWS}, {VOCABULARY}], "data_offsets": [4, {}]}}}}"#,
        data.len()
    );
    let dir = tempfile::tempdir().unwrap();
    let file = [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &data].concat();
    fs::write(dir.path().join("model.safetensors"), file).unwrap();
    let weights = Weights::from_checkpoint(&executable.weights, Checkpoint::open(dir.path()).unwrap(), Vec::new())?;
    let options = SessionOptions::new(&executable);
    Session::new(Arc::new(executable), Arc::new(weights), options)
}

/// Takes a step in which every output row is sampled alike, and returns the tokens.
pub(crate) fn sample(session: &mut Session, segments: &[Segment], sampling: &Sampling) -> Result<Vec<u32>> {
    let rows = vec![sampling.clone(); segments.iter().map(|segment| segment.outputs).sum()];
    Ok(session.step_sampling(segments, &rows)?.into_iter().map(|sample| sample.token).collect())
}
