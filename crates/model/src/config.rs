//! A model's shape and arithmetic, from its `config.json` as transformers 4 or 5 writes it.

mod adapter;
mod difference;
mod needs;
mod patterns;
mod saved;
mod selection;
mod token_changes;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use flashover_files::{read_document, refuse};
use serde_json::{Map, Value};

pub use self::adapter::Adapter;
pub(crate) use self::adapter::{PREFIX, Start, Target};
pub(crate) use self::selection::{ChosenPart, Selection};
pub(crate) use self::token_changes::{Form, TokenChange};
use crate::blocks::{Balance, ExpertsConfig};
use crate::blueprint::Blueprint;
use crate::encoding::Encoding;
use crate::family::Family;
use crate::keys::{Keys, MAX_VOCABULARY};
use crate::spec::{Kind, ParameterSpec};

/// In memory the vocabulary is padded to a multiple of this, so that the head's products are aligned.
const VOCABULARY_ALIGNMENT: usize = 128;
const TEXT_CONFIG: &str = "text_config";
const QUANTIZATION_KEY: &str = "quantization_config";
const TIE_KEY: &str = "tie_word_embeddings";

/// Everything about a model but its weights.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The width of the hidden states.
    pub hidden: usize,
    /// The longest sequence that the model was made for.
    pub max_positions: usize,
    /// The ids that end a text.
    pub eos_token_ids: Vec<u32>,
    /// Whether the output head is the embedding matrix.
    pub tied: bool,
    /// Its layers, and what lies around them.
    pub blueprint: Blueprint,
    /// The experts of each sparse layer; `None` if no layer is sparse.
    pub experts: Option<ExpertsConfig>,
    /// The LoRA adapter on it, if there is one.
    pub adapter: Option<Arc<Adapter>>,
    /// `quantization_config`, if its checkpoint holds packed weights that only a plugin reads.
    pub quantization: Option<Value>,
    /// Set if its makers publish it quantized, in a form that is unpacked as it is read.
    pub encoding: Option<Encoding>,
    /// By the name of the embedding or the head.
    pub(crate) token_changes: BTreeMap<String, TokenChange>,
    /// The ids whose rows this run added to those.
    pub(crate) trained_tokens: Vec<u32>,
    /// As in PyTorch, looking this id up gives its embedding no gradient.
    pub(crate) padding_id: Option<u32>,
    /// What the job has chosen to train by name, if it has.
    pub(crate) selection: Option<Arc<Selection>>,
    family: &'static Family,
    /// The decoder's.
    keys: Keys,
    /// Of a multimodal model, the whole file's.
    outer_keys: Option<Keys>,
}

