//! Keeps what uneven routing adds to a rank's activations within the room that the memory plan leaves for it.

use std::sync::{Arc, Mutex, MutexGuard};

/// The room, in shares of a layer's tokens, that even one layer has.
const LEAST_ROOM: f64 = 0.5;

/// Of the layers whose activations are kept. Each rank counts for all its peers, since only the first one logs.
#[derive(Clone, Default)]
pub(crate) struct Surplus(Arc<Mutex<Kept>>);

#[derive(Default)]
struct Kept {
    layers: usize,
    /// Of each rank, in shares of a layer's tokens beyond one for each layer.
    excess: Vec<f64>,
}

/// One layer's part of a [`Surplus`], until it is dropped.
pub(super) struct Allowance {
    surplus: Surplus,
    /// Of each rank. One that has no room for the layer has none.
    pub(super) excess: Vec<Option<f64>>,
}

impl Surplus {
    /// For a layer in which each rank gets `loads` times its share of the tokens. The room is that of the plan, in which the
    /// loads of a rank's `experts` even out over the layers.
    pub(super) fn allow(&self, loads: &[f64], experts: usize) -> Allowance {
        let mut kept = self.kept();
        kept.layers += 1;
        kept.excess.resize(loads.len(), 0.0);
        let room = (kept.layers as f64 / experts as f64).sqrt().max(LEAST_ROOM);
        let allow = |(load, so_far): (&f64, &mut f64)| {
            Some(load - 1.0).filter(|&it| it <= LEAST_ROOM.min(room - *so_far).max(0.0)).inspect(|it| *so_far += it)
        };
        Allowance { surplus: self.clone(), excess: loads.iter().zip(&mut kept.excess).map(allow).collect() }
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let mut kept = self.surplus.kept();
        kept.layers -= 1;
        kept.excess.iter_mut().zip(&self.excess).for_each(|(so_far, own)| *so_far -= own.unwrap_or(0.0));
        // No rounding is carried into the next pass.
        if kept.layers == 0 {
            kept.excess.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_is_a_little_popular_in_every_layer_keeps_no_more_than_is_planned() {
        let surplus = Surplus::default();
        let allow = |load: f64| surplus.allow(&[load, 2.0 - load], 16);
        assert!(allow(1.6).excess[0].is_none());
        let layers = Vec::from_iter((0..48).map(|_| allow(1.2)));
        let kept: f64 = layers.iter().filter_map(|layer| layer.excess[0]).sum();
        assert!((1.5..=(48.0f64 / 16.0).sqrt()).contains(&kept), "{kept}");
        assert!(layers.iter().all(|layer| layer.excess[1].is_some()));
        let light = allow(0.7);
        assert!(allow(1.3).excess[0].is_some(), "a light layer leaves room");
        drop((layers, light));
        assert!(allow(1.5).excess[0].is_some());
    }
}
