//! A LoRA adapter as data: what it adds to a model's parameters. `crate::adapter` makes one from settings or files.

use std::collections::BTreeMap;
use std::ops::Range;

use flashover_backend::noise_seed;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Map, Value};

use crate::spec::{Kind, ParameterSpec, Part, Spelling};

/// Starts the name of every saved tensor.
pub(crate) const PREFIX: &str = "base_model.model.";

/// Which of a model's weights have low-rank factors, and which are trained whole. All others are frozen.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// By the name of the parameter that they add to.
    pub(crate) targets: BTreeMap<String, Vec<Target>>,
    /// The parameters of `modules_to_save`, each as it is saved.
    pub(crate) whole: BTreeMap<String, Spelling>,
    /// An embedding or a head that it brings, and that stays frozen.
    pub(crate) carried: BTreeMap<String, Spelling>,
    pub(crate) dropout: f32,
    /// Of a target that no pattern sets apart.
    pub(crate) usual_scale: f32,
    pub(crate) start: Start,
    /// Which of the model's roots its names have.
    pub(crate) root: &'static str,
    /// `adapter_config.json`.
    pub(crate) json: Map<String, Value>,
}

/// One pair of factors.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// What comes before `.lora_A.weight` in a file that PEFT writes.
    pub(crate) key: String,
    /// And in one that we write. PEFT reads either.
    pub(crate) saved_key: String,
    /// Of its parameter, which may join several of PEFT's matrices.
    pub(crate) rows: Range<usize>,
    pub(crate) rank: usize,
    pub(crate) scale: f32,
    /// PEFT has none for `target_parameters`.
    pub(crate) takes_dropout: bool,
}

impl Adapter {
    /// The parameter `base` as it is under this adapter, and its factors.
    pub(crate) fn apply(&self, mut base: ParameterSpec) -> (ParameterSpec, Vec<(&Target, [ParameterSpec; 2])>) {
        base.part = Some(Part::Frozen);
        if let Some(saved) = self.whole.get(&base.name) {
            (base.part, base.is_packable, base.spellings) = (Some(Part::Whole), false, vec![saved.clone()]);
        }
        if let Some(saved) = self.carried.get(&base.name) {
            (base.part, base.spellings) = (Some(Part::Carried), vec![saved.clone()]);
        }
        let targets = self.targets.get(&base.name).into_iter().flatten().enumerate();
        let factors = targets.map(|(number, target)| (target, target.factors(&base, number))).collect();
        (base, factors)
    }

    /// Whether it is DoRA, which learns the lengths of a matrix's rows apart from their directions.
    pub fn is_decomposed(&self) -> bool {
        self.json.get("use_dora") == Some(&true.into())
    }

    /// Whether it does that to the parameter `base`.
    pub fn decomposes(&self, base: &ParameterSpec) -> bool {
        self.is_decomposed() && self.targets.contains_key(&base.name)
    }

    /// Those lengths, for the target whose first factor is `a`. They start as those of the exact rows, and stay
    /// float32, since bf16 would move each by up to 0.4%.
    pub(crate) fn magnitude(&self, target: &Target, a: &ParameterSpec) -> Option<ParameterSpec> {
        let spell = |key: &String| Spelling::of([(format!("{key}.lora_magnitude_vector"), vec![target.rows.len()])]);
        self.is_decomposed().then(|| ParameterSpec {
            name: a.name.replace("lora_A", "lora_magnitude"),
            shape: vec![target.rows.len(), 1],
            kind: Kind::Dynamics,
            part: Some(Part::Magnitude),
            spellings: [&target.saved_key, &target.key].map(spell).into(),
            ..a.clone()
        })
    }

    /// The parameter that a `magnitude` is of, and the rows.
    pub(crate) fn measured_by<'a>(&self, magnitude: &'a ParameterSpec) -> (&'a str, Range<usize>) {
        let name = magnitude.name.strip_suffix(".lora_magnitude").and_then(|name| name.rsplit_once('.'));
        let (base, number) =
            name.and_then(|(base, at)| Some((base, at.parse::<usize>().ok()?))).expect("it was named so");
        (base, self.targets[base][number].rows.clone())
    }

    /// A target that DoRA cannot have, as in PEFT, if it has one.
    pub(crate) fn unfit_for_dora(&self) -> Option<&str> {
        let unfit = self.targets.values().flatten().find(|target| self.is_decomposed() && !target.takes_dropout);
        unfit.map(|target| target.key.trim_start_matches(PREFIX).trim_end_matches(".base_layer"))
    }

    /// All that tells it from another adapter of the same model, before any training.
    pub fn fingerprint(&self) -> String {
        let describe = |Target { key, rank, scale, .. }: &Target| format!("{key} {rank} {scale};");
        let text: String = self.targets.values().flatten().map(describe).chain(self.whole.keys().cloned()).collect();
        let text = text + if self.is_decomposed() { "DoRA" } else { "" };
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
    }
}

impl Target {
    fn factors(&self, base: &ParameterSpec, number: usize) -> [ParameterSpec; 2] {
        let (stack, inputs) = (&base.shape[..base.shape.len() - 2], base.shape[base.shape.len() - 1]);
        let (matrices, rank, outputs) = (stack.iter().product::<usize>(), self.rank, self.rows.len());
        let factor = |part: Part, width: usize, saved: Vec<usize>| {
            let spell = |key: &String| {
                let spelling = Spelling::of([(format!("{key}.lora_{part:?}.weight"), saved.clone())]);
                let parts = base.interleaved_parts();
                spelling.reversing((part == Part::B).then_some([matrices, rank, parts, width / parts]))
            };
            ParameterSpec {
                name: format!("{}.{number}.lora_{part:?}", base.name),
                shape: [stack, &[rank, width]].concat(),
                part: Some(part),
                is_packable: false,
                spellings: [&self.saved_key, &self.key].map(spell).into(),
                ..base.clone()
            }
        };
        [
            factor(Part::A, inputs, vec![matrices * rank, inputs]),
            factor(Part::B, outputs, vec![outputs, rank * matrices]),
        ]
    }
}

/// How `A` starts. `B` starts as zeros.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Start {
    pub(crate) gaussian: bool,
    pub(crate) seed: u64,
}

impl Start {
    /// For the `matrices` of a factor's stack. They are the same on any number of ranks.
    pub(crate) fn values(self, spec: &ParameterSpec, matrices: std::ops::Range<usize>) -> Vec<f32> {
        let &[.., rank, width] = &spec.shape[..] else { unreachable!("a factor is a matrix") };
        let name = xxhash_rust::xxh3::xxh3_64(spec.name.as_bytes());
        let of_matrix = |matrix: usize| {
            let mut random =
                Xoshiro256PlusPlus::seed_from_u64(name ^ u64::from(noise_seed(&[self.seed, matrix as u64])));
            (0..rank * width).map(move |_| match (spec.part, random.random::<f32>(), random.random::<f32>()) {
                (Some(Part::B), ..) => 0.0,
                (_, size, turn) if self.gaussian => {
                    (-2.0 * (1.0 - size).ln()).sqrt() * (std::f32::consts::TAU * turn).cos() / rank as f32
                }
                (_, place, _) => (2.0 * place - 1.0) / (width as f32).sqrt(),
            })
        };
        matrices.flat_map(of_matrix).collect()
    }
}
