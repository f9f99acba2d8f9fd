//! `where` and `where_not`: which rows of its files belong to a data set.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use anyhow::Result;
use flashover_files::{nearest, printable, refuse};
use serde_json::{Map, Value};

use crate::source::literal;
use crate::source::row::Row;

/// How many of the values or fields that rows do have are listed in a refusal.
const NAMED: usize = 30;

/// Takes a row that meets every wanted condition and no unwanted one. It remembers what it has met, on any thread.
#[derive(Default)]
pub(crate) struct Filter(Vec<Condition>);

struct Condition {
    /// Keys into nested objects, joined by dots.
    field: String,
    /// Each with whether a row has had it.
    values: Vec<(String, AtomicBool)>,
    is_wanted: bool,
    /// What rows have in the field.
    values_found: Sample,
    /// The fields of the rows that lack it.
    fields_found: Sample,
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
                let values = values.into_iter().map(|value| (value, AtomicBool::new(false))).collect();
                let (values_found, fields_found) = Default::default();
                conditions.push(Condition { field: field.clone(), values, is_wanted, values_found, fields_found });
            }
        }
        Ok(Self(conditions))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` if the row is taken. A field that holds a list has each of its values.
    pub fn mismatch(&self, row: &Row) -> Option<Mismatch> {
        // Every condition sees every row, so that a value is met even in a row that another condition leaves out.
        self.0.iter().fold(None, |first, condition| first.or(condition.mismatch(row)))
    }

    /// Refuses a field or a value that none of the rows given to [`Filter::mismatch`] had, as it is likely misspelt.
    pub fn check_all_seen(&self) -> Result<()> {
        self.0.iter().try_for_each(Condition::check_all_seen)
    }
}

impl Condition {
    fn mismatch(&self, row: &Row) -> Option<Mismatch> {
        let found = look_up(&row.0, &self.field);
        let (mut is_met, mut all_are_seen) = (false, true);
        for (value, is_seen) in &self.values {
            let is_here = found.as_ref().is_some_and(|found| found.contains(value));
            // Reading first keeps the threads from taking the flag's cache line from each other.
            if !is_seen.load(Relaxed) {
                is_seen.fetch_or(is_here, Relaxed);
                all_are_seen = false;
            }
            is_met |= is_here;
        }
        match &found {
            _ if all_are_seen => {}
            Some(found) => found.iter().for_each(|value| self.values_found.add(value)),
            None => note_fields(&row.0, "", &self.fields_found),
        }
        (is_met != self.is_wanted).then(|| (self.field.clone(), found.into_iter().flatten().next()))
    }

    fn check_all_seen(&self) -> Result<()> {
        let Some((value, _)) = self.values.iter().find(|(_, is_seen)| !is_seen.load(Relaxed)) else { return Ok(()) };
        let (key, field) = (if self.is_wanted { "where" } else { "where_not" }, printable(&self.field));
        match (self.values_found.describe(value), self.fields_found.describe(&self.field)) {
            (Some(found), _) => refuse!("`{key}`: no row has `{field}: {}`; they have {found}", printable(value)),
            (None, Some(found)) => refuse!("`{key}`: no row has the field `{field}`; they have {found}"),
            (None, None) => refuse!("`{key}`: no row has any value in `{field}`; remove it"),
        }
    }
}

/// The first few different texts that it is given.
#[derive(Default)]
struct Sample(RwLock<BTreeSet<String>>);

impl Sample {
    fn add(&self, text: &str) {
        let is_new = self.0.read().is_ok_and(|texts| texts.len() <= NAMED && !texts.contains(text));
        if is_new {
            self.0.write().unwrap_or_else(PoisonError::into_inner).insert(text.to_owned());
        }
    }

    /// The texts, and what to do about `absent`; `None` if there are none.
    fn describe(&self, absent: &str) -> Option<String> {
        let texts = self.0.read().ok().filter(|texts| !texts.is_empty())?;
        let quoted = |text: &str| format!("`{:.60}`", printable(text));
        let listed = texts.iter().take(NAMED).map(|text| quoted(text)).collect::<Vec<_>>().join(", ");
        let more = if texts.len() > NAMED { " and more" } else { "" };
        Some(match nearest(absent, texts.iter().map(String::as_str)) {
            Some(meant) => format!("{listed}{more}; did you mean {}?", quoted(meant)),
            None => format!("{listed}{more}; correct it or remove it"),
        })
    }
}

fn note_fields(object: &Map<String, Value>, prefix: &str, sample: &Sample) {
    for (name, value) in object {
        match unpacked(value).as_object() {
            Some(inner) => note_fields(inner, &format!("{prefix}{name}."), sample),
            None => sample.add(&format!("{prefix}{name}")),
        }
    }
}

fn look_up(object: &Map<String, Value>, field: &str) -> Option<Vec<String>> {
    if let Some(value) = object.get(field) {
        // Text that reads as a list is also itself, as `[deleted]` or `[1]` may be.
        let whole = value.as_str().map(str::to_owned);
        let unpacked = unpacked(value);
        let parts = if whole.is_some() && !unpacked.is_array() { &[] } else { items(&unpacked) };
        return Some(parts.iter().filter_map(as_text).chain(whole).collect());
    }
    let (outer, inner) = field.split_once('.')?;
    look_up(unpacked(object.get(outer)?).as_object()?, inner)
}

/// CSV, and many corpora in other formats, hold their lists and metadata inside a string.
fn unpacked(value: &Value) -> Cow<'_, Value> {
    let written = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    written.and_then(|text| literal::parse(text).ok()).map_or(Cow::Borrowed(value), Cow::Owned)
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

#[cfg(test)]
mod tests {
    use rayon::prelude::*;
    use serde_json::json;

    use super::*;

    /// How many rows are taken, or the refusal.
    fn outcome(wanted: Value, unwanted: Value) -> Result<usize, String> {
        let rows = [
            json!({"source": "web", "tags": "['a', 'b']", "meta": {"year": 2020.0}}),
            json!({"source": "Spam", "tags": ["b"], "meta": "{'year': 2021}"}),
            json!({"source": "books", "tags": null}),
        ];
        let filter = Filter::new(wanted.as_object(), unwanted.as_object()).unwrap();
        let is_taken = |row: &&Value| filter.mismatch(&row.as_object().unwrap().clone().into()).is_none();
        let taken = rows.par_iter().filter(is_taken).count();
        filter.check_all_seen().map(|()| taken).map_err(|error| error.to_string())
    }

    #[test]
    fn values_that_some_row_has_are_accepted() {
        assert_eq!(outcome(json!({"source": "web"}), json!({"meta.year": 2021})), Ok(1));
        assert_eq!(outcome(json!({"tags": "b", "meta.year": [2020, "2021"]}), Value::Null), Ok(2));
    }

    #[test]
    fn a_value_or_field_that_no_row_has_is_refused_with_those_found() {
        assert_eq!(
            outcome(Value::Null, json!({"source": ["web", "spam"]})).unwrap_err(),
            "`where_not`: no row has `source: spam`; they have `Spam`, `books`, `web`; did you mean `Spam`?"
        );
        assert_eq!(
            outcome(json!({"meta.yaer": 2020}), Value::Null).unwrap_err(),
            "`where`: no row has the field `meta.yaer`; they have `meta.year`, `source`, `tags`; did you mean `meta.year`?"
        );
    }
}
