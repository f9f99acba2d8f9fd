//! A parameter's matrices, each packed by itself into 32-bit words.

use std::sync::Arc;

use anyhow::Result;
use flashover_backend::{Device, Movable, Packed, Parameter, Tensor};
use flashover_cuda::{Gpu, Module, kernel_module};
use flashover_model::{LoadOptions, ParameterSpec};
use rayon::prelude::*;

kernel_module!(pub(crate) static UNPACK = Module::new("unpack", include_str!("../kernels/unpack.cu")).also_float32());

/// A way to pack one matrix of `[outputs, inputs]`.
pub(crate) trait Format: std::fmt::Debug + Send + Sync + 'static {
    fn unpack_on_host(&self, words: &[i32], shape: [usize; 2], dense: &mut [f32]);

    /// `words` is `[matrices, words of each]`, and `dense` is bf16 `[matrices, outputs, inputs]`.
    fn unpack_on_gpu(&self, gpu: &Gpu, words: &Tensor, dense: &Tensor) -> Result<()>;
}

#[derive(Debug)]
pub(crate) struct Stack<F> {
    format: Arc<F>,
    /// Neighbours of one shape, with their words.
    runs: Vec<([usize; 2], Movable)>,
}

/// One matrix of a parameter.
pub(crate) struct Matrix<'a> {
    pub(crate) module: &'a str,
    pub(crate) shape: [usize; 2],
    /// Where it starts among the parameter's values.
    pub(crate) first: usize,
}

impl<F: Format> Stack<F> {
    pub(crate) fn new(format: Arc<F>, device: Device, matrices: &[([usize; 2], Vec<i32>)]) -> Result<Self> {
        let run = |alike: &[([usize; 2], Vec<i32>)]| {
            let words: Vec<i32> = alike.iter().flat_map(|(_, words)| words).copied().collect();
            Ok((alike[0].0, Movable::new(Tensor::from_slice(device, &[alike.len(), alike[0].1.len()], &words)?)))
        };
        let runs = matrices.chunk_by(|a, b| (a.0, a.1.len()) == (b.0, b.1.len())).map(run).collect::<Result<_>>()?;
        Ok(Self { format, runs })
    }

    /// Packs the matrices of `spec` that this rank holds.
    pub(crate) fn parameter(
        format: Arc<F>,
        spec: &ParameterSpec,
        options: &LoadOptions,
        pack: impl Fn(&Matrix) -> Result<Vec<i32>> + Sync,
    ) -> Result<Parameter> {
        let (all, held) = (spec.matrices(), options.sharding.held(spec.role(), spec.count(), options.world.rank()));
        let matrices = all.iter().scan(0, |end, (module, shape)| {
            Some(Matrix { module, shape: *shape, first: std::mem::replace(end, *end + shape[0] * shape[1]) })
        });
        let own: Vec<_> = matrices.filter(|matrix| held.contains(&matrix.first)).collect();
        let packed = own.par_iter().map(|matrix| Ok((matrix.shape, pack(matrix)?))).collect::<Result<Vec<_>>>()?;
        let stack = Arc::new(Self::new(format, options.device, &packed)?);
        Ok(Parameter::packed(&spec.name, stack, options.device, &spec.held_shape(options.sharding), spec.role()))
    }
}

impl<F: Format> Packed for Stack<F> {
    fn unpack(&self, first: usize, dense: &Tensor) -> Result<()> {
        let (dense, mut start, mut filled) = (dense.reshape(&[dense.len()]), 0, 0);
        for &(shape @ [outputs, inputs], ref words) in &self.runs {
            let words = words.read()?;
            let ([all, each], size) = (words.dims(), outputs * inputs);
            let [from, to] = [first, first + dense.len()].map(|at| (at.saturating_sub(start) / size).min(all));
            let (words, count) = (&words.rows(from..to), to - from);
            let own = dense.rows(filled..filled + count * size).reshape(&[count, outputs, inputs]);
            (start, filled) = (start + all * size, filled + own.len());
            match dense.device() {
                Device::Cuda(gpu) => self.format.unpack_on_gpu(gpu, words, &own)?,
                Device::Cpu => (own.write().par_chunks_mut(size), words.read().par_chunks(each))
                    .into_par_iter()
                    .for_each(|(dense, words)| self.format.unpack_on_host(words, shape, dense)),
            }
        }
        assert_eq!(filled, dense.len());
        Ok(())
    }

    fn movables(&self) -> Vec<Movable> {
        self.runs.iter().map(|(_, words)| words.clone()).collect()
    }
}

/// The eight codes of a word, the first in its lowest bits.
pub(crate) fn codes_of(word: i32) -> impl Iterator<Item = usize> {
    (0..8).map(move |at| (word >> (4 * at) & 15) as usize)
}
