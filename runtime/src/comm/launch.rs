//! Reads a process's rank from the environment variables that a launcher such as `mpirun` sets.

use std::env;

/// The variables in which Open MPI, MPICH's family and Slurm give a process its rank and the number of ranks. The first
/// of each row only has to be set. Slurm sets its variables for any command in a job, so they count only together with
/// `PMIX_RANK`.
const VARIABLES: [[&str; 3]; 3] = [
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_RANK", "PMI_SIZE"],
    ["PMIX_RANK", "SLURM_PROCID", "SLURM_NTASKS"],
];

/// The rank and number of ranks that a launcher such as `mpirun` has given this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub rank: usize,
    /// The number of ranks, which is at least two.
    pub ranks: usize,
}

impl Launch {
    /// Reads the launcher's environment variables, without starting MPI. Returns `None` for a process that is alone, or
    /// that `DSC_ALONE` tells to act so.
    pub fn detect() -> Option<Self> {
        if env::var_os("DSC_ALONE").is_some_and(|value| !value.is_empty() && value != "0") {
            return None;
        }
        let number = |name: &str| env::var(name).ok()?.parse::<usize>().ok();
        let read = |[sign, rank, ranks]: [&str; 3]| number(sign).and(number(rank)).zip(number(ranks));
        VARIABLES.into_iter().find_map(read).filter(|&(_, ranks)| ranks > 1).map(|(rank, ranks)| Self { rank, ranks })
    }
}
