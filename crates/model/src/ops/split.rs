//! Deals a projection's columns out to the operations that take them.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::{Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::Traced;

use super::{ROW_THREADS, integers};

kernel_module!(static SPLIT = Module::new("split", include_str!("../../kernels/split.cu")));

const MAX_PARTS: usize = 3;
const VECTOR_BYTES: usize = 16;

/// Each output has its runs of the columns of `whole`, end to end. Together they have every column once.
pub(crate) fn split_columns<const N: usize>(whole: Tensor, runs: [Vec<Range<usize>>; N]) -> Result<Traced<1, N>> {
    let ([tokens, width], device, dtype) = (whole.dims(), whole.device(), whole.dtype());
    let mut sorted = runs.concat();
    sorted.sort_by_key(|run| run.start);
    let end = sorted.iter().try_fold(0, |end, run| (run.start == end).then_some(run.end));
    assert!(N <= MAX_PARTS && end == Some(width), "{runs:?} do not tile {whole:?}");
    let empty = |runs: &Vec<Range<usize>>| Tensor::empty(device, &[tokens, runs.iter().map(Range::len).sum()], dtype);
    let parts: [Tensor; N] = runs.iter().map(empty).collect::<Result<Vec<_>>>()?.try_into().expect("there are N");
    let shapes = parts.each_ref().map(Tensor::dims::<2>);
    copy(&whole, &parts, &runs, false)?;
    Ok(Traced::new(parts, move |gradients: [Tensor; N]| {
        gradients.iter().zip(shapes).for_each(|(gradient, shape)| gradient.assert_is(device, &shape, dtype));
        let whole = Tensor::empty(device, &[tokens, width], dtype)?;
        copy(&whole, &gradients, &runs, true)?;
        Ok([whole])
    }))
}

/// From the whole to the parts, or back if it `joins`.
fn copy(whole: &Tensor, parts: &[Tensor], runs: &[Vec<Range<usize>>], joins: bool) -> Result<()> {
    let per_vector = VECTOR_BYTES / whole.dtype().bytes();
    let is_aligned = runs.iter().flatten().all(|run| run.len().is_multiple_of(per_vector));
    let (Device::Cuda(gpu), true) = (whole.device(), is_aligned) else {
        for (part, runs) in parts.iter().zip(runs) {
            let mut start = 0;
            for run in runs {
                match joins {
                    true => whole.copy_columns(run.start, part, start..start + run.len())?,
                    false => part.copy_columns(start, whole, run.clone())?,
                }
                start += run.len();
            }
        }
        return Ok(());
    };
    let vectors = runs.iter().flatten().flat_map(|run| run.start / per_vector..run.end / per_vector);
    let places = integers(Device::Cuda(gpu), vectors.map(|vector| vector as i32))?;
    let [first, second, third] = [0, 1, 2].map(|at| parts.get(at).unwrap_or(whole));
    let [a, b, c] = [0, 1, 2].map(|at| parts.get(at).map_or(0, |part| (part.shape()[1] / per_vector) as i32));
    let launch = Launch::new(whole.shape()[0], ROW_THREADS).bytes(2 * whole.byte_len());
    // SAFETY: the runs tile a row of the whole in aligned vectors, and each part is as wide as its runs.
    unsafe {
        gpu.launch(
            &SPLIT,
            "split_columns",
            launch,
            &[whole, first, second, third, &places, &a, &b, &c, &i32::from(joins)],
        )
    }
}
