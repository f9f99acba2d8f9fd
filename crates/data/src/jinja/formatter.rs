//! A template that makes one text from a row's columns.

use std::collections::BTreeMap;

use anyhow::Result;
use flashover_files::mistake;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, UndefinedBehavior, Value};

use super::{compile, environment, explain, rewrite_tags};
use crate::settings::TemplateDate;
use crate::source::row::Row;

pub(crate) struct Formatter {
    environment: Environment<'static>,
    name: &'static str,
}

impl Formatter {
    /// `name` is the key that the template came from, and `tokens` are the tokenizer's named ones.
    pub fn new(
        name: &'static str,
        source: &str,
        tokens: &BTreeMap<String, String>,
        date: TemplateDate,
    ) -> Result<Self> {
        let mut environment = environment(date);
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        tokens.iter().for_each(|(name, token)| environment.add_global(name.clone(), token.as_str()));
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

    pub fn render(&self, row: &Row) -> Result<String> {
        let columns: Vec<_> = row.0.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value)))).collect();
        let element = ("element", Value::from_pairs(columns.clone()));
        let context = Value::from_pairs([element].into_iter().chain(columns));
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
