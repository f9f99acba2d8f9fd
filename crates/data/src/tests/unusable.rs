//! Nothing is cut or dropped unasked, and no row that trains is scored as held out.

use super::*;
use crate::{SequentialSampling, SkippedRows, StepSize};

fn pair(prompt: usize, answer: usize) -> Value {
    json!({"input": "~".repeat(prompt), "output": "~".repeat(answer)})
}

/// `bad` after `good` short rows.
fn rows(good: usize, bad: &[Value]) -> Vec<Value> {
    std::iter::repeat_n(pair(1, 1), good).chain(bad.iter().cloned()).collect()
}

fn with_positions(job: Job, positions: usize) -> Job {
    job.with(|settings| settings.model_positions = positions)
}

fn held_out(job: &mut Job) -> Vec<u32> {
    let data = prepare(&job.settings, None, VOCABULARY, Purpose::Evaluation).unwrap();
    first_ids(&data.validation[0].in_order().map(Result::unwrap).collect::<Vec<_>>())
}

#[test]
fn without_max_seq_length_nothing_is_cut() {
    for packing in [false, true] {
        let counts =
            Job::on_rows(rows(2, &[pair(1, 5000)])).with(|it| it.packing = packing).training().counts().unwrap();
        assert_eq!((counts.longest, counts.truncated, counts.examples), (5003, 0, if packing { 2 } else { 3 }));
    }
    let mut text = with_positions(Job::on_rows([json!({"text": "~".repeat(99)})]), 40);
    assert_eq!(text.examples().iter().map(Example::token_count).collect::<Vec<_>>(), [40, 40, 20]);
}

#[test]
fn a_row_past_the_models_positions_is_left_out_and_listed() {
    let mut job = with_positions(Job::on_rows(rows(2, &[pair(1, 50)])), 32);
    let data = job.prepare().unwrap();
    assert_eq!((data.skipped.count(), data.training.unwrap().counts().unwrap().examples), (1, 2));
    data.skipped.write_list(job.folder.path()).unwrap();
    let listed: Value = serde_json::from_str(&fs::read_to_string(job.path(SkippedRows::FILE)).unwrap()).unwrap();
    let cause = "it has 53 tokens, and the model has 32 positions";
    assert_eq!(listed, json!({"file": job.path("rows.jsonl"), "line": 3, "cause": cause}));

    job.settings.model_positions = 64;
    job.prepare().unwrap().skipped.write_list(job.folder.path()).unwrap();
    assert!(!Path::new(&job.path(SkippedRows::FILE)).exists());
}

