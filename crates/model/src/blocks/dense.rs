//! A dense projection within a block.

use anyhow::Result;
use flashover_slots::{Projection, Var};
use serde::Serialize;

use super::scope::Scope;
use crate::spec::{Kind, ParameterSpec, Spelling};

/// One matrix in memory, which may join several modules of the checkpoint.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Dense {
    name: String,
    /// Each with its number of outputs.
    modules: Vec<(String, usize)>,
    inputs: usize,
    pub(super) bias: bool,
    #[serde(skip)]
    kind: Kind,
    #[serde(skip)]
    pub(super) is_adaptable: bool,
}

impl Dense {
    /// The `modules` lie within `parent`, unless that is empty.
    pub(super) fn new(name: &str, parent: &str, modules: &[(&str, usize)], inputs: usize) -> Self {
        let path = |module: &str| if parent.is_empty() { module.to_owned() } else { format!("{parent}.{module}") };
        let modules = modules.iter().map(|(module, outputs)| (path(module), *outputs)).collect();
        Self { name: name.to_owned(), modules, inputs, bias: false, kind: Kind::Projection, is_adaptable: true }
    }

    pub(super) fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// LoRA adapts it by default, and FP8 leaves it alone.
    pub(super) fn of_attention(self) -> Self {
        Self { kind: Kind::Attention, ..self }
    }

    pub(super) fn outputs(&self) -> usize {
        self.modules.iter().map(|(_, outputs)| outputs).sum()
    }

    pub(super) fn parameters(&self) -> Vec<ParameterSpec> {
        let spec = |end: &str, kind, columns: &[usize]| {
            let shape = |outputs: usize| [&[outputs], columns].concat();
            let tensors = self.modules.iter().map(|(module, outputs)| (format!("{module}.{end}"), shape(*outputs)));
            ParameterSpec::new(
                &format!("{}.{end}", self.name),
                kind,
                &shape(self.outputs()),
                vec![Spelling::of(tensors)],
            )
        };
        let bias = self.bias.then(|| spec("bias", Kind::Vector, &[]));
        let weight = ParameterSpec { is_adaptable: self.is_adaptable, ..spec("weight", self.kind, &[self.inputs]) };
        [weight].into_iter().chain(bias).collect()
    }

    pub(super) fn projection(&self, scope: &Scope) -> Projection {
        let parameter = |end: &str| scope.parameter(&format!("{}.{end}", self.name));
        let mut projection = Projection::new(parameter("weight"), self.bias.then(|| parameter("bias")));
        // A softmax magnifies the rounding of queries and keys: in FP8, a real Granite's gradients have cosines of 0.97.
        if self.kind != Kind::Attention {
            projection.precision = scope.host.precision();
        }
        projection
    }

    pub(super) fn forward(&self, scope: &mut Scope, x: Var) -> Result<Var> {
        scope.project(&self.projection(scope), x)
    }
}
