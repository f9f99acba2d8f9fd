//! A model's shape and arithmetic, from its `config.json` as transformers 4 or 5 writes it.

mod difference;
mod keys;
mod rope;
mod saved;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use flashover_files::{read_document, refuse};
use flashover_slots::Gelu;
use serde_json::{Map, Value};

use crate::adapter::{Adapter, Target};
use crate::families::{self, Family};
use crate::layout::Weights;
use crate::openmoe::OpenMoe;
use crate::spec::ParameterSpec;
use crate::tokens::TokenChange;
pub(crate) use keys::{Keys, MAX_EXPERTS, MAX_INTERMEDIATE};
use keys::{MAX_HEAD_SIZE, MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_VOCABULARY};
pub(crate) use rope::Rope;

/// In memory the vocabulary is padded to a multiple of this, so that the head's products are aligned.
const VOCABULARY_ALIGNMENT: usize = 128;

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
    /// What every layer's attention has in common.
    pub attention: AttentionConfig,
    /// The layers, from the bottom.
    pub layers: Vec<LayerConfig>,
    /// The width of a dense layer's MLP.
    pub intermediate: usize,
    /// The experts of each sparse layer; `None` if no layer is sparse.
    pub experts: Option<ExpertsConfig>,
    /// The LoRA adapter on it, if there is one.
    pub adapter: Option<Arc<Adapter>>,
    /// `quantization_config`, if its checkpoint holds packed weights.
    pub quantization: Option<Value>,
    /// By the name of the embedding or the head.
    pub(crate) token_changes: BTreeMap<String, TokenChange>,
    /// The ids whose rows this run added to those.
    pub(crate) trained_tokens: Vec<u32>,
    pub(crate) openmoe: Option<OpenMoe>,
    pub(crate) gpt_neox: Option<GptNeoX>,
    pub(crate) mlp_bias: bool,
    pub(crate) norm_epsilon: f32,
    pub(crate) rope: Rope,
    pub(crate) embedding_scale: f32,
    pub(crate) branch_scale: f32,
    pub(crate) logit_scale: f32,
    /// As in PyTorch, looking this id up gives its embedding no gradient.
    pub(crate) padding_id: Option<u32>,
    pub(crate) family: &'static Family,
    keys: Keys,
}

/// The choices within GPT-NeoX's kind of layer, which has LayerNorms and an MLP without a gate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GptNeoX {
    /// Whether the MLP reads the layer's input, and not that plus attention's output.
    pub(crate) parallel_residual: bool,
    pub(crate) gelu: Gelu,
}

/// The shape of attention.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// The number of query heads.
    pub query_heads: usize,
    /// The number of key heads, and of value heads.
    pub key_value_heads: usize,
    /// The width of one head.
    pub head_size: usize,
    pub(crate) scale: f32,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) qk_norm: Option<QkNorm>,
}

/// What an RMS norm of the queries and keys spans.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QkNorm {
    EachHead,
    AllHeads,
}

/// What sets one layer apart.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LayerConfig {
    /// How many positions a token attends to, its own included; `None` for all before it.
    pub sliding_window: Option<usize>,
    /// Whether it has experts in place of an MLP.
    pub sparse: bool,
}

/// The shape of a mixture of experts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExpertsConfig {
    /// The number of experts in a layer.
    pub count: usize,
    /// How many of them each token visits.
    pub top_k: usize,
    /// The width of one expert.
    pub intermediate: usize,
    /// The width of the expert that every token visits besides, if there is one.
    pub shared_intermediate: Option<usize>,
    /// `router_aux_loss_coef`. It counts only if [`Config::balance_coefficient`] says so.
    pub balance_coefficient: f32,
    pub(crate) balanced: bool,
    pub(crate) renormalize: bool,
}

