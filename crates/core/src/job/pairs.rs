//! Keys that decide the same thing. A flag wins over the file, and two from one source are refused.

use std::cmp::Ordering;

use flashover_files::mistake;

use super::{Faults, Interval, Job, PeftMethod};

/// Which source last named a key; a later one has a higher number.
type Sources<'a> = &'a dyn Fn(&str) -> Option<usize>;

impl Job {
    /// Leaves no key in the job that has lost to another, so that what is saved and shown is what applies.
    pub(super) fn settle_pairs(&mut self, sources: Sources, faults: &mut Faults) {
        self.settle_intervals(sources, faults);
        let skips_model = !self.save_final_model;
        for (keys, are_at_odds, why) in [
            (
                ["warmup_steps", "warmup_ratio"],
                self.warmup_steps.0 > 0.0 && self.warmup_ratio > 0.0,
                "both set the warm-up",
            ),
            (
                ["validation_data_path", "validation_split"],
                self.validation_data_path.is_some() && self.validation_split.is_some(),
                "both choose the validation data",
            ),
            (
                ["save_final_model", "save_model_dir"],
                skips_model && self.save_model_dir.is_some(),
                "disagree on saving",
            ),
            (["save_final_model", "push_to_hub"], skips_model && self.push_to_hub, "disagree on saving"),
        ] {
            match self.order_of(keys, sources) {
                _ if !are_at_odds => {}
                Ordering::Less => self.unset(keys[0]),
                Ordering::Greater => self.unset(keys[1]),
                Ordering::Equal => faults.add(mistake!("{} and {} {why}; remove one of them", keys[0], keys[1])),
            }
        }
        // In one source `max_steps` is the usual way to cut a job short, so there it wins.
        if self.order_of(["max_steps", "num_train_epochs"], sources).is_lt() {
            self.unset("max_steps");
        }
        if self.peft_method == PeftMethod::None {
            let overridden = Self::lora_keys().filter(|key| sources(key) < sources("peft_method"));
            overridden.for_each(|key| self.unset(key));
        }
    }

    fn settle_intervals(&mut self, sources: Sources, faults: &mut Faults) {
        for (event, strategy, steps) in self.intervals() {
            let [steps_key, strategy_key] = ["steps", "strategy"].map(|end| format!("{event}_{end}"));
            if strategy == Interval::Steps || steps.0 == 0.0 || !self.is_given(&steps_key) {
                continue;
            }
            // `logging_steps` also spaces evaluations, and `eval_steps` the updates of online mixing.
            let has_other_use = event == "logging" || (event == "eval" && self.data_config_path.is_some());
            match self.order_of([&steps_key, &strategy_key], sources) {
                Ordering::Greater => {
                    *match event {
                        "logging" => &mut self.logging_strategy,
                        "eval" => &mut self.eval_strategy,
                        _ => &mut self.save_strategy,
                    } = Interval::Steps
                }
                _ if has_other_use || !self.is_changed(&steps_key) => {}
                Ordering::Less => self.unset(&steps_key),
                Ordering::Equal => faults.add(mistake!(
                    "{steps_key} is {}, but {strategy_key} is `{strategy}`; remove the one that you do not mean",
                    steps.0
                )),
            }
        }
    }

    /// A key that is not given is less than any that is.
    fn order_of(&self, keys: [&str; 2], sources: Sources) -> Ordering {
        let [first, second] = keys.map(|key| sources(key).filter(|_| self.is_given(key)));
        first.cmp(&second)
    }
}
