//! Rows that hold a list of messages, and the columns that go with any conversation.

use anyhow::{Context, Result};
use flashover_files::refuse;
use serde_json::{Value, json};

use super::calls::drop_padding;
use super::conversation::{Conversation, Message, Role};
use super::message::read_message;
use super::signals::filled;
use crate::source::literal;
use crate::source::row::{Row, kind};

pub(super) const COLUMNS: [&str; 5] = ["messages", "conversation", "chat", "turns", "conversations"];
pub(super) const SYSTEM: [&str; 3] = ["system", "system_prompt", "system_message"];
pub(super) const TOOLS: [&str; 3] = ["tools", "functions", "available_tools"];
pub(super) const QUESTIONS: [&str; 4] = ["input", "prompt", "question", "query"];
/// They stand before the question, in this order.
pub(super) const PREAMBLES: [&str; 2] = ["instruction", "context"];
/// Each holds the reasoning of the row's one answer.
pub(super) const REASONING: [&str; 6] =
    ["reasoning_content", "reasoning", "thinking", "cot", "complex_cot", "chain_of_thought"];
const MAX_MESSAGES: usize = 2048;

/// The first column with one of the usual names for a chat.
pub(crate) fn usual_column(row: &Row) -> Option<&'static str> {
    COLUMNS.into_iter().find(|column| row.has(column))
}

/// The chat in `column`.
pub(crate) fn read_chat(row: &Row, column: &str) -> Result<Conversation> {
    let mut messages = read_messages(row, column)?;
    if messages.iter().all(|message| message.role != Role::User) {
        let answers = messages.iter().position(|it| !matches!(it.role, Role::System | Role::Developer)).unwrap_or(0);
        messages.splice(answers..answers, question_beside(row, column)?);
    }
    let mut conversation = with_surroundings(messages, row)?;
    conversation.column = Some(column.into());
    // ShareGPT lists bare functions, where servers hand templates OpenAI's form.
    if !conversation.tools.is_empty() && row.list(column)?.first().is_some_and(|first| first.get("from").is_some()) {
        conversation.tools = conversation.tools.iter().map(as_function).collect();
    }
    Ok(conversation)
}

/// What a chat without a question answers, as preference data keeps it: in another chat, or in a prompt's columns.
fn question_beside(row: &Row, column: &str) -> Result<Vec<Message>> {
    let is_other = |(other, _): &(&str, &Value)| row.name_of(other) != row.name_of(column);
    let mut messages = Vec::new();
    let mut texts = Vec::new();
    let others = filled(row, &COLUMNS).take(1).chain(filled(row, &PREAMBLES)).chain(filled(row, &QUESTIONS).take(1));
    for (other, _) in others.filter(is_other) {
        match holds_messages(row, other) {
            true if messages.is_empty() => messages = read_messages(row, other)?,
            true => {}
            false => texts.push(row.text(other)?),
        }
    }
    if messages.is_empty() && !texts.is_empty() {
        messages.push(Message::new(Role::User, texts.join("\n")));
    }
    Ok(messages.into_iter().map(|message| Message { is_learned: false, ..message }).collect())
}

/// A table holds them as text.
pub(super) fn holds_messages(row: &Row, column: &str) -> bool {
    let is_message = |value: &Value| {
        [["role", "content"], ["role", "tool_calls"], ["from", "value"]]
            .iter()
            .any(|keys| keys.iter().all(|key| value.get(key).is_some()))
    };
    match row.get(column) {
        Ok(Value::Array(list)) => list.first().is_none_or(|first| first.is_object() || is_message(&parsed(first))),
        Ok(Value::String(text)) if text.starts_with('[') => {
            row.list(column).is_ok_and(|list| !list.is_empty() && list.iter().all(|it| is_message(&parsed(it))))
        }
        other => other.is_ok_and(is_message),
    }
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
    // `datasets` keeps messages of unlike shapes as JSON in strings.
    let read = |(number, message): (usize, &Value)| {
        let read = if message.is_string() { read_message(&parsed(message)) } else { read_message(message) };
        read.with_context(|| format!("message {number} of `{column}`"))
    };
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
        drop_padding(&mut conversation);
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
pub(super) fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|text| literal::parse(text).ok()).filter(Value::is_object).unwrap_or_else(|| value.clone())
}
