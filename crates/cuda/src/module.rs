//! CUDA source files, compiled by NVRTC at first use and cached on disk.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

use crate::{Element, nvrtc};

/// The compute capabilities that every portable module must compile for.
pub const ARCHITECTURES: [(u32, u32); 6] = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)];

/// Headers that any module may include.
const SHARED_HEADERS: [(&str, &str); 10] = [
    ("activations.cuh", include_str!("../kernels/activations.cuh")),
    ("fragments.cuh", include_str!("../kernels/fragments.cuh")),
    ("prelude.cuh", include_str!("../kernels/prelude.cuh")),
    ("mma.cuh", include_str!("../kernels/mma.cuh")),
    ("hopper.cuh", include_str!("../kernels/hopper.cuh")),
    ("tiled_product.cuh", include_str!("../kernels/tiled_product.cuh")),
    ("fp8.cuh", include_str!("../kernels/fp8.cuh")),
    ("gatherers.cuh", include_str!("../kernels/gatherers.cuh")),
    ("deferred.cuh", include_str!("../kernels/deferred.cuh")),
    ("hopper_product.cuh", include_str!("../kernels/hopper_product.cuh")),
];

/// What a module is compiled for.
#[derive(Debug, Clone, Copy)]
pub struct Target {
    /// The card's compute capability.
    pub capability: (u32, u32),
    /// What `floatX` stands for.
    pub format: Element,
}

/// One CUDA source file with its `extern "C"` kernels. Declare it with [`kernel_module!`](crate::kernel_module).
#[derive(Debug)]
pub struct Module {
    name: &'static str,
    source: &'static str,
    headers: &'static [(&'static str, &'static str)],
    defines: &'static [&'static str],
    hopper_only: bool,
    formats: &'static [Element],
}

