//! A fresh context for each test, with shorthands for the driver's calls.

use std::mem::MaybeUninit;
use std::ptr::null;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dsc_cudasim::Status;
use dsc_cudasim::api::*;

use crate::nvrtc;

/// An address, and the bytes that a kernel may reach from it or 0.
pub(crate) type Param = (u64, u64);

pub(crate) struct Gpu {
    pub stream: Handle,
    device: i32,
    _turn: MutexGuard<'static, ()>,
}

impl Gpu {
    pub(crate) fn new() -> Self {
        Self::on(0)
    }

    pub(crate) fn on(device: i32) -> Self {
        static TURNS: [Mutex<()>; 4] = [const { Mutex::new(()) }; 4];
        let _turn = TURNS[device as usize].lock().unwrap_or_else(PoisonError::into_inner);
        ok(cuInit(0));
        ok(cuCtxSetCurrent(get(|context| cuDevicePrimaryCtxRetain(context, device))));
        Self { stream: get(|stream| cuStreamCreate(stream, 1)), device, _turn }
    }

    pub(crate) fn load(&self, cubin: &[u8]) -> Result<Handle, Status> {
        let mut module = 0;
        // SAFETY: it is a whole cubin.
        match unsafe { cuModuleLoadData((&mut module).into(), cubin.as_ptr()) } {
            Status::Success => Ok(module),
            status => Err(status),
        }
    }

    /// Compiles `source`, which defines the function `k`, for the device.
    pub(crate) fn function(&self, source: &str) -> Handle {
        let [major, minor] = [75, 76].map(|attribute| get(|value| cuDeviceGetAttribute(value, attribute, 0)));
        let features = if major == 9 { "a" } else { "" };
        let cubin = nvrtc::compile(source, &["-lineinfo", &format!("-arch=sm_{major}{minor}{features}")]);
        let module = self.load(&cubin).unwrap_or_else(|_| panic!("{}", last_report()));
        // SAFETY: the name is a C string.
        get(|function| unsafe { cuModuleGetFunction(function, module, c"k".as_ptr()) })
    }

    /// Compiles a function with this body, which has two arrays of `ty` and its thread's index `t`.
    pub(crate) fn kernel(&self, ty: &str, body: &str) -> Handle {
        self.function(&format!(
            "extern \"C\" __global__ void k({ty}* out, const {ty}* in) {{ const int t = threadIdx.x; {body} }}"
        ))
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Param {
        (get(|address| cuMemAlloc_v2(address, bytes)), bytes as u64)
    }

    pub(crate) fn upload<T: Copy>(&self, values: &[T]) -> Param {
        let param = self.allocate(size_of_val(values));
        // SAFETY: the slice has that many bytes.
        ok(unsafe { cuMemcpyHtoDAsync_v2(param.0, values.as_ptr().cast(), size_of_val(values), self.stream) });
        param
    }

    pub(crate) fn download<T: Copy + Default>(&self, (address, bytes): Param) -> Vec<T> {
        let mut values = vec![T::default(); bytes as usize / size_of::<T>()];
        // SAFETY: the vector has that many bytes, and only numbers are downloaded.
        ok(unsafe { cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), address, bytes as usize, self.stream) });
        values
    }

    pub(crate) fn launch(
        &self,
        function: Handle,
        grid: [u32; 2],
        threads: u32,
        shared: u32,
        params: &[Param],
    ) -> Status {
        let extents: Vec<_> = params.iter().map(|param| param.1).collect();
        let pointers: Vec<_> = params.iter().map(|param| (&raw const param.0).cast()).collect();
        // SAFETY: each test gives its function's parameters.
        unsafe {
            dscsimDeclareExtents(extents.len(), extents.as_ptr());
            cuLaunchKernel(function, grid[0], grid[1], 1, threads, 1, 1, shared, self.stream, pointers.as_ptr(), null())
        }
    }

    /// Launches a kernel as a programmatic dependent of the one before it.
    pub(crate) fn launch_early(&self, function: Handle, blocks: u32, threads: u32, params: &[Param]) -> Status {
        let (padding, rest) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        let attribute = LaunchAttribute { id: 6, padding, value: MaybeUninit::new(1), rest };
        let (grid, block, stream) = ([blocks, 1, 1], [threads, 1, 1], self.stream);
        let config = LaunchConfig { grid, block, shared_bytes: 0, stream, attributes: &attribute, attribute_count: 1 };
        let pointers: Vec<_> = params.iter().map(|param| (&raw const param.0).cast()).collect();
        let extents: Vec<_> = params.iter().map(|param| param.1).collect();
        // SAFETY: each test gives its function's parameters.
        unsafe {
            dscsimDeclareExtents(extents.len(), extents.as_ptr());
            cuLaunchKernelEx(&config, function, pointers.as_ptr(), null())
        }
    }

    /// Runs one block, with 256 bytes of dynamic shared memory, and waits for it.
    pub(crate) fn run(&self, function: Handle, threads: u32, params: &[Param]) -> Status {
        ok(self.launch(function, [1, 1], threads, 256, params));
        cuStreamSynchronize(self.stream)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        ok(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

#[track_caller]
pub(crate) fn ok(status: Status) {
    assert_eq!(status, Status::Success, "{}", last_report());
}

#[track_caller]
pub(crate) fn fails(status: Status, expected: Status, words: &[&str]) {
    let report = last_report();
    assert_eq!(status, expected, "{report}");
    assert!(words.iter().all(|word| report.contains(word)), "{report}");
}

#[track_caller]
pub(crate) fn get<T: Copy + Default>(call: impl FnOnce(Out<T>) -> Status) -> T {
    let mut value = T::default();
    ok(call((&mut value).into()));
    value
}

/// Runs the tests that match `filter`, ignored ones included, in a process with a variable set. Returns what
/// they printed. The filter may end with `--skip NAME`.
pub(crate) fn rerun(filter: &str, variable: &str, value: &str) -> String {
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let output = command
        .args(filter.split(' '))
        .args(["--include-ignored", "--nocapture"])
        .env(variable, value)
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && !text.contains("running 0 tests"), "{variable}={value}: {text}");
    text
}
