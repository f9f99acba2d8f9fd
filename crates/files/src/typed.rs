//! Reads a document into a typed value, forgiving how people write numbers and booleans.

use std::fmt::Display;

use anyhow::Result;
use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;
use serde_json::{Number, Value};

use crate::{did_you_mean, mistake};

/// Deserializes `value`; an error names `origin` (unless empty), the key's path and the nearest known spelling.
///
/// Wherever the type asks for them, `"1e-5"` is a number, `10.0` an integer, `yes`, `off` or `1` a boolean, a number
/// a string, and a lone value a list of one. Serde hides the type under `flatten` and `untagged`, so those are strict.
pub fn from_value<T: DeserializeOwned>(value: &Value, origin: &str) -> Result<T> {
    deserialize(Lenient::<false>(value), origin)
}

/// [`from_value`], refusing unknown keys as if every struct had `deny_unknown_fields`.
pub fn from_value_closed<T: DeserializeOwned>(value: &Value, origin: &str) -> Result<T> {
    deserialize(Lenient::<true>(value), origin)
}

fn deserialize<T: DeserializeOwned, const CLOSED: bool>(value: Lenient<CLOSED>, origin: &str) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = if error.path().iter().len() == 0 { String::new() } else { error.path().to_string() };
        let parts = [origin, &path, &error.inner().0];
        mistake!("{}", parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": "))
    })
}

/// Reads `true`, `yes`, `on`, `t`, `y`, `1` and their opposites, in any case.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "t" | "y" | "1" => Some(true),
        "false" | "no" | "off" | "f" | "n" | "0" => Some(false),
        _ => None,
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Complaint(String);

impl de::Error for Complaint {
    fn custom<T: Display>(message: T) -> Self {
        Self(message.to_string())
    }

    fn unknown_field(field: &str, known: &'static [&'static str]) -> Self {
        Self(format!("unknown key `{field}`{}", did_you_mean(field, known.iter().copied())))
    }

    fn unknown_variant(variant: &str, known: &'static [&'static str]) -> Self {
        Self(format!("unknown value `{variant}`{}", did_you_mean(variant, known.iter().copied())))
    }

    fn missing_field(field: &'static str) -> Self {
        Self(format!("the key `{field}` is required"))
    }
}

#[derive(Clone, Copy)]
struct Lenient<'a, const CLOSED: bool>(&'a Value);

impl<const CLOSED: bool> Lenient<'_, CLOSED> {
    fn number(self) -> Option<Number> {
        match self.0 {
            Value::Number(number) => Some(number.clone()),
            Value::String(text) => {
                // YAML 1.1, which PyYAML reads, allows 10_000.
                let digits = text.trim().replace('_', "");
                digits.parse().ok().or_else(|| Number::from_f64(digits.parse().ok()?))
            }
            _ => None,
        }
    }

    fn integer(self) -> Option<Number> {
        let number = self.number()?;
        if !number.is_f64() {
            return Some(number);
        }
        let float = number.as_f64()?;
        (float as i64 as f64 == float).then(|| (float as i64).into())
    }

    fn scalar_text(self) -> Option<String> {
        match self.0 {
            Value::String(text) => Some(text.clone()),
            Value::Number(_) | Value::Bool(_) => Some(self.0.to_string()),
            _ => None,
        }
    }

    fn not(self, expected: &str) -> Complaint {
        let found = match self.0 {
            Value::Array(_) => "a list".to_owned(),
            Value::Object(_) => "a mapping".to_owned(),
            scalar => scalar.to_string().chars().take(80).collect(),
        };
        Complaint(format!("expected {expected}, found {found}"))
    }
}

impl<'de, const CLOSED: bool> IntoDeserializer<'de, Complaint> for Lenient<'de, CLOSED> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! numbers {
    ($($method:ident)+ => $convert:ident, $expected:literal) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Complaint> {
            let number = self.$convert().ok_or_else(|| self.not($expected))?;
            number.deserialize_any(visitor).map_err(|_| self.not(concat!($expected, " within range")))
        }
    )+};
}

