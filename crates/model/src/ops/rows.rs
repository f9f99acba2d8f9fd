//! Moves between tokens and the rows that are made of them.

use anyhow::Result;
use flashover_backend::{Device, Tensor};
use flashover_cuda::{Element, Launch, Module, kernel_module};
use flashover_slots::{Admitted, Routing};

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

    /// # Safety
    /// `table` is I32 `[result rows, terms]`, and each value is [`NO_ROW`] or below `source_rows`.
    pub(super) unsafe fn trusting(table: Tensor, source_rows: usize) -> Self {
        Self { table, source_rows }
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

/// `[tokens * top_k]` on the host, with [`Admitted::NONE`] for the choices of padding. It waits for the device.
pub(crate) fn real_choices(routing: &Routing, padding: &[bool]) -> Result<Vec<i32>> {
    let mut chosen = routing.experts().to_vec::<i32>()?;
    let padded = chosen.chunks_mut(routing.experts().shape()[1]).zip(padding).filter(|(_, is_padding)| **is_padding);
    padded.for_each(|(chosen, _)| chosen.fill(Admitted::NONE));
    Ok(chosen)
}
