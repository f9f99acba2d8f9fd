//! A template that makes one text from a row's columns.

use anyhow::Result;
use flashover_files::{mistake, refuse};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value};
use serde_json::Value as Json;

use crate::jinja::{Globals, SPELLINGS, compile, environment, explain, rewrite_tags};
use crate::source::row::{BYTES_KEY, Row};

pub(crate) struct Formatter {
    environment: Environment<'static>,
    name: &'static str,
}

impl Formatter {
    /// `name` is the key that the template came from.
    pub fn new(name: &'static str, source: &str, globals: &Globals) -> Result<Self> {
        let mut environment = environment(globals);
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        // `{{Tweet text}}` is not Jinja, and stands for the column of that name.
        let source = rewrite_tags(source, "{{", "}}", |inside| {
            let is_words =
                inside.trim().contains(' ') && inside.chars().all(|c| c.is_alphanumeric() || " _.".contains(c));
            let is_column = is_words && Environment::empty().compile_expression(inside).is_err();
            is_column.then(|| format!("element[\"{}\"]", inside.trim()))
        });
        compile(&mut environment, name, &source)?;
        Ok(Self { environment, name })
    }

    /// Refuses a row whose null the template prints, which would teach the word `None`.
    pub fn render(&self, row: &Row) -> Result<String> {
        let text = self.render_as_it_is(row)?;
        if text.contains(BYTES_KEY) {
            refuse!("{} prints a column that holds {BYTES_KEY}; leave that column out", self.name);
        }
        let nones = text.matches("None").count();
        for (column, value) in row.0.iter().filter(|(_, value)| nones > 0 && has_null(value)) {
            let mut filled_in = row.clone();
            filled_in.0.insert(column.clone(), without_nulls(value));
            if self.render_as_it_is(&filled_in).is_ok_and(|other| other.matches("None").count() < nones) {
                refuse!(
                    "column `{column}` has a null, which {} prints as `None`; fill it in, or write `or ''` after it \
                     in the template",
                    self.name
                );
            }
        }
        Ok(text)
    }

    fn render_as_it_is(&self, row: &Row) -> Result<String> {
        let columns: Vec<_> = row.0.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value)))).collect();
        let element = ("element", Value::from_pairs(columns.clone()));
        let spelt = row.0.iter().filter_map(|(name, value)| Some((row.spelling(name)?, value.as_f64()?)));
        let spellings = (SPELLINGS, Value::from_pairs(spelt.map(|(spelling, number)| (Value::from(number), spelling))));
        let context = Value::from_pairs([element, spellings].into_iter().chain(columns));
        let template = self.environment.get_template(self.name)?;
        template.render(context).map_err(|error| {
            if error.kind() != ErrorKind::UndefinedError {
                return explain(self.name, &error);
            }
            let expression = error.range().and_then(|range| template.source().get(range)).unwrap_or("a value");
            mistake!("{} uses `{expression}`, which the row lacks; {}", self.name, row.describe_columns())
        })
    }
}

fn has_null(value: &Json) -> bool {
    match value {
        Json::Array(items) => items.iter().any(has_null),
        Json::Object(fields) => fields.values().any(has_null),
        other => other.is_null(),
    }
}

/// With empty texts in their place.
fn without_nulls(value: &Json) -> Json {
    match value {
        Json::Null => "".into(),
        Json::Array(items) => items.iter().map(without_nulls).collect(),
        Json::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), without_nulls(value))).collect(),
        other => other.clone(),
    }
}
