//! Flashover plugin: norms with the residual add, the rotary embedding, activations, and the output head with its loss,
//! each in one pass over memory.

mod gelu;
mod head;
mod norm;
mod plugin;
mod rotary;
mod swiglu;

use anyhow::Result;
use flashover_backend::{Device, Tensor};
use flashover_slots::{Activation, Gelu, Traced, notice_once};

/// Fills the norm, rotary, activation and head slots.
struct Fused;

impl Activation for Fused {
    fn swiglu(&self, gate_up: Tensor) -> Result<Traced<1, 1>> {
        swiglu::swiglu(gate_up)
    }

    fn gelu(&self, input: Tensor, form: Gelu) -> Result<Traced<1, 1>> {
        gelu::gelu(input, form)
    }
}

/// The kernels move this many values at a time.
const VECTOR: usize = 8;

/// Whether `operation` can run fused on `input`, given the sizes that its kernel steps through. If not, says so once.
fn can_fuse(operation: &str, input: &Tensor, sizes: &[usize]) -> bool {
    let odd = sizes.iter().find(|size| !size.is_multiple_of(VECTOR)).filter(|_| input.device() != Device::Cpu);
    odd.inspect(|size| {
        notice_once(format!("{operation} runs unfused: its kernel needs multiples of {VECTOR}, not {size}"))
    })
    .is_none()
}

/// How many rows of `width` values a parallel task on the CPU takes.
fn rows_per_task(width: usize) -> usize {
    flashover_backend::host::GRAIN.div_ceil(width)
}
