//! Compiles and launches burn's kernels as it does our own, so they share the cache on disk and the profile.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, bail, ensure};
use cubecl::prelude::KernelId;
use cubecl::server::{CubeCount, ExecutionMode, KernelArguments};
use cubecl::{CubeDim, CubeTask};
use cubecl_cpp::cuda::CudaDialect;
use cubecl_cpp::cuda::mma::CudaWmmaCompiler;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use flashover_backend::{Device, Tensor};
use flashover_cuda::{Argument, Gpu, Launch, Module};

use super::memory::Memory;

pub(super) type Compiler = CppCompiler<CudaDialect<CudaWmmaCompiler>>;

/// burn's float32 and integer kernels include this, and need nothing of it that NVRTC does not have built in.
const HEADERS: &[(&str, &str)] = &[("cuda_runtime.h", "")];
/// All layers of a pass have the same few, and the next pass has others.
const MOST_LAYOUTS: usize = 4096;

#[derive(Debug)]
pub(super) struct Kernels {
    gpu: &'static Gpu,
    compiled: HashMap<KernelId, Compiled>,
    /// Operands' shapes and strides, as kernels read them from the device.
    layouts: HashMap<Vec<u64>, Tensor>,
}

#[derive(Clone, Copy, Debug)]
struct Compiled {
    module: &'static Module,
    block: CubeDim,
    shared_bytes: usize,
    takes_layouts: bool,
    takes_scalars: bool,
}

/// A kernel's scalars and buffer lengths, which it takes as one structure.
struct Scalars<'a>(&'a [u64]);

impl Argument for Scalars<'_> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self.0)
    }
}

impl Kernels {
    pub(super) fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, compiled: HashMap::new(), layouts: HashMap::new() }
    }

    pub(super) fn launch(
        &mut self,
        task: &dyn CubeTask<Compiler>,
        count: CubeCount,
        arguments: &KernelArguments,
        memory: &Memory,
    ) -> Result<()> {
        let CubeCount::Static(x, y, z) = count else { bail!("it takes its grid from the device") };
        ensure!(arguments.tensor_maps.is_empty(), "it takes tensor maps");
        if [x, y, z].contains(&0) {
            return Ok(());
        }
        // A checked read falls back on the last value, which an empty buffer does not have.
        ensure!(arguments.buffers.iter().all(|buffer| buffer.size_in_used() > 0), "it reads an empty tensor");
        let Compiled { module, block, shared_bytes, takes_layouts, takes_scalars } =
            match self.compiled.entry(task.id()) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => *entry.insert(compile(task)?),
            };
        let (scalars, layouts) = arguments.info.data.split_at(arguments.info.dynamic_metadata_offset);
        let mut buffers = arguments.buffers.iter().map(|buffer| memory.words_of(buffer)).collect::<Result<Vec<_>>>()?;
        if takes_layouts {
            buffers.push(self.on_device(layouts)?);
        }
        let scalars = Scalars(scalars);
        let mut parameters: Vec<&dyn Argument> = buffers.iter().map(|buffer| buffer as _).collect();
        parameters.extend(takes_scalars.then_some(&scalars as &dyn Argument));
        let [grid, block] = [[x, y, z], [block.x, block.y, block.z]].map(|sizes| sizes.map(|size| size as usize));
        let bytes = arguments.buffers.iter().map(|buffer| buffer.size_in_used() as usize).sum();
        let launch = Launch::of_blocks(grid, block).shared_bytes(shared_bytes).bytes(bytes);
        // SAFETY: the kernel was compiled to check each access against the buffers' lengths among its scalars.
        unsafe { self.gpu.launch(module, module.name(), launch, &parameters) }
    }

    fn on_device(&mut self, layouts: &[u64]) -> Result<Tensor> {
        if let Some(known) = self.layouts.get(layouts) {
            return Ok(known.clone());
        }
        if self.layouts.len() == MOST_LAYOUTS {
            self.layouts.clear();
        }
        let words: &[i32] = bytemuck::cast_slice(layouts);
        let uploaded = Tensor::from_slice(Device::Cuda(self.gpu), &[words.len()], words)?;
        self.layouts.insert(layouts.to_vec(), uploaded.clone());
        Ok(uploaded)
    }
}

/// What it returns lasts as long as the process, as every loaded module does.
fn compile(task: &dyn CubeTask<Compiler>) -> Result<Compiled> {
    let supports_features = CppSupportedFeatures { grid_constants: true, ..Default::default() };
    let options = CompilationOptions { supports_features, ..Default::default() };
    let kernel = task.compile(&mut Compiler::default(), &options, ExecutionMode::Checked, task.address_type())?;
    let parts = kernel.repr.context("it was not written in CubeCL")?;
    ensure!(!(parts.flags.elem_f16 || parts.flags.elem_bf16), "it computes in 16 bits; keep burn's tensors in float32");
    let module = Module::new(kernel.entrypoint_name.leak(), kernel.source.leak()).with_headers(HEADERS).also_float32();
    Ok(Compiled {
        module: Box::leak(Box::new(module)),
        block: kernel.cube_dim,
        shared_bytes: parts.shared_memory_size(),
        takes_layouts: parts.flags.has_dynamic_meta,
        takes_scalars: parts.flags.has_info,
    })
}