impl Config {
    /// Reads `config.json` in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::from_json(read_document(&path)?, &path.display().to_string())
    }

    /// Reads the contents of a `config.json`. Errors name `origin`.
    pub fn from_json(json: Value, origin: &str) -> Result<Self> {
        let keys = Keys::new(json, origin)?;
        let family = families::identify(&keys)?;
        let keys = keys.with_defaults(family.defaults);
        let mut config = Self::common(keys.clone(), family)?;
        (family.configure)(&keys, &mut config)?;
        keys.require("hidden_act", &Vec::from_iter(family.dialect.activations.iter().map(|&name| name.into())))?;
        Ok(config)
    }

    /// The values of `architectures` that Flashover trains.
    pub fn architectures() -> impl Iterator<Item = &'static str> {
        families::ALL.iter().map(|family| family.architecture)
    }

    /// Reads the keys that every family has: a dense model without biases, for the family to amend.
    fn common(keys: Keys, family: &'static Family) -> Result<Self> {
        keys.require("is_causal", &[true.into()])?;
        keys.require("per_layer_config", &[Map::new().into()])?;
        let vocabulary = keys.size("vocab_size", MAX_VOCABULARY)?;
        let hidden = keys.size("hidden_size", MAX_HIDDEN)?;
        let attention = AttentionConfig::read(&keys, hidden)?;
        let max_positions = keys.size("max_position_embeddings", i32::MAX as usize)?;
        // As in PyTorch, a negative id counts from the end.
        let padding_id = keys.get::<i64>("pad_token_id")?.map(|id| if id < 0 { id + vocabulary as i64 } else { id });
        Ok(Self {
            vocabulary,
            hidden,
            max_positions,
            eos_token_ids: keys.get("eos_token_id")?.unwrap_or_default(),
            tied: keys.flag("tie_word_embeddings")?,
            layers: vec![LayerConfig::default(); keys.size("num_hidden_layers", MAX_LAYERS)?],
            intermediate: keys.size("intermediate_size", MAX_INTERMEDIATE)?,
            experts: None,
            adapter: None,
            quantization: keys.get("quantization_config")?,
            token_changes: BTreeMap::new(),
            trained_tokens: Vec::new(),
            openmoe: None,
            gpt_neox: None,
            mlp_bias: false,
            norm_epsilon: keys.positive(family.dialect.norm_epsilon)? as f32,
            rope: Rope::read(&keys, family.dialect, attention.head_size, max_positions)?,
            embedding_scale: 1.0,
            branch_scale: 1.0,
            logit_scale: 1.0,
            padding_id: padding_id.and_then(|id| id.try_into().ok()),
            attention,
            family,
            keys,
        })
    }

    /// The name of transformers' class for this model, such as `MixtralForCausalLM`.
    pub fn architecture(&self) -> &'static str {
        self.family.architecture
    }

    /// The weight of the router's load-balancing loss. As in transformers, it needs `output_router_logits`.
    pub fn balance_coefficient(&self) -> Option<f32> {
        let experts = self.experts.as_ref().filter(|experts| experts.balanced)?;
        Some(experts.balance_coefficient).filter(|&coefficient| coefficient > 0.0)
    }

    /// Gives that loss another weight, and turns it on or, with 0, off. The saved config keeps the model's own.
    pub(crate) fn set_balance_coefficient(&mut self, coefficient: f64) -> Result<()> {
        if !(coefficient >= 0.0 && (coefficient as f32).is_finite()) {
            refuse!("router_aux_loss_coef is {coefficient}; it must be 0 or more");
        }
        match (&mut self.openmoe, &mut self.experts) {
            (Some(openmoe), _) => openmoe.balance_factor = coefficient,
            (None, Some(experts)) => (experts.balance_coefficient, experts.balanced) = (coefficient as f32, true),
            (None, None) if coefficient == 0.0 => {}
            (None, None) => refuse!("router_aux_loss_coef is set, but the model has no experts to balance; remove it"),
        }
        Ok(())
    }

    /// Whether experts drop the tokens past a capacity, which makes even an evaluation depend on what shares a batch.
    pub fn has_capacity(&self) -> bool {
        self.openmoe.is_some()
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
        let mut specs = Vec::new();
        let collected = Weights::build(self, &mut |spec| {
            let (spec, factors) = self.under_adapter(spec);
            let of_tokens = self.token_parameters(&spec);
            specs.push(spec);
            specs.extend(of_tokens);
            specs.extend(factors.into_iter().flat_map(|(_, pair)| pair));
            Ok(())
        });
        collected.expect("collecting cannot fail");
        specs
    }

    pub(crate) fn under_adapter(&self, spec: ParameterSpec) -> (ParameterSpec, Vec<(&Target, [ParameterSpec; 2])>) {
        match &self.adapter {
            Some(adapter) => adapter.apply(spec),
            None => (spec, Vec::new()),
        }
    }

    /// The number of weights, as transformers counts them.
    pub fn parameter_count(&self) -> usize {
        self.parameters().iter().map(ParameterSpec::count).sum()
    }

    /// The rows of the embedding and the head in memory, of which those past the vocabulary only align the products.
    pub fn padded_vocabulary(&self) -> usize {
        self.vocabulary.next_multiple_of(VOCABULARY_ALIGNMENT)
    }

    /// How many layers have experts.
    pub fn sparse_layer_count(&self) -> usize {
        self.layers.iter().filter(|layer| layer.sparse).count()
    }

    /// Makes room for `tokens` ids, rounded up to a multiple of `multiple_of`. Never shrinks.
    pub(crate) fn grow_vocabulary(&mut self, tokens: usize, multiple_of: usize) -> Result<()> {
        match tokens.max(self.vocabulary).checked_next_multiple_of(multiple_of) {
            Some(size) if size <= MAX_VOCABULARY => self.vocabulary = size,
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

impl AttentionConfig {
    fn read(keys: &Keys, hidden: usize) -> Result<Self> {
        let query_heads = keys.size("num_attention_heads", MAX_HEADS)?;
        let key_value_heads = keys.optional_size("num_key_value_heads", MAX_HEADS)?.unwrap_or(query_heads);
        if !query_heads.is_multiple_of(key_value_heads) {
            let problem = format!("is {key_value_heads}, which does not divide the {query_heads} attention heads");
            return Err(keys.fault("num_key_value_heads", &problem));
        }
        let head_size = keys.optional_size("head_dim", MAX_HEAD_SIZE)?.unwrap_or(hidden / query_heads);
        if !(2..=MAX_HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(2) {
            let problem = format!("comes to {head_size}; it must be an even number from 2 to {MAX_HEAD_SIZE}");
            return Err(keys.fault("head_dim", &problem));
        }
        let scale = (head_size as f64).powf(-0.5) as f32;
        Ok(Self { query_heads, key_value_heads, head_size, scale, qkv_bias: false, output_bias: false, qk_norm: None })
    }

    pub(crate) fn query_width(&self) -> usize {
        self.query_heads * self.head_size
    }

    pub(crate) fn key_width(&self) -> usize {
        self.key_value_heads * self.head_size
    }

    pub(crate) fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.key_width()
    }

    /// How many columns one norm spans among the queries, and among the keys.
    pub(crate) fn qk_norm_widths(&self) -> Option<[usize; 2]> {
        self.qk_norm.map(|norm| match norm {
            QkNorm::EachHead => [self.head_size; 2],
            QkNorm::AllHeads => [self.query_width(), self.key_width()],
        })
    }
}
