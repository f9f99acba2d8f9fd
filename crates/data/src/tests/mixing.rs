//! Shares, caps, passes and the rows that a field selects.

use super::config::two_sets;
use super::*;

fn of_a_and_b(processor: &str, a: &str, b: &str) -> (Vec<u32>, Vec<u32>) {
    let ids = first_ids(&two_sets(processor, a, b).examples());
    if !a.contains("split") {
        assert_eq!(first_ids(&two_sets(&format!("streaming: true, {processor}"), a, b).examples()), ids);
    }
    ids.iter().partition(|&&id| id < 100)
}

fn cycle(length: u32, count: usize) -> Vec<u32> {
    (0..length).cycle().take(count).collect()
}

#[test]
fn shares_are_met_exactly_wherever_the_mixture_ends() {
    let first_exhausted = "mix_by: examples, sampling_stopping_strategy: first_exhausted";
    for (processor, a, b) in [
        ("mix_until: a", 10, 40),
        (first_exhausted, 10, 40),
        ("mix_size: 125", 25, 100),
        ("mix_by: examples", 100, 400),
    ] {
        let expected = (cycle(10, a), Vec::from_iter(100..100 + b));
        assert_eq!(of_a_and_b(processor, "sampling: 0.2", "sampling: 0.8"), expected, "{processor}");
    }
}

#[test]
fn caps_take_the_first_examples_and_passes_repeat_them() {
    assert_eq!(of_a_and_b("", "max_examples: 4, passes: 3", "max_tokens: 7"), (cycle(4, 12), vec![100, 101, 102]));
    let mixed = of_a_and_b("mix_until: a", "sampling: 0.75, max_examples: 3, passes: 2", "sampling: 0.25");
    assert_eq!(mixed, (cycle(3, 6), vec![100, 101]));
}

#[test]
fn shares_of_tokens_weigh_long_examples_more() {
    let yaml = "dataprocessor: {mix_by: tokens, mix_size: 400}\ndatasets:\n\
                - {name: short, data_paths: ['DIR/short-*.jsonl'], sampling: 0.25}\n\
                - {name: long, data_paths: ['DIR/long.jsonl'], sampling: 0.75}";
    let long = lines([json!({"input_ids": vec![7; 30]})]);
    let files = [("short-1.jsonl", numbered(0..30)), ("short-2.jsonl", numbered(30..60)), ("long.jsonl", long)];
    let training = Job::on_config(yaml, &files).training();
    let given: Vec<_> = training.sources().iter().map(|(name, it)| (name.as_str(), it.examples, it.tokens)).collect();
    assert_eq!(given, [("short", 50, 100), ("long", 10, 300)]);
}

#[test]
fn what_is_held_out_does_not_depend_on_the_mixture() {
    let parts = |processor, a: &str, b| {
        let mut job = two_sets(processor, &format!("split: {{train: 0.6, validation: 0.4}}, {a}"), b);
        let held_out: Vec<_> = job.prepare().unwrap().validation[0].in_order().map(Result::unwrap).collect();
        (first_ids(&job.examples()), first_ids(&held_out))
    };
    let (all, held_out) = parts("", "", "");
    let (capped, same) = parts("mix_size: 50", "sampling: 0.5, max_examples: 2", "sampling: 0.5");
    assert_eq!((same, held_out.len()), (held_out.clone(), 4));
    assert!(capped.iter().all(|id| *id >= 100 || all[..2].contains(id)));
    assert_eq!(parts("", "max_validation_examples: 3", "").1, held_out[..3]);
}

#[test]
fn nothing_after_a_cap_or_the_mixtures_end_is_read() {
    for (processor, keys) in [("", "max_examples: 5"), ("mix_size: 5", "sampling: 1")] {
        let yaml = format!("dataprocessor: {{{processor}}}\ndatasets: [{{data_paths: ['DIR/a.jsonl'], {keys}}}]");
        let examples = Job::on_config(&yaml, &[("a.jsonl", numbered(0..9) + "not JSON")]).examples();
        assert_eq!(first_ids(&examples), [0, 1, 2, 3, 4]);
    }
}

