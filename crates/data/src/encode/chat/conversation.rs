//! Finds the chat in a row, in transformers' form or ShareGPT's.

use anyhow::Result;
use flashover_files::refuse;
use serde_json::{Map, Value, json};

use crate::source::row::Row;

const COLUMNS: [&str; 5] = ["messages", "conversation", "chat", "turns", "conversations"];
const MAX_MESSAGES: usize = 2048;

/// What a chat template is given.
#[derive(Clone)]
pub(crate) struct Conversation {
    /// Objects, each with a `role`.
    pub messages: Vec<Value>,
    /// The column that the messages came from.
    pub column: String,
    /// `tools`, `documents`, and the row's `chat_template_kwargs`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    pub fn of_messages(messages: Vec<Value>) -> Self {
        let variables = ["tools", "documents"].map(|name| (name.to_string(), Value::Null));
        Self { messages, column: COLUMNS[0].into(), variables: variables.into_iter().collect() }
    }

    /// The first column with one of the usual names for a chat.
    pub fn usual_column(row: &Row) -> Option<&'static str> {
        COLUMNS.into_iter().find(|column| row.has(column))
    }

    /// The messages of `columns`, one after the other.
    pub fn read(row: &Row, columns: &[&str]) -> Result<Self> {
        let mut messages = Vec::new();
        for column in columns {
            let list = row.list(column)?;
            if messages.len() + list.len() > MAX_MESSAGES {
                refuse!("column `{column}` has more than the limit of {MAX_MESSAGES} messages; split the chat");
            }
            for (number, message) in (1..).zip(list.iter()) {
                let Some(message) = standard(message) else {
                    refuse!("message {number} of `{column}` needs `role` and `content`, or `from` and `value`");
                };
                messages.push(message);
            }
        }
        let system = row.0.get("system").and_then(Value::as_str).filter(|text| !text.is_empty());
        let is_sharegpt = row.list(columns[0])?.first().is_some_and(|first| first.get("from").is_some());
        if let Some(system) = system.filter(|_| is_sharegpt && messages[0]["role"] != "system") {
            messages.insert(0, json!({"role": "system", "content": system}));
        }

        let mut conversation = Self { column: columns[0].into(), ..Self::of_messages(messages) };
        for name in ["tools", "documents"] {
            if row.has(name) && row.0[name] != "" {
                conversation.variables.insert(name.into(), row.list(name)?.into_owned().into());
            }
        }
        if let Some(Value::Object(variables)) = row.0.get("chat_template_kwargs") {
            conversation.variables.extend(variables.clone());
        }
        Ok(conversation)
    }
}

fn standard(message: &Value) -> Option<Value> {
    if message["role"].is_string() {
        return (!message["content"].is_null() || !message["tool_calls"].is_null()).then(|| message.clone());
    }
    let role = match message["from"].as_str()? {
        "human" => "user",
        "gpt" | "chatgpt" | "bot" | "model" | "function_call" => "assistant",
        "observation" => "tool",
        other => other,
    };
    Some(json!({"role": role, "content": message["value"].as_str()?}))
}
