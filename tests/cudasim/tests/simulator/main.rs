//! Tests the simulator through the driver's interface, on cubins that NVRTC compiles.

mod dependents;
mod driver;
mod faults;
mod global_races;
mod gpu;
mod instructions;
mod nccl;
mod nvrtc;
mod tensor;
mod vectors;
mod wgmma;
