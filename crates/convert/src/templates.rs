//! The chat templates that the projects choose by name.

use anyhow::Result;

use crate::Project::{self, Axolotl, LlamaFactory};
use crate::draft::Draft;
use crate::notes::Effect;
use crate::prompt::{either, jinja, print};
use crate::training::is_among;

/// How a chat is written out. Its turns are format strings over `{content}`, `{role}` and `{eos}`.
#[derive(Clone, Copy)]
struct Layout {
    has_bos: bool,
    trims: bool,
    /// With `{role}`, it serves every speaker but the next two.
    system: &'static str,
    user: &'static str,
    assistant: &'static str,
    default_system: &'static str,
}

const PLAIN: Layout =
    Layout { has_bos: false, trims: false, system: "{content}", user: "", assistant: "", default_system: "" };
const CHATML: Layout = Layout {
    system: "<|im_start|>{role}\n{content}<|im_end|>\n",
    user: "<|im_start|>user\n{content}<|im_end|>\n",
    assistant: "<|im_start|>assistant\n{content}<|im_end|>\n",
    ..PLAIN
};
const LLAMA3: Layout = Layout {
    has_bos: true,
    system: "<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>",
    user: "<|start_header_id|>user<|end_header_id|>\n\n{content}<|eot_id|>",
    assistant: "<|start_header_id|>assistant<|end_header_id|>\n\n{content}<|eot_id|>",
    ..PLAIN
};
const ALPACA: Layout =
    Layout { user: "### Instruction:\n{content}\n\n", assistant: "### Response:\n{content}{eos}\n\n", ..PLAIN };

/// Stanford Alpaca's opening for a row without an input, which is part of that format.
pub(crate) const ALPACA_OPENING: &str =
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n";

const LAYOUTS: &[(Project, &str, Layout)] = &[
    (Axolotl, "chatml", CHATML),
    (Axolotl, "falcon_h1", Layout { has_bos: true, ..CHATML }),
    (Axolotl, "llama3", Layout { trims: true, ..LLAMA3 }),
    (Axolotl, "alpaca", Layout { has_bos: true, system: "{content}\n\n", ..ALPACA }),
    (LlamaFactory, "chatml qwen3_nothink qwen3_vl_nothink qwen3_5_nothink", CHATML),
    (LlamaFactory, "qwen2_vl", Layout { default_system: "You are a helpful assistant.", ..CHATML }),
    (
        LlamaFactory,
        "qwen",
        Layout { default_system: "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.", ..CHATML },
    ),
    (LlamaFactory, "llama3", LLAMA3),
    (LlamaFactory, "alpaca", Layout { default_system: ALPACA_OPENING, ..ALPACA }),
    (
        LlamaFactory,
        "default",
        Layout {
            system: "System: {content}{eos}\n",
            user: "Human: {content}{eos}\n",
            assistant: "Assistant:{content}{eos}\n",
            ..PLAIN
        },
    ),
    (
        LlamaFactory,
        "deepseek3",
        Layout { has_bos: true, user: "<｜User｜>{content}", assistant: "<｜Assistant｜>{content}{eos}", ..PLAIN },
    ),
    (
        LlamaFactory,
        "deepseek",
        Layout {
            has_bos: true,
            system: "{content}\n\n",
            user: "User: {content}\n\n",
            assistant: "Assistant:{content}{eos}",
            ..PLAIN
        },
    ),
];

/// Templates that stand for a family's own, and what the names of its models contain.
const FAMILIES: &[(&str, &str)] = &[
    ("qwen_25 qwen", "qwen2.5"),
    ("qwen3 qwen3_nothink", "qwen3-"),
    ("qwen3_5 qwen3_5_nothink", "qwen3.5"),
    ("gemma3", "gemma-3-"),
    ("gemma4 gemma4_unified", "gemma-4-"),
    ("deepseek_v3", "deepseek-v3"),
    ("llama3", "llama-3"),
];

/// A template that a job chooses by name.
pub(crate) struct Named<'a> {
    pub project: Project,
    pub key: &'a str,
    pub name: &'a str,
    /// The system prompt of chats that have none, if the job gives one.
    pub default_system: Option<&'a str>,
    /// Whether the data is known to have tools, for which no layout has a place.
    pub has_tools: bool,
}

impl Named<'_> {
    /// Writes it into the job and returns true, or else leaves the template of `model` in its place.
    pub fn carry(&self, draft: &mut Draft, model: &str) -> Result<bool> {
        let Self { project, key, name, .. } = *self;
        let layout = LAYOUTS.iter().find(|(own, names, _)| *own == project && is_among(name, names));
        if let Some((_, _, layout)) = layout.filter(|_| !self.has_tools) {
            draft.set("chat_template", layout.template(self.default_system.unwrap_or(layout.default_system))?);
            draft.note(
                Effect::Depends,
                key,
                &format!("`{name}` is written out in `chat_template`. It is saved with the model, and has no place for tools."),
                "To train or serve with tools, remove that key, so that the model keeps its own template.",
            );
            return Ok(true);
        }
        let remedy = "Check the examples that `--dry_run` shows, or give a Jinja file in `chat_template`.";
        if FAMILIES.iter().any(|(names, part)| is_among(name, names) && model.to_lowercase().contains(part)) {
            let reason = format!(
                "`{name}` stands for this family's template, so the model's own is used. A base model may have none."
            );
            draft.note(Effect::Depends, key, &reason, remedy);
        } else {
            draft.lose(
                key,
                &format!("Flashover has no template `{name}`, so the model's own takes its place."),
                remedy,
            );
        }
        Ok(false)
    }
}

impl Layout {
    fn template(&self, default_system: &str) -> Result<String> {
        let content = if self.trims { "message.content | trim" } else { "message.content" };
        let turn =
            |format: &str| jinja(format, &[("content", content), ("role", "message.role"), ("eos", "eos_token")]);
        let mut template = if self.has_bos { print("bos_token or \"\"") } else { String::new() };
        if !default_system.is_empty() {
            let text = self.system.replace("{role}", "system");
            let text = text.replace("{content}", &default_system.replace('{', "{{").replace('}', "}}"));
            template += &either("messages[0].role != \"system\"", &turn(&text)?, "");
        }
        let other = match self.system.contains("{role}") {
            true => turn(self.system)?,
            false => either("message.role == \"system\"", &turn(self.system)?, ""),
        };
        let not_user = either("message.role == \"assistant\"", &turn(self.assistant)?, &other);
        let turns = either("message.role == \"user\"", &turn(self.user)?, &not_user);
        let opening = self.assistant.split("{content}").next().unwrap_or_default();
        let prompt = either("add_generation_prompt", &jinja(opening, &[])?, "");
        Ok(format!("{template}{{% for message in messages %}}{turns}{{% endfor %}}{prompt}"))
    }
}
