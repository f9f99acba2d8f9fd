//! Python's format strings, as Jinja.

use anyhow::{Result, bail};
use serde_json::Value;

/// `format` with each `{name}` replaced by that field's Jinja expression.
///
/// Text is printed from quoted strings, so that Jinja neither trims it nor finds tags in it.
pub(crate) fn jinja(format: &str, fields: &[(&str, &str)]) -> Result<String> {
    let (mut template, mut text, mut rest) = (String::new(), String::new(), format);
    while let Some(at) = rest.find(['{', '}']) {
        text += &rest[..at];
        rest = &rest[at..];
        if rest.starts_with("{{") || rest.starts_with("}}") {
            text += &rest[..1];
            rest = &rest[2..];
            continue;
        }
        let found = rest.strip_prefix('{').and_then(|inside| inside.split_once('}'));
        let field = found.and_then(|(name, after)| Some((fields.iter().find(|(own, _)| *own == name)?.1, after)));
        let Some((expression, after)) = field else {
            let names: Vec<_> = fields.iter().map(|(name, _)| format!("{{{name}}}")).collect();
            bail!("the format {format:?} may have only {} in braces; double any other brace", names.join(", "));
        };
        template += &(literal(&std::mem::take(&mut text)) + &print(expression));
        rest = after;
    }
    Ok(template + &literal(&(text + rest)))
}

/// Prints `text` as it is.
pub(crate) fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { print(&quoted(text)) }
}

pub(crate) fn print(expression: &str) -> String {
    format!("{{{{ {expression} }}}}")
}

/// A row's column, whatever characters its name has.
pub(crate) fn column(name: &str) -> String {
    format!("element[{}]", quoted(name))
}

/// A column that a row may lack.
pub(crate) fn column_or(name: &str, default: &str) -> String {
    format!("({} | default({}) or \"\")", column(name), quoted(default))
}

pub(crate) fn either(condition: &str, then: &str, otherwise: &str) -> String {
    let otherwise = if otherwise.is_empty() { String::new() } else { format!("{{% else %}}{otherwise}") };
    format!("{{% if {condition} %}}{then}{otherwise}{{% endif %}}")
}

/// Jinja's strings have JSON's escapes.
fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_become_expressions_and_doubled_braces_text() {
        let template = jinja("{{\"q\": {q}}}\n", &[("q", "row.q")]).unwrap();
        assert_eq!(template, r#"{{ "{\"q\": " }}{{ row.q }}{{ "}\n" }}"#);
    }

    #[test]
    fn another_field_or_a_lone_brace_is_refused() {
        for format in ["{other}", "a } b", "{q"] {
            assert!(jinja(format, &[("q", "q")]).unwrap_err().to_string().contains("may have only {q}"));
        }
    }
}
