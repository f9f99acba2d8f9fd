//! What each form of row learns, and what is refused.

use proptest::prelude::*;

use super::*;
use crate::IGNORED;

fn two_turns() -> Value {
    json!([say("system", "S"), say("user", "Q"), say("assistant", "A"), say("user", "R"), say("assistant", "B")])
}

const TWO_TURNS: &str = "<|bos|><|turn|>system\nS<|end|>\n<|turn|>user\nQ<|end|>\n<|turn|>assistant\n⟦A<|end|>\n⟧\
                         <|turn|>user\nR<|end|>\n<|turn|>assistant\n⟦B<|end|>\n⟧";

fn with_marker(texts: &[&str], marker: &str) -> Job {
    Job::on_rows(texts.iter().map(|text| json!({"body": text}))).with(|settings| {
        settings.dataset_text_field = Some("body".into());
        settings.response_template = Some(marker.into());
    })
}

#[test]
fn a_marker_is_found_although_its_last_space_joins_the_answer() {
    let mut job = with_marker(&["Q\n### Answer: yes"], r"\n### Answer: ");
    job.tokenizer = Some(tokenizer("pieces"));
    assert_eq!(job.shown(), ["<|bos|> Q\n### Answer:⟦ yes<|end|>⟧"]);
}

#[test]
fn the_last_marker_counts_and_rows_without_one_are_dropped() {
    let mut job = with_marker(&["a\n#é: b\n#é: c", "no marker", "a #é: d"], r"\n#é:");
    assert_eq!(job.shown(), ["a\n#é: b\n#é:⟦ c<|end|>⟧", "a #é:⟦ d<|end|>⟧"]);
    assert_eq!(job.training().counts().unwrap().dropped, 1);
    with_marker(&["a", "b"], "###").is_refused("the response_template \"###\" is found nowhere in the row (and 1 more");
}

#[test]
fn input_and_output_are_joined_by_one_space() {
    let pairs = [json!(["Q", "yes"]), json!(["Q\n", "no"]), json!(["Q", " no"]), json!(["", 7])];
    let mut job = Job::on_rows(pairs.map(|pair| json!({"input": pair[0], "output": pair[1]})));
    assert_eq!(job.shown(), ["Q⟦ yes<|end|>⟧", "Q\n⟦no<|end|>⟧", "Q⟦ no<|end|>⟧", " ⟦7<|end|>⟧"]);
}

#[test]
fn rows_cut_before_their_first_target_are_dropped_and_counted() {
    let row = |prompt: usize, answer: usize| json!({"input": "~".repeat(prompt), "output": "~".repeat(answer)});
    let mut job =
        Job::on_rows([row(20, 1), row(10, 100_000), row(2, 1)]).with(|settings| settings.max_seq_length = Some(16));
    let counts = job.training().counts().unwrap();
    assert_eq!((counts.examples, counts.dropped, counts.truncated), (2, 1, 1));
    assert_eq!((counts.tokens, counts.targets, counts.longest), (16 + 5, 6 + 3, 16));
    let mut job = Job::on_rows([row(20, 1)]).with(|settings| settings.max_seq_length = Some(16));
    job.is_refused("it has 23 tokens, and no target in the first 16");
}

#[test]
fn a_text_that_starts_with_bos_does_not_get_another() {
    let from_template = Job::on_rows([json!({"a": "yes"})]).with(|settings| {
        settings.data_formatter_template = Some("{{bos_token}}{{a}}".into());
        settings.packing = true;
    });
    for mut job in [Job::on_rows([json!({"messages": two_turns()})]), from_template] {
        job.tokenizer = Some(tokenizer("pieces"));
        let ids = job.examples()[0].ids().to_vec();
        assert_eq!((ids[0], ids.iter().filter(|&&id| id == 0).count()), (0, 1));
    }
}

#[test]
fn a_formatter_sees_columns_the_row_and_special_tokens() {
    let formatted = |template: &str| {
        Job::on_rows([json!({"Tweet text": "hi", "label": 3})]).with(|settings| {
            settings.data_formatter_template = Some(template.into());
            settings.response_template = Some("=>".into());
        })
    };
    assert_eq!(formatted(r"{{Tweet text}}\n=> {{label if label else 0}}").shown(), ["hi\n=>⟦ 3<|end|>⟧"]);
    assert_eq!(formatted("{{ element['Tweet text'] }} => a{{ eos_token }}").shown(), ["hi =>⟦ a<|end|>⟧"]);
    formatted("{{ lable }}").is_refused("line 1: data_formatter_template uses `lable`, which the row lacks");
    formatted("{% if %}").is_refused("data_formatter_template, line 1: syntax error");
}

