//! PyTorch's `.bin` files. The library interprets only the parts of a pickle that describe tensors, and runs nothing.

use std::path::Path;

use anamnesis::{ParsedPth, PthDtype, PthTensor};
use anyhow::Result;
use safetensors::Dtype;

type Tensors<'a> = Vec<PthTensor<'a>>;

self_cell::self_cell!(
    /// A mapped file. A tensor that was saved as a strided view is copied into row-major order.
    pub(super) struct Pickled {
        owner: ParsedPth,
        #[covariant]
        dependent: Tensors,
    }
);

impl Pickled {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Ok(Self::try_new(anamnesis::parse_pth(path)?, ParsedPth::tensors)?)
    }

    pub(super) fn tensors(&self) -> &[PthTensor<'_>] {
        self.borrow_dependent()
    }
}

/// safetensors' name for a format.
pub(super) fn file_type(dtype: PthDtype) -> Dtype {
    match dtype {
        PthDtype::F16 => Dtype::F16,
        PthDtype::BF16 => Dtype::BF16,
        PthDtype::F32 => Dtype::F32,
        PthDtype::F64 => Dtype::F64,
        PthDtype::I8 => Dtype::I8,
        PthDtype::I16 => Dtype::I16,
        PthDtype::I32 => Dtype::I32,
        PthDtype::I64 => Dtype::I64,
        PthDtype::Bool => Dtype::BOOL,
        _ => Dtype::U8,
    }
}