/// Declares a [`Module`] as a static and registers it, so that it is compiled ahead of the first step and by
/// `flashover selftest --compile_only`: `kernel_module!(static NORM = Module::new("norm", include_str!("norm.cu")));`
#[macro_export]
macro_rules! kernel_module {
    ($(#[$attribute:meta])* $visibility:vis static $name:ident = $module:expr $(;)?) => {
        $(#[$attribute])*
        $visibility static $name: $crate::Module = $module;
        $crate::inventory::submit!($crate::Registered(&$name));
    };
}

#[doc(hidden)]
pub struct Registered(pub &'static Module);
inventory::collect!(Registered);

/// Every module linked into the program, by name.
pub fn registered_modules() -> Vec<&'static Module> {
    let mut modules: Vec<_> = inventory::iter::<Registered>().map(|registered| registered.0).collect();
    modules.sort_by_key(|module| module.name);
    modules
}

impl Module {
    /// A module for every supported card that computes in bf16. `name` appears in messages.
    pub const fn new(name: &'static str, source: &'static str) -> Self {
        Self { name, source, headers: &[], defines: &[], hopper_only: false, formats: &[Element::BF16] }
    }

    /// Adds files that the source includes, as `(name, text)`.
    pub const fn with_headers(self, headers: &'static [(&'static str, &'static str)]) -> Self {
        Self { headers, ..self }
    }

    /// Adds macro definitions such as `"HEAD_SIZE=64"`.
    pub const fn with_defines(self, defines: &'static [&'static str]) -> Self {
        Self { defines, ..self }
    }

    /// Marks a module that uses instructions of compute capability 9.0 alone, such as `wgmma`.
    pub const fn hopper_only(self) -> Self {
        Self { hopper_only: true, ..self }
    }

    /// Marks a module that also serves models that compute in float32: it says `floatX` for the compute format.
    pub const fn also_float32(self) -> Self {
        Self { formats: &[Element::BF16, Element::F32], ..self }
    }

    /// Marks a module that serves only those.
    pub const fn float32_only(self) -> Self {
        Self { formats: &[Element::F32], ..self }
    }

    /// The compute formats that it runs under.
    pub fn formats(&self) -> &'static [Element] {
        self.formats
    }

    /// The name given to [`Module::new`].
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether cards of this compute capability can run it.
    pub fn supports(&self, capability: (u32, u32)) -> bool {
        !self.hopper_only || capability == (9, 0)
    }

    /// Compiles it, bypassing the cache. Needs NVRTC but no GPU.
    pub fn compile(&self, target: Target) -> Result<Vec<u8>> {
        nvrtc::version()?;
        let (options, headers) = (self.options(target), [&SHARED_HEADERS, self.headers].concat());
        let compiled = nvrtc::compile(self.name, self.source, &headers, &options);
        compiled.with_context(|| format!("compiling the {} kernels with {}", self.name, options[0]))
    }

    /// The machine code, from the cache if it is there.
    pub(crate) fn binary(&self, target: Target) -> Result<Vec<u8>> {
        static COMPILED_ALL: [OnceLock<()>; 2] = [const { OnceLock::new() }; 2];
        if let Some(binary) = self.cached(target)? {
            return Ok(binary);
        }
        if registered_modules().into_iter().any(|module| std::ptr::eq(module, self)) {
            COMPILED_ALL[target.format as usize].get_or_init(|| fill_cache(target));
            if let Some(binary) = self.cached(target)? {
                return Ok(binary);
            }
        }
        // One of burn's, which are written as they are needed. Without a cache, they compile in each run.
        let binary = self.compile(target)?;
        let _ = store(&self.cache_file(target)?, &binary);
        Ok(binary)
    }

    fn options(&self, Target { capability, format }: Target) -> Vec<String> {
        // NVRTC 12.8 knows neither the B300 nor the DGX Spark, which run the machine code of their elder relatives.
        let (major, minor) = if matches!(capability, (10, 3) | (12, 1)) { (capability.0, 0) } else { capability };
        let suffix = if self.hopper_only { "a" } else { "" };
        let fixed = [format!("--gpu-architecture=sm_{major}{minor}{suffix}"), "--std=c++17".into()];
        let defines = self.defines.iter().copied().chain((format == Element::F32).then_some("COMPUTES_IN_FLOAT32"));
        fixed.into_iter().chain(defines.map(|define| format!("-D{define}"))).collect()
    }

    fn cache_file(&self, target: Target) -> Result<PathBuf> {
        let inputs = (nvrtc::version()?, self.options(target), self.source, self.headers, SHARED_HEADERS);
        let folder = std::env::var_os("FLASHOVER_KERNEL_CACHE")
            .map_or_else(|| dirs::cache_dir().unwrap_or_default().join("flashover").join("kernels"), PathBuf::from);
        Ok(folder.join(format!("{:032x}.cubin", xxh3_128(format!("{inputs:?}").as_bytes()))))
    }

    /// A cache file is the machine code followed by its hash, so that a damaged one counts as absent.
    fn cached(&self, target: Target) -> Result<Option<Vec<u8>>> {
        let stored = std::fs::read(self.cache_file(target)?).unwrap_or_default();
        let intact = stored.split_last_chunk().filter(|(binary, hash)| xxh3_128(binary).to_le_bytes() == **hash);
        Ok(intact.map(|(binary, _)| binary.to_vec()))
    }
}

/// Compiles all missing modules side by side: sooner than one at a time, and none is left to compile in a later step.
fn fill_cache(target: Target) {
    let began = Instant::now();
    let is_needed = |module: &&Module| module.supports(target.capability) && module.formats.contains(&target.format);
    registered_modules().into_par_iter().filter(is_needed).for_each(|module| {
        let fill = || match module.cached(target)? {
            Some(_) => Ok(()),
            None => store(&module.cache_file(target)?, &module.compile(target)?),
        };
        if let Err(error) = fill() {
            tracing::warn!("the {} kernels were not cached: {error:#}", module.name);
        }
    });
    tracing::info!("compiled the GPU kernels in {:.1} s; later runs reuse them", began.elapsed().as_secs_f32());
}

fn store(path: &Path, binary: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let folder = path.parent().context("no folder")?;
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[binary, &xxh3_128(binary).to_le_bytes()].concat())?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("writing {}; set FLASHOVER_KERNEL_CACHE to a writable folder", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_known_card_gets_code_for_an_architecture_that_is_checked() {
        for capability in [(8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)] {
            let option = Module::new("", "").options(Target { capability, format: Element::BF16 }).remove(0);
            let is_it =
                |&(major, minor): &(u32, u32)| major == capability.0 && option.ends_with(&format!("_{major}{minor}"));
            assert!(ARCHITECTURES.iter().any(is_it), "{option}");
        }
    }
}