#[test]
fn chats_need_no_keys() {
    let said = [("human", "Q"), ("gpt", "A"), ("human", "R"), ("gpt", "B")];
    let sharegpt =
        json!({"system": "S", "conversations": said.map(|(from, value)| json!({"from": from, "value": value}))});
    let unanswered = json!({"messages": [say("user", "Q")]});
    let rows = [json!({"messages": two_turns()}), sharegpt, json!({"chat": two_turns().to_string()}), unanswered];
    assert_eq!(Job::on_rows(rows).shown(), [TWO_TURNS; 3]);
}

#[test]
fn a_chat_may_start_with_the_assistant() {
    let mut job = Job::on_rows([json!({"messages": [say("assistant", "A"), say("user", "Q")]})]);
    let source = "{% for m in messages %}<|turn|>{{ m.role }}\\n{{ m.content }}<|end|>{% endfor %}";
    job.settings.chat_template = Some(source.into());
    assert_eq!(job.shown(), ["<|turn|>assistant\n⟦A<|end|>⟧<|turn|>user\nQ<|end|>"]);
}

#[test]
fn only_the_completion_is_learned() {
    let messages = two_turns().as_array().unwrap().clone();
    let chat = json!({"prompt": messages[..4], "completion": messages[4..]});
    let shown = Job::on_rows([json!({"prompt": "The sky is", "completion": " blue"}), chat]).shown();
    assert_eq!(shown, ["The sky is⟦ blue<|end|>⟧".into(), TWO_TURNS.replacen('⟦', "", 1).replacen('⟧', "", 1)]);
}

#[test]
fn two_markers_divide_a_chat_or_a_text_into_turns() {
    let markers = |settings: &mut DataSettings| {
        settings.instruction_template = Some("<|turn|>user".into());
        settings.response_template = Some(r"<|turn|>assistant\n".into());
    };
    assert_eq!(Job::on_rows([json!({"messages": two_turns()})]).with(markers).shown(), [TWO_TURNS]);
    let text = json!({"text": "<|turn|>assistant\nA<|turn|>userQ"});
    let mut job = Job::on_rows([text]).with(markers).with(|settings| settings.dataset_text_field = Some("text".into()));
    assert_eq!(job.shown(), ["<|turn|>assistant\n⟦A⟧<|turn|>userQ<|end|>"]);
}

#[test]
fn pretokenized_rows_need_no_tokenizer_and_lose_their_padding() {
    let padded = json!({"input_ids": [0, 5, 6, 7], "labels": [0, 5, -100, 7], "attention_mask": [0, 1, 1, 1]});
    let mut job = Job::on_rows([padded, json!({"input_ids": [8, 9]})]);
    job.tokenizer = None;
    let expected = [Example::new(vec![5, 6, 7], vec![IGNORED, IGNORED, 7]), Example::new(vec![8, 9], vec![IGNORED, 9])];
    assert_eq!(job.examples(), expected.map(|example| example.of_source(0)));
}

#[test]
fn bad_rows_are_refused_by_line() {
    let cases = [
        (json!({"input_ids": [1, 1000], "labels": [1, 1]}), "token id 1000 is outside the model's vocabulary of 1000"),
        (json!({"input_ids": [1, 2], "labels": [1, -1]}), "label -1 is outside"),
        (json!({"input_ids": [1, 2], "labels": [1]}), "`labels` has 1 values and `input_ids` 2"),
        (json!({"input_ids": [1, 2.5]}), "column `input_ids` should hold whole numbers, but holds 2.5"),
        (json!({"input_ids": [1, 2], "seq_lengths": [3]}), "`seq_lengths` must be positive and add up"),
        (json!({"input": "a", "output": null}), "column `output` is null"),
        (json!({"input": "a", "output": ["b"]}), "column `output` should hold text, but holds a list"),
        (json!({"question": "a"}), "cannot tell what to learn: the row has `question`"),
        (json!({"messages": [{"role": "user"}]}), "message 1 of `messages`: it needs `role` and `content`"),
        (json!({"messages": vec![say("user", ""); 2049]}), "column `messages` has more than the limit of 2048"),
    ];
    for (row, message) in cases {
        Job::on_rows([json!({"input": "a", "output": "b"}), row]).is_refused(&format!("rows.jsonl, line 2: {message}"));
    }
}

