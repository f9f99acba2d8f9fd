//! LoRA adapters, in PEFT's layout.
//!
//! `sites` names the matrices as PEFT does. An [`Adapter`] comes from a job's settings (`fresh`) or from the tensors of a
//! saved one (`stored`), and adds parameters to its model's.

mod fresh;
mod projection;
mod sites;
mod stored;

use std::collections::BTreeMap;
use std::ops::Range;

pub use fresh::LoraOptions;
pub(crate) use projection::{Dropout, Factors, with_factors};
use serde_json::{Map, Value};
pub(crate) use stored::Stored;

use crate::spec::{ParameterSpec, Spelling};

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// Where the embedding and the head go in an adapter for vLLM, which refuses one that holds them.
pub(crate) const TOKEN_MATRICES_FILE: &str = "token_matrices.safetensors";
pub(crate) const NEW_EMBEDDINGS_FILE: &str = "new_embeddings.safetensors";
/// Starts the name of every saved tensor.
const PREFIX: &str = "base_model.model.";
const MAX_RANK: usize = 4096;

/// Which of a model's weights have low-rank factors, and which are trained whole. All others are frozen.
#[derive(Debug)]
pub struct Adapter {
    /// By the name of the parameter that they add to.
    targets: BTreeMap<String, Vec<Target>>,
    /// The parameters of `modules_to_save`, each as it is saved.
    whole: BTreeMap<String, Spelling>,
    pub(crate) dropout: f32,
    pub(crate) start: fresh::Start,
    /// `adapter_config.json`.
    pub(crate) json: Map<String, Value>,
}

/// One pair of factors.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// What comes before `.lora_A.weight` in the file.
    key: String,
    /// Of its parameter, which may join several of PEFT's matrices.
    pub(crate) rows: Range<usize>,
    rank: usize,
    pub(crate) scale: f32,
    /// PEFT has none for `target_parameters`.
    pub(crate) takes_dropout: bool,
}

/// A parameter's part in an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Frozen,
    Whole,
    /// `[rank, inputs]`, or a stack of those.
    A,
    /// `[rank, outputs]`, or a stack: the reverse of PEFT's axes, so that one kernel serves both factors.
    B,
}

impl Adapter {
    /// The parameter `base` as it is under this adapter, and its factors.
    pub(crate) fn apply(&self, mut base: ParameterSpec) -> (ParameterSpec, Vec<(&Target, [ParameterSpec; 2])>) {
        base.part = Some(Part::Frozen);
        if let Some(saved) = self.whole.get(&base.name) {
            (base.part, base.is_packable, base.spellings) = (Some(Part::Whole), false, vec![saved.clone()]);
        }
        let targets = self.targets.get(&base.name).into_iter().flatten().enumerate();
        let factors = targets.map(|(number, target)| (target, target.factors(&base, number))).collect();
        (base, factors)
    }

    /// All that tells it from another adapter of the same model, before any training.
    pub fn fingerprint(&self) -> String {
        let describe = |Target { key, rank, scale, .. }: &Target| format!("{key} {rank} {scale};");
        let text: String = self.targets.values().flatten().map(describe).chain(self.whole.keys().cloned()).collect();
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
    }
}

impl Target {
    fn factors(&self, base: &ParameterSpec, number: usize) -> [ParameterSpec; 2] {
        let (stack, inputs) = (&base.shape[..base.shape.len() - 2], base.shape[base.shape.len() - 1]);
        let (matrices, rank, outputs) = (stack.iter().product::<usize>(), self.rank, self.rows.len());
        let factor = |part: Part, width: usize, saved: Vec<usize>| {
            let spelling = Spelling::of([(format!("{}.lora_{part:?}.weight", self.key), saved)]);
            ParameterSpec {
                name: format!("{}.{number}.lora_{part:?}", base.name),
                shape: [stack, &[rank, width]].concat(),
                part: Some(part),
                is_packable: false,
                spellings: vec![spelling.reversing((part == Part::B).then_some([matrices, rank, width]))],
                ..base.clone()
            }
        };
        [
            factor(Part::A, inputs, vec![matrices * rank, inputs]),
            factor(Part::B, outputs, vec![outputs, rank * matrices]),
        ]
    }
}

fn scale_of(alpha: f64, rank: usize, is_rank_stabilized: bool) -> f32 {
    (alpha / if is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32
}
