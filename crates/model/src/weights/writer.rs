//! Streams parameters into a safetensors file under their checkpoint names.

use std::cmp::Reverse;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use flashover_backend::{Device, Tensor};
use flashover_files::write_atomically_with;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{Precision, chunks, reverse_axes};
use crate::spec::{ParameterSpec, Piece};

/// One tensor to write.
pub(super) struct Output {
    /// Which of the caller's tensors it is a piece of.
    source: usize,
    pub(super) piece: Piece,
    pub(super) precision: Precision,
}

impl Output {
    pub(super) fn of(source: usize, spec: &ParameterSpec, precision: Precision) -> impl Iterator<Item = Self> {
        spec.pieces().map(move |piece| Self { source, piece, precision })
    }

    pub(super) fn with_source(self, source: usize) -> Self {
        Self { source, ..self }
    }

    pub(super) fn with_piece(self, piece: Piece) -> Self {
        Self { piece, ..self }
    }

    pub(super) fn bytes(&self) -> usize {
        self.piece.elements.len() * self.precision.bytes()
    }
}

/// Puts `outputs` in their order in the file, and returns the sources that [`write_file`] will ask for.
pub(super) fn sources_of(outputs: &mut [Output]) -> Vec<usize> {
    // With the widest format first, every tensor is aligned.
    outputs.sort_by_key(|output| Reverse(output.precision.bytes()));
    outputs.chunk_by(|a, b| a.source == b.source).map(|outputs| outputs[0].source).collect()
}

/// Asks for each `source` tensor when its turn comes, so that only one is alive at a time.
pub(super) fn write_file(
    path: &Path,
    outputs: &mut [Output],
    mut source: impl FnMut(usize) -> Result<Tensor>,
) -> Result<()> {
    sources_of(outputs);
    write_atomically_with(path, |file| {
        let header = header(outputs)?;
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        let mut bytes = Vec::new();
        for of_one_source in outputs.chunk_by(|a, b| a.source == b.source) {
            let tensor = source(of_one_source[0].source)?;
            let values = match of_one_source[0].piece.reversed {
                Some(sizes) => {
                    Tensor::from_slice(Device::Cpu, &[tensor.len()], &reverse_axes(&tensor.to_vec()?, sizes))?
                }
                None => tensor.reshape(&[tensor.len()]),
            };
            for output in of_one_source {
                for chunk in chunks(output.piece.elements.clone()) {
                    output.precision.download(&values.rows(chunk), &mut bytes)?;
                    file.write_all(&bytes)?;
                }
            }
        }
        Ok(())
    })
}

fn header(outputs: &[Output]) -> Result<Vec<u8>> {
    let tensors = outputs.iter().scan(0, |end, output| {
        let data_offsets = (*end, *end + output.bytes());
        *end = data_offsets.1;
        let info = TensorInfo { dtype: output.precision.file_type(), shape: output.piece.shape.clone(), data_offsets };
        Some((output.piece.name.clone(), info))
    });
    let format = [("format".to_owned(), "pt".to_owned())].into();
    let mut header = serde_json::to_vec(&Metadata::new(Some(format), tensors.collect())?)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    Ok(header)
}
