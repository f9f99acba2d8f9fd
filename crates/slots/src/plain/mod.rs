//! Every slot in ordinary burn operations, in float32 on either device.
//!
//! A plain slot keeps only its inputs. Its backward pass runs the formula again under burn's autodiff, so no graph
//! outlives a call.

mod attention;
mod bridge;
mod dense;
mod experts;
mod formula;
mod head;

use std::any::Any;

pub use self::attention::attend_cached;

/// The unaccelerated implementation of every slot.
#[derive(Debug, Clone, Copy, Default)]
pub struct Plain;

/// Whether a slot holds [`Plain`]: `is_plain(&*slots.norm)`.
pub fn is_plain(slot: &dyn Any) -> bool {
    slot.is::<Plain>()
}