#[test]
fn a_written_length_wins_over_the_tokenizers_and_never_passes_the_models() {
    let written =
        |length, row: Value| with_positions(Job::on_rows([row]), 32).with(|it| it.max_seq_length = Some(length));
    for row in [pair(1, 50), json!({"text": "~".repeat(50)})] {
        written(64, row).is_refused("max_seq_length is 64, and the data needs more than the model's 32 positions");
    }
    assert_eq!(written(64, pair(1, 20)).training().longest(), 23);

    let mut job = written(20, pair(1, 50));
    job.write("tokenizer.json", fs::read(fixture("bytes/tokenizer.json")).unwrap());
    job.write("tokenizer_config.json", r#"{"eos_token": "<|end|>", "model_max_length": 8}"#);
    job.tokenizer = Tokenizer::load(job.folder.path()).unwrap();
    assert_eq!(job.training().longest(), 20);
}

#[test]
fn more_than_one_row_and_more_than_the_share_refuse_the_job() {
    let empty = [pair(1, 0), json!({"messages": [say("user", "Q"), say("assistant", " ")]})];
    assert_eq!(Job::on_rows(rows(198, &empty)).prepare().unwrap().skipped.count(), 2);
    let mut job = Job::on_rows(rows(98, &empty));
    job.is_refused("2 of the 100 rows");
    job.is_refused("rows.jsonl, line 99: the answer is empty (and 1 more like it)");
    job.is_refused("set max_skipped_rows to 0.02");
    assert_eq!(job.with(|settings| settings.max_skipped_rows = 0.02).examples().len(), 98);

    let mut cut = Job::on_rows(rows(9, &[pair(20, 1), pair(30, 1)])).with(|it| it.max_seq_length = Some(16));
    cut.is_refused(
        "line 11: it has 33 tokens, and no target in the first 16 (and 1 more like it); raise max_seq_length",
    );
    let blank = json!({"input": "", "output": ""});
    assert_eq!(Job::on_rows(rows(1, &[blank.clone(), blank])).prepare().unwrap().skipped.count(), 0);
}

#[test]
fn the_share_holds_for_handlers_caps_and_streams() {
    let handler = "data_handlers: [{name: tokenize_and_apply_input_masking, arguments: {fn_kwargs: \
                   {input_column_name: input, output_column_name: output}}}]";
    let job = |processor: &str, keys: &str, rows: Vec<Value>| {
        let yaml = format!("{{dataprocessor: {{{processor}}}, datasets: [{{data_paths: ['DIR/a.jsonl'], {keys}}}]}}");
        with_positions(Job::on_config(&yaml, &[("a.jsonl", lines(rows))]), 32).with(|it| it.max_steps = Some(9))
    };
    let long_first = || [vec![pair(1, 50); 2], rows(20, &[])].concat();
    for (processor, keys) in [("", handler), ("", "max_examples: 5"), ("streaming: true", "")] {
        job(processor, keys, long_first()).is_refused("more than max_skipped_rows (0.01) allows");
    }
    let late = [rows(9000, &vec![pair(1, 0); 200]), rows(9000, &[])].concat();
    let mut streamed = job("streaming: true", "", late);
    let data = streamed.prepare().unwrap();
    let mut steps =
        data.training.unwrap().steps(StepSize::new(1000, 1), std::sync::Arc::new(SequentialSampling), 0).take(13);
    assert!(steps.find_map(Result::err).unwrap().to_string().contains("200 of the"));
    assert_eq!(data.skipped.count(), 200);
}

#[test]
fn a_split_holds_out_the_same_rows_at_any_length() {
    let row =
        |id: u32| json!({"input_ids": [id, 1, 1], "labels": [-100, if id.is_multiple_of(3) { -100 } else { 1 }, 1]});
    let mut job =
        Job::on_rows((0..40).map(row)).with(|it| (it.validation_split, it.max_skipped_rows) = (Some(0.25), 1.0));
    let (all, trained) = (held_out(&mut job), first_ids(&job.examples()));
    assert!(all.len() == 10 && trained.len() == 30 && all.iter().all(|id| !trained.contains(id)));
    job.settings.max_seq_length = Some(2);
    let short = held_out(&mut job);
    assert_eq!(short, all.iter().copied().filter(|id| id % 3 != 0).collect::<Vec<_>>());
    let set = job.prepare().unwrap().validation.remove(0);
    assert_eq!((set.name(), set.counts().dropped), ("validation", 10 - short.len()));
    job.settings.validation_data_path = Some(job.write("other.jsonl", numbered(0..1)));
    job.is_refused("both give validation data");
}

#[test]
fn rows_that_train_are_never_scored_as_held_out() {
    let mut job = Job::on_file("a.jsonl", numbered(0..4));
    job.settings.validation_data_path = job.settings.training_data_path.clone();
    assert_eq!(job.prepare().unwrap().validation[0].name(), "training");
    job.settings.validation_data_path = Some(job.write("b.jsonl", numbered(4..8)));
    job.settings.training_data_path = Some(job.path("*.jsonl"));
    job.is_refused("b.jsonl is in both the training data");

    let rows = lines((0..6).map(|id| json!({"input_ids": [id, 1], "part": id % 3})));
    let two = |training: &str, validation: &str| {
        let entry = |keys: &str| format!("{{data_paths: ['DIR/a.jsonl'], {keys}}}");
        Job::on_config(&format!("datasets: [{}, {}]", entry(training), entry(validation)), &[("a.jsonl", rows.clone())])
    };
    two("split: {train: 0.5}", "split: {validation: 0.5}").is_refused("a.jsonl is in both");
    two("where: {part: [0, 1]}", "where: {part: 1}, split: {validation: 1}")
        .is_refused("line 2: data set `dataset_1` trains");
    assert_eq!(held_out(&mut two("where_not: {part: 1}", "where: {part: 1}, split: {validation: 1}")), [1, 4]);
}

#[test]
fn a_filter_that_names_what_no_row_has_is_refused() {
    let rows = lines((0..6).map(|id| json!({"input_ids": [id, 1], "part": if id < 5 { "open" } else { "secret" }})));
    let job = |processor: &str, keys: &str| {
        let yaml = format!("{{dataprocessor: {{{processor}}}, datasets: [{{data_paths: ['DIR/a.jsonl'], {keys}}}]}}");
        Job::on_config(&yaml, &[("a.jsonl", rows.clone())]).with(|settings| settings.max_steps = Some(1))
    };
    for (processor, cap) in [("", ""), ("", "max_examples: 1"), ("streaming: true", "")] {
        job(processor, &format!("where_not: {{part: Secret}}, {cap}")).is_refused("secret");
        job(processor, &format!("where_not: {{prt: secret}}, {cap}")).is_refused("`prt`");
    }
    assert_eq!(job("", "where_not: {part: secret}").examples().len(), 5);
}
