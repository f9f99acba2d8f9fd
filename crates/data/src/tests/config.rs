//! `data_config`: handlers, splits, weights and streaming.

use super::*;

fn with_handlers(handlers: &str, rows: impl IntoIterator<Item = Value>) -> Job {
    let yaml = format!("datasets: [{{name: a, data_paths: ['DIR/a.jsonl'], data_handlers: [{handlers}]}}]");
    Job::on_config(&yaml, &[("a.jsonl", lines(rows))])
}

/// Ids below 100 are from `a`, which has 10 rows, and the others from `b`, which has 400.
pub(super) fn two_sets(processor: &str, a: &str, b: &str) -> Job {
    let yaml = format!(
        "dataprocessor: {{{processor}}}\ndatasets:\n- {{name: a, data_paths: ['DIR/a.jsonl'], {a}}}\n\
         - {{name: b, data_paths: ['DIR/b.jsonl'], {b}}}"
    );
    let files = [("a.jsonl", numbered(0..10)), ("b.jsonl", numbered(100..500))];
    Job::on_config(&yaml, &files).with(|settings| settings.max_steps = Some(10))
}

#[test]
fn columns_are_renamed_selected_and_masked() {
    let handlers = "{name: rename_columns, arguments: {column_mapping: {q: a, a: q}}},
        {name: remove_columns, arguments: {column_names: [id]}},
        {name: select_columns, arguments: {column_names: [q, a]}},
        {name: tokenize_and_apply_input_masking, arguments: {remove_columns: all, batched: false,
            fn_kwargs: {input_column_name: q, output_column_name: a, add_eos_token: false}}}";
    let row = json!({"q": "yes", "a": "Q", "id": 1, "input_ids": [1]});
    assert_eq!(with_handlers(handlers, [row]).shown(), ["Q⟦ yes⟧"]);
}

#[test]
fn text_is_tokenized_duplicated_and_measured() {
    let handlers = |length| {
        format!(
            "{{name: tokenize, arguments: {{fn_kwargs: {{text_column_name: t, {length}}}}}}},
            {{name: duplicate_columns, arguments: {{fn_kwargs: {{existing_column_name: input_ids, new_column_name: labels}}}}}},
            {{name: skip_samples_with_large_columns, arguments: {{fn_kwargs: {{column_name: labels, max_allowed_length: 3}}}}}}"
        )
    };
    let rows = [json!({"t": "~~~"}), json!({"t": "^^^^"})];
    assert_eq!(with_handlers(&handlers("max_length: 2, truncation: false"), rows.clone()).shown(), ["~⟦~~⟧"]);
    assert_eq!(with_handlers(&handlers("max_length: 2"), rows).shown(), ["~⟦~⟧", "^⟦^⟧"]);
    with_handlers(&handlers(""), [json!({"t": "~~", "labels": 1})]).is_refused("there is a column `labels` already");
}

#[test]
fn a_template_handlers_text_ends_in_eos_whatever_its_column() {
    for column in ["made", "text"] {
        let options = format!("{{formatted_text_column_name: {column}, template: 'Q: {{{{a}}}}'}}");
        let handler = format!("{{name: apply_custom_jinja_template, arguments: {{fn_kwargs: {options}}}}}");
        let mut job = with_handlers(&handler, [json!({"a": "yes"})]).with(|settings| {
            (settings.dataset_text_field, settings.response_template) = (Some(column.into()), Some("Q:".into()));
        });
        assert_eq!(job.shown(), ["Q:⟦ yes<|end|>⟧"]);
    }
}

#[test]
fn chat_handlers_use_the_configs_template_which_the_tokenizer_keeps() {
    let template = "{% for m in messages['messages'] %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}\
                    {{ '<|turn|>assistant:' if add_generation_prompt }}";
    let row = json!({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}], "id": 1});
    let encoded = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, template);
    let sources =
        [("chat_template", template), ("chat_template_path", "DIR/chat.jinja"), ("chat_template_base64", &encoded)];
    let to_text = json!({"name": "apply_tokenizer_chat_template", "arguments": {"fn_kwargs": {"formatted_text_column_name": "t"}}});
    for (key, source) in sources {
        for handler in [to_text.clone(), json!({"name": "tokenize_and_apply_chat_template_with_masking"})] {
            let datasets = json!([{"data_paths": ["DIR/a.jsonl"], "data_handlers": [handler]}]);
            let yaml =
                flashover_files::to_yaml(&json!({"dataprocessor": {key: source}, "datasets": datasets})).unwrap();
            let mut job = Job::on_config(&yaml, &[("a.jsonl", row.to_string()), ("chat.jinja", template.into())]);
            job.settings.dataset_text_field = Some("t".into());
            job.settings.instruction_template = Some("user:".into());
            job.settings.response_template = Some("assistant:".into());
            assert_eq!(job.shown(), ["<|turn|>user:Q<|end|><|turn|>assistant:⟦A<|end|>⟧"]);
            assert_eq!(job.tokenizer.unwrap().chat_templates()["default"], template);
        }
    }
}

