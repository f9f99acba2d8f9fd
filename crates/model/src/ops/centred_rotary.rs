//! A rotary embedding from float32 and with the keys' bias taken off afterwards.
//!
//! Pythia's queries reach 1,000, and its keys are a bias of 60 with a spread of 3, so even in float32 its scores are
//! coarse. Taking one vector off all keys changes no softmax, and leaves the bits to the part that matters.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{Heads, RotaryTable, Sequences, Traced};
use rayon::prelude::*;

kernel_module!(
    static CENTRED_ROTARY =
        Module::new("centred_rotary", include_str!("../../kernels/centred_rotary.cu")).also_float32()
);

/// From float32 `[T, heads, 3, size]` with its `bias`, to `[T, 3, heads, size]` in the device's compute format.
pub(crate) fn centred_rotary(
    stored: Tensor,
    bias: Option<Tensor>,
    heads: &Heads,
    table: &RotaryTable,
    sequences: &Sequences,
) -> Result<Traced<1, 1>> {
    let ([rows, pairs], shape) = (table.cos.dims(), [sequences.tokens(), 3 * heads.query_width()]);
    let fits = stored.shape() == shape && stored.dtype() == DType::F32 && 2 * pairs <= heads.size;
    let has_all = rows >= sequences.position_count() && bias.iter().all(|bias| bias.len() == shape[1]);
    assert!(fits && has_all, "{stored:?}, {bias:?} and the table do not fit {heads:?}");
    let rotation =
        Rotation { table: table.clone(), positions: sequences.positions(), heads: heads.query, size: heads.size };
    let joined = Tensor::empty(stored.device(), &shape, stored.device().compute_dtype())?;
    rotation.run(&joined, &stored, bias.as_ref(), true)?;
    Ok(Traced::new([joined], move |[upstream]| {
        assert_eq!(upstream.shape(), shape);
        let gradient = Tensor::empty(upstream.device(), &shape, DType::F32)?;
        rotation.run(&gradient, &upstream, None, false)?;
        Ok([gradient])
    }))
}

struct Rotation {
    table: RotaryTable,
    positions: Tensor,
    heads: usize,
    size: usize,
}

impl Rotation {
    /// Backward, the layouts trade places and the rotation turns the other way.
    fn run(&self, target: &Tensor, source: &Tensor, bias: Option<&Tensor>, is_forward: bool) -> Result<()> {
        let (Self { table: RotaryTable { cos, sin, .. }, positions, .. }, [_, pairs]) = (self, self.table.cos.dims());
        let (heads, size, width) = (self.heads, self.size, source.shape()[1]);
        if let Device::Cuda(gpu) = source.device() {
            let kernel = if is_forward { "centred_rotary" } else { "centred_rotary_backward" };
            let launch = Launch::over(source.len()).bytes(source.byte_len() + target.byte_len());
            let (count, [heads, size, pairs]) = (source.len() as i64, [heads, size, pairs].map(|it| it as i32));
            // SAFETY: the shapes were asserted, and the table has a row for every position.
            return unsafe {
                let arguments: [&dyn flashover_cuda::Argument; 10] =
                    [target, source, &bias, positions, cos, sin, &count, &heads, &size, &pairs];
                gpu.launch(&CENTRED_ROTARY, kernel, launch, &arguments)
            };
        }
        let (cos, sin, bias) =
            (cos.to_vec::<f32>()?, sin.to_vec::<f32>()?, bias.map(Tensor::to_vec::<f32>).transpose()?);
        let (mut target, source, positions) = (target.write::<f32>(), source.read::<f32>(), positions.read::<i32>());
        let rows = (target.par_chunks_mut(width), source.par_chunks(width), positions.par_iter());
        rows.into_par_iter().for_each(|(target, source, &position)| {
            for (head, part) in (0..heads).flat_map(|head| (0..3).map(move |part| (head, part))) {
                let (stored, joined) = ((3 * head + part) * size, (part * heads + head) * size);
                let (to, from, direction) = if is_forward { (joined, stored, 1.0) } else { (stored, joined, -1.0) };
                let (to, from) = (&mut target[to..][..size], &source[from..][..size]);
                to.copy_from_slice(from);
                for pair in (0..pairs).filter(|_| part < 2) {
                    let angle = position as usize * pairs + pair;
                    let (x, y, cos, sin) = (from[pair], from[pairs + pair], cos[angle], direction * sin[angle]);
                    (to[pair], to[pairs + pair]) = (x * cos - y * sin, y * cos + x * sin);
                }
                if let Some(bias) = bias.as_ref().filter(|_| part == 1) {
                    to.iter_mut().zip(&bias[stored..]).for_each(|(key, bias)| *key -= bias);
                }
            }
        });
        Ok(())
    }
}
