//! One message, as OpenAI, ShareGPT, transformers and other trainers write it.

use anyhow::Result;
use flashover_files::refuse;
use serde_json::{Map, Value};

use super::calls::read_calls;
use super::conversation::{Content, Message, Role};
use super::signals::is_switched_on;
use crate::source::row::kind;

const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
/// Each says whether the message is learned, by being 1 or true.
const LEARNED_KEYS: [&str; 7] = ["weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable"];
/// Each says so by being 0 or false.
const MASKED_KEYS: [&str; 2] = ["mask", "masked"];
/// Axolotl's, which pick characters to learn.
const PARTIAL_KEYS: [&str; 2] = ["train_detail", "training_detail"];
/// The first holds calls only as a list. As text, it is for the template.
const CALL_KEYS: [&str; 6] =
    ["function_calls", "tool_calls", "function_call", "tool_call", "toolCalls", "functionCall"];
/// ShareGPT's speakers whose text is one call or a list of them.
const CALLING_ROLES: [&str; 2] = ["function_call", "tool_call"];

pub(super) fn read_message(written: &Value) -> Result<Message> {
    let Some(written) = written.as_object() else { refuse!("it is {}, and should be an object", kind(written)) };
    // Columnar files give every message the keys that any has, as nulls.
    let mut keys = Keys(written.iter().filter(|(_, value)| !value.is_null()).collect());
    let content = keys.take(&["content", "value", "text"]);
    let is_listed = written.get("function_calls").is_some_and(|calls| !calls.is_string());
    let call_keys = &CALL_KEYS[usize::from(!is_listed)..];
    let calls: Vec<_> = std::iter::from_fn(|| keys.take(call_keys)).map(|(_, calls)| calls).collect();
    let role = keys.take(&["role", "from", "speaker"]).and_then(|(_, role)| role.as_str());
    let Some(role) = role.filter(|_| content.is_some() || !calls.is_empty() || written.contains_key("content")) else {
        refuse!("it needs `role` and `content`, or `from` and `value`");
    };

    let is_call = CALLING_ROLES.iter().any(|name| name.eq_ignore_ascii_case(role));
    let mut message = Message::new(if is_call { Role::Assistant } else { Role::named(role) }, "");
    if let Some((key, reasoning)) = keys.take(&REASONING_KEYS) {
        let Some(text) = reasoning.as_str() else { refuse!("`{key}` should hold text, but holds {}", kind(reasoning)) };
        add_reasoning(&mut message, text);
    }
    match content {
        Some((_, Value::String(text))) if is_call => read_call_text(&mut message, text)?,
        Some((_, calls)) if is_call => message.calls = read_calls(calls)?,
        Some((_, content)) => read_content(&mut message, content)?,
        None => {}
    }
    for calls in calls {
        message.calls.extend(read_calls(calls)?);
    }
    read_weight(&mut message, &mut keys)?;
    message.others = keys.0.into_iter().map(|(key, value)| (key.clone(), value.clone())).collect();
    Ok(message)
}

/// The keys of a message that are still unread.
struct Keys<'a>(Vec<(&'a String, &'a Value)>);

impl<'a> Keys<'a> {
    /// The first of `names` that is there, in any letter case.
    fn take(&mut self, names: &[&str]) -> Option<(&'a String, &'a Value)> {
        let at = names.iter().find_map(|name| self.0.iter().position(|(key, _)| key.eq_ignore_ascii_case(name)))?;
        Some(self.0.remove(at))
    }
}

fn read_weight(message: &mut Message, keys: &mut Keys) -> Result<()> {
    if let Some((key, _)) = keys.take(&PARTIAL_KEYS) {
        refuse!("`{key}` asks to learn only part of it, which is not supported; remove that key");
    }
    for (names, learns_if_on) in [(&LEARNED_KEYS[..], true), (&MASKED_KEYS[..], false)] {
        while let Some((key, value)) = keys.take(names) {
            let is_learned = is_switched_on(key, value)? == learns_if_on;
            if is_learned && message.role != Role::Assistant {
                let role = message.role.name();
                refuse!("`{key}: {value}` asks to learn a {role} message, and only the assistant's can be; remove it");
            }
            message.is_learned &= is_learned;
        }
    }
    Ok(())
}

fn read_content(message: &mut Message, content: &Value) -> Result<()> {
    let is_part =
        |part: &Value| part["type"].is_string() && part.as_object().is_some_and(|part| text_of(part).is_some());
    message.content = match content {
        Value::String(text) => Content::Text(text.clone()),
        Value::Array(items) if message.role == Role::Tool && !items.iter().any(is_part) => {
            Content::Data(content.clone())
        }
        Value::Object(_) if message.role == Role::Tool && !is_part(content) => Content::Data(content.clone()),
        Value::Array(parts) => Content::Text(read_parts(message, parts)?),
        Value::Object(_) => Content::Text(read_parts(message, std::slice::from_ref(content))?),
        scalar => Content::Text(scalar.to_string()),
    };
    Ok(())
}

/// The text of the parts, joined as templates join them. Reasoning and calls among them go to `message`.
fn read_parts(message: &mut Message, parts: &[Value]) -> Result<String> {
    let mut text = String::new();
    for (number, part) in (1..).zip(parts) {
        let own_text = part.as_str().or_else(|| text_of(part.as_object()?));
        match (part["type"].as_str().unwrap_or("text").to_lowercase().as_str(), own_text) {
            ("text" | "input_text" | "output_text" | "refusal", Some(own)) => text += own,
            ("reasoning" | "thinking", Some(own)) => add_reasoning(message, own),
            ("tool_call", Some(own)) => message.calls.extend(read_calls(&own.into())?),
            ("tool_call" | "tool_use", None) => message.calls.extend(read_calls(part)?),
            ("text", None) => refuse!("part {number} of its content has no `text`"),
            (other, _) => {
                refuse!("part {number} of its content is of type `{other:.40}`, and only text can be learned")
            }
        }
        if let Some(key) = LEARNED_KEYS.iter().chain(&MASKED_KEYS).find(|key| !part[**key].is_null()) {
            refuse!("part {number} of its content has a `{key}`, which only a whole message can have");
        }
    }
    Ok(text)
}

fn text_of(part: &Map<String, Value>) -> Option<&str> {
    ["text", "value", "content", "thinking", "reasoning", "refusal"].iter().find_map(|key| part.get(*key)?.as_str())
}

/// LLaMA-Factory lets reasoning stand before the JSON of a call.
fn read_call_text(message: &mut Message, text: &str) -> Result<()> {
    let thought = text.trim_start().strip_prefix("<think>").and_then(|rest| rest.split_once("</think>"));
    let (reasoning, calls) = thought.unwrap_or(("", text));
    add_reasoning(message, reasoning.trim());
    message.calls = read_calls(&calls.into())?;
    Ok(())
}

fn add_reasoning(message: &mut Message, text: &str) {
    if !text.trim().is_empty() {
        message.reasoning.get_or_insert_default().push_str(text);
    }
}
