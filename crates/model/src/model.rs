//! A loaded model: its config, its parameters, and the slots that compute with them.

mod chosen;
mod decomposed;
mod divided;
mod factors;
mod offload;
mod precision;
mod reference;
mod replicas;
mod supply;
mod token_matrix;
mod updating;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use flashover_backend::{DType, Device, HostMemory, LowRank, Parameter, Update};
use flashover_distributed::Mesh;
use flashover_files::refuse;
use flashover_slots::Slots;

use self::chosen::PartlyTrained;
pub(crate) use self::decomposed::with_decomposed_factors;
use self::divided::Divided;
pub(crate) use self::factors::{Dropout, Factors, with_factors};
pub(crate) use self::offload::{Departures, fetch};
pub use self::reference::Reference;
pub(crate) use self::replicas::Reduction;
pub(crate) use self::supply::Supply;
pub(crate) use self::token_matrix::TokenMatrix;
use crate::config::Config;
use crate::exchange::Surplus;
use crate::options::LoadOptions;
use crate::placement::Placement;
use crate::spec::ParameterSpec;
use crate::weights::{Carried, Checkpoint, FileDType};

/// A decoder that computes on one device.
pub struct Model {
    /// What computes each part of the decoder. All are plain until replaced.
    pub slots: Slots,
    config: Config,
    device: Device,
    mesh: Mesh,
    pub(crate) placement: Placement,
    host_memory: HostMemory,
    /// One that the layers have yet to get.
    owed_update: Mutex<Option<Update>>,
    /// Set within [`Model::without_fp8`].
    fp8_is_suspended: AtomicBool,
    pub(crate) surplus: Surplus,
    /// What the blocks compute with, by name.
    pub(crate) weights: HashMap<String, Parameter>,
    /// The same parameters as `weights`, each followed by its factors.
    pub(crate) held: Vec<Held>,
    /// Those of dense projections, by the weight's name. The experts' are part of their `weights`.
    pub(crate) factors: HashMap<String, Vec<Factors>>,
    /// Those of the embedding and the head that are frozen but changed, by name.
    pub(crate) token_matrices: BTreeMap<String, TokenMatrix>,
    /// Those of which only some tensors train, by name.
    pub(crate) partly_trained: BTreeMap<String, PartlyTrained>,
    /// Under an adapter.
    pub(crate) base_fingerprint: Option<String>,
    pub(crate) carried: Carried,
}

/// A parameter, with what saving it needs.
pub(crate) struct Held {
    pub(crate) spec: ParameterSpec,
    pub(crate) parameter: Parameter,
    /// `parameter` itself, or the shard of it that this rank updates or keeps.
    pub(crate) updated: Parameter,
    /// Where that starts among the values of the whole parameter.
    pub(crate) updated_start: usize,
    /// Empty unless each rank keeps only a part of the weight.
    divided: Vec<Divided>,
    pub(crate) stored: FileDType,
    /// Where to find a frozen weight that the device holds rounded, changed, or as a part of its packed form.
    pub(crate) unrounded: Option<Checkpoint>,
}

impl Model {
    /// Loads every weight.
    pub fn load(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        Self::load_with(checkpoint, options, |spec| checkpoint.parameter(spec, options))
    }

