//! Checked access to the keys of a JSON object, with errors that name the file and the key.

use anyhow::Result;
use flashover_files::{from_value, mistake, refuse};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

// Far beyond any published model, and small enough that no count of bytes overflows.
pub(crate) const MAX_VOCABULARY: usize = 1 << 24;
pub(crate) const MAX_HIDDEN: usize = 1 << 16;
pub(crate) const MAX_INTERMEDIATE: usize = 1 << 18;
pub(crate) const MAX_LAYERS: usize = 1024;
pub(crate) const MAX_HEADS: usize = 1024;
pub(crate) const MAX_HEAD_SIZE: usize = 1024;
pub(crate) const MAX_TAPS: usize = 64;
pub(crate) const MAX_EXPERTS: usize = 1024;

/// A `config.json`, or an object within it. As in transformers, a key that is absent takes the family's default, while
/// `null` means "none".
#[derive(Clone, Debug)]
pub struct Keys {
    written: Map<String, Value>,
    defaults: Map<String, Value>,
    origin: String,
}

impl Keys {
    pub(crate) fn new(json: Value, origin: &str) -> Result<Self> {
        let Value::Object(written) = json else { refuse!("{origin} must hold a JSON object") };
        Ok(Self { written, defaults: Map::new(), origin: origin.to_owned() })
    }

    pub(crate) fn with_defaults(self, defaults: &str) -> Self {
        Self { defaults: serde_json::from_str(defaults).expect("a family's defaults are a JSON object"), ..self }
    }

    /// A copy that seems to have these keys too, in place of any that it has.
    pub(crate) fn overridden<'a>(&self, keys: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        let mut copy = self.clone();
        copy.written.extend(keys.into_iter().map(|(key, value)| (key.to_owned(), value)));
        copy
    }

    pub(crate) fn as_written(&self) -> Map<String, Value> {
        self.written.clone()
    }

    /// The object under `key`, if it has any keys.
    pub(crate) fn nested(&self, key: &str) -> Result<Option<Self>> {
        let nested = self.get(key)?.map(|json| Self::new(json, &format!("{}: {key}", self.origin))).transpose()?;
        Ok(nested.filter(|nested| !nested.written.is_empty()))
    }

    /// The user's mistake that `key` has this `problem`.
    pub fn fault(&self, key: &str, problem: &str) -> anyhow::Error {
        mistake!("{}: {key} {problem}", self.origin)
    }

    /// `None` if it is null, or absent without a default.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.written.get(key).or(self.defaults.get(key)).filter(|value| !value.is_null());
        value.map(|value| from_value(value, &format!("{}: {key}", self.origin))).transpose()
    }

    /// False unless it is set.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A count from 1 to `limit`, if it is set.
    pub fn optional_size(&self, key: &str, limit: usize) -> Result<Option<usize>> {
        match self.get(key)? {
            Some(size) if !(1..=limit).contains(&size) => {
                Err(self.fault(key, &format!("is {size}; it must be from 1 to {limit}")))
            }
            size => Ok(size),
        }
    }

    /// A count from 1 to `limit`.
    pub fn size(&self, key: &str, limit: usize) -> Result<usize> {
        self.optional_size(key, limit)?.ok_or_else(|| self.fault(key, "is missing"))
    }

    pub(crate) fn hidden(&self) -> Result<usize> {
        self.size("hidden_size", MAX_HIDDEN)
    }

    pub(crate) fn layer_count(&self) -> Result<usize> {
        self.size("num_hidden_layers", MAX_LAYERS)
    }

    pub(crate) fn max_positions(&self) -> Result<usize> {
        self.size("max_position_embeddings", i32::MAX as usize)
    }

    /// `layer_types`, which has an entry for each layer, if it is set.
    pub(crate) fn layer_types(&self) -> Result<Option<Vec<String>>> {
        match (self.get::<Vec<String>>(self.layer_types_key())?, self.layer_count()?) {
            (Some(types), count) if types.len() != count => {
                Err(self.fault(self.layer_types_key(), &format!("lists {} layers of {count}", types.len())))
            }
            (types, _) => Ok(types),
        }
    }

    pub(crate) fn optional_positive(&self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(number) if !(number > 0.0 && (number as f32).is_normal()) => {
                Err(self.fault(key, &format!("is {number:?}; it must be a positive number that float32 can hold")))
            }
            number => Ok(number),
        }
    }

    /// A number above zero.
    pub fn positive(&self, key: &str) -> Result<f64> {
        self.optional_positive(key)?.ok_or_else(|| self.fault(key, "is missing"))
    }

    /// As [`Keys::optional_positive`], for a key where 0 means "none".
    pub(crate) fn positive_unless_zero(&self, key: &str) -> Result<Option<f64>> {
        if self.get(key)? == Some(0.0) { Ok(None) } else { self.optional_positive(key) }
    }

    pub(crate) fn require_silu(&self, key: &str) -> Result<()> {
        self.require(key, &["silu".into(), "swish".into()])
    }

    /// The first of some spellings of one key that the file has, or else the last.
    pub(crate) fn first_written<const N: usize>(&self, spellings: [&'static str; N]) -> &'static str {
        spellings.into_iter().find(|&key| self.written.contains_key(key)).unwrap_or(spellings[N - 1])
    }

    /// The place in `known` of each layer's type in the list under `key`. An entry of `known` has one type's spellings.
    pub(crate) fn kinds_of_layers(&self, key: &str, types: &[String], known: &[&[&str]]) -> Result<Vec<usize>> {
        let kind = |name: &String| {
            known.iter().position(|spellings| spellings.contains(&name.as_str())).ok_or_else(|| {
                self.fault(key, &format!("has `{name:.50}`; this family's layers are {}", known.concat().join(", ")))
            })
        };
        types.iter().map(kind).collect()
    }

    /// Whether each layer has attention, and not the block that goes by the names in `other`. Without `layer_types`,
    /// `by_default` says.
    pub(crate) fn attention_layers(&self, other: &[&str], by_default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let Some(types) = self.layer_types()? else { return Ok((0..self.layer_count()?).map(by_default).collect()) };
        let kinds = self.kinds_of_layers(self.layer_types_key(), &types, &[&["full_attention", "attention"], other])?;
        Ok(kinds.into_iter().map(|kind| kind == 0).collect())
    }

    /// Whether each layer's attention has a sliding window. Without `layer_types`, every `period`-th has none.
    pub(crate) fn sliding_layers(&self, period: usize) -> Result<Vec<bool>> {
        let is_full = self.attention_layers(&["sliding_attention"], |layer| (layer + 1).is_multiple_of(period))?;
        Ok(is_full.into_iter().map(|is_full| !is_full).collect())
    }

    fn layer_types_key(&self) -> &'static str {
        self.first_written(["layer_types", "layers_block_type"])
    }

    /// Refuses any value of `key` but `null` and the `implemented` ones.
    pub fn require(&self, key: &str, implemented: &[Value]) -> Result<()> {
        match self.get::<Value>(key)? {
            Some(value) if !implemented.contains(&value) => {
                let all = implemented.iter().map(Value::to_string).reduce(|all, next| format!("{all} or {next}"));
                let all = all.unwrap_or_else(|| Value::Null.to_string());
                Err(self.fault(key, &format!("is {value}; Flashover implements only {all}")))
            }
            _ => Ok(()),
        }
    }
}