#[test]
fn keys_that_contradict_each_other_or_the_data_are_refused() {
    let field = || with_marker(&["a"], "a");
    field().with(|settings| settings.data_formatter_template = Some("a".into())).is_refused("keep one");
    field().with(|settings| settings.response_template = None).is_refused("has no `response_template`");
    field().with(|settings| settings.dataset_text_field = Some("bodi".into())).is_refused("did you mean `body`?");
    field().with(|settings| settings.max_seq_length = Some(1)).is_refused("at least 2");
    Job::new().is_refused("there is no training data");
    Job::new()
        .with(|settings| settings.instruction_template = Some("a".into()))
        .is_refused("needs a `response_template`");
    Job { tokenizer: None, ..field() }.is_refused("the model has no tokenizer.json");

    let tokenized = || Job::on_file("rows.jsonl", numbered(0..2));
    tokenized().with(|settings| settings.response_template = Some("a".into())).is_refused("`response_template` cannot");
    let mut job = tokenized();
    job.settings.validation_data_path = Some(job.write("other.jsonl", r#"{"input": "a", "output": "b"}"#));
    job.is_refused("the training data is pretokenized and");
}

#[test]
fn runaway_templates_are_stopped() {
    let loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let doubling = "{% set n = namespace(x=[1]) %}{% for _ in range(60) %}{% set n.x = [n.x, n.x] %}{% endfor %}";
    for source in [loops.to_string(), format!("{doubling}{{{{ n.x | tojson }}}}")] {
        let job = Job::on_rows(vec![json!({"messages": two_turns()}); 1000]);
        job.with(|settings| settings.chat_template = Some(source))
            .is_refused("line 1: the chat template does more than");
    }
}

#[test]
fn packing_keeps_masks_and_survives_being_written_out() {
    let rows = ["yes", "no", "The sea is wet."].map(|output| json!({"input": "Q", "output": output}));
    let mut job = Job::on_rows(rows).with(|settings| (settings.packing, settings.max_seq_length) = (true, Some(10)));
    job.settings.validation_data_path = job.settings.training_data_path.clone();
    assert_eq!(job.shown(), ["Q⟦ The sea is wet.<|end|>⟧", "Q⟦ yes<|end|>⟧", "Q⟦ no<|end|>⟧"]);
    assert_eq!(job.examples().len(), 2);

    let data = job.prepare().unwrap();
    let files = ["train_dataset/ds_00000.parquet", "validation_dataset/ds_00000.parquet"].map(|name| job.path(name));
    assert_eq!(data.write(job.folder.path()).unwrap(), files.clone().map(PathBuf::from));
    let [mut training, mut validation] = files.map(|file| Job::new().with(|keys| keys.training_data_path = Some(file)));
    assert_eq!(training.examples(), job.examples());
    assert_eq!(validation.examples().len(), 3);
}

#[test]
fn the_preview_marks_targets() {
    let data = Job::on_file("rows.jsonl", numbered(5..9)).prepare().unwrap();
    assert_eq!(data.preview(1, None).unwrap(), "Example 1: 2 tokens, 1 targets (between ⟦ and ⟧)\n5⟦ 1⟧\n\n");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn targets_start_with_the_token_that_ends_after_the_prompt(
        prompt in "(yes| |\n|é|🙂|sea|1){1,6}",
        completion in "(yes| |\n|é|🙂|sea|1){1,6}",
    ) {
        let tokenizer = tokenizer("bytes");
        let whole = format!("{prompt}{completion}");
        let tokens = tokenizer.encode_with_offsets(&whole, true, usize::MAX).unwrap();
        let labels = crate::encode::masking::Targets::from(prompt.len(), whole).label(&tokens).labels;
        let masked = labels.iter().take_while(|&&label| label < 0).count();
        prop_assert!(labels[masked..].iter().all(|&label| label >= 0));
        prop_assert!(prompt.starts_with(&tokenizer.decode(&tokens.ids[..masked], false).unwrap()));
        prop_assert!(!prompt.starts_with(&tokenizer.decode(&tokens.ids[..=masked], false).unwrap()));
    }
}

#[test]
fn only_the_start_of_a_huge_text_is_tokenized() {
    let encoded = tokenizer("bytes").encode_with_offsets(&"word ".repeat(3 << 20), false, 64).unwrap();
    assert!((65..20_000).contains(&encoded.ids.len()), "{}", encoded.ids.len());
}