impl Config {
    /// Reads `config.json` in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::from_json(read_document(&path)?, &path.display().to_string())
    }

    /// Reads the contents of a `config.json`. Errors name `origin`.
    pub fn from_json(json: Value, origin: &str) -> Result<Self> {
        let file = Keys::new(json, origin)?;
        let family = Family::identify(&file)?;
        let keys = if family.is_multimodal { file.nested(TEXT_CONFIG)? } else { Some(file.clone()) };
        let keys = keys.ok_or_else(|| file.fault(TEXT_CONFIG, "is missing"))?.with_defaults(family.defaults);
        keys.require("is_causal", &[true.into()])?;
        let (vocabulary, blueprint) = (keys.size("vocab_size", MAX_VOCABULARY)?, (family.describe)(&keys)?);
        let keys = keys.with_defaults(blueprint.defaults.unwrap_or(family.defaults));
        if !blueprint.reads_layer_configs {
            keys.require("per_layer_config", &[Map::new().into()])?;
        }
        let encoding = file.nested(QUANTIZATION_KEY)?.as_ref().map(Encoding::read).transpose()?.flatten();
        let mut mixtures = Vec::from_iter(blueprint.blocks().filter_map(|block| block.experts()));
        mixtures.dedup();
        if mixtures.len() > 1 {
            refuse!("{origin} gives its layers mixtures of different shapes, which Flashover lacks");
        }
        // As in PyTorch, a negative id counts from the end.
        let padding_id = keys.get::<i64>("pad_token_id")?.map(|id| if id < 0 { id + vocabulary as i64 } else { id });
        Ok(Self {
            vocabulary,
            hidden: keys.hidden()?,
            max_positions: keys.max_positions()?,
            eos_token_ids: file.get("eos_token_id")?.or(keys.get("eos_token_id")?).unwrap_or_default(),
            tied: blueprint.tied.or(file.get(TIE_KEY)?).or(keys.get(TIE_KEY)?).unwrap_or(false),
            experts: mixtures.pop(),
            adapter: None,
            quantization: file.get(QUANTIZATION_KEY)?.filter(|_| encoding.is_none()),
            encoding,
            token_changes: BTreeMap::new(),
            trained_tokens: Vec::new(),
            padding_id: padding_id.and_then(|id| id.try_into().ok()).filter(|_| blueprint.freezes_padding),
            blueprint,
            selection: None,
            family,
            keys,
            outer_keys: family.is_multimodal.then_some(file),
        })
    }

    /// The values of `architectures` that Flashover trains.
    pub fn architectures() -> impl Iterator<Item = &'static str> {
        Family::all().into_iter().map(|family| family.architecture)
    }

    /// The name of transformers' class for this model, such as `MixtralForCausalLM`.
    pub fn architecture(&self) -> &'static str {
        self.family.architecture
    }

    /// The weight of the router's load-balancing loss. As in transformers, it needs `output_router_logits`.
    pub fn balance_coefficient(&self) -> Option<f32> {
        let experts = self.experts.as_ref().filter(|experts| experts.balance == Balance::Pooled)?;
        Some(experts.balance_coefficient).filter(|&coefficient| coefficient > 0.0)
    }

    /// Gives that loss another weight, and turns it on or, with 0, off. The saved config keeps the model's own.
    pub(crate) fn set_balance_coefficient(&mut self, coefficient: f64) -> Result<()> {
        if !(coefficient >= 0.0 && (coefficient as f32).is_finite()) {
            refuse!("router_aux_loss_coef is {coefficient}; it must be 0 or more");
        }
        match &mut self.experts {
            Some(experts) if experts.balance == Balance::Capacity => experts.balance_coefficient = coefficient as f32,
            Some(experts) if experts.balance == Balance::ByBias && coefficient == 0.0 => {}
            Some(experts) if experts.balance == Balance::ByBias => {
                refuse!("router_aux_loss_coef is set, but this model's sigmoid routers have no balance loss; remove it")
            }
            Some(experts) => (experts.balance_coefficient, experts.balance) = (coefficient as f32, Balance::Pooled),
            None if coefficient == 0.0 => {}
            None => refuse!("router_aux_loss_coef is set, but the model has no experts to balance; remove it"),
        }
        Ok(())
    }

    /// Whether experts drop the tokens past a capacity, which makes even an evaluation depend on what shares a batch.
    pub fn has_capacity(&self) -> bool {
        self.experts.is_some_and(|experts| experts.balance == Balance::Capacity)
    }

    /// Whether the training loss depends on what shares a batch, so that micro-batches must stay as the job has them.
    pub fn depends_on_batch(&self) -> bool {
        self.has_capacity() || self.balance_coefficient().is_some()
    }

    /// Refuses the random noise that transformers would add in training, and Flashover does not.
    pub fn check_trainable(&self) -> Result<()> {
        for key in ["attention_dropout", "hidden_dropout", "router_jitter_noise"] {
            if let Some(rate) = self.keys.get::<f64>(key)?.filter(|&rate| rate != 0.0) {
                let problem = format!("is {rate}, and Flashover trains without it; set it to 0 in a copy of the model");
                return Err(self.keys.fault(key, &problem));
            }
        }
        Ok(())
    }

    /// The parameters, in the order in which a [`Model`](crate::Model) holds them.
    pub fn parameters(&self) -> Vec<ParameterSpec> {
        let with_changes = |spec| {
            let (spec, factors) = self.under_adapter(spec);
            let of_tokens = self.token_parameters(&spec);
            let chosen = self.chosen_part(&spec.name).map(|part| part.spec.clone());
            let of_target = |(target, pair): (_, [ParameterSpec; 2])| {
                let magnitude = self.adapter.as_ref().and_then(|adapter| adapter.magnitude(target, &pair[0]));
                pair.into_iter().chain(magnitude)
            };
            [spec].into_iter().chain(of_tokens).chain(chosen).chain(factors.into_iter().flat_map(of_target))
        };
        self.base_parameters().flat_map(with_changes).collect()
    }

    /// Those of the model itself, from its bottom to its top.
    pub(crate) fn base_parameters(&self) -> impl Iterator<Item = ParameterSpec> {
        let token_matrix = |name, tensors: &[&str]| ParameterSpec {
            shape: vec![self.padded_vocabulary(), self.hidden],
            ..ParameterSpec::single(name, Kind::Tokens, &[self.vocabulary, self.hidden], tensors)
        };
        let names = self.blueprint.names;
        // Some writers keep only the head's name for a tied matrix.
        let aliases = [&[names.embedding][..], if self.tied { names.head } else { &[] }].concat();
        let head = (!self.tied).then(|| token_matrix("head", names.head));
        let all = [token_matrix("embedding", &aliases).below_layers()]
            .into_iter()
            .chain(self.blueprint.parameters())
            .chain(head);
        all.map(move |mut spec| {
            spec.is_frozen |= self.selection.as_ref().is_some_and(|selection| selection.freezes(&spec.name));
            spec.renaming(|tensor| names.rooted(tensor))
        })
    }

    /// A copy whose tensors are named under another of its roots.
    pub(crate) fn rooted(&self, root: &'static str) -> Self {
        let mut copy = self.clone();
        copy.blueprint.names.root = root;
        copy
    }

    /// Whether its files have that parameter in their [`Config::encoding`], as far as the config tells.
    pub fn is_encoded(&self, spec: &ParameterSpec) -> bool {
        let settings = self.outer_keys.as_ref().unwrap_or(&self.keys).nested(QUANTIZATION_KEY).ok().flatten();
        self.encoding.zip(settings).is_some_and(|(encoding, settings)| encoding.covers(spec, &settings))
    }

    /// Whether its files are quantized so far that no quantizer may pack them again. FP8 is not.
    pub fn is_fully_quantized(&self) -> bool {
        self.quantization.is_some() || self.encoding == Some(Encoding::Mxfp4)
    }

    /// Whether its checkpoint has a vision tower beside the decoder.
    pub fn is_multimodal(&self) -> bool {
        self.family.is_multimodal
    }

    /// The `partial_rotary_factor` that transformers must be told, if it would miss it in this config.
    pub fn unread_rotary_share(&self) -> Option<f64> {
        self.blueprint.unread_rotary_share
    }

    pub(crate) fn under_adapter(&self, spec: ParameterSpec) -> (ParameterSpec, Vec<(&Target, [ParameterSpec; 2])>) {
        match &self.adapter {
            Some(adapter) => adapter.apply(spec),
            None => (spec, Vec::new()),
        }
    }

    /// The number of weights, as transformers counts them.
    pub fn parameter_count(&self) -> usize {
        self.parameters().iter().map(ParameterSpec::listed_count).sum()
    }

    /// The rows of the embedding and the head in memory, of which those past the vocabulary only align the products.
    pub fn padded_vocabulary(&self) -> usize {
        self.vocabulary.next_multiple_of(VOCABULARY_ALIGNMENT)
    }

    /// How many layers it has.
    pub fn layer_count(&self) -> usize {
        self.blueprint.layers.len()
    }

    /// How many layers have experts.
    pub fn sparse_layer_count(&self) -> usize {
        self.blueprint.layers.iter().filter(|layer| layer.is_sparse()).count()
    }

    /// Makes room for `tokens` ids, rounded up to a multiple of `multiple_of`. Never shrinks.
    pub(crate) fn grow_vocabulary(&mut self, tokens: usize, multiple_of: usize) -> Result<()> {
        let fixed_table = self.base_parameters().find(|spec| spec.kind == Kind::Lookup);
        match (tokens.max(self.vocabulary).checked_next_multiple_of(multiple_of), fixed_table) {
            (Some(size), Some(table)) if size > self.vocabulary => refuse!(
                "add_special_tokens or embedding_size_multiple_of needs {size} ids, but the model has {}, and {} cannot \
                 grow; use its tokenizer's unused tokens",
                self.vocabulary,
                table.spellings[0].tensors[0].0
            ),
            (Some(size), _) if size <= MAX_VOCABULARY => self.vocabulary = size,
            _ => refuse!(
                "embedding_size_multiple_of is {multiple_of}; it must be positive and leave at most {MAX_VOCABULARY} ids"
            ),
        }
        Ok(())
    }

    /// An adapter's embedding may have any number of rows.
    pub(crate) fn set_vocabulary(&mut self, rows: usize) -> Result<()> {
        if !(1..=MAX_VOCABULARY).contains(&rows) {
            refuse!("the adapter's embedding has {rows} rows; it must have from 1 to {MAX_VOCABULARY}");
        }
        self.vocabulary = rows;
        Ok(())
    }
}
