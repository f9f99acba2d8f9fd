//! Which passes multiply in FP8.

use std::sync::atomic::Ordering;

use flashover_slots::Precision;

use super::Model;
use crate::blocks::Mode;

impl Model {
    /// Multiplies during `work` as it will when it is served.
    pub fn without_fp8<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.fp8_is_suspended.swap(true, Ordering::Relaxed);
        let outcome = work();
        self.fp8_is_suspended.store(before, Ordering::Relaxed);
        outcome
    }

    /// Generation multiplies too few rows to pay for converting a weight.
    pub(crate) fn precision_in(&self, mode: Mode) -> Precision {
        let is_exempt = mode == Mode::Generating || self.fp8_is_suspended.load(Ordering::Relaxed);
        if is_exempt { Precision::default() } else { self.slots.precision }
    }
}
