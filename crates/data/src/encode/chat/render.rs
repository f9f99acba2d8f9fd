//! Runs a chat template as transformers does.

use std::ops::Range;

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};

use crate::jinja::{Globals, compile, environment, explain, rewrite_tags};
use crate::unusable::Cause;

// Unicode sets these characters aside for a program's own use, so no text should hold them.
const GENERATION_START: &str = "\u{FDD0}generation\u{FDD1}";
const GENERATION_END: &str = "\u{FDD0}endgeneration\u{FDD1}";

/// One compiled chat template.
pub(super) struct Template {
    environment: Environment<'static>,
    /// What errors call it.
    name: &'static str,
    pub source: String,
}

pub(crate) struct Rendered {
    pub text: String,
    /// The bytes of `text` that came from `{% generation %}` blocks.
    pub generations: Vec<Range<usize>>,
}

/// A template with all of its variables but the messages, converted once for the many renderings of one chat.
pub(super) struct Renderer<'a> {
    template: &'a Template,
    variables: Vec<(String, Value)>,
    /// Set for a template that reads `messages['COLUMN']`: fms-hf-tuning gives templates the whole row.
    row_column: Option<&'a str>,
}

#[cfg(test)]
thread_local!(static RENDERINGS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

#[cfg(test)]
pub(crate) fn renderings_on_this_thread() -> usize {
    RENDERINGS.get()
}

impl Template {
    pub fn new(name: &'static str, source: &str, globals: &Globals) -> Result<Self> {
        let mut environment = environment(globals);
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.add_filter("generation", |text: &str| format!("{GENERATION_START}{text}{GENERATION_END}"));
        let rewritten = rewrite_tags(source, "{%", "%}", |inside| match inside.trim_matches(['-', '+']).trim() {
            "generation" => Some(inside.replace("generation", "filter generation")),
            "endgeneration" => Some(inside.replace("endgeneration", "endfilter")),
            _ => None,
        });
        compile(&mut environment, name, &rewritten)?;
        Ok(Self { environment, name, source: source.into() })
    }

    /// Whether it looks the chat up under `column` in a whole row.
    pub fn reads_row_column(&self, column: &str) -> bool {
        let lookups =
            [format!("messages['{column}']"), format!("messages[\"{column}\"]"), format!("messages.{column}")];
        lookups.iter().any(|lookup| self.source.contains(lookup))
    }

    /// `tools` and `documents` are none unless `variables` has them.
    pub fn renderer<'a>(
        &'a self,
        variables: &serde_json::Map<String, serde_json::Value>,
        row_column: Option<&'a str>,
    ) -> Renderer<'a> {
        let absent = ["tools", "documents"].map(|name| (name.to_owned(), Value::from(())));
        let given = variables.iter().map(|(name, value)| (name.clone(), Value::from(Serde(value))));
        Renderer { template: self, variables: absent.into_iter().chain(given).collect(), row_column }
    }
}

impl Renderer<'_> {
    pub fn render(&self, messages: &[Value], add_generation_prompt: bool) -> Result<Rendered> {
        let mut messages = Value::from(messages.to_vec());
        if let Some(column) = self.row_column {
            messages = Value::from_pairs(self.variables().chain([(column, messages)]));
        }
        self.render_value(messages, add_generation_prompt)
    }

    pub fn render_value(&self, messages: Value, add_generation_prompt: bool) -> Result<Rendered> {
        #[cfg(test)]
        RENDERINGS.set(RENDERINGS.get() + 1);
        let own = [("messages", messages), ("add_generation_prompt", add_generation_prompt.into())];
        let Template { environment, name, .. } = self.template;
        let tagged = environment.get_template(name)?.render(Value::from_pairs(self.variables().chain(own)));
        let tagged = tagged.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => explain(name, &error),
            _ => Cause::RejectedByTemplate.because(explain(name, &error).to_string()),
        })?;

        let mut pieces = tagged.split(GENERATION_START);
        let mut rendered = Rendered { text: pieces.next().unwrap_or_default().into(), generations: Vec::new() };
        for piece in pieces {
            let start = rendered.text.len();
            rendered.generations.push(start..start + piece.find(GENERATION_END).unwrap_or(piece.len()));
            rendered.text.extend(piece.split(GENERATION_END));
        }
        Ok(rendered)
    }

    fn variables(&self) -> impl Iterator<Item = (&str, Value)> {
        self.variables.iter().map(|(name, value)| (name.as_str(), value.clone()))
    }
}
