//! Columns that change what a row teaches: each is used, or refused by name.

use super::*;
use crate::IGNORED;

const ASKED: &str = "<|turn|>user\nDo it\nQ<|end|>\n<|turn|>assistant\n⟦A<|end|>\n⟧";

fn shown(row: Value) -> String {
    Job::on_rows([row]).shown().remove(0)
}

fn without_template(row: Value) -> Job {
    Job { tokenizer: Tokenizer::load(&fixture("bytes")).unwrap(), ..Job::on_rows([row]) }
}

#[test]
fn alpacas_instruction_is_in_the_prompt() {
    let row = json!({"instruction": "Do it", "input": "Q", "output": "A", "text": "Do it Q A"});
    assert!(shown(row.clone()).ends_with(ASKED));
    assert!(shown(json!({"instruction": "Do it", "context": "Q", "response": "A"})).ends_with(ASKED));
    assert_eq!(without_template(row).shown(), ["Do it\nQ⟦ A<|end|>⟧"]);
    for input in [json!(""), Value::Null] {
        assert_eq!(
            without_template(json!({"instruction": "Q", "input": input, "output": "A"})).shown(),
            ["Q⟦ A<|end|>⟧"]
        );
    }
    let mut job = without_template(Value::Null);
    job.write(
        "rows.jsonl",
        lines([json!({"instruction": "Q", "output": "A"}), json!({"instruction": "Do", "input": "Q", "output": "A"})]),
    );
    assert_eq!(job.shown(), ["Q⟦ A<|end|>⟧", "Do\nQ⟦ A<|end|>⟧"]);
}

#[test]
fn other_spellings_of_a_pair_give_the_same_example() {
    for [question, answer] in [["question", "answer"], ["prompt", "response"], ["text", "output"], ["Input", "OUTPUT"]]
    {
        assert_eq!(shown(json!({question: "Q", answer: "A"})), "Q⟦ A<|end|>⟧");
    }
    Job::on_rows([json!({"question": "Q", "answer": "A", "response": "B"})])
        .is_refused("either `response` or `answer`");
}

#[test]
fn a_system_prompt_history_or_template_makes_a_pair_a_chat() {
    let row = json!({"input": "R", "output": "B", "system": "S", "history": [["Q", "A"]]});
    let chat =
        json!([say("system", "S"), say("user", "Q"), say("assistant", "A"), say("user", "R"), say("assistant", "B")]);
    assert_eq!(shown(row.clone()), shown(json!({"messages": chat})));
    without_template(row).is_refused("column `history` needs a chat template");
    let mut job = without_template(json!({"input": "Do it\nQ", "output": "A"}));
    job.settings.chat_template = Some(template("turns.jinja"));
    assert!(job.shown()[0].ends_with(ASKED));
    Job::on_rows([json!({"input": "R", "output": "B", "messages": chat})]).is_refused("a longer chat in `messages`");
}

#[test]
fn rows_that_judge_their_answers_are_refused_by_name() {
    let answered = json!([say("user", "Q"), say("assistant", "A")]);
    let cases = [
        (json!({"prompt": "Q", "completion": "A", "label": false}), "`label: false` marks the answer as a bad one"),
        (json!({"prompt": "Q", "completion": "A", "label": 0}), "`label: 0`"),
        (json!({"messages": answered, "label": "False"}), "`label: \"False\"`"),
        (json!({"prompt": "Q", "chosen": "A", "rejected": "B"}), "`chosen` and `rejected`"),
        (json!({"conversations": [say("user", "Q")], "chosen": "A", "rejected": "B"}), "`chosen` and `rejected`"),
        (json!({"input": "Q", "output": "A", "weight": 0.3}), "`weight: 0.3` is not supported"),
        (json!({"messages": answered, "images": ["a.png"]}), "column `images` holds media"),
    ];
    for (row, message) in cases {
        Job::on_rows([row]).is_refused(message);
    }
    let rows = [json!({"input": "Q", "output": "A", "label": 0}), json!({"input": "R", "output": "B", "weight": 0})];
    assert_eq!(Job::on_rows(rows).shown(), ["Q⟦ A<|end|>⟧"]);
    let mut job = Job::on_rows([json!({"chosen": answered, "rejected": answered})]);
    job.settings.dataset_conversation_field = Some("chosen".into());
    assert_eq!(job.examples().len(), 1);
}

