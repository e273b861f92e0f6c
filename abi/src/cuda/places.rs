//! Finds NVIDIA's libraries in the places where toolkits, conda and pip put them.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

/// The subfolders of a toolkit, or of a folder of pip packages, that may hold libraries. The wheels of CUDA 13 share
/// one folder, while NCCL and the wheels of CUDA 12 have one each.
const BELOW: [&str; 6] = ["", "lib64", "lib", "nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "nvidia/nccl/lib"];

static PACKAGE_FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Adds the running Python's package folders to the places that are searched, since its environment need not be active.
/// Only the first call has an effect.
pub fn set_package_folders(folders: Vec<PathBuf>) {
    PACKAGE_FOLDERS.get_or_init(|| folders);
}

/// The copies of a library, such as `libnvrtc.so`, in `folder` or below it. Each place gives one for each major
/// version, the newest first.
pub fn libraries_in(folder: &Path, name: &str) -> Vec<PathBuf> {
    let major = |file: &Path| {
        let rest = file.file_name()?.to_str()?.strip_prefix(name)?;
        Some(rest.split('.').nth(1).and_then(|major| major.parse().ok()).unwrap_or(0u32))
    };
    let in_place = |below: &str| {
        let files = entries(&folder.join(below)).into_iter().filter(|file| file.is_file());
        let mut files: Vec<_> = files.filter_map(|file| Some((major(&file)?, file))).collect();
        files.sort_by(|a, b| b.cmp(a));
        // A name with no version is a link to one of the others, if there are any.
        files.dedup_by(|(later, _), (earlier, _)| later == earlier || *later == 0);
        files.into_iter().map(|(_, file)| file)
    };
    BELOW.into_iter().flat_map(in_place).collect()
}

/// The copies of a library in all the usual places. Active environments come before system-wide installations.
pub fn installed_libraries(name: &str) -> Vec<PathBuf> {
    usual_folders().iter().flat_map(|folder| libraries_in(folder, name)).collect()
}

fn usual_folders() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let starting_with = |folder: &Path, prefix: &str| {
        let matches = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix));
        entries(folder).into_iter().rev().filter(matches).collect::<Vec<_>>()
    };
    let packages = |prefix: &Path| {
        let pythons = starting_with(&prefix.join("lib"), "python3");
        pythons.into_iter().flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
    };
    let mut folders: Vec<PathBuf> = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).collect();
    folders.extend(PACKAGE_FOLDERS.get().into_iter().flatten().cloned());
    for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable) {
        folders.extend(packages(&prefix).chain([prefix.clone()]));
    }
    folders.extend(["/usr/local", "/opt"].into_iter().flat_map(|folder| starting_with(folder.as_ref(), "cuda")));
    // pip installs for the user, or below the prefix of whichever Python is on the path.
    let programs: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    let prefixes = programs.iter().filter(|bin| bin.is_absolute()).filter_map(|bin| Some(bin.parent()?.to_owned()));
    let prefixes = variable("HOME").map(|home| home.join(".local")).into_iter().chain(prefixes);
    folders.extend(prefixes.flat_map(|prefix| packages(&prefix).collect::<Vec<_>>()));
    folders
}

/// The paths in `folder`, sorted. A folder that cannot be read has none.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect();
    paths.sort();
    paths
}
