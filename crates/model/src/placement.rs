//! Which of a model's tensors lie on the host while the device has no use for them.

use crate::spec::ParameterSpec;

/// Of one layer, what lies on the host. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OnHost {
    /// The weights, which come to the device for each pass through the layer and for the update.
    pub weights: bool,
    /// The gradients, from the layer's backward pass to the update.
    pub gradients: bool,
    /// The optimizer's moments and any master weights, which come only for the update.
    pub state: bool,
    /// What the layer keeps from its forward pass, if it is recomputed.
    pub inputs: bool,
}

/// The same of a whole model. The default keeps everything on the device.
///
/// The weights and gradients that no one layer runs with always stay: the embedding, the head, and the norm that opens
/// each layer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// From the lowest layer up. Any that is not listed stays on the device.
    pub layers: Vec<OnHost>,
    /// Whether the optimizer's state of those other parameters lies on the host.
    pub other_state: bool,
}

impl Placement {
    /// Whether nothing leaves the device.
    pub fn is_resident(&self) -> bool {
        !self.other_state && self.layers.iter().all(|layer| *layer == OnHost::default())
    }

    /// Whether passes move anything. A layer's gradients then take memory only from its backward pass to the update.
    pub fn streams_layers(&self) -> bool {
        self.layers.iter().any(|layer| layer.weights || layer.gradients || layer.inputs)
    }

    /// Of a layer, or with `None` of the other parameters.
    pub fn of(&self, layer: Option<usize>) -> OnHost {
        match layer {
            Some(layer) => self.layers.get(layer).copied().unwrap_or_default(),
            None => OnHost { state: self.other_state, ..OnHost::default() },
        }
    }

    pub(crate) fn of_parameter(&self, spec: &ParameterSpec) -> OnHost {
        self.of(spec.running_layer())
    }
}
