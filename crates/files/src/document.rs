//! Parses JSON and YAML into one kind of value. Nothing else reads with serde_yaml, which is no longer maintained.

use std::cell::Cell;
use std::fmt;
use std::path::Path;

use anyhow::Result;
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::{mistake, printable, printable_path, read_text, refuse};

const MAX_NESTING: usize = 64;
const MAX_YAML_MIB: usize = 4;
/// How much a document may hold beyond its own text, counting a value as one and a string as its bytes.
const MAX_ALIAS_GROWTH: usize = 1 << 20;
/// libyaml's time is quadratic in open brackets. The count includes those in strings, so it is generous.
const MAX_OPEN_BRACKETS: usize = 512;

/// Reads a file as JSON if it is named `.json`, and otherwise as [`parse_document`] does.
pub fn read_document(path: &Path) -> Result<Value> {
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let parse = if is_json { parse_json } else { parse_document };
    parse(&read_text(path)?, &printable_path(path))
}

/// Parses text that opens with `{"` as JSON, and any other as YAML, applying `<<` merges; blank text is null. Errors
/// name `origin` and the line.
///
/// Refused: a key given twice, nesting past 64 levels, YAML past 4 MiB, and aliases that add over a million values.
pub fn parse_document(text: &str, origin: &str) -> Result<Value> {
    let text = text.trim_start_matches('\u{feff}');
    // YAML is not quite a superset of JSON: it has no surrogate pairs.
    let is_json = text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
    if is_json { parse_json(text, origin) } else { parse_yaml(text, origin) }
}

/// Writes a value as YAML.
pub fn to_yaml(value: &Value) -> Result<String> {
    Ok(serde_yaml::to_string(value)?)
}

/// As JSON5, which has the bare `NaN` and `Infinity` that Python writes.
fn parse_json(text: &str, origin: &str) -> Result<Value> {
    struct Document(Value);

    impl<'de> Deserialize<'de> for Document {
        fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
            // JSON has no aliases.
            build(parser, usize::MAX).map(Self)
        }
    }

    let document = json5::from_str::<Document>(text);
    Ok(document.map_err(|error| mistake!("{origin} is not valid JSON: {error}"))?.0)
}

fn parse_yaml(text: &str, origin: &str) -> Result<Value> {
    if text.len() > MAX_YAML_MIB << 20 {
        refuse!("{origin} is larger than the limit of {MAX_YAML_MIB} MiB for YAML");
    }
    let mut open = 0_usize;
    for byte in text.bytes() {
        open = (open + usize::from(b"[{".contains(&byte))).saturating_sub(usize::from(b"]}".contains(&byte)));
        if open > MAX_OPEN_BRACKETS {
            refuse!("{origin} is nested deeper than the limit of {MAX_NESTING} levels");
        }
    }
    build(serde_yaml::Deserializer::from_str(text), text.len() + MAX_ALIAS_GROWTH)
        .map_err(|error| mistake!("{origin} is not valid YAML: {error}"))
}

fn build<'de, D: Deserializer<'de>>(parser: D, room: usize) -> Result<Value, D::Error> {
    Builder { depth: 0, room: &Cell::new(room) }.deserialize(parser)
}

/// Builds a [`Value`] within the limits, so that the parser adds the line to a refusal.
#[derive(Clone, Copy)]
struct Builder<'a> {
    depth: usize,
    room: &'a Cell<usize>,
}

impl Builder<'_> {
    fn spend<E: Error>(self, size: usize) -> Result<(), E> {
        let left = self.room.get().checked_sub(size).ok_or_else(|| E::custom("aliases expand past the limit"))?;
        self.room.set(left);
        Ok(())
    }

    fn nested<E: Error>(self) -> Result<Self, E> {
        if self.depth == MAX_NESTING {
            return Err(E::custom(format!("nested deeper than the limit of {MAX_NESTING} levels")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        self.spend(1)?;
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a mapping, list, string, number, boolean or null, without a tag")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u128<E>(self, value: u128) -> Result<Value, E> {
        Ok((value as f64).into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        // JSON has no infinity, and null would read as "not set".
        Ok(if value.is_finite() { value.into() } else { value.to_string().into() })
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Value, E> {
        self.spend(value.len())?;
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let nested = self.nested()?;
        std::iter::from_fn(|| items.next_element_seed(nested).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let nested = self.nested()?;
        let mut map = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            self.spend(key.len())?;
            if map.contains_key(&key) {
                return Err(A::Error::custom(format!("the key `{}` is given twice in the mapping", printable(&key))));
            }
            map.insert(key, entries.next_value_seed(nested)?);
        }
        apply_merge(&mut map);
        Ok(map.into())
    }
}

/// YAML's `<<`: the mapping's own keys win, then the earlier source. Any other value under it stays an ordinary key.
fn apply_merge(map: &mut Map<String, Value>) {
    let sources = match map.get("<<") {
        Some(Value::Object(source)) => vec![source.clone()],
        Some(Value::Array(sources)) => sources.iter().filter_map(Value::as_object).cloned().collect(),
        _ => return,
    };
    map.shift_remove("<<");
    for (key, value) in sources.into_iter().flatten() {
        map.entry(key).or_insert(value);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(text: &str) -> String {
        let error = parse_document(text, "job.yaml").unwrap_err();
        assert!(crate::is_mistake(&error));
        error.to_string()
    }

    #[test]
    fn own_keys_win_over_merged_ones() {
        let text = "\u{feff}base: &base {a: 1, b: 2}\nown:\n  b: 3\n  <<: *base\n";
        assert_eq!(parse_document(text, "").unwrap()["own"], json!({"a": 1, "b": 3}));
    }

    #[test]
    fn json_is_read_as_python_writes_it() {
        let text = r#"{"face": "\ud83d\ude00", "limit": [1e-05, Infinity], "length": 1000000000000000019884624838656}"#;
        let expected = json!({"face": "😀", "limit": [1e-5, "inf"], "length": 1e30});
        assert_eq!(parse_document(text, "").unwrap(), expected);
        assert!(refusal("{\"a\": 1\n\"b\": 2}").contains("not valid JSON: expected comma at line 2"));
        assert!(refusal("{\"a\": 1} 2").contains("not valid JSON"));
        assert!(refusal(&"{\"a\": ".repeat(100_000)).contains("nested deeper"));
    }

    #[test]
    fn blank_text_is_null() {
        assert_eq!(parse_document(" \n# nothing\n", "").unwrap(), Value::Null);
    }

    #[test]
    fn errors_name_the_file_and_line() {
        let message = refusal("a: 1\nb: c: d\n");
        assert!(message.contains("job.yaml") && message.contains("line 2"), "{message}");
    }

    #[test]
    fn a_key_given_twice_is_refused() {
        for text in ["a: 1\na: 2\n", r#"{"a": 1, "a": 2}"#] {
            assert!(refusal(text).contains("`a` is given twice"));
        }
    }

    #[test]
    fn deep_nesting_and_alias_bombs_are_refused() {
        assert!(refusal(&"[".repeat(1_000_000)).contains("nested deeper"));
        assert!(refusal(&format!("{}{}", "[".repeat(65), "]".repeat(65))).contains("nested deeper"));
        let bomb = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(50));
        assert!(refusal(&bomb).contains("aliases expand"));
    }
}
