//! `where` and `where_not`: which rows of its files belong to a data set.

use std::borrow::Cow;

use anyhow::Result;
use flashover_files::refuse;
use serde_json::{Map, Value};

use crate::source::row::Row;

/// Takes a row that meets every wanted condition and no unwanted one.
#[derive(Default)]
pub(crate) struct Filter(Vec<Condition>);

struct Condition {
    /// Keys into nested objects, joined by dots.
    field: String,
    values: Vec<String>,
    is_wanted: bool,
}

/// Why a row belongs elsewhere: a field, and what the row has there.
pub(crate) type Mismatch = (String, Option<String>);

impl Filter {
    pub fn new(wanted: Option<&Map<String, Value>>, unwanted: Option<&Map<String, Value>>) -> Result<Self> {
        let mut conditions = Vec::new();
        for (key, fields, is_wanted) in [("where", wanted, true), ("where_not", unwanted, false)] {
            for (field, listed) in fields.into_iter().flatten() {
                let values: Option<Vec<_>> = items(listed).iter().map(as_text).collect();
                let Some(values) = values.filter(|values| !values.is_empty()) else {
                    refuse!("`{key}`: `{field}` needs a value or a list of them; write a nested field as `meta.name`");
                };
                conditions.push(Condition { field: field.clone(), values, is_wanted });
            }
        }
        Ok(Self(conditions))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it is meant to leave some values out.
    pub fn excludes(&self) -> bool {
        self.0.iter().any(|condition| !condition.is_wanted)
    }

    /// `None` if the row is taken. A field that holds a list has each of its values.
    pub fn mismatch(&self, row: &Row) -> Option<Mismatch> {
        self.0.iter().find_map(|Condition { field, values, is_wanted }| {
            let found = look_up(&row.0, field).unwrap_or_default();
            let is_met = found.iter().any(|value| values.contains(value));
            (is_met != *is_wanted).then(|| (field.clone(), found.into_iter().next()))
        })
    }
}

fn look_up(object: &Map<String, Value>, field: &str) -> Option<Vec<String>> {
    if let Some(value) = object.get(field) {
        return Some(items(value).iter().filter_map(as_text).collect());
    }
    let (outer, inner) = field.split_once('.')?;
    let nested = match object.get(outer)? {
        // CSV, and many corpora in other formats, hold their metadata as JSON inside a string.
        Value::String(text) => Cow::Owned(serde_json::from_str(text).ok()?),
        other => Cow::Borrowed(other.as_object()?),
    };
    look_up(&nested, inner)
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Values are compared as text, so that `2020`, `2020.0` and `"2020"` are one.
fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) if number.is_f64() => number.as_f64().map(|number| number.to_string()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
    }
}
