//! The types of data set that put a row's columns into a fixed wording, such as `alpaca`.

use anyhow::Result;

use super::datasets::Shared;
use crate::data::Form;
use crate::draft::Draft;
use crate::keys::Keys;
use crate::prompt::{column, column_or, either, jinja, literal, print};
use crate::templates::ALPACA_OPENING;

/// Stanford Alpaca's opening for a row with an input, which is part of that format.
const OPENING_WITH_INPUT: &str = "Below is an instruction that describes a task, paired with an input that provides \
    further context. Write a response that appropriately completes the request.";

/// For each style: the system prompt, the turn with an input, and the turn without.
const STYLES: [(&str, [&str; 3]); 4] = [
    (
        "instruct",
        [
            "{system}\n\n",
            "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
            "### Instruction:\n{instruction}\n\n### Response:\n",
        ],
    ),
    ("chat", ["SYSTEM: {system}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"]),
    (
        "chatml",
        [
            "<|im_start|>system\n{system}<|im_end|>\n",
            "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
            "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
        ],
    ),
    (
        "phi",
        [
            "<|system|>\n{system}<|end|>\n",
            "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
            "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
        ],
    ),
];

/// The types in Alpaca's wording, with their columns for the instruction, the input and the answer.
const TYPES: [(&str, [&str; 3]); 2] =
    [("alpaca", ["instruction", "input", "output"]), ("gpteacher", ["instruction", "input", "response"])];

/// A `type` such as `alpaca` or `alpaca:chat`.
pub(super) fn named(name: &str, key: &str, draft: &mut Draft, shared: &Shared) -> Result<Form> {
    let (base, style) = name.split_once(':').unwrap_or((name, "instruct"));
    let found = TYPES.iter().find(|(own, _)| *own == base).zip(STYLES.iter().find(|(own, _)| *own == style));
    let Some(((_, columns), (_, [system, with_input, without]))) = found else {
        draft.lose(
            key,
            &format!("The wording of `{name}` is not carried, so the rows are read by the names of their columns."),
            "Check the examples that `--dry_run` shows, or spell the wording out in `data_formatter_template`.",
        );
        return Ok(Form::Found);
    };
    let opened = |opening: &str, turn: &str| system.replace("{system}", opening.trim_end()) + turn;
    let formats = [opened(OPENING_WITH_INPUT, with_input), opened(ALPACA_OPENING, without)];
    form(String::new(), &formats, *columns, key, draft, shared)
}

/// A `type` that is a mapping, with the job's own wording.
pub(super) fn own(mut keys: Keys, draft: &mut Draft, shared: &Shared) -> Result<Form> {
    let system = column_or(&keys.text_or("field_system", "system")?, &keys.text_or("system_prompt", "")?);
    let opening = either(&system, &jinja(&keys.text_or("system_format", "{system}")?, &[("system", &system)])?, "");
    let formats =
        [keys.text_or("format", "{instruction} {input} ")?, keys.text_or("no_input_format", "{instruction} ")?];
    let instruction = keys.text_or("field_instruction", "instruction")?;
    let (input, output) = (keys.text_or("field_input", "input")?, keys.text_or("field_output", "output")?);
    let form = form(opening, &formats, [&instruction, &input, &output], &keys.path("format"), draft, shared);
    draft.list_rest(keys, &[]);
    form
}

/// `formats` are for a row with an input and for one without.
fn form(
    opening: String,
    formats: &[String; 2],
    [instruction, input, output]: [&str; 3],
    key: &str,
    draft: &mut Draft,
    shared: &Shared,
) -> Result<Form> {
    let fields = [("instruction", &*column(instruction)), ("input", &*column(input))];
    let turn = either(&column_or(input, ""), &jinja(&formats[0], &fields)?, &jinja(&formats[1], &fields[..1])?);
    let answer = print(&column(output)) + &shared.eos.as_deref().map_or(print("eos_token"), literal);
    if shared.learns_prompts {
        return Ok(Form::Whole(opening + &turn + &answer));
    }
    if !formats.iter().all(|format| format.ends_with([' ', '\t', '\n'])) {
        draft.note(
            crate::Effect::Depends,
            key,
            "A space goes between this prompt and its answer. Axolotl has one only if the tokenizer puts it there.",
            "End the prompt's template with a line break if you want no space.",
        );
    }
    Ok(Form::Answer(opening + &turn, answer))
}