impl<'de, const CLOSED: bool> Deserializer<'de> for Lenient<'de, CLOSED> {
    type Error = Complaint;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Complaint> {
        match self.0 {
            Value::Array(items) => SeqDeserializer::new(items.iter().map(Self)).deserialize_any(visitor),
            Value::Object(map) => visitor.visit_map(entries::<CLOSED>(map)),
            scalar => scalar.deserialize_any(visitor).map_err(de::Error::custom),
        }
    }

    numbers!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 => integer, "a whole number that is not negative");
    numbers!(deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 => integer, "a whole number");
    numbers!(deserialize_f32 deserialize_f64 => number, "a number");

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Complaint> {
        let value = self.scalar_text().and_then(|text| parse_bool(&text));
        visitor.visit_bool(value.ok_or_else(|| self.not("true or false"))?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Complaint> {
        visitor.visit_string(self.scalar_text().filter(|_| !self.0.is_boolean()).ok_or_else(|| self.not("text"))?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Complaint> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Complaint> {
        match self.0 {
            Value::Array(_) => self.deserialize_any(visitor),
            Value::Null | Value::Object(_) => Err(self.not("a list")),
            _ => visitor.visit_seq(SeqDeserializer::new(std::iter::once(self))),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Complaint> {
        if self.0.is_object() { self.deserialize_any(visitor) } else { Err(self.not("a mapping of keys to values")) }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        known: &'static [&str],
        visitor: V,
    ) -> Result<V::Value, Complaint> {
        let mut keys = self.0.as_object().into_iter().flat_map(|map| map.keys());
        match keys.find(|key| CLOSED && !known.contains(&key.as_str())) {
            Some(key) => Err(de::Error::unknown_field(key, known)),
            None => self.deserialize_map(visitor),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Complaint> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, names: &[&str], visitor: V) -> Result<V::Value, Complaint> {
        match (self.0, self.scalar_text()) {
            (Value::Object(map), _) if map.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(entries::<CLOSED>(map)))
            }
            (_, Some(text)) => {
                // YAML 1.1 tools rewrite `no` as `false`, and people write `True`.
                let same = |name: &&&str| {
                    name.eq_ignore_ascii_case(&text) || parse_bool(name).is_some_and(|b| Some(b) == parse_bool(&text))
                };
                let name = names.iter().find(|name| **name == text).or_else(|| names.iter().find(same));
                visitor.visit_enum(name.copied().unwrap_or(&text).into_deserializer())
            }
            _ => Err(self.not(&format!("one of {}", names.join(", ")))),
        }
    }

    forward_to_deserialize_any! {
        i128 u128 char str bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

fn entries<const CLOSED: bool>(map: &serde_json::Map<String, Value>) -> impl de::MapAccess<'_, Error = Complaint> {
    MapDeserializer::new(map.iter().map(|(key, value)| (key.as_str(), Lenient::<CLOSED>(value))))
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;
    use crate::parse_document;

    #[derive(Debug, Default, Deserialize, PartialEq)]
    #[serde(default, deny_unknown_fields)]
    struct Settings {
        rate: f64,
        steps: usize,
        fast: bool,
        names: Vec<String>,
        save: Option<Save>,
        inner: Vec<Settings>,
    }

    #[derive(Debug, Deserialize, PartialEq)]
    #[serde(rename_all = "snake_case")]
    enum Save {
        No,
        Epoch,
    }

    fn read(text: &str) -> Result<Settings> {
        from_value(&parse_document(text, "a.yaml")?, "a.yaml")
    }

    #[test]
    fn every_way_to_write_a_value_means_the_same() {
        let clean = read("{rate: 0.00001, steps: 10, fast: true, names: ['9'], save: 'no'}").unwrap();
        for rate in ["1e-5", "1.0e-5", "'1e-5'"] {
            assert_eq!(
                read(&format!("{{rate: {rate}, steps: 10.0, fast: yes, names: 9, save: false}}")).unwrap(),
                clean
            );
        }
    }

    #[test]
    fn errors_name_the_path_and_the_remedy() {
        for (text, expected) in [
            ("inner: [{steps: 1.5}]", "a.yaml: inner[0].steps: expected a whole number"),
            ("steps: -1", "not negative"),
            ("rate: .nan", "rate: expected a number"),
            ("stpes: 1", "did you mean `steps`?"),
            ("save: epochs", "did you mean `epoch`?"),
            ("[1]", "a.yaml: expected a mapping"),
        ] {
            let message = read(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
