//! Jinja as Python runs it, with a limit on the work of one rendering.

mod printing;
mod tojson;

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::Result;
use flashover_files::mistake;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

pub(crate) use self::printing::SPELLINGS;
pub(crate) use self::tojson::python_json;
use crate::settings::TemplateDate;

/// One unit pays for an instruction or for 64 bytes of text, so a rendering stays under a second and 256 MiB.
const FUEL: u64 = 4_000_000;

/// What every template sees.
#[derive(Clone)]
pub(crate) struct Globals {
    /// `bos_token`, `eos_token` and the like.
    pub tokens: BTreeMap<String, String>,
    pub date: TemplateDate,
}

/// An environment with what transformers adds to Jinja, and with Python's answers where minijinja's differ.
pub(crate) fn environment(globals: &Globals) -> Environment<'static> {
    let (mut environment, date) = (Environment::new(), globals.date);
    globals.tokens.iter().for_each(|(name, token)| environment.add_global(name.clone(), token.as_str()));
    printing::install(&mut environment);
    environment.set_fuel(Some(FUEL));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson::tojson);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", date.0.format(format)).map_err(|_| invalid(format!("unknown date format {format:?}")))?;
        Ok(text)
    });
    environment
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Compiles `source` under `name`, which errors quote.
pub(crate) fn compile(environment: &mut Environment<'static>, name: &str, source: &str) -> Result<()> {
    // Python's Jinja reads every line end as a line feed.
    environment
        .add_template_owned(name.to_string(), source.replace("\r\n", "\n"))
        .map_err(|error| explain(name, &error))
}

/// A template's error as the user's mistake.
pub(crate) fn explain(name: &str, error: &Error) -> anyhow::Error {
    if error.kind() == ErrorKind::OutOfFuel {
        return mistake!("{name} does more than the limit of {FUEL} operations for one row; look for a runaway loop");
    }
    let line = error.line().map_or(String::new(), |line| format!(", line {line}"));
    let detail = error.detail().map_or(String::new(), |detail| format!(": {detail}"));
    mistake!("{name}{line}: {}{detail}", error.kind())
}

/// `source` with each `open ... close` for which `rewrite` has an answer given that in place of its inside.
pub(crate) fn rewrite_tags(source: &str, open: &str, close: &str, rewrite: impl Fn(&str) -> Option<String>) -> String {
    let mut pieces = source.split(open);
    let mut result = pieces.next().unwrap_or_default().to_string();
    for piece in pieces {
        result.push_str(open);
        match piece.split_once(close).and_then(|(inside, rest)| Some((rewrite(inside)?, rest))) {
            Some((inside, rest)) => result.extend([&inside, close, rest]),
            None => result.push_str(piece),
        }
    }
    result
}
