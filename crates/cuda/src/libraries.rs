//! Finds NVIDIA's libraries, and checks that they fit each other, before any of their functions is needed.

use anyhow::{Result, bail};
use cudarc::driver::sys as driver;
use libloading::Library;

use crate::wheels;

/// CUDA's major and minor version.
pub(crate) type Version = (i32, i32);

/// The first that compiles for every supported card.
const OLDEST: Version = (12, 8);
/// Newest first. The bare name comes last: it is a toolkit's link, and pip's libraries have none.
const SUFFIXES: [&str; 3] = [".so.13", ".so.12", ".so"];

/// Declares a structure of a library's functions, with `bind` to fill it. cudarc binds these libraries too, but takes
/// the first file that it finds, and does not look for NCCL's usual name.
macro_rules! library {
    ($name:ident { $($field:ident = $symbol:literal ($($argument:ty),*) -> $result:ty;)* }) => {
        struct $name {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: libloading::Library,
        }

        impl $name {
            /// # Safety
            /// `library` is the one whose header has these signatures.
            unsafe fn bind(library: libloading::Library) -> anyhow::Result<Self> {
                // SAFETY: the caller vouches for the signatures, and the library lives as long as its functions.
                unsafe { Ok(Self { $($field: *library.get($symbol)?,)* _library: library }) }
            }
        }
    };
}
pub(crate) use library;

pub(crate) fn driver() -> Result<Version> {
    let mut version = 0;
    let remedy = "install NVIDIA's driver, release 570 or later, and give a container `--gpus all`";
    // SAFETY: the first only tries to load NVIDIA's library, and the second writes one integer.
    if !unsafe { driver::is_culib_present() && driver::cuDriverGetVersion(&mut version).result().is_ok() } {
        bail!("the NVIDIA driver (libcuda) was not found: {remedy}");
    }
    match (version / 1000, version % 1000 / 10) {
        version if version >= OLDEST => Ok(version),
        (major, minor) => bail!("the NVIDIA driver (libcuda) is for CUDA {major}.{minor}, which is too old: {remedy}"),
    }
}

/// One of the libraries that come with CUDA.
pub(crate) struct Wanted {
    /// Its file's name, without the suffix.
    pub(crate) file: &'static str,
    /// Its package on PyPI for CUDA 13.
    pub(crate) package: &'static str,
}

impl Wanted {
    /// The newest that the driver can run. `bind` gives a file's functions and its version.
    pub(crate) fn open<T>(&self, bind: impl Fn(Library) -> Result<(T, Version)>) -> Result<(T, Version)> {
        let files = SUFFIXES.into_iter().flat_map(|suffix| wheels::libraries(&format!("{}{suffix}", self.file)));
        let bound = |(name, library)| bind(library).ok().map(|(functions, version)| (name, functions, version));
        self.choose(files.filter_map(bound), driver().ok())
    }

    /// Without a driver, kernels can still be compiled.
    fn choose<T>(
        &self,
        found: impl Iterator<Item = (String, T, Version)>,
        driver: Option<Version>,
    ) -> Result<(T, Version)> {
        let newest = driver.map_or(i32::MAX, |(major, _)| major);
        let mut unfit = Vec::new();
        for (name, functions, version @ (major, minor)) in found {
            let fault = match version {
                _ if version < OLDEST => format!("{}.{} or later is needed", OLDEST.0, OLDEST.1),
                _ if major > newest => format!("the driver runs only CUDA {newest}"),
                _ => return Ok((functions, version)),
            };
            unfit.push(format!("{name} is for CUDA {major}.{minor}, and {fault}"));
        }
        let problem = if unfit.is_empty() { format!("{} was not found", self.file) } else { unfit.join("; ") };
        let package = format!("{}{}", self.package, if newest == 12 { "-cu12" } else { "" });
        let extra = if newest == 12 { "cuda12" } else { "cuda" };
        bail!(
            "{problem}: install {package} with pip, as Flashover's extra `{extra}` does, or put the libraries of a \
             CUDA toolkit that fits the driver on the library path (LD_LIBRARY_PATH)"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(versions: &[Version], driver: Version) -> Result<Version, String> {
        let found = versions.iter().map(|&version| (format!("libnvrtc.so.{}", version.0), (), version));
        let choice = Wanted { file: "libnvrtc", package: "nvidia-cuda-nvrtc" }.choose(found, Some(driver));
        choice.map(|((), version)| version).map_err(|error| error.to_string())
    }

    #[test]
    fn the_first_library_that_the_driver_runs_is_taken_and_the_others_are_named() {
        assert_eq!(chosen(&[(13, 0), (12, 4)], (13, 0)), Ok((13, 0)));
        assert_eq!(chosen(&[(13, 0), (12, 9)], (12, 8)), Ok((12, 9)));
        let message = chosen(&[(13, 0), (12, 4)], (12, 8)).unwrap_err();
        for part in ["so.13 is for CUDA 13.0, and the driver runs only CUDA 12", "12.8 or later", "nvrtc-cu12 with pip"]
        {
            assert!(message.contains(part), "{message}");
        }
        assert!(
            chosen(&[], (13, 0)).unwrap_err().starts_with("libnvrtc was not found: install nvidia-cuda-nvrtc with")
        );
    }
}
