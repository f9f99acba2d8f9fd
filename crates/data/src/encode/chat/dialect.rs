//! Writes a typed message in the shape that a template reads. Templates disagree on nearly every key.

use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::forms::{Call, Content, Message, Role};
use crate::jinja::python_json;

pub(super) const THINK: &str = "<think>";
pub(super) const END_THINK: &str = "</think>";

/// The default is transformers' documented form.
#[derive(Clone, Debug, Default)]
pub(super) struct Dialect {
    /// The column under which it looks the chat up, if it reads whole rows.
    pub row_column: Option<String>,
    pub content_as_parts: bool,
    pub knows_developer: bool,
    pub calls: CallDialect,
    pub call_limit: CallLimit,
    /// Whether a tool's result that is an object is printed as JSON.
    pub takes_data: bool,
    pub reasoning: ReasoningDialect,
}

/// How many calls of one message it prints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum CallLimit {
    Zero,
    One,
    #[default]
    Any,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallDialect {
    pub arguments_as_text: bool,
    /// Whether a call with no text beside it has null for content.
    pub null_content: bool,
    /// Whether each call and its result need an id of nine characters.
    pub short_ids: bool,
    /// The role of a tool's result, if it is not `tool`.
    pub result_role: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ReasoningDialect {
    /// The key that it prints reasoning from. Without one, reasoning goes in `<think>` tags.
    pub key: Option<&'static str>,
    /// Whether it reads those tags itself, so that they need not be moved to the key.
    pub reads_tags: bool,
    /// A variable without which it prints none, or does not ask the model for any.
    pub switch: Option<&'static str>,
}

/// What a text of a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    Content,
    Reasoning,
    Call,
}

/// Gives each text that is not blank its final form.
pub(super) type Pen<'a> = &'a mut dyn FnMut(Part, &str) -> String;

impl Dialect {
    /// `number` is its place in the chat, and `end_think` is what to write for the tag that ends reasoning.
    pub fn write(&self, message: &Message, number: usize, end_think: &str, pen: Pen) -> Value {
        let pen: Pen = &mut |part, text| if text.trim().is_empty() { text.into() } else { pen(part, text) };
        let role = match &message.role {
            Role::Developer if !self.knows_developer => "system",
            Role::Tool => self.calls.result_role.unwrap_or("tool"),
            role => role.name(),
        };
        let mut written = Map::from_iter([("role".to_owned(), role.into()), ("content".to_owned(), Value::Null)]);
        let content = match &message.content {
            Content::Text(_) if message.role == Role::Assistant => self.answer(message, end_think, &mut written, pen),
            Content::Text(text) => pen(Part::Content, text).into(),
            Content::Data(data) if self.takes_data => with_each_text(data, Part::Content, pen),
            Content::Data(data) => pen(Part::Content, &python_json(data)).into(),
        };
        written["content"] = match content {
            _ if content == "" && !message.calls.is_empty() && self.calls.null_content => Value::Null,
            Value::String(text) if self.content_as_parts => json!([{"type": "text", "text": text}]),
            content => content,
        };
        if !message.calls.is_empty() {
            let calls = (0..).zip(&message.calls).map(|(place, call)| self.call(call, (number, place), pen));
            written.insert("tool_calls".into(), calls.collect());
        }
        written.extend(message.others.clone());
        // Olmo's rows have their calls as code, which its template prints as it is.
        if let Some(Value::String(calls)) = written.get_mut("function_calls") {
            *calls = pen(Part::Call, calls);
        }
        if self.calls.short_ids && message.role == Role::Tool {
            // A result without an id answers the call before it.
            let id = short_id(written.get("tool_call_id"), (number.saturating_sub(1), 0));
            written.insert("tool_call_id".into(), id);
        }
        written.into()
    }

    /// The content of an assistant's message. Its reasoning goes there too, or under a key of `written`.
    fn answer(&self, message: &Message, end_think: &str, written: &mut Map<String, Value>, pen: Pen) -> Value {
        let ReasoningDialect { key, reads_tags, .. } = self.reasoning;
        let tagged = message.text().trim_start().strip_prefix(THINK).and_then(|rest| rest.split_once(END_THINK));
        let (reasoning, text) = match (&message.reasoning, tagged) {
            (None, Some((reasoning, text))) if key.is_some() && !reads_tags => {
                (Some(reasoning.trim()), text.trim_start())
            }
            (reasoning, _) => (reasoning.as_deref(), message.text()),
        };
        let mut content = String::new();
        match (reasoning, key) {
            (Some(reasoning), Some(key)) => _ = written.insert(key.into(), pen(Part::Reasoning, reasoning).into()),
            (Some(reasoning), None) => {
                content = format!("{THINK}\n{}\n{end_think}\n\n", pen(Part::Reasoning, reasoning.trim()));
            }
            (None, _) => {}
        }
        // Templates split at the tags, so no piece may cross one.
        let mut stretches = text.split(END_THINK).peekable();
        while let Some(stretch) = stretches.next() {
            let (part, end) =
                if stretches.peek().is_some() { (Part::Reasoning, end_think) } else { (Part::Content, "") };
            content += &stretch.split(THINK).map(|piece| pen(part, piece)).collect::<Vec<_>>().join(THINK);
            content += end;
        }
        content.into()
    }

    fn call(&self, call: &Call, place: (usize, usize), pen: Pen) -> Value {
        let name = pen(Part::Call, &call.name);
        let arguments = with_each_text(&call.arguments.clone().into(), Part::Call, pen);
        let arguments = if self.calls.arguments_as_text { python_json(&arguments).into() } else { arguments };
        let mut written = call.written.clone();
        written.insert("function".into(), json!({"name": name, "arguments": arguments}));
        if self.calls.short_ids {
            written.insert("id".into(), short_id(written.get("id"), place));
        }
        written.into()
    }
}

fn with_each_text(value: &Value, part: Part, pen: Pen) -> Value {
    match value {
        Value::String(text) => pen(part, text).into(),
        Value::Array(items) => items.iter().map(|item| with_each_text(item, part, pen)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), with_each_text(it, part, pen))).collect(),
        other => other.clone(),
    }
}

/// The id itself if it fits, and otherwise one made from it, or from the call's message and its place there.
fn short_id(id: Option<&Value>, place: (usize, usize)) -> Value {
    const LENGTH: usize = 9;
    match id.and_then(Value::as_str) {
        Some(id) if id.len() == LENGTH => id.into(),
        id => format!("{:016x}", xxh3_64(id.map_or(format!("{place:?}"), Into::into).as_bytes()))[..LENGTH].into(),
    }
}
