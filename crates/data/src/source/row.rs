//! One row of a data file, whatever the file's format.

use std::borrow::Cow;

use anyhow::Result;
use flashover_files::{mistake, nearest, refuse};
use serde_json::{Map, Value};

/// Where text files put their text, and where plain text is looked for.
pub(crate) const TEXT_COLUMN: &str = "text";
const MAX_COLUMNS_NAMED: usize = 20;

/// Values by column name, in the file's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Row(pub Map<String, Value>);

impl Row {
    pub fn of_text(text: &str) -> Self {
        Self([(TEXT_COLUMN.into(), text.into())].into_iter().collect())
    }

    /// Whether the column is there and not null. Columnar files fill with nulls what a row does not have.
    pub fn has(&self, column: &str) -> bool {
        self.0.get(column).is_some_and(|value| !value.is_null())
    }

    pub fn get(&self, column: &str) -> Result<&Value> {
        self.0.get(column).ok_or_else(|| match nearest(column, self.0.keys().map(String::as_str)) {
            Some(meant) => mistake!("there is no column `{column}`; did you mean `{meant}`?"),
            None => mistake!("there is no column `{column}`; {}", self.describe_columns()),
        })
    }

    /// A number counts as text, since an answer may well be one.
    pub fn text(&self, column: &str) -> Result<Cow<'_, str>> {
        match self.get(column)? {
            Value::String(text) => Ok(text.into()),
            Value::Number(number) => Ok(number.to_string().into()),
            other => refuse!("column `{column}` should hold text, but holds {}", kind(other)),
        }
    }

    /// A list may also be written as JSON inside a string, which is all that CSV can do.
    pub fn list(&self, column: &str) -> Result<Cow<'_, [Value]>> {
        let value = self.get(column)?;
        let written = || Some(Cow::Owned(serde_json::from_str::<Vec<Value>>(value.as_str()?).ok()?));
        let list = value.as_array().map(Cow::from).or_else(written);
        list.ok_or_else(|| mistake!("column `{column}` should hold a list, but holds {}", kind(value)))
    }

    /// `1.0` counts as a whole number: a data frame turns integers into floats easily.
    pub fn integers(&self, column: &str) -> Result<Vec<i64>> {
        let integer = |value: &Value| {
            let whole = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
            let number = value.as_i64().or_else(whole).or_else(|| value.as_bool().map(i64::from));
            number.ok_or_else(|| mistake!("column `{column}` should hold whole numbers, but holds {}", kind(value)))
        };
        self.list(column)?.iter().map(integer).collect()
    }

    pub fn describe_columns(&self) -> String {
        let names: Vec<_> = self.0.keys().take(MAX_COLUMNS_NAMED).map(|name| format!("`{name:.60}`")).collect();
        match self.0.len() {
            0 => "the row is empty".into(),
            1..=MAX_COLUMNS_NAMED => format!("the row has {}", names.join(", ")),
            _ => format!("the row has {} and more", names.join(", ")),
        }
    }
}

pub(crate) fn kind(value: &Value) -> String {
    match value {
        Value::String(_) => "text".into(),
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "an object".into(),
        scalar => scalar.to_string(),
    }
}
