//! Runs heads of any size on kernels for a larger one. Zeros in a head change no score, and give zeros in the output.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Heads, Traced};

kernel_module!(static RESIZE = Module::new("resize_heads", include_str!("../kernels/resize.cu")));

/// The values in a 16-byte access.
const VECTOR: usize = 8;

/// Gives `attend` the heads of `qkv` padded to `size`, and cuts its results back.
pub(crate) fn widened(
    qkv: Tensor,
    heads: &Heads,
    size: usize,
    attend: impl FnOnce(Tensor, &Heads) -> Result<Traced<1, 1>>,
) -> Result<Traced<1, 1>> {
    let own = heads.size;
    if own == size {
        return attend(qkv, heads);
    }
    let Traced { outputs: [output], backward } =
        attend(resize(qkv, own, size)?, &Heads::new(heads.query, heads.key_value, size))?;
    Ok(Traced::new([resize(output, size, own)?], move |[upstream]| {
        let [gradient] = backward([resize(upstream, own, size)?])?;
        Ok([resize(gradient, size, own)?])
    }))
}

/// `[tokens, heads * from]` to `[tokens, heads * to]`.
fn resize(source: Tensor, from: usize, to: usize) -> Result<Tensor> {
    let [tokens, width] = source.dims();
    let (shape, rows) = ([tokens, width / from * to], source.len() / from);
    let Device::Cuda(gpu) = source.device() else {
        let target = Tensor::zeros(Device::Cpu, &[rows, to], source.dtype())?;
        target.copy_columns(0, &source.reshape(&[rows, from]), 0..from.min(to))?;
        return Ok(target.reshape(&shape));
    };
    assert!(source.dtype() == DType::BF16 && width.is_multiple_of(from), "{source:?} has no heads of {from}");
    let target = Tensor::empty(source.device(), &shape, DType::BF16)?;
    let aligned = from.is_multiple_of(VECTOR) && to.is_multiple_of(VECTOR);
    let (kernel, unit) = if aligned { ("resize_heads", VECTOR) } else { ("resize_heads_by_value", 1) };
    let launch = Launch::over(target.len() / unit).bytes(source.byte_len() + target.byte_len());
    let (from, to, count) = ((from / unit) as i32, (to / unit) as i32, (target.len() / unit) as i64);
    // SAFETY: the tensors have equally many rows, of `from` and of `to` units.
    unsafe { gpu.launch(&RESIZE, kernel, launch, &[&source, &from, &to, &count, &target]) }?;
    Ok(target)
}

#[cfg(test)]
mod tests {
    use flashover_slots::check::{self, assert_passed};
    use flashover_slots::{Attention, AttentionOptions, Sequences};

    use super::*;

    struct Widened;

    impl Attention for Widened {
        fn forward(
            &self,
            qkv: Tensor,
            heads: &Heads,
            options: &AttentionOptions,
            sequences: &Sequences,
        ) -> Result<Traced<1, 1>> {
            widened(qkv, heads, heads.size + 3, |qkv, heads| crate::cpu::forward(qkv, heads, options, sequences))
        }
    }

    #[test]
    fn padding_the_heads_changes_nothing() {
        assert_passed(&check::attention(&Widened, Device::Cpu).unwrap());
    }
}
