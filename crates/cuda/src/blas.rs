//! Dense matrix products on cuBLASLt, accumulated in float32.

use std::ffi::c_void;

use anyhow::{Context, Result};
use cudarc::cublaslt::{result as lt, sys};

use crate::{Buffer, DevicePointer, Gpu};

/// What NVIDIA recommends for Hopper, and more than older cards need.
const WORKSPACE_BYTES: usize = 32 << 20;

/// A floating-point format. Match on it without a wildcard, so that a new one cannot pass for another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// IEEE single precision.
    F32,
    /// bfloat16.
    BF16,
}

impl Element {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::BF16 => 2,
        }
    }
}

/// A batch of contiguous row-major matrices.
#[derive(Debug, Clone, Copy)]
pub struct GemmMatrix {
    /// The first matrix's address.
    pub start: DevicePointer,
    /// The format of its values.
    pub element: Element,
    /// Rows and columns as stored.
    pub shape: [usize; 2],
}

/// `output = scale * left * right`, or with `accumulate` added to it, for each matrix of a batch.
#[derive(Debug, Clone, Copy)]
pub struct Gemm<'a> {
    /// What the profile calls it.
    pub name: &'a str,
    /// `[m, k]`, or `[k, m]` if transposed.
    pub left: GemmMatrix,
    /// `[k, n]`, or `[n, k]` if transposed; in the same format as `left`.
    pub right: GemmMatrix,
    /// Whether `left` and `right` are transposed.
    pub transposed: [bool; 2],
    /// `[m, n]`.
    pub output: GemmMatrix,
    /// How many matrices each operand holds.
    pub batch: usize,
    /// Multiplies the product.
    pub scale: f32,
    /// Whether the output's old values are added.
    pub accumulate: bool,
}

pub(crate) struct Blas {
    handle: sys::cublasLtHandle_t,
    workspace: Buffer,
}

// SAFETY: a handle may be used from any thread.
unsafe impl Send for Blas {}

/// Destroys one of cuBLASLt's descriptors when dropped.
struct Descriptor<T: Copy>(T, unsafe fn(T) -> Result<(), lt::CublasError>);

impl<T: Copy> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: the descriptor is destroyed once, by its own destructor.
        let _ = unsafe { self.1(self.0) };
    }
}

impl<T: Copy> Descriptor<T> {
    /// # Safety
    /// `value` has the type that cuBLASLt documents for `attribute`.
    unsafe fn set<A, V>(
        &self,
        setter: unsafe fn(T, A, *const c_void, usize) -> Result<(), lt::CublasError>,
        attribute: A,
        value: V,
    ) -> Result<()> {
        // SAFETY: the descriptor is live and the size is the value's.
        Ok(unsafe { setter(self.0, attribute, (&raw const value).cast(), size_of::<V>()) }?)
    }
}

/// cuBLASLt is column-major, so it sees each matrix transposed.
fn layout(matrix: GemmMatrix, batch: usize) -> Result<Descriptor<sys::cublasLtMatrixLayout_t>> {
    use sys::cublasLtMatrixLayoutAttribute_t::*;
    let data_type = match matrix.element {
        Element::F32 => sys::cudaDataType::CUDA_R_32F,
        Element::BF16 => sys::cudaDataType::CUDA_R_16BF,
    };
    let [rows, columns] = matrix.shape;
    let handle = lt::create_matrix_layout(data_type, columns as u64, rows as u64, columns as i64)?;
    let layout = Descriptor(handle, lt::destroy_matrix_layout);
    if batch > 1 {
        let set = lt::set_matrix_layout_attribute;
        // SAFETY: the count is an int32 and the offset an int64.
        unsafe {
            layout.set(set, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, i32::try_from(batch)?)?;
            layout.set(set, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, (rows * columns) as i64)?;
        }
    }
    Ok(layout)
}

/// The operation, with the operands swapped: the transpose of `left * right` is `rightᵀ * leftᵀ`.
fn operation(gemm: &Gemm) -> Result<Descriptor<sys::cublasLtMatmulDesc_t>> {
    use sys::cublasLtMatmulDescAttributes_t::*;
    let handle = lt::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, sys::cudaDataType::CUDA_R_32F)?;
    let operation = Descriptor(handle, lt::destroy_matmul_desc);
    // SAFETY: both are an int32 holding 0 (as stored) or 1 (transposed).
    unsafe {
        operation.set(lt::set_matmul_desc_attribute, CUBLASLT_MATMUL_DESC_TRANSA, i32::from(gemm.transposed[1]))?;
        operation.set(lt::set_matmul_desc_attribute, CUBLASLT_MATMUL_DESC_TRANSB, i32::from(gemm.transposed[0]))?;
    }
    Ok(operation)
}

fn preference(gemm: &Gemm) -> Result<Descriptor<sys::cublasLtMatmulPreference_t>> {
    use sys::cublasLtMatmulPreferenceAttributes_t::*;
    let preference = Descriptor(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
    let set = lt::set_matmul_pref_attribute;
    // Partial sums of a split product stay in float32 and are added in a fixed order.
    let reduction = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    // SAFETY: the size is a uint64; the mask and the alignments are uint32.
    unsafe {
        preference.set(set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        preference.set(set, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction)?;
        for (attribute, matrix) in [
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm.right),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm.left),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, gemm.output),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, gemm.output),
        ] {
            preference.set(set, attribute, 1u32 << matrix.start.trailing_zeros().min(8))?;
        }
    }
    Ok(preference)
}

impl Gpu {
    /// Queues a matrix product. No dimension may be zero.
    ///
    /// # Safety
    /// The shapes agree, each operand lies in a live allocation, and the output overlaps neither input.
    #[doc(hidden)]
    pub unsafe fn gemm(&'static self, gemm: &Gemm) -> Result<()> {
        let queue = || {
            let stream = self.stream()?;
            let mut blas = self.blas.lock().expect("no product panics");
            let blas = match &mut *blas {
                Some(blas) => blas,
                empty => {
                    empty.insert(Blas { handle: lt::create_handle()?, workspace: Buffer::new(self, WORKSPACE_BYTES)? })
                }
            };
            let (operation, preference) = (operation(gemm)?, preference(gemm)?);
            let (a, b) = (layout(gemm.right, gemm.batch)?, layout(gemm.left, gemm.batch)?);
            let c = layout(gemm.output, gemm.batch)?;
            // SAFETY: every descriptor is live.
            let choice =
                unsafe { lt::get_matmul_algo_heuristic(blas.handle, operation.0, a.0, b.0, c.0, c.0, preference.0) }?;
            let (kept, depth) = (f32::from(gemm.accumulate), gemm.left.shape[usize::from(!gemm.transposed[0])]);
            let flops = 2 * gemm.batch * gemm.output.shape[0] * gemm.output.shape[1] * depth;
            self.timed(gemm.name, flops, 0, || {
                // SAFETY: the caller vouches for the operands; only this stream uses the workspace.
                Ok(unsafe {
                    lt::matmul(
                        blas.handle,
                        operation.0,
                        (&raw const gemm.scale).cast(),
                        (&raw const kept).cast(),
                        gemm.right.start as *const _,
                        a.0,
                        gemm.left.start as *const _,
                        b.0,
                        gemm.output.start as *const _,
                        c.0,
                        gemm.output.start as *mut _,
                        c.0,
                        &choice.algo,
                        blas.workspace.pointer(0, WORKSPACE_BYTES) as *mut _,
                        WORKSPACE_BYTES,
                        stream.cast(),
                    )
                }?)
            })
        };
        queue().with_context(|| format!("cuBLASLt failed on {gemm:?}"))
    }
}
