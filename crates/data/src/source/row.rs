//! One row of a data file, whatever the file's format.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::Result;
use flashover_files::{mistake, nearest, printable, refuse};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::source::literal;

/// Where text files put their text, and where plain text is looked for.
pub(crate) const TEXT_COLUMN: &str = "text";
/// The only key of the object that stands for a cell of bytes that are not text, such as an image.
pub(crate) const BYTES_KEY: &str = "bytes that are not UTF-8 text";
const MAX_COLUMNS_NAMED: usize = 20;

/// Values by column name, in the file's order.
///
/// The methods find a column whatever its letter case and the spaces around it, unless two columns would then match.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Row(
    pub Map<String, Value>,
    /// The JSON that it was read from, if a column holds a number that may print otherwise than it was written.
    Option<Box<str>>,
);

impl From<Map<String, Value>> for Row {
    fn from(columns: Map<String, Value>) -> Self {
        Self(columns, None)
    }
}

impl Row {
    pub fn of_text(text: &str) -> Self {
        Map::from_iter([(TEXT_COLUMN.into(), text.into())]).into()
    }

    /// `columns` are what `json` was parsed to.
    pub(super) fn of_json(columns: Map<String, Value>, json: &str) -> Self {
        let json = columns.values().any(Value::is_f64).then(|| json.into());
        Self(columns, json)
    }

    /// The row's own spelling of `column`.
    pub fn name_of(&self, column: &str) -> Option<&str> {
        self.find(column).map(|(name, _)| name.as_str())
    }

    fn find(&self, column: &str) -> Option<(&String, &Value)> {
        self.0.get_key_value(column).or_else(|| {
            let mut alike = self.0.iter().filter(|(name, _)| are_alike(name, column));
            alike.next().filter(|_| alike.next().is_none())
        })
    }

    /// Whether the column is there and not null. Columnar files fill with nulls what a row does not have.
    pub fn has(&self, column: &str) -> bool {
        self.find(column).is_some_and(|(_, value)| !value.is_null())
    }

    pub fn get(&self, column: &str) -> Result<&Value> {
        self.find(column).map(|(_, value)| value).ok_or_else(|| {
            match nearest(column, self.0.keys().map(String::as_str)) {
                Some(meant) => mistake!("there is no column `{column}`; did you mean `{}`?", printable(meant)),
                None => mistake!("there is no column `{column}`; {}", self.describe_columns()),
            }
        })
    }

    /// A number counts as text, as the file spells it, since an answer may well be one.
    pub fn text(&self, column: &str) -> Result<Cow<'_, str>> {
        match self.get(column)? {
            Value::String(text) => Ok(text.into()),
            Value::Number(number) => Ok(self.spelling(column).map_or_else(|| number.to_string().into(), Cow::from)),
            other => refuse!("column `{column}` should hold text, but holds {}", kind(other)),
        }
    }

    /// How the file spells the number in `column`, if parsing may have changed it: `1.50`, `1e3`, or 24 digits.
    pub fn spelling(&self, column: &str) -> Option<&str> {
        let name = self.name_of(column)?;
        let value = self.0.get(name).filter(|value| value.is_f64())?;
        let written: BTreeMap<String, &RawValue> = serde_json::from_str(self.1.as_deref()?).ok()?;
        // A handler may have renamed or copied the column since.
        let mut candidates = written.get(name).into_iter().chain(written.values()).map(|&raw| raw.get());
        candidates.find(|text| text.parse().ok() == value.as_f64())
    }

    /// A list may also be written inside a string, as JSON or as Python prints it, which is all that CSV can do.
    pub fn list(&self, column: &str) -> Result<Cow<'_, [Value]>> {
        match self.get(column)? {
            Value::Array(items) => Ok(items.into()),
            Value::String(text) if text.trim_start().starts_with('[') => match literal::parse(text) {
                Ok(Value::Array(items)) => Ok(items.into()),
                Ok(other) => refuse!("column `{column}` should hold a list, but holds {}", kind(&other)),
                Err(cause) => refuse!("column `{column}` should hold a list, but holds text that {cause}"),
            },
            other => refuse!("column `{column}` should hold a list, but holds {}", kind(other)),
        }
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
        let names = self.0.keys().take(MAX_COLUMNS_NAMED).map(|name| format!("`{:.60}`", printable(name)));
        let names = names.collect::<Vec<_>>().join(", ");
        match self.0.len() {
            0 => "the row is empty".into(),
            1..=MAX_COLUMNS_NAMED => format!("the row has {names}"),
            _ => format!("the row has {names} and more"),
        }
    }
}

fn are_alike(one: &str, other: &str) -> bool {
    let (one, other) = (one.trim(), other.trim());
    one.eq_ignore_ascii_case(other) || (!other.is_ascii() && one.to_lowercase() == other.to_lowercase())
}

pub(crate) fn kind(value: &Value) -> String {
    match value {
        Value::String(_) => "text".into(),
        Value::Array(_) => "a list".into(),
        Value::Object(object) if object.contains_key(BYTES_KEY) => BYTES_KEY.into(),
        Value::Object(_) => "an object".into(),
        scalar => scalar.to_string(),
    }
}