#[test]
fn masks_and_positions_beside_tokens_are_honoured() {
    let example = |row: Value| Job::on_rows([row]).examples().remove(0);
    for mask in ["completion_mask", "assistant_masks"] {
        let labels = [IGNORED, IGNORED, IGNORED, 8, 9];
        assert_eq!(example(json!({"input_ids": [5, 6, 7, 8, 9], mask: [0, 0, 0, 1, 1]})).labels(), labels);
    }
    for (column, values) in [("position_ids", [0, 1, 2, 0, 1]), ("attention_mask", [1, 1, 1, 2, 2])] {
        let example = example(json!({"input_ids": [5, 6, 7, 8, 9], column: values}));
        assert_eq!((example.bounds(), example.labels()), (&[0, 3, 5][..], &[IGNORED, 6, 7, IGNORED, 9][..]));
    }
    Job::on_rows([json!({"input_ids": [5, 6], "position_ids": [0, 2]})]).is_refused("`position_ids` goes from 0 to 2");
}

#[test]
fn a_text_that_ends_in_eos_gets_no_other() {
    assert_eq!(shown(json!({"input": "Q", "output": "A<|end|>"})), "Q⟦ A<|end|>⟧");
    assert!(shown(json!({"messages": [say("user", "Do it\nQ"), say("assistant", "A<|end|>")]})).ends_with(ASKED));
    let mut job = Job::on_rows([json!({"body": "Q: A<|end|>"})]);
    (job.settings.dataset_text_field, job.settings.response_template) = (Some("body".into()), Some(":".into()));
    assert_eq!(job.shown(), ["Q:⟦ A<|end|>⟧"]);
}

#[test]
fn a_null_is_never_learned_as_the_word_none() {
    let formatted = |template: &str| {
        Job::on_rows([json!({"q": "None of it", "a": null})]).with(|settings| {
            (settings.data_formatter_template, settings.response_template) = (Some(template.into()), Some("=>".into()));
        })
    };
    for template in ["{{ q }}=> {{ a }}", "{{ q ~ '=> ' ~ a }}"] {
        formatted(template).is_refused("line 1: column `a` has a null");
    }
    assert_eq!(formatted("{{ q }}=> {{ a or 'no' }}").shown(), ["None of it=>⟦ no<|end|>⟧"]);
}

#[test]
fn a_formatter_prints_a_number_as_the_file_spells_it_and_still_computes_with_it() {
    let mut job = Job::on_file("rows.jsonl", r#"{"price": 1.50}"#);
    job.settings.data_formatter_template = Some("{{ price * 2 }}=>{{ price }}".into());
    job.settings.response_template = Some("=>".into());
    assert_eq!(job.shown(), ["3.0=>⟦1.50<|end|>⟧"]);
}

#[test]
fn keys_on_what_is_learned_hold_or_are_refused() {
    let (text, pair) = (json!({"text": "The sea"}), json!({"prompt": "Q", "completion": "A"}));
    Job::on_rows([text]).with(|it| it.assistant_only_loss = Some(true)).is_refused("`assistant_only_loss` is true");
    assert_eq!(Job::on_rows([pair]).with(|it| it.completion_only_loss = Some(true)).shown(), ["Q⟦A<|end|>⟧"]);
    let pair = json!({"prompt": "Q R", "completion": "A"});
    assert_eq!(Job::on_rows([pair]).with(|it| it.completion_only_loss = Some(false)).shown(), ["Q⟦ RA<|end|>⟧"]);
}

#[test]
fn the_preview_shows_terminal_escapes_as_text() {
    let mut job = Job::on_rows([json!({"input": "\u{1b}[2J\nQ", "output": "A"})]);
    let preview = job.prepare().unwrap().preview(1, job.tokenizer.as_ref()).unwrap();
    assert!(!preview.contains('\u{1b}') && preview.contains("[2J\nQ"), "{preview:?}");
}
