//! Makes the quantized tensors of a published checkpoint look like the dense ones that they stand for.

use std::ops::Range;

use anyhow::Result;
use flashover_files::refuse;
use rayon::prelude::*;
use safetensors::Dtype;

use super::{RawTensor, TensorFiles};
use crate::encoding::Encoding;
use crate::spec::{ParameterSpec, Piece};

/// Finds the tensors that `files` have in that `encoding`, and hides their scales.
pub(super) fn recognize(files: &mut TensorFiles, encoding: Encoding, specs: &[ParameterSpec]) -> Result<()> {
    let transposed =
        Vec::from_iter(specs.iter().flat_map(ParameterSpec::pieces).filter(|piece| piece.reversed.is_some()));
    match encoding {
        Encoding::Mxfp4 => transposed.iter().try_for_each(|piece| recognize_mxfp4(files, piece)),
        Encoding::Fp8 { block } => {
            let names = files.names().into_iter().filter(|name| transposed.iter().all(|piece| piece.name != *name));
            names.into_iter().try_for_each(|name| recognize_fp8(files, &name, block))
        }
    }
}

/// The codes are `[experts, outputs, runs, 16]`, which is not transposed.
fn recognize_mxfp4(files: &mut TensorFiles, piece: &Piece) -> Result<()> {
    let [codes, scales] = ["blocks", "scales"].map(|end| format!("{}_{end}", piece.name));
    let (&[experts, inputs, outputs], Some(_)) = (&piece.shape[..], files.shape(&codes)) else { return Ok(()) };
    let shape = [experts, outputs, inputs / 32, 16];
    for (name, shape) in [(&codes, &shape[..]), (&scales, &shape[..3])] {
        if !inputs.is_multiple_of(32) || files.raw(name).is_none_or(|raw| (raw.dtype, raw.shape) != (Dtype::U8, shape))
        {
            refuse!("{name} is missing or is not uint8 {shape:?}, which MXFP4 makes of {:?}", piece.shape);
        }
    }
    files.join_encoded(&piece.name, &piece.shape, Encoding::Mxfp4, [&codes, &scales]);
    Ok(())
}

fn recognize_fp8(files: &mut TensorFiles, name: &str, block: Option<[usize; 2]>) -> Result<()> {
    let Some(shape) = files.raw(name).filter(|raw| raw.dtype == Dtype::F8_E4M3).map(|raw| raw.shape.to_vec()) else {
        return Ok(());
    };
    let Some((stack, &matrix)) = shape.split_last_chunk().filter(|_| !shape.contains(&0)) else { return Ok(()) };
    let (scales, wanted) = (format!("{name}_scale_inv"), [stack, &grid(matrix, block)].concat());
    let fits = |raw: RawTensor| {
        let is_shaped = if block.is_some() {
            raw.shape == wanted
        } else {
            raw.shape.iter().product::<usize>() == stack.iter().product::<usize>()
        };
        is_shaped && raw.precision().is_some()
    };
    if !files.raw(&scales).is_some_and(fits) {
        refuse!(
            "{name} is FP8, and {scales} is missing or is not floating-point {wanted:?}, as weight_block_size makes it"
        );
    }
    files.join_encoded(name, &shape, Encoding::Fp8 { block }, [name, &scales]);
    // It is for rounding the activations, which stay as they are here.
    files.remove(
        &name
            .strip_suffix("weight")
            .map_or(format!("{name}_activation_scale"), |module| format!("{module}activation_scale")),
    );
    Ok(())
}

/// The blocks down and across a matrix. The last of each may be short.
fn grid(matrix: [usize; 2], block: Option<[usize; 2]>) -> [usize; 2] {
    block.map_or([1, 1], |block| [0, 1].map(|axis| matrix[axis].div_ceil(block[axis])))
}

/// One such tensor, as rows in the order of memory.
pub(super) struct EncodedRows<'a> {
    encoding: Encoding,
    codes: &'a [u8],
    /// A byte each for MXFP4, and otherwise float32.
    scales: std::borrow::Cow<'a, [u8]>,
    /// Of one matrix.
    rows: usize,
    pub(super) columns: usize,
    /// The file has the rows of so many parts of a matrix in turns.
    parts: usize,
}

impl<'a> EncodedRows<'a> {
    pub(super) fn new(encoding: Encoding, [codes, scales]: [RawTensor<'a>; 2], piece: &Piece) -> Self {
        let &[rows, columns] = piece.shape.last_chunk().expect("it has matrices");
        let [_, parts, part_rows, columns] = piece.reversed.unwrap_or([1, 1, rows, columns]);
        let scales =
            scales.floats().map_or(scales.bytes.into(), |floats| bytemuck::cast_slice(&floats).to_vec().into());
        Self { encoding, codes: codes.bytes, scales, rows: parts * part_rows, columns, parts }
    }

    /// Those `rows`, counted through the stack, as [`Encoding`] has them in memory.
    pub(super) fn words(&self, rows: Range<usize>) -> Vec<i32> {
        let each = self.encoding.row_words(self.columns);
        let mut words = vec![0; rows.len() * each];
        words.par_chunks_mut(each).zip(rows).for_each(|(words, row)| self.copy_row(row, words));
        words
    }

    pub(super) fn values(&self, rows: Range<usize>) -> Vec<f32> {
        let (mut values, words) = (vec![0.0; rows.len() * self.columns], self.words(rows));
        let rows = words.par_chunks(self.encoding.row_words(self.columns)).zip(values.par_chunks_mut(self.columns));
        rows.for_each(|(words, values)| self.encoding.decode_row(words, values));
        values
    }

    fn copy_row(&self, row: usize, words: &mut [i32]) {
        let (matrix, within, part_rows) = (row / self.rows, row % self.rows, self.rows / self.parts);
        let stored = matrix * self.rows + within % part_rows * self.parts + within / part_rows;
        let (code_bytes, scale_bytes, scale_row) = match self.encoding {
            Encoding::Mxfp4 => (self.columns / 2, self.columns / 32, stored),
            Encoding::Fp8 { block } => {
                let [down, across] = grid([self.rows, self.columns], block);
                (self.columns, size_of::<f32>() * across, matrix * down + block.map_or(0, |[rows, _]| within / rows))
            }
        };
        let (codes, scales) = words.split_at_mut(self.encoding.code_words(self.columns));
        bytemuck::cast_slice_mut(codes)[..code_bytes].copy_from_slice(&self.codes[stored * code_bytes..][..code_bytes]);
        bytemuck::cast_slice_mut(scales)[..scale_bytes]
            .copy_from_slice(&self.scales[scale_row * scale_bytes..][..scale_bytes]);
    }
}