fn selected(keys: &str) -> Job {
    let metas = [
        json!({"set": "Github", "year": 2020}),
        json!({"set": "ArXiv", "year": 2020.0}),
        json!(r#"{"set": "Github", "year": "2021"}"#),
        json!({"set": ["Books", "ArXiv"]}),
        json!(null),
    ];
    let rows = (0..).zip(metas).map(|(id, meta)| json!({"input_ids": [id, 1], "meta": meta}));
    Job::on_config(&format!("datasets: [{{data_paths: ['DIR/a.jsonl'], {keys}}}]"), &[("a.jsonl", lines(rows))])
}

#[test]
fn a_nested_field_selects_rows() {
    let cases: [(_, &[u32]); 5] = [
        ("where: {meta.set: Github}", &[0, 2]),
        ("where: {meta.set: [ArXiv, Books]}", &[1, 3]),
        ("where: {meta.set: Github, meta.year: 2021}", &[2]),
        ("where_not: {meta.set: Github}", &[1, 3, 4]),
        ("where: {meta.year: '2020'}, where_not: {meta.set: Github}", &[1]),
    ];
    for (keys, expected) in cases {
        assert_eq!(first_ids(&selected(keys).examples()), expected, "{keys}");
        assert_eq!(selected(keys).training().counts().unwrap().dropped, 0);
    }
    selected("where: {meta.set: github}").is_refused("they have `ArXiv`, `Books`, `Github`");
    selected("where: {meta.sets: Github}").is_refused("`meta.sets`");
    selected("where: {meta.set: ArXiv, meta.year: 2021}")
        .is_refused("leave none of the 5 rows of data set `dataset_1`");
    selected("where: {meta: {set: Github}}").is_refused("write a nested field as");
}

#[test]
fn a_written_mixture_trains_again_and_names_its_sources() {
    let mut job = two_sets("mix_until: a", "sampling: 0.5, split: {train: 0.8, validation: 0.2}", "sampling: 0.5");
    let (data, mixed) = (job.prepare().unwrap(), first_ids(&job.examples()));
    let paths = data.write(job.folder.path()).unwrap();
    let again = |path: &Path, keys| Job::on_config(&format!("datasets: [{{data_paths: [{path:?}], {keys}}}]"), &[]);
    assert_eq!(again(&paths[0], "").training().fingerprint(), data.training.unwrap().fingerprint());
    let of_b = Vec::from_iter(mixed.into_iter().filter(|&id| id >= 100));
    assert_eq!((first_ids(&again(&paths[0], "where: {source: b}").examples()), of_b.len()), (of_b, 8));
    assert_eq!(again(&paths[1], "where: {source: a}").examples().len(), 2);
}

#[test]
fn online_mixing_keeps_the_data_sets_apart_and_packs_each() {
    let mut job = two_sets("type: odm, seed: 3", "sampling: 0.9", "sampling: 0.1, max_examples: 6");
    (job.settings.packing, job.settings.max_seq_length) = (true, Some(4));
    let online = job.training().online().unwrap().clone();
    let shape: Vec<_> = online.pools.iter().map(|pool| (pool.name.as_str(), pool.count(), pool.weight)).collect();
    assert_eq!((online.seed, shape), (3, vec![("a", 10, Some(0.9)), ("b", 6, Some(0.1))]));
    let rows = online.pools[1].select([5, 3, 1]).unwrap().select([0, 2]).unwrap().for_training().unwrap();
    assert_eq!((rows.count(), rows.get(0).unwrap().ids()), (1, &[105, 1, 101, 1][..]));
}

#[test]
fn a_topic_outlives_the_handler_that_removes_its_column() {
    let yaml = "dataprocessor: {type: odm, odm: {auto_categorize_input_column: about}}\n\
                datasets: [{data_paths: ['DIR/a.jsonl'], data_handlers: [{name: remove_columns, arguments: {column_names: [about]}}]}]";
    let rows = [json!({"about": "sky", "input_ids": [1, 2]}), json!({"about": [8, 9], "input_ids": [1, 2]})];
    let mut job = Job::on_config(yaml, &[("a.jsonl", lines(rows))]);
    let pool = job.training().online().unwrap().pools[0].clone();
    assert_eq!(pool.get(0).unwrap().topic(), job.tokenizer.unwrap().encode("sky", true).unwrap());
    assert_eq!(pool.get(1).unwrap().topic(), [8, 9]);
}

#[test]
fn keys_that_cannot_apply_are_refused() {
    let (half, validates) = ("sampling: 0.5", "split: {validation: 1}, max_examples: 1");
    for (processor, a, b, message) in [
        ("mix_by: tokens", "", "", "give each training data set a `sampling`"),
        ("mix_by: token", half, half, "did you mean `tokens`?"),
        ("mix_until: c", half, half, "no data set named `c`"),
        ("mix_until: a", "sampling: 0", "sampling: 1", "no data set named `a` has a share"),
        ("mix_until: a, mix_size: 5", half, half, "keep one"),
        ("mix_size: 0", half, half, "above 0"),
        ("mix_size: 1e12", half, half, "too large to store"),
        ("", "passes: 0", "", "`passes` must be above 0"),
        ("", "passes: 1e15", "", "an epoch would have about"),
        ("", "max_tokens: 1", "", "no example is left of data set `a` for training"),
        ("", validates, "", "`max_examples` applies to the training examples"),
        ("", "plain_text: [text]", "", "true, false or a column"),
        ("odm: {}", "", "", "needs `type: odm`"),
        ("type: odm, streaming: true", "", "", "takes no `streaming`"),
    ] {
        two_sets(processor, a, b).is_refused(message);
    }
}
