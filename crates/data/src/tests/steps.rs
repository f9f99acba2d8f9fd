//! Epochs, resuming and the fingerprint.

use std::sync::Arc;

use proptest::prelude::*;

use super::*;
use crate::corpus::training::STREAM_WINDOW;
use crate::{Dealing, RandomSampling, RoundRobinDealing, Sampling, SequentialSampling, Step, StepSize};

fn job(rows: String, streaming: bool) -> Job {
    let yaml = format!("{{dataprocessor: {{streaming: {streaming}}}, datasets: [{{data_paths: ['DIR/a.jsonl']}}]}}");
    Job::on_config(&yaml, &[("a.jsonl", rows)]).with(|settings| settings.max_steps = Some(10))
}

fn shuffled(data: &TrainingData, size: StepSize, from: usize, count: usize) -> Vec<Step> {
    data.steps(size, Arc::new(RandomSampling { seed: 42 }), from).take(count).map(Result::unwrap).collect()
}

fn ids(steps: &[Step]) -> Vec<u32> {
    first_ids(steps.iter().flat_map(|step| &step.micro_batches).flatten())
}

/// Checkpoints depend on these orders. Changing them needs a new version of the fingerprint.
#[test]
fn a_seed_gives_the_same_orders_in_every_release() {
    assert_eq!(RandomSampling { seed: 42 }.order(8, 0), [4, 2, 5, 1, 7, 0, 6, 3]);
    assert_eq!(RandomSampling { seed: 42 }.order(8, 1), [6, 1, 3, 7, 5, 2, 0, 4]);
}

#[test]
fn the_last_partial_step_is_kept_and_stays_in_its_epoch() {
    for (streaming, share) in [(false, 0.8), (true, 0.1)] {
        let mut job = job(numbered(0..5), streaming);
        let (data, size) = (job.training(), StepSize::new(1, 4));
        assert_eq!(data.steps_per_epoch(size), (!streaming).then_some(2));
        let steps: Vec<_> = data.steps(size, Arc::new(SequentialSampling), 0).take(4).map(Result::unwrap).collect();
        let outline: Vec<_> =
            steps.iter().map(|step| (step.micro_batches.len(), step.epoch, step.ends_epoch)).collect();
        assert_eq!(outline, [(4, share, false), (1, 1.0, true), (4, 1.0 + share, false), (1, 2.0, true)]);
        assert_eq!(ids(&steps), [0, 1, 2, 3, 4, 0, 1, 2, 3, 4]);
    }
}

#[test]
fn three_rows_on_two_ranks_are_each_used_once_and_one_rank_idles() {
    let steps = job(numbered(0..3), false).training().steps(StepSize::new(1, 2), Arc::new(SequentialSampling), 0);
    let dealt = |step: Step| {
        let totals = (step.example_count(), step.token_count(), step.target_count());
        let shares = RoundRobinDealing.deal(step.micro_batches, 2, false);
        (totals, shares.iter().map(|share| first_ids(share.iter().flatten())).collect::<Vec<_>>())
    };
    let steps: Vec<_> = steps.take(2).map(Result::unwrap).map(dealt).collect();
    assert_eq!(steps, [((2, 4, 2), vec![vec![0], vec![1]]), ((1, 2, 1), vec![vec![2], vec![]])]);
}

#[test]
fn a_run_resumed_in_its_second_epoch_goes_on_in_the_same_order() {
    for streaming in [false, true] {
        let steps = |from| shuffled(&job(numbered(0..8), streaming).training(), StepSize::new(2, 1), from, 12 - from);
        let whole = steps(0);
        assert_eq!(steps(6), whole[6..]);
        assert_ne!(ids(&whole[..4]), ids(&whole[4..8]));
    }
}

#[test]
fn a_stream_is_not_read_ahead_and_reports_a_late_mistake() {
    let rows = numbered(0..1000).repeat(2 * STREAM_WINDOW / 1000 + 1);
    let mut job = job(rows.clone() + "oops", true);
    let data = job.training();
    let mut steps = data.steps(StepSize::new(1000, 1), Arc::new(SequentialSampling), 0);
    assert_eq!(ids(&[steps.next().unwrap().unwrap()]), Vec::from_iter(0..1000));
    let error = steps.take(20).find_map(Result::err).unwrap();
    assert!(error.to_string().contains(&format!("a.jsonl, line {}", rows.lines().count() + 1)), "{error}");
}

#[test]
fn the_fingerprint_follows_the_tokens_and_not_the_file() {
    let fingerprint = |rows: String, streaming| job(rows, streaming).training().fingerprint();
    assert_eq!(fingerprint(numbered(0..3), false), fingerprint(numbered(0..3).replace('\n', "\r\n\r\n"), false));
    for streaming in [false, true] {
        let original = fingerprint(numbered(0..3), streaming);
        assert_eq!(fingerprint(numbered(0..3), streaming), original);
        for other in [numbered(1..4), numbered(1..3) + &numbered(0..1), numbered(0..3).replace("-100,1", "-100,2")] {
            assert_ne!(fingerprint(other, streaming), original);
        }
    }
}

#[test]
fn a_saved_date_keeps_chats_the_same() {
    let chat = json!({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]});
    let on =
        |date| Job::on_rows([chat.clone()]).with(|settings| settings.template_date = date).training().fingerprint();
    let today = crate::TemplateDate::now();
    assert_eq!(on(today), on(serde_json::from_value(json!(today)).unwrap()));
    assert_ne!(on(today), on(serde_json::from_value(json!("2001-02-03T04:05:06")).unwrap()));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_epoch_has_each_example_once_from_wherever_it_starts(
        (rows, batch_size, accumulation, from) in (1..40u32, 1..5usize, 1..4usize, 0..30usize),
        streaming: bool,
    ) {
        let mut job = job(numbered(0..rows), streaming);
        let (data, size) = (job.training(), StepSize::new(batch_size, accumulation));
        let per_epoch = (rows as usize).div_ceil(batch_size * accumulation);
        let steps = shuffled(&data, size, 0, from + 2 * per_epoch);
        for epoch in steps.chunks_exact(per_epoch) {
            let mut seen = ids(epoch);
            seen.sort();
            prop_assert_eq!(seen, Vec::from_iter(0..rows));
            prop_assert_eq!(epoch.iter().position(|step| step.ends_epoch), Some(per_epoch - 1));
        }
        prop_assert_eq!(&shuffled(&data, size, from, 2 * per_epoch), &steps[from..]);
    }
}
