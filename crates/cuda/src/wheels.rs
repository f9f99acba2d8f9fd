//! Finds the libraries that pip installs from NVIDIA's wheels, which lie where the system's loader does not look.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libloading::Library;

/// Each library called `name` that loads, with its file: the loader's own choice first, and then pip's.
pub(crate) fn libraries(name: &str) -> impl Iterator<Item = (String, Library)> + use<> {
    let beside_this_program = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    // pip installs nothing that an outer environment has already, and that one's Python is usually on the path.
    let path = env::var_os("PATH").unwrap_or_default();
    let programs = beside_this_program.into_iter().chain(env::split_paths(&path).filter(|folder| folder.is_absolute()));
    let installed = installed(programs, name).into_iter().filter_map(|file| {
        load_builtins(&file);
        open(&file)
    });
    open(Path::new(name)).into_iter().chain(installed)
}

fn open(file: &Path) -> Option<(String, Library)> {
    // SAFETY: this is NVIDIA's library, whose initializers ask nothing of the caller.
    Some((file.display().to_string(), unsafe { Library::new(file.as_os_str()) }.ok()?))
}

/// NVRTC opens its other half by name when it first compiles, and finds it only if it is loaded already.
fn load_builtins(library: &Path) {
    if let Some(folder) = library.parent().filter(|_| is_named(library, "libnvrtc.")) {
        entries(folder, "libnvrtc-builtins.so").iter().for_each(|file| std::mem::forget(open(file)));
    }
}

/// The files called `name` in the Python environments whose commands are in the folders `programs`.
fn installed(programs: impl Iterator<Item = PathBuf>, name: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    // Anyone could plant a library beside a folder such as `/tmp/bin`.
    let is_guarded = |prefix: &PathBuf| prefix.metadata().is_ok_and(|folder| folder.mode() & 0o002 == 0);
    for prefix in programs.filter_map(|folder| Some(folder.parent()?.to_owned())).filter(is_guarded) {
        let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries(&prefix.join(lib), "python"));
        let sites = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
        // `pip install --target` puts packages right beside `bin`.
        let packages = sites.chain([prefix.clone()]).flat_map(|site| entries(&site.join("nvidia"), ""));
        for file in packages.filter_map(|package| package.join("lib").join(name).canonicalize().ok()) {
            if !files.contains(&file) {
                files.push(file);
            }
        }
    }
    files
}

/// The entries of `folder` whose names begin with `start`, in order.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = all.filter(|path| is_named(path, start)).collect();
    paths.sort();
    paths
}

fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_pips_layouts_is_searched_once_in_the_order_of_the_programs() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let files = [
            "venv/lib/python3.12/site-packages/nvidia/cu13/lib/libx.so",
            "local/lib/python3.11/dist-packages/nvidia/nccl/lib/libx.so",
            "target/nvidia/cublas/lib/libx.so",
        ]
        .map(|file| root.join(file));
        for file in &files {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let programs = ["venv", "missing", "local", "venv", "target"].map(|prefix| root.join(prefix).join("bin"));
        assert_eq!(installed(programs.iter().cloned(), "libx.so"), files);
        assert!(installed(programs.into_iter(), "liby.so").is_empty());
    }
}
