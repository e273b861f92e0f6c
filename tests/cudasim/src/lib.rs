//! A stand-in CUDA driver for tests, which executes the PTX that a cubin compiled with `-lineinfo` carries.
//!
//! [`api`] is the C interface, and `driver` has the state behind it. A module goes from `cubin` through `ptx` (syntax)
//! and `decode` (meaning) to a `program`. `machine` runs that on `memory`, a warp at a time, with the registers of
//! `lanes`.
//!
//! It refuses or reports, on standard error and with the driver's error code:
//! - a cubin for another chip, and any instruction or modifier that it does not know, when the module is loaded;
//! - accesses that are misaligned, or outside their tensor, allocation or shared variable;
//! - shared-memory races, and barriers that not every thread reaches;
//! - global-memory races between warps, between blocks, and between a launch and its programmatic dependents;
//! - a `wgmma` that lacks one of its fences;
//! - launches beyond the chip's or the function's limits, and calls that are illegal during capture.
//!
//! New global, shared and local memory reads as all ones, a NaN in every float type. Work on a stream runs only when
//! something waits for it, so a host that does not wait sees stale data. So too within a kernel: `cp.async` and `wgmma`
//! leave poison until the wait that covers them.
//!
//! It does not model speed, races between streams or between the lanes of a warp in global memory, the last bits of
//! approximate instructions, or the assembler's fusing of a plain `mul` and `add`. Two blocks of a launch are resident
//! at a time and change over only at barriers, so one that waits for another may hang.
//!
//! | variable | meaning | default |
//! |---|---|---|
//! | `DSC_CUDASIM` | the devices | `1xsm_90` |
//! | `DSC_CUDASIM_MEMORY` | bytes on each device, backed only when touched | 80 GB |
//! | `DSC_CUDASIM_DRIVER` | the driver's version | `13000` |
//! | `DSC_CUDASIM_SEED` | the seed of the order in which blocks run | `0` |
//! | `DSC_CUDASIM_FAIL_AT` | which kernel execution fails, from 1 | none |
//! | `DSC_CUDASIM_CUT_OFF` | a device that fails to join a communicator, whose other ranks then wait for ever | none |
//!
//! # NCCL
//!
//! The simulator also stands in for NCCL, with `ncclAllReduce` and `ncclReduce` (sums of `ncclFloat32`, in the order of
//! the ranks), `ncclBroadcast` (of that or `ncclUint8`) and groups. Ranks are threads with a device each, or processes,
//! and meet in a temporary folder. A collective is lazy like other work, so **every rank must query or wait for its
//! stream** before any can go on, and it holds up all the streams of its context. The calls of a group all read before
//! any writes.
//!
//! It refuses collectives during capture, buffers that leave their allocation or partly overlap, and two ranks on one
//! device. It reports, naming both ranks and both calls, a collective that differs from a peer's in kind, count, type
//! or root, or whose peer has gone without making the call. `ncclCommGetAsyncError` then gives an error, and so does
//! whatever waits for the stream, until `ncclCommAbort` or `ncclCommDestroy` drops the communicator's collectives.
//! Ranks that use two communicators in opposite orders hang, as they may on GPUs.

pub mod api;
mod config;
mod cubin;
mod decode;
mod driver;
mod error;
mod lanes;
mod machine;
mod memory;
mod nccl;
mod program;
mod ptx;

pub use cubin::runs_on;
pub use error::Status;
