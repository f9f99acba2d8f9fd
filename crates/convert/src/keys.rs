//! The keys of a source job that are still unread. Reading one removes it.

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};

/// An empty text turns their default off. Under any other key it is the same as no value.
const MAY_BE_EMPTY: [&str; 2] = ["default_system", "system_format"];

pub(crate) struct Keys {
    /// Where the mapping lies in the job, such as `datasets.`.
    prefix: String,
    unread: Map<String, Value>,
}

impl Keys {
    /// A null is the same as no key, and the projects' examples are full of them.
    pub fn new(prefix: &str, mut unread: Map<String, Value>) -> Self {
        unread.retain(|key, value| !value.is_null() && (value != "" || MAY_BE_EMPTY.contains(&key.as_str())));
        Self { prefix: prefix.into(), unread }
    }

    /// The name of `key` in a message.
    pub fn path(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn has(&self, key: &str) -> bool {
        self.unread.contains_key(key)
    }

    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.unread.get(key)
    }

    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.unread.shift_remove(key)
    }

    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.typed(key, "text", text_of)
    }

    pub fn text_or(&mut self, key: &str, default: &str) -> Result<String> {
        Ok(self.text(key)?.unwrap_or_else(|| default.into()))
    }

    pub fn number(&mut self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", number_of)
    }

    pub fn count(&mut self, key: &str) -> Result<Option<u64>> {
        let whole = |number: &f64| *number >= 0.0 && number.fract() == 0.0;
        self.typed(key, "a whole number", |value| number_of(value).filter(whole).map(|number| number as u64))
    }

    pub fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", flag_of)
    }

    pub fn is_on(&mut self, key: &str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    /// A lone text is a list of one.
    pub fn list(&mut self, key: &str) -> Result<Vec<String>> {
        let read = |value: &Value| match value {
            Value::Array(items) => items.iter().map(text_of).collect(),
            lone => Some(vec![text_of(lone)?]),
        };
        Ok(self.typed(key, "a list of texts", read)?.unwrap_or_default())
    }

    /// A list that may be written as one text with commas.
    pub fn comma_list(&mut self, key: &str) -> Result<Vec<String>> {
        let items = self.list(key)?;
        Ok(items
            .iter()
            .flat_map(|it| it.split(','))
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .map(Into::into)
            .collect())
    }

    /// It is empty if the key is absent.
    pub fn section(&mut self, key: &str) -> Result<Self> {
        let map = self.typed(key, "a mapping", |value| value.as_object().cloned())?;
        Ok(Self::new(&format!("{}.", self.path(key)), map.unwrap_or_default()))
    }

    /// A lone mapping is a list of one.
    pub fn sections(&mut self, key: &str) -> Result<Vec<Self>> {
        let read = |value: &Value| match value {
            Value::Array(items) => items.iter().map(|item| item.as_object().cloned()).collect(),
            lone => Some(vec![lone.as_object()?.clone()]),
        };
        let maps: Vec<_> = self.typed(key, "a list of mappings", read)?.unwrap_or_default();
        let (path, is_lone) = (self.path(key), maps.len() == 1);
        let prefix = |at: usize| if is_lone { format!("{path}.") } else { format!("{path}[{at}].") };
        Ok(maps.into_iter().enumerate().map(|(at, map)| Self::new(&prefix(at), map)).collect())
    }

    pub fn names(&self) -> Vec<String> {
        self.unread.keys().cloned().collect()
    }

    fn typed<T>(&mut self, key: &str, kind: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let complaint = || anyhow!("{:?} should be {kind}, and is {:.80}", self.path(key), value.to_string());
        read(&value).map(Some).ok_or_else(complaint)
    }
}

/// Whether a value asks for nothing.
pub(crate) fn is_off(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(map) => map.is_empty(),
        _ => flag_of(value) == Some(false) || number_of(value) == Some(0.0) || value == "none",
    }
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Both projects read YAML 1.1, which allows `10_000`.
fn number_of(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().replace('_', "").parse().ok()).filter(|it| it.is_finite())
}

/// YAML 1.1 has `yes` and `on` too.
fn flag_of(value: &Value) -> Option<bool> {
    match text_of(value)?.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}
