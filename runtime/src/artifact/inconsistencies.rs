//! Tests that validation, which runs as an artifact is loaded, names each kind of inconsistency.

use dsc_abi::Slice;
use dsc_abi::encoding::BlockFloat;
use dsc_abi::executable::*;

use crate::fixtures;

#[test]
fn each_inconsistency_is_named() {
    fn call(executable: &mut Executable) -> &mut Call {
        &mut executable.plans[1].launches[0][0]
    }
    type Spoil = fn(&mut Executable);
    let cases: [(Spoil, &str); 33] = [
        (|e| e.caches[0] = Cache::Paged { page_bytes: 0 }, "the size of a page is 0"),
        (|e| e.caches[0] = Cache::Ring { entry_bytes: 0, positions: 87, window: 8 }, "entry is 0"),
        (|e| e.caches[0] = Cache::Ring { entry_bytes: 4, positions: 87, window: 0 }, "window is 0"),
        (|e| e.caches[0] = Cache::Ring { entry_bytes: 4, positions: 86, window: 8 }, "steps of 80 needs 87"),
        (|e| e.caches[0] = Cache::Ring { entry_bytes: 4, positions: 1 << 30, window: 8 }, "a ring's pool"),
        (|e| e.weights[0].format = BlockFloat::MXFP4.into(), "do not fill whole bytes"),
        (|e| e.weights[0].role = Role::Scales(1), "weight 1"),
        (|e| e.weights[0].role = Role::Scales(0), "holds scales itself"),
        (|e| e.weights[0].slice = Some(Slice { tensor_shape: vec![2, 2, 3], first_row: 3 }), "reach past its tensor"),
        (|e| e.weights[0].slice = Some(Slice { tensor_shape: vec![2, 3], first_row: usize::MAX }), "reach past"),
        (|e| e.weights[0].slice = Some(Slice { tensor_shape: vec![4, 6], first_row: 0 }), "has rows of 6"),
        (|e| e.limits.max_batch = 0, "--max-batch is 0"),
        (|e| e.limits.max_batch = i32::MAX as usize, "cache pages"),
        (|e| e.limits.max_rows = 999, "no plan takes 999 rows"),
        (|e| e.plans.reverse(), "out of order"),
        (|e| e.drafter = Some(dsc_abi::NativeDrafter::Mtp), "not those of the drafter"),
        (|e| _ = e.cache_names.insert("state".to_owned(), 1), "cache 1 is named"),
        (|e| e.plans[0].output = Some(BufferId(1)), "in plan 0, buffer 1 is named"),
        (|e| e.plans[0].layers.push(BufferId(2)), "buffer 2 is named"),
        (|e| e.plans[0].buffers[0].bytes.start = 2, "unaligned"),
        (|e| e.plans[0].buffers[0].bytes.end = 68, "the size of the logits"),
        (|e| e.plans[0].buffers[0].bytes.end = usize::MAX, "the end of a buffer"),
        (|e| call(e).depends_on.push(CallId { launch: 0, call: 0 }), "depends on one of launch 0"),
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
        functions: vec![CudaFunction {
            name: "entry".into(),
            module: 0,
            threads: 32,
            shared_bytes: 0,
            is_dependent: false,
        }],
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
