//! Marks in a chat's tools and documents, which show whether a template prints them.

use serde_json::{Map, Value};

use super::marks::marked;
use crate::forms::{Message, Role};

/// Marks each tool's name and each document's longest text in a template's `variables`, and returns what to call each.
/// One that the row has written into its prompt itself needs no place in the template.
pub(super) fn mark_surroundings(variables: &mut Map<String, Value>, messages: &[Message]) -> Vec<&'static str> {
    type TextOf = fn(&mut Value) -> Option<&mut String>;
    let mut names = Vec::new();
    for (key, list) in variables {
        let (name, text_of, roles): (_, TextOf, &[Role]) = match key.as_str() {
            "tools" => ("`tools`", tool_name, &[Role::System, Role::Developer]),
            "documents" => ("`documents`", longest_text, &[Role::System, Role::Developer, Role::User]),
            _ => continue,
        };
        for text in list.as_array_mut().into_iter().flatten().filter_map(text_of) {
            let has_it = |message: &Message| roles.contains(&message.role) && message.text().contains(text.trim());
            if !text.trim().is_empty() && !messages.iter().any(has_it) {
                *text = marked(text, names.len());
                names.push(name);
            }
        }
    }
    names
}

fn tool_name(tool: &mut Value) -> Option<&mut String> {
    let pointer = if tool["function"].is_object() { "/function/name" } else { "/name" };
    longest_text(tool.pointer_mut(pointer)?)
}

fn longest_text(value: &mut Value) -> Option<&mut String> {
    match value {
        Value::String(text) => Some(text),
        Value::Object(fields) => {
            // A title or an address may be longer than the text, and templates need not print those.
            let has_text = fields.get("text").is_some_and(Value::is_string);
            let candidates = fields.iter_mut().filter(|(key, _)| !has_text || *key == "text");
            candidates.filter_map(|(_, value)| longest_text(value)).max_by_key(|text| text.len())
        }
        _ => None,
    }
}
