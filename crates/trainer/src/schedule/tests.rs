use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::testing::{assert_refused, job, seeded};

fn rates(keys: Value, total: usize) -> Vec<f64> {
    let job = job(keys);
    let schedule = Curve::of(&job).unwrap().over(&job, total);
    (0..total).map(|step| schedule.learning_rate(step)).collect()
}

#[test]
fn every_schedule_gives_the_rates_of_transformers() {
    let cases: Vec<Value> = serde_json::from_str(include_str!("../../tests/schedules.json")).unwrap();
    assert!(cases.len() >= 30);
    for case in cases {
        let expected: Vec<f64> = serde_json::from_value(case["rates"].clone()).unwrap();
        let actual = rates(case["job"].clone(), expected.len());
        let agree = actual.iter().zip(&expected).all(|(actual, expected)| (actual - expected).abs() < 1e-17);
        assert!(agree, "{}: {actual:?} against {expected:?}", case["job"]);
    }
}

#[test]
fn a_constant_schedule_takes_the_warm_up_that_is_asked_for() {
    let keys = json!({"lr_scheduler_type": "constant", "learning_rate": 1, "warmup_steps": 2});
    assert_eq!(rates(keys, 4), [0.0, 0.5, 1.0, 1.0]);
}

#[test]
fn min_lr_is_the_floor_of_every_cosine_schedule() {
    let rates_of = |name: &str, mut keys: Value| {
        (keys["lr_scheduler_type"], keys["learning_rate"], keys["warmup_steps"]) = (name.into(), 1.into(), 2.into());
        rates(keys, 10)
    };
    let (as_key, as_setting) = (json!({"min_lr": 0.25}), json!({"lr_scheduler_kwargs": {"min_lr": 0.25}}));
    for (name, in_transformers) in [
        ("cosine", "cosine_with_min_lr"),
        ("cosine_with_restarts", "cosine_with_min_lr"),
        ("cosine_with_min_lr", "cosine_with_min_lr"),
        ("cosine_warmup_with_min_lr", "cosine_warmup_with_min_lr"),
    ] {
        let expected = rates_of(in_transformers, as_setting.clone());
        assert_eq!(rates_of(name, as_key.clone()), expected, "{name}");
        assert_eq!(rates_of(name, as_setting.clone()), expected, "{name}");
    }
    for (keys, cause) in [
        (json!({"min_lr": 1e-6}), "lr_scheduler_type is linear"),
        (json!({"lr_scheduler_type": "cosine", "min_lr": 1}), "between 0 and learning_rate"),
        (json!({"lr_scheduler_type": "cosine", "min_lr": 0, "lr_scheduler_kwargs": {"min_lr": 0}}), "keep one"),
    ] {
        assert_refused(Curve::of(&job(keys)), cause);
    }
}

#[test]
fn settings_that_do_not_fit_the_schedule_are_refused() {
    for (name, settings, cause) in [
        ("linear", json!({"num_cycles": 2}), "num_cycles"),
        ("cosine", json!({"num_cyles": 2}), "did you mean `num_cycles`?"),
        ("cosine_with_min_lr", json!({}), "either min_lr or min_lr_rate"),
        ("cosine_with_min_lr", json!({"min_lr": 0, "min_lr_rate": 0}), "either min_lr or min_lr_rate"),
        ("cosine_with_min_lr", json!({"min_lr": "-1e-6"}), "min_lr must not be negative"),
        ("cosine_with_min_lr", json!({"min_lr": 0, "warmup_lr_rate": 0}), "cosine_warmup_with_min_lr"),
        ("polynomial", json!({"lr_end": 1}), "must be below learning_rate"),
        ("inverse_sqrt", json!({"timescale": 0}), "above 0"),
        ("cosine", json!({"num_cycles": 1e308}), "too large for float32"),
        ("cosine", json!({"min_lr_rate": 1e30}), "at most 1"),
        ("warmup_stable_decay", json!({}), "num_decay_steps"),
        ("warmup_stable_decay", json!({"num_decay_steps": 1, "decay_type": "cosin"}), "cosine"),
    ] {
        assert_refused(Curve::of(&job(json!({"lr_scheduler_type": name, "lr_scheduler_kwargs": settings}))), cause);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_decaying_schedule_rises_through_its_warm_up_and_then_falls(
        (name, settings) in prop::sample::select(vec![
            ("linear", json!({})),
            ("cosine", json!({})),
            ("polynomial", json!({"power": 2})),
            ("inverse_sqrt", json!({})),
            ("cosine_with_min_lr", json!({"min_lr_rate": 0.1})),
            ("warmup_stable_decay", json!({"num_decay_steps": 7, "warmup_type": "1-sqrt"})),
        ]),
        warmup in 0usize..40,
        total in 1usize..60,
    ) {
        let keys = json!({
            "lr_scheduler_type": name, "lr_scheduler_kwargs": settings, "warmup_steps": warmup, "learning_rate": 1,
        });
        let rates = rates(keys, total);
        let (rising, falling) = rates.split_at(warmup.min(total));
        prop_assert!(rates.iter().all(|rate| (0.0..=1.0).contains(rate)), "{rates:?}");
        prop_assert!(rising.is_sorted_by(|a, b| a < b) && falling.is_sorted_by(|a, b| a >= b), "{rates:?}");
    }
}