    /// Takes each parameter from `load`, which lets a plugin store some its own way and leave the rest to
    /// [`Checkpoint::parameter`]. Each must have its spec's name and held shape.
    pub fn load_with(
        checkpoint: &Checkpoint,
        options: &LoadOptions,
        mut load: impl FnMut(&ParameterSpec) -> Result<Parameter>,
    ) -> Result<Self> {
        let (config, device) = (checkpoint.config().clone(), options.device);
        options.check(&config)?;
        let (mesh, sharding, rank) =
            (Mesh::new(&options.world, options.sharding)?, options.sharding, options.world.rank());
        let (mut held, mut factors) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        let mut hold = |held: &mut Vec<Held>, spec: ParameterSpec| {
            let (mut parameter, stored) = (load(&spec)?, checkpoint.precision(&spec));
            ensure!(
                parameter.name() == spec.name && parameter.shape() == spec.held_shape(sharding),
                "{parameter:?} is not {}",
                spec.name
            );
            let differs = !FileDType::holding(parameter.dtype()).holds(stored)
                || config.token_changes.contains_key(&spec.name)
                || (parameter.is_packed() && spec.is_divided(sharding));
            let unrounded =
                (!parameter.is_trainable() && differs).then(|| checkpoint.holder_of(&spec, options).clone());
            let (role, held_start) = (spec.role(), sharding.held(spec.role(), spec.padded_count(), rank).start);
            let (updated, updated_start) = if parameter.is_trainable() && sharding.divides_state(role) {
                let Range { start, end } = sharding.updated(role, spec.padded_count(), rank);
                (
                    parameter.split_off_shard(start - held_start..end - held_start, sharding.divides_gradient(role))?,
                    start,
                )
            } else {
                (parameter.clone(), held_start)
            };
            held.push(Held {
                spec,
                parameter: parameter.clone(),
                updated,
                updated_start,
                divided: Vec::new(),
                stored,
                unrounded,
            });
            anyhow::Ok(parameter)
        };
        let (mut token_matrices, mut partly_trained, mut weights) = (BTreeMap::new(), BTreeMap::new(), HashMap::new());
        for spec in config.base_parameters() {
            let (spec, pairs) = config.under_adapter(spec);
            let (is_expert, of_tokens) = (spec.is_expert(), config.token_parameters(&spec));
            let first_held = sharding.held(spec.role(), spec.padded_count(), rank).start;
            let (first, mut hold) = (held.len(), |spec| hold(&mut held, spec));
            let mut parameter = hold(spec)?;
            if let Some(change) = config.token_changes.get(parameter.name()) {
                let parts = of_tokens.into_iter().map(&mut hold).collect::<Result<Vec<_>>>()?;
                let matrix = TokenMatrix::new(&parameter, change, &parts)?;
                parameter = matrix.changed.clone();
                token_matrices.insert(parameter.name().to_owned(), matrix);
            }
            if let Some(chosen) = config.chosen_part(parameter.name()) {
                let partly = PartlyTrained::new(&parameter, first_held, hold(chosen.spec.clone())?, chosen)?;
                parameter = partly.whole.clone();
                partly_trained.insert(parameter.name().to_owned(), partly);
            }
            for (target, [a, b]) in pairs {
                let magnitude = config.adapter.as_ref().and_then(|adapter| adapter.magnitude(target, &a));
                let (a, b, magnitude) = (hold(a)?, hold(b)?, magnitude.map(&mut hold).transpose()?);
                match is_expert {
                    true => parameter = parameter.adapted(LowRank::new(a, b, target.scale)),
                    false => factors.entry(parameter.name().to_owned()).or_default().push(Factors {
                        target: target.clone(),
                        a,
                        b,
                        magnitude,
                    }),
                }
            }
            weights.insert(parameter.name().to_owned(), parameter);
            let base = &mut held[first];
            if base.spec.is_divided(sharding) {
                let (role, length) = (base.spec.role(), base.spec.padded_count());
                base.divide(mesh.replicas(role), sharding.owned(role, length, rank).start)?;
                partly_trained
                    .entry(base.spec.name.clone())
                    .and_modify(|it| it.keep_in(&base.updated, base.updated_start));
            }
            held[first..].iter().try_for_each(|held| held.place(options))?;
        }
        Ok(Self {
            slots: Slots::default(),
            config,
            device,
            mesh,
            placement: options.placement.clone(),
            host_memory: options.host_memory.clone(),
            owed_update: Mutex::default(),
            fp8_is_suspended: AtomicBool::default(),
            surplus: Surplus::default(),
            weights,
            held,
            factors,
            token_matrices,
            base_fingerprint: checkpoint.base_fingerprint.clone(),
            partly_trained,
            carried: checkpoint.carried.clone(),
        })
    }

    /// Its shape and arithmetic.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Where it computes.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The ranks that hold it, and how they divide it.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    pub(crate) fn held_named(&self, name: &str) -> Result<&Held> {
        self.held
            .iter()
            .find(|held| held.spec.name == name)
            .with_context(|| format!("the model has no parameter {name}"))
    }

    /// Every parameter once, frozen ones too, from the bottom of the model to the top.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> + Clone {
        self.held.iter().map(|held| &held.parameter)
    }

    /// If that parameter only stands in for what trains, such as an adapter's factors, it hands its gradient on to those.
    pub(crate) fn pass_gradient_on(&self, name: &str) -> Result<()> {
        self.token_matrices.get(name).map_or(Ok(()), TokenMatrix::pass_gradient_on)?;
        self.partly_trained.get(name).map_or(Ok(()), PartlyTrained::pass_gradient_on)?;
        self.weights.get(name).map_or(Ok(()), Parameter::pass_gradient_to_factors)
    }

    /// The output head's matrix, which may be the embedding.
    pub(crate) fn head(&self) -> &Parameter {
        &self.weights[if self.config.tied { "embedding" } else { "head" }]
    }

    pub(crate) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        let vocabulary = self.config().vocabulary;
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => refuse!(
                "the token id {id} is outside the model's vocabulary of {vocabulary}; is the tokenizer its own?"
            ),
            None => Ok(()),
        }
    }
}

impl Checkpoint {
    /// Loads one of [`Config::parameters`] as [`Model::load`] does.
    pub fn parameter(&self, spec: &ParameterSpec, options: &LoadOptions) -> Result<Parameter> {
        let dtype = spec.dtype(options.device.compute_dtype());
        let (role, read) = (spec.role(), |dtype| self.holder_of(spec, options).read(spec, options, dtype));
        let trainable = spec.is_trainable(options.trainable_layers.as_ref());
        let mut parameter = if trainable && options.master_weights && dtype != DType::F32 {
            let master = read(DType::F32)?;
            Parameter::new(&spec.name, master.cast(dtype)?, role).with_master(master)
        } else if spec.stays_float32() {
            Parameter::in_float32(&spec.name, read(dtype)?)
        } else {
            Parameter::new(&spec.name, read(dtype)?, role)
        };
        if !spec.decayed() {
            parameter = parameter.without_decay();
        }
        if trainable { parameter.trainable() } else { Ok(parameter) }
    }
}
