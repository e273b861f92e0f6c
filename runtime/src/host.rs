//! Queries this machine for its CPU, that CPU's features and its free memory, and runs parallel work outside steps.

use std::num::NonZero;
use std::path::Path;
use std::{fs, io};

use dsc_abi::executable::CpuCode;
use rayon::{ThreadBuilder, ThreadPoolBuilder};

use crate::error::{Error, Result};

/// The name that the CPU reports or, failing that, its architecture.
pub fn cpu_name() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned()
}

/// Runs `work`, whose parallel iterators get at most `threads` threads and no more than this process can run at once.
///
/// It is for work outside steps. The threads have ended when it returns, so none is left to disturb a step.
pub fn with_thread_pool<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> Result<T> {
    let threads = threads.clamp(1, std::thread::available_parallelism().map_or(1, NonZero::get));
    let mut handles = Vec::new();
    let spawn = |thread: ThreadBuilder| std::thread::Builder::new().spawn(|| thread.run()).map(|it| handles.push(it));
    let pool = ThreadPoolBuilder::new().num_threads(threads).spawn_handler(spawn).build();
    let result = pool.map(|pool| pool.install(work));
    // A scope would not wait for the destructors of a thread's locals, and rayon's allocate.
    handles.into_iter().for_each(|handle| handle.join().expect("rayon hands a panic to the caller"));
    result.map_err(|cause| Error::ThreadsRefused { threads, cause: io::Error::other(cause) })
}

/// Refuses code that this CPU cannot run.
pub(crate) fn check_cpu(code: &CpuCode) -> Result<()> {
    if code.architecture != std::env::consts::ARCH {
        return Err(Error::WrongArchitecture { compiled: code.architecture.clone() });
    }
    let missing: Vec<&str> = code.features.iter().map(String::as_str).filter(|name| !has_feature(name)).collect();
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingFeatures { features: missing.join(", ") }) }
}

/// Whether this CPU has the named feature. A name that is not listed here counts as missing.
fn has_feature(name: &str) -> bool {
    macro_rules! detect {
        ($detected:ident: $($feature:tt)*) => {
            $(if name == $feature {
                return std::arch::$detected!($feature);
            })*
        };
    }
    #[cfg(target_arch = "x86_64")]
    detect!(is_x86_feature_detected:
        "sse" "sse2" "sse3" "ssse3" "sse4.1" "sse4.2" "cmpxchg16b" "popcnt" "lzcnt" "bmi1" "bmi2" "avx" "avx2" "fma"
        "f16c" "avxvnni" "avx512f" "avx512bw" "avx512dq" "avx512vl" "avx512vbmi" "avx512bitalg" "avx512vnni"
        "avx512bf16");
    #[cfg(target_arch = "aarch64")]
    detect!(is_aarch64_feature_detected: "neon" "lse" "fp16" "bf16" "dotprod" "i8mm" "paca" "pacg" "bti");
    false
}

/// The bytes that this process can still fill without swapping or passing a cgroup's limit, if the system tells.
///
/// Cached files count as free, since the kernel drops them on demand.
pub fn available_memory() -> Option<u64> {
    let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let machine = field(&info, "MemAvailable:").map(|kibibytes| kibibytes << 10).or_else(installed_memory);
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    machine.into_iter().chain(cgroup_room(Path::new("/sys/fs/cgroup"), &membership)).min()
}

/// Gives the system back the heap that has been freed. Reading a tokenizer leaves tens of megabytes of it.
pub fn release_free_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

fn installed_memory() -> Option<u64> {
    // SAFETY: `sysconf` has no preconditions.
    let [pages, page_bytes] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    u64::try_from(pages).ok()?.checked_mul(u64::try_from(page_bytes).ok()?)
}

/// The least free memory in any cgroup that `membership` lists, or in an ancestor of one.
fn cgroup_room(root: &Path, membership: &str) -> Option<u64> {
    let rooms = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let version = match controllers {
            "" => &CGROUP_V2,
            _ if controllers.split(',').any(|controller| controller == "memory") => &CGROUP_V1,
            _ => return None,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| version.room(&root.join(version.mount).join(group))).min()
    });
    rooms.min()
}

/// The names of the files in which one version of cgroups keeps its figures.
struct Cgroup {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The keys in `memory.stat` that count the page cache.
    cached_files: [&'static str; 2],
}

const CGROUP_V1: Cgroup = Cgroup {
    mount: "memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cached_files: ["total_active_file", "total_inactive_file"],
};

const CGROUP_V2: Cgroup =
    Cgroup { mount: "", limit: "memory.max", usage: "memory.current", cached_files: ["active_file", "inactive_file"] };

impl Cgroup {
    /// The bytes left under the cgroup's memory limit, or `None` if it has no limit.
    fn room(&self, group: &Path) -> Option<u64> {
        let read = |name| fs::read_to_string(group.join(name)).unwrap_or_default();
        let limit: u64 = read(self.limit).trim().parse().ok()?;
        let usage: u64 = read(self.usage).trim().parse().unwrap_or(0);
        let statistics = read("memory.stat");
        let cached: u64 = self.cached_files.iter().filter_map(|key| field(&statistics, key)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(cached)))
    }
}

/// The number after `key`, on the line that starts with it.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == key { words.next()?.parse().ok() } else { None }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_counts_and_cached_files_are_free() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("outer/memory.max", "1000\n"),
            ("outer/memory.current", "700\n"),
            ("outer/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
            ("outer/inner/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "50\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(cgroup_room(root.path(), "0::/outer/inner\n"), Some(600));
        assert_eq!(cgroup_room(root.path(), "5:cpu:/outer\n4:memory:/container\n"), Some(450));
        assert_eq!(cgroup_room(root.path(), "0::/\n"), None);
    }
}
