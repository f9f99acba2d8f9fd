//! Checks that NVIDIA's libraries are there and new enough, before any of their functions is needed.

use std::sync::OnceLock;

use anyhow::{Result, bail};
use cudarc::cublaslt::sys as cublas;
use cudarc::driver::sys as driver;
use cudarc::nvrtc::sys as nvrtc;

/// CUDA's major and minor version.
pub(crate) type Version = (i32, i32);

/// The first that compiles for every supported card.
const OLDEST: Version = (12, 8);
const ON_THE_PATH: &str = "or the CUDA toolkit, and put its folder on the library path (LD_LIBRARY_PATH)";

pub(crate) fn driver() -> Result<Version> {
    let mut version = 0;
    // SAFETY: the first only tries to load NVIDIA's library, and the second writes one integer.
    let found = unsafe { driver::is_culib_present() && driver::cuDriverGetVersion(&mut version).result().is_ok() };
    let remedy = "install NVIDIA's driver, release 570 or later, and give a container `--gpus all`";
    require("the NVIDIA driver (libcuda)", found.then_some((version / 1000, version % 1000 / 10)), remedy)
}

pub(crate) fn nvrtc() -> Result<Version> {
    static FOUND: OnceLock<Option<Version>> = OnceLock::new();
    let find = || {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the first only tries to load NVIDIA's library, and the second writes two integers.
        let found =
            unsafe { nvrtc::is_culib_present() && nvrtc::nvrtcVersion(&mut major, &mut minor).result().is_ok() };
        found.then_some((major, minor))
    };
    require("NVRTC (libnvrtc)", *FOUND.get_or_init(find), &format!("install nvidia-cuda-nvrtc with pip, {ON_THE_PATH}"))
}

pub(crate) fn cublas() -> Result<Version> {
    // SAFETY: the first only tries to load NVIDIA's library, and the second takes nothing.
    let version = unsafe { cublas::is_culib_present().then(|| cublas::cublasLtGetVersion() as i32) };
    let found = version.map(|version| (version / 10_000, version % 10_000 / 100));
    require("cuBLASLt (libcublasLt)", found, &format!("install nvidia-cublas with pip, {ON_THE_PATH}"))
}

fn require(library: &str, found: Option<Version>, remedy: &str) -> Result<Version> {
    match found {
        Some(version) if version >= OLDEST => Ok(version),
        Some((major, minor)) => {
            bail!("{library} is for CUDA {major}.{minor}, and {}.{} or later is needed: {remedy}", OLDEST.0, OLDEST.1)
        }
        None => bail!("{library} was not found: {remedy}"),
    }
}

#[cfg(test)]
mod tests {
    use super::require;

    #[test]
    fn a_missing_or_old_library_is_named_with_its_remedy() {
        let message = |found| require("NVRTC", found, "install it").unwrap_err().to_string();
        assert_eq!(message(None), "NVRTC was not found: install it");
        assert_eq!(message(Some((12, 6))), "NVRTC is for CUDA 12.6, and 12.8 or later is needed: install it");
        assert!(message(Some((11, 8))).contains("11.8"));
        for version in [(12, 8), (13, 0)] {
            assert_eq!(require("NVRTC", Some(version), "").unwrap(), version);
        }
    }
}