#[test]
fn splits_are_disjoint_seeded_and_named() {
    let split = |processor, more: &str| {
        let mut job = two_sets(
            processor,
            &format!("split: {{train: 0.7, validation: 0.25}}, {more}"),
            "split: {validation: 0.07}",
        );
        let data = prepare(&job.settings, None, VOCABULARY, Purpose::Evaluation).unwrap();
        let sizes: Vec<_> = data.validation.iter().map(|set| (set.name(), set.counts().examples)).collect();
        assert_eq!((sizes, data.training.is_none()), (vec![("a", 3), ("b", 28)], true));
        let held_out: Vec<_> = data.validation[0].in_order().map(Result::unwrap).collect();
        [first_ids(&job.examples()), first_ids(&held_out)].concat()
    };
    let in_order = Vec::from_iter(0..10);
    assert_eq!(split("", "shuffle: false"), in_order);
    let mut shuffled = split("seed: 1", "");
    assert!(shuffled != in_order && shuffled != split("seed: 2", ""));
    shuffled.sort();
    assert_eq!(shuffled, in_order);
}

#[test]
fn data_sets_are_joined_or_mixed_by_weight_streamed_or_not() {
    let mixed = |processor: &str, a, b| {
        let ids = first_ids(&two_sets(processor, a, b).examples());
        assert_eq!(first_ids(&two_sets(&format!("streaming: true, {processor}"), a, b).examples()), ids);
        ids
    };
    assert_eq!(mixed("", "", ""), Vec::from_iter((0..10).chain(100..500)));

    let (a, b): (Vec<u32>, Vec<u32>) = mixed("", "sampling: 0.2", "sampling: 0.8").iter().partition(|&&id| id < 100);
    assert_eq!(b, Vec::from_iter(100..500));
    assert!((70..130).contains(&a.len()) && a.iter().zip((0..10).cycle()).all(|(&id, expected)| id == expected));

    let ids = mixed("sampling_stopping_strategy: first_exhausted", "sampling: 0.2", "sampling: 0.8");
    assert_eq!((ids.last(), ids.iter().filter(|&&id| id < 100).count()), (Some(&9), 10));
}

#[test]
fn bad_configs_are_refused_with_the_cause() {
    let cases = [
        ("", "sampling: 1", "", "data set `b` has no `sampling`"),
        ("", "sampling: 0.5", "sampling: 0.6", "add up to 1.1"),
        ("", "sampling: 0.999999999999", "sampling: 0.000000000001", "an epoch would have about"),
        ("", "split: {train: 0.8, validation: 0.3}", "", "more than 0 and at most 1"),
        ("", "split: {train: 0.01}", "", "leaves none of its 10 rows"),
        ("", "split: {validation: 1}", "split: {validation: 1}", "there is no training data"),
        ("streaming: true", "split: {train: 0.5}", "", "streamed data cannot be split"),
        ("chat_template_base64: abcde", "", "", "chat_template_base64 is not"),
        ("chat_template: a, chat_template_path: b", "", "", "give only one of"),
        ("", "samplng: 1", "", "did you mean `sampling`?"),
        ("", "builder: excel", "", "builder `excel` is unknown"),
        ("", "data_handlers: [{name: tokenise}]", "", "did you mean `tokenize`?"),
        ("", "data_handlers: [{name: tokenize}]", "", "text_column_name"),
        ("", "data_handlers: [{name: tokenize, arguments: {fn_kwarg: {}}}]", "", "did you mean `fn_kwargs`?"),
        (
            "",
            "data_handlers: [{name: select_columns, arguments: {column_names: [x]}}]",
            "",
            "line 1: there is no column `x`",
        ),
    ];
    for (processor, a, b, message) in cases {
        two_sets(processor, a, b).is_refused(message);
    }
    two_sets("streaming: true", "", "").with(|settings| settings.max_steps = None).is_refused("set `max_steps`");
    two_sets("", "", "")
        .with(|settings| settings.training_data_path = Some("a.json".into()))
        .is_refused("remove `training");
}
