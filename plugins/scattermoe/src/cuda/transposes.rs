//! Launches the kernels of `transposes.cu`, which lay out the operands of the weights' gradients in FP8.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use flashover_backend::{DType, Fp8, Tensor};
use flashover_cuda::{DevicePointer, Launch, Module, kernel_module, plain_arguments};

use super::HEADERS;
use super::products::{STRIP_COLUMNS, TILE_ROWS};
use super::sorting::{Sorting, most_blocks};

kernel_module!(static TRANSPOSES =
    Module::new("expert transposes", include_str!("../../kernels/transposes.cu")).with_headers(HEADERS).hopper_only());

/// Mirrors `Factor` in `transposes.cu`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Factor {
    values: DevicePointer,
    maxima: DevicePointer,
    width: i32,
    first_strip: i32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Factors([[Factor; 2]; 2]);

plain_arguments!(Factors);

/// The bytes that each sorted row takes among the transposes of operands with these `widths`.
pub(crate) fn transposed_width(widths: [usize; 4]) -> usize {
    widths.iter().map(|width| width.next_multiple_of(STRIP_COLUMNS)).sum()
}

/// The operands of both weights' gradients, side by side.
pub(super) struct Transposes {
    /// The kernel's `output`, as a matrix of pairs.
    pub(super) pairs: Tensor,
    /// I32 `[2, experts]`: those of the scales of the sums.
    pub(super) exponents: Tensor,
    pub(super) first_strips: [[i32; 2]; 2],
}

impl Transposes {
    /// Each of `gate_up` and `down` that trains has an operand with a row for each token, and then one with the sorted
    /// rows. If neither does, there is nothing to lay out.
    pub(super) fn new(sorting: &Sorting, operands: [Option<[Fp8; 2]>; 2]) -> Result<Option<Self>> {
        let (Sorting { gpu, sizes, plan, row_tokens, .. }, mut factors, mut strips) = (sorting, Factors::default(), 0);
        for (factors, operands) in factors.0.iter_mut().zip(&operands) {
            for (index, factor) in factors.iter_mut().enumerate() {
                factor.first_strip = strips as i32;
                let Some(operand) = operands.as_ref().map(|both| &both[index]) else { continue };
                let [rows, pairs] = operand.pairs().dims();
                assert_eq!(rows, [sizes.tokens, sizes.rows][index]);
                (factor.values, factor.maxima) = (operand.pairs().pointer(), operand.maxima().pointer());
                factor.width = 2 * pairs as i32;
                strips += (2 * pairs).div_ceil(STRIP_COLUMNS);
            }
        }
        if strips == 0 {
            return Ok(None);
        }
        let (device, blocks) = (plan.device(), most_blocks(*sizes));
        let pairs = Tensor::empty(device, &[blocks * TILE_ROWS / 2, strips * STRIP_COLUMNS], DType::BF16)?;
        let exponents = Tensor::empty(device, &[2, sizes.experts], DType::I32)?;
        let read: usize = operands.iter().flatten().flatten().map(|operand| operand.pairs().byte_len()).sum();
        let launch = Launch::new([blocks, strips], 256).bytes(read + pairs.byte_len());
        // SAFETY: the operands' rows were asserted, `Fp8` has whole vectors, and the output has room for every block.
        unsafe {
            let scaling = Launch::new([sizes.experts, 2], 1024);
            gpu.launch(&TRANSPOSES, "moe_sum_scales", scaling, &[&exponents, plan, row_tokens, &factors])?;
            gpu.launch(
                &TRANSPOSES,
                "moe_fp8_transposes",
                launch,
                &[&pairs, &exponents, plan, row_tokens, &(sizes.experts as i32), &factors],
            )?;
        }
        let first_strips = factors.0.map(|both| both.map(|factor| factor.first_strip));
        Ok(Some(Self { pairs, exponents, first_strips }))
    }
}
