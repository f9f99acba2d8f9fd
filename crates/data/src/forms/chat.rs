//! Rows that hold a list of messages, and the columns that go with any conversation.

use anyhow::{Context, Result};
use flashover_files::refuse;
use serde_json::{Value, json};

use super::conversation::{Conversation, Message, Role};
use super::message::read_message;
use super::signals::filled;
use crate::source::literal;
use crate::source::row::{Row, kind};

pub(super) const COLUMNS: [&str; 5] = ["messages", "conversation", "chat", "turns", "conversations"];
pub(super) const SYSTEM: [&str; 3] = ["system", "system_prompt", "system_message"];
pub(super) const TOOLS: [&str; 2] = ["tools", "functions"];
const MAX_MESSAGES: usize = 2048;

/// The first column with one of the usual names for a chat.
pub(crate) fn usual_column(row: &Row) -> Option<&'static str> {
    COLUMNS.into_iter().find(|column| row.has(column))
}

/// The chat in `column`.
pub(crate) fn read_chat(row: &Row, column: &str) -> Result<Conversation> {
    let mut conversation = with_surroundings(read_messages(row, column)?, row)?;
    conversation.column = Some(column.into());
    // ShareGPT lists bare functions, where servers hand templates OpenAI's form.
    if !conversation.tools.is_empty() && row.list(column)?.first().is_some_and(|first| first.get("from").is_some()) {
        conversation.tools = conversation.tools.iter().map(as_function).collect();
    }
    Ok(conversation)
}

/// The first of `columns` that holds something which none of `messages` says.
pub(super) fn unsaid<'a>(row: &'a Row, columns: &'a [&'a str], messages: &[Message]) -> Option<&'a str> {
    let is_said = |text: &str| messages.iter().any(|message| message.text().contains(text.trim()));
    filled(row, columns).find(|(_, value)| !value.as_str().is_some_and(is_said)).map(|(column, _)| column)
}

/// A tool's schema in OpenAI's form.
pub(crate) fn as_function(tool: &Value) -> Value {
    if tool["function"].is_object() { tool.clone() } else { json!({"type": "function", "function": tool}) }
}

pub(super) fn read_messages(row: &Row, column: &str) -> Result<Vec<Message>> {
    let list = match row.get(column)? {
        message @ Value::Object(_) => std::slice::from_ref(message).into(),
        _ => row.list(column)?,
    };
    check_length(list.len(), column)?;
    let read = |(number, message)| read_message(message).with_context(|| format!("message {number} of `{column}`"));
    (1..).zip(list.iter()).map(read).collect()
}

pub(super) fn check_length(messages: usize, column: &str) -> Result<()> {
    if messages > MAX_MESSAGES {
        refuse!("column `{column}` has more than the limit of {MAX_MESSAGES} messages; split the chat");
    }
    Ok(())
}

/// `messages` with the row's system prompt, tools, documents and template variables.
pub(super) fn with_surroundings(messages: Vec<Message>, row: &Row) -> Result<Conversation> {
    let mut conversation = Conversation::of(messages);
    for (column, _) in filled(row, &SYSTEM) {
        let text = row.text(column)?;
        match conversation.messages.first().filter(|first| matches!(first.role, Role::System | Role::Developer)) {
            None => conversation.messages.insert(0, Message::new(Role::System, text)),
            Some(own) if own.text().contains(text.trim()) => {}
            Some(_) => refuse!("column `{column}` and the first message give different system prompts; remove one"),
        }
    }
    if let Some((column, _)) = filled(row, &TOOLS).next() {
        conversation.tools = row.list(column)?.iter().map(parsed).collect();
    }
    if let Some((column, _)) = filled(row, &["documents"]).next() {
        conversation.documents = row.list(column)?.into_owned();
    }
    if let Some((column, variables)) = filled(row, &["chat_template_kwargs"]).next() {
        let Value::Object(variables) = parsed(variables) else {
            refuse!("column `{column}` should hold an object, but holds {}", kind(variables));
        };
        conversation.variables = variables.into_iter().filter(|(_, value)| !value.is_null()).collect();
    }
    Ok(conversation)
}

/// The object that a string holds as JSON, and any other value as it is.
fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|text| literal::parse(text).ok()).filter(Value::is_object).unwrap_or_else(|| value.clone())
}
