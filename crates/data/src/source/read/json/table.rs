//! A file whose one object is a whole table: `{"data": [...]}`, a list for each column, or one of pandas' orients.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::parse::without_bare_words;

/// Keys under which a file keeps its rows, beside others that describe them.
const ROWS_KEYS: [&str; 9] =
    ["data", "rows", "records", "examples", "items", "instances", "samples", "dataset", "train"];
/// An object with one of these keys is itself a row.
const USUAL_COLUMNS: [&str; 12] = [
    "text",
    "input",
    "output",
    "instruction",
    "prompt",
    "completion",
    "question",
    "answer",
    "system",
    "messages",
    "conversations",
    "input_ids",
];

/// Whether an object that starts with `head` holds rows or columns, and so may be larger than a row.
pub(super) fn may_be_table(head: &[u8]) -> bool {
    let values = head.split(|&byte| byte == b':').skip(1).take(1 << 10);
    values.filter_map(|value| value.trim_ascii_start().first()).any(|first| b"[{".contains(first))
}

pub(super) enum Table {
    /// The JSON of each.
    Rows(Vec<String>),
    /// `{"train": [...], "test": [...]}`
    SeveralSplits,
}

impl Table {
    /// `None` if `object` is just a row.
    pub fn of(object: &[u8]) -> Option<Self> {
        let object = std::str::from_utf8(object).ok()?;
        let standard;
        let table = match Object::parse(object) {
            Some(table) => table,
            None => {
                standard = without_bare_words(object)?;
                Object::parse(&standard)?
            }
        };
        let splits = ["train", "validation", "val", "dev", "test"].iter().filter_map(|split| table.get(split));
        if splits.filter_map(list_of_rows).count() > 1 && !table.has_usual_column() {
            return Some(Self::SeveralSplits);
        }
        let shapes = [Object::split_rows, Object::wrapped_rows, Object::indexed_rows, Object::listed_rows];
        shapes.iter().find_map(|rows| rows(&table)).map(Self::Rows)
    }
}

/// In the file's order, with each value as it was written.
struct Object<'a>(Vec<(String, &'a str)>);

impl<'a> Object<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    fn keys(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|(key, _)| key.as_str())
    }

    fn get(&self, wanted: &str) -> Option<&'a str> {
        self.0.iter().find(|(key, _)| key == wanted).map(|(_, value)| *value)
    }

    fn has_usual_column(&self) -> bool {
        self.keys().any(|key| USUAL_COLUMNS.iter().any(|column| column.eq_ignore_ascii_case(key)))
    }

    fn has_numbers_for_keys(&self) -> bool {
        !self.0.is_empty() && self.keys().all(|key| key.parse::<i64>().is_ok())
    }

    /// `{"columns": [...], "data": [[...], ...]}`, which is pandas' `split`.
    fn split_rows(&self) -> Option<Vec<String>> {
        let names: Vec<String> = serde_json::from_str(self.get("columns")?).ok()?;
        let row = |cells| list(cells).filter(|cells| cells.len() == names.len());
        let row = |cells| Some(row_of(names.iter().map(String::as_str).zip(row(cells)?)));
        list(self.get("data")?)?.into_iter().map(row).collect()
    }

    /// `{"data": [{...}, ...]}`, which is also pandas' `table`.
    fn wrapped_rows(&self) -> Option<Vec<String>> {
        let mut lists = self.0.iter().filter(|(key, _)| self.0.len() == 1 || ROWS_KEYS.contains(&key.as_str()));
        let rows = lists.find_map(|(_, value)| list_of_rows(value)).filter(|_| !self.has_usual_column())?;
        Some(rows.into_iter().map(Into::into).collect())
    }

    /// `{"input": {"0": ...}, ...}`, which is pandas' default, or `{"0": {"input": ...}, ...}`, which is its `index`.
    fn indexed_rows(&self) -> Option<Vec<String>> {
        let inner: Vec<_> = self.0.iter().map(|(_, value)| Object::parse(value)).collect::<Option<_>>()?;
        let first = inner.first()?;
        if self.has_numbers_for_keys() || (first.has_usual_column() && !self.has_usual_column()) {
            return Some(self.0.iter().map(|(_, row)| (*row).to_owned()).collect());
        }
        let are_columns = first.has_numbers_for_keys() || (self.has_usual_column() && !first.has_usual_column());
        let cells = |index: usize| inner.iter().map(move |column| column.0[index].1);
        (are_columns && inner.iter().all(|column| column.keys().eq(first.keys())))
            .then(|| (0..first.0.len()).map(|index| row_of(self.keys().zip(cells(index)))).collect())
    }

    /// `{"input": [...], "output": [...]}`. A row's own lists hold numbers or messages.
    fn listed_rows(&self) -> Option<Vec<String>> {
        let columns: Vec<_> = self.0.iter().map(|(_, value)| list(value)).collect::<Option<_>>()?;
        let height = columns.first()?.len();
        let holds_cells = |column: &Vec<&str>| column.first().is_some_and(|cell| cell.starts_with(['"', '[']));
        let holds_messages = |column: &Vec<&str>| column.first().is_some_and(|cell| is_message(cell));
        let is_table = columns.iter().all(|column| column.len() == height && !holds_messages(column));
        let row = |index: usize| row_of(self.keys().zip(columns.iter().map(|column| column[index])));
        (is_table && columns.iter().any(holds_cells)).then(|| (0..height).map(row).collect())
    }
}

fn list(text: &str) -> Option<Vec<&str>> {
    Some(serde_json::from_str::<Vec<&RawValue>>(text).ok()?.into_iter().map(RawValue::get).collect())
}

fn list_of_rows(text: &str) -> Option<Vec<&str>> {
    let rows = list(text).filter(|rows| rows.iter().all(|row| row.starts_with('{')))?;
    (!rows.first().is_some_and(|first| is_message(first))).then_some(rows)
}

fn is_message(text: &str) -> bool {
    let has = |object: &Object, keys: &[&str]| keys.iter().any(|key| object.get(key).is_some());
    Object::parse(text).is_some_and(|object| has(&object, &["role", "from"]) && has(&object, &["content", "value"]))
}

fn row_of<'a>(cells: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let cells: Vec<_> = cells.map(|(name, cell)| format!("{}:{cell}", Value::from(name))).collect();
    format!("{{{}}}", cells.join(","))
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        parser.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry::<String, &RawValue>()? {
            self.0.push((key, value.get()));
        }
        Ok(self)
    }
}
