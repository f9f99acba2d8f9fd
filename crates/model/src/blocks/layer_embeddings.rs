//! Per-layer embeddings, as in Gemma 4's E models: below the first layer each token gets a narrow input for every layer,
//! which that layer then gates into the stream. `L` is the number of layers and `P` an input's width.

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::Result;
use flashover_slots::{Footprint, Gating, Gelu, Slot, Var};
use serde::Serialize;

use super::block::{Block, Need, Sizing, beside};
use super::dense::Dense;
use super::norm::Norm;
use super::scope::{Scope, add};
use crate::keys::{Keys, MAX_VOCABULARY};
use crate::spec::{Kind, ParameterSpec};

const TABLE: &str = "embedding_of_layers";

/// The entry. It lends `[T, L * P]`, a mean of a lookup and a projection of the embeddings, which it passes on.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct LayerEmbeddings {
    rows: usize,
    width: usize,
    projection: Dense,
    norm: Norm,
}

impl LayerEmbeddings {
    pub(crate) fn read(keys: &Keys, width: usize) -> Result<Self> {
        const ROWS: &str = "vocab_size_per_layer_input";
        let (hidden, rows) = (keys.hidden()?, keys.size(ROWS, MAX_VOCABULARY)?);
        if rows < keys.size("vocab_size", MAX_VOCABULARY)? {
            return Err(keys.fault(ROWS, &format!("is {rows}; it must be at least vocab_size")));
        }
        let module = [("per_layer_model_projection", keys.layer_count()? * width)];
        // The projection is divided by the root of `hidden` before its norm, which only changes what epsilon is worth.
        let norm = Norm::of_width(width, (keys.positive("rms_norm_eps")? * hidden as f64) as f32);
        let norm = norm.named("embedding_projection_norm", "model.per_layer_projection_norm");
        Ok(Self { rows, width, projection: Dense::new("embedding_projection", "model", &module, hidden), norm })
    }
}

impl Block for LayerEmbeddings {
    fn parameters(&self) -> Vec<ParameterSpec> {
        let shape = [self.rows, self.projection.outputs()];
        let table = ParameterSpec::single(TABLE, Kind::Lookup, &shape, &["model.embed_tokens_per_layer.weight"]);
        [vec![table], self.projection.parameters(), self.norm.parameters()].concat()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let projected = self.projection.forward(scope, x.clone())?;
        let projected = scope.reshape(projected, self.width)?; // [T * L, P]
        let normed = self.norm.forward(scope, projected)?;
        let normed = scope.reshape(normed, self.projection.outputs())?;
        let normed = scope.scale(normed, FRAC_1_SQRT_2)?;
        let (host, table) = (scope.host, scope.parameter(TABLE));
        let looked_up = scope.apply([], |_, _, []| host.look_up(&table, (self.width as f32 / 2.0).sqrt()))?;
        let inputs = scope.apply([looked_up, normed], |_, _, terms| add(terms))?;
        scope.lend(inputs, x)
    }

    fn memory(&self, sizing: &Sizing) -> Vec<Footprint> {
        vec![Footprint::per_token(sizing.value * self.lent_columns(), 0)]
    }

    fn needs(&self) -> Vec<Need> {
        self.norm.needs()
    }

    fn lent_columns(&self) -> usize {
        self.projection.outputs()
    }
}

/// `projection(gelu(gate(x)) * the layer's input)`.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct LayerInput {
    gate: Dense,
    projection: Dense,
}

impl LayerInput {
    pub(crate) fn new(hidden: usize, width: usize) -> Self {
        Self {
            gate: Dense::new("layer_input.gate", "", &[("per_layer_input_gate", width)], hidden),
            projection: Dense::new("layer_input.projection", "", &[("per_layer_projection", hidden)], width),
        }
    }
}

impl Block for LayerInput {
    fn parameters(&self) -> Vec<ParameterSpec> {
        [self.gate.parameters(), self.projection.parameters()].concat()
    }

    fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        let (width, layer) = (self.gate.outputs(), scope.layer.expect("it is in a layer"));
        let gate = self.gate.forward(scope, x)?; // [T, P]
        let gate = scope.apply([gate], |slots, _, [gate]| slots.activation.gelu(gate, Gelu::Tanh))?;
        let input = scope.borrow(None, layer * width..(layer + 1) * width)?;
        let gated =
            scope.apply([input, gate], |slots, _, [input, gate]| slots.gate.multiply(input, gate, Gating::Linear))?;
        self.projection.forward(scope, gated)
    }

    fn memory(&self, &Sizing { slots, hardware, value, .. }: &Sizing) -> Vec<Footprint> {
        let (width, hidden) = (self.gate.outputs(), self.projection.outputs());
        let activation = beside(slots.activation.memory(hardware, width), value * (hidden + 4 * width), 0, 0);
        vec![activation, slots.gate.memory(hardware, width, width)]
    }

    fn needs(&self) -> Vec<Need> {
        vec![Need::Slot(Slot::Activation), Need::Slot(Slot::Gate)]
    }
}
