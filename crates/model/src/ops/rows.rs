//! Moves between tokens and the rows that are made of them, and each token's best experts.

use anyhow::Result;
use flashover_backend::{DType, Device, Tensor};
use flashover_cuda::{Element, Launch, Module, kernel_module};

use super::ROW_THREADS;

kernel_module!(static ROWS = Module::new("rows", include_str!("../../kernels/rows.cu")).also_float32());

/// Marks an empty place in a [`RowTable`].
pub(crate) const NO_ROW: i32 = -1;

/// For each row of a result, the rows of a source that add up to it. With one term, that is a gather.
pub(crate) struct RowTable {
    /// I32 `[result rows, terms]`.
    table: Tensor,
    source_rows: usize,
}

impl RowTable {
    pub(crate) fn new(device: Device, table: &[i32], terms: usize, source_rows: usize) -> Result<Self> {
        assert!(table.iter().all(|&row| row == NO_ROW || (row as usize) < source_rows), "a row is past the source");
        Ok(Self { table: Tensor::from_slice(device, &[table.len() / terms, terms], table)?, source_rows })
    }

    /// `source` is a floating-point matrix.
    pub(crate) fn apply(&self, source: &Tensor) -> Result<Tensor> {
        let ([rows, terms], [source_rows, width]) = (self.table.dims(), source.dims());
        assert_eq!(source_rows, self.source_rows);
        let sums = Tensor::empty(source.device(), &[rows, width], source.dtype())?;
        match source.device() {
            Device::Cpu => {
                let (source, table) = (source.read::<f32>(), self.table.read::<i32>());
                for (sum, listed) in sums.write::<f32>().chunks_mut(width).zip(table.chunks(terms)) {
                    sum.fill(0.0);
                    for &row in listed.iter().filter(|&&row| row != NO_ROW) {
                        sum.iter_mut().zip(&source[row as usize * width..]).for_each(|(sum, term)| *sum += term);
                    }
                }
            }
            Device::Cuda(gpu) => {
                let kernel = match source.dtype().element() {
                    Element::BF16 => "sum_listed_bf16",
                    Element::F32 => "sum_listed_f32",
                };
                let launch = Launch::new(rows, ROW_THREADS).bytes(source.byte_len() + sums.byte_len());
                // SAFETY: the table's rows were checked against the source's.
                unsafe {
                    gpu.launch(&ROWS, kernel, launch, &[&sums, source, &self.table, &(terms as i32), &(width as i32)])
                }?;
            }
        }
        Ok(sums)
    }
}

/// `[tokens * top_k]`: each token's experts as the experts slot chooses them, best first. It waits for the device.
pub(crate) fn best_experts(logits: &Tensor, top_k: usize) -> Result<Vec<i32>> {
    let [tokens, experts] = logits.dims();
    assert!(logits.dtype() == DType::F32 && top_k <= experts, "{logits:?} has no top {top_k}");
    let Device::Cuda(gpu) = logits.device() else {
        let best = |logits: &[f32]| {
            let rank = |expert: i32| {
                if logits[expert as usize].is_nan() { f32::NAN.abs() } else { logits[expert as usize] + 0.0 }
            };
            let mut ranked: Vec<i32> = (0..experts as i32).collect();
            ranked.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
            ranked.into_iter().take(top_k)
        };
        return Ok(logits.read::<f32>().chunks(experts).flat_map(best).collect());
    };
    let (choices, count) = (Tensor::empty(logits.device(), &[tokens, top_k], DType::I32)?, logits.len() as i64);
    // SAFETY: the ranking is a total order, so each of a token's `top_k` places is written once.
    unsafe {
        gpu.launch(
            &ROWS,
            "best_experts",
            Launch::over(logits.len()),
            &[&choices, logits, &count, &(experts as i32), &(top_k as i32)],
        )
    }?;
    choices.to_vec()
}
