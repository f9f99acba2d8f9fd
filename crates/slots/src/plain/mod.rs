//! Every slot in ordinary burn operations, in float32 on either device.

mod attention;
mod convolution;
mod dense;
mod experts;
mod gate;
mod head;
mod router;
mod rows;
mod scan;

use std::any::Any;

pub(crate) use self::head::{logits_of, scaled_logits, score_in_parts};

const FLOAT: usize = size_of::<f32>();
/// A formula of a few steps holds about this many float32 copies of its widest tensor while it is differentiated.
const COPIES: usize = 8;

/// The unaccelerated implementation of every slot.
#[derive(Debug, Clone, Copy, Default)]
pub struct Plain;

/// Whether a slot holds [`Plain`]: `is_plain(&*slots.norm)`.
pub fn is_plain(slot: &dyn Any) -> bool {
    slot.is::<Plain>()
}
