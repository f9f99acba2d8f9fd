//! Seeded sequences of reruns, edits and changed keys against one folder. None may delete work, revive an abandoned
//! run, or write a card that misstates what was trained.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::checkpoints::{append, checkpoints, files_under};
use crate::sandbox::Sandbox;

/// `FLASHOVER_SEQUENCES` sets another number.
const SEQUENCES: u64 = 8;
const ACTIONS: usize = 16;
const JOB: &str = "train job.json --lr_scheduler_type constant --warmup_steps 0 --per_device_train_batch_size 1";

/// The learning rate of each step, which is all that sets one model here apart from another.
type History = Vec<&'static str>;

#[derive(Debug)]
struct Job {
    rate: &'static str,
    steps: usize,
    /// The step of a checkpoint to resume, with 0 for afresh.
    from: Option<usize>,
    saves: bool,
    has_limit: bool,
}

struct Folder {
    sandbox: Sandbox,
    /// Where the final model goes.
    model: &'static str,
    /// That of the run that was last started.
    history: History,
    /// The weights that each history has been seen to give.
    weights: BTreeMap<History, Vec<u8>>,
    notes: Vec<String>,
    /// What has been done, for the message of a failure.
    story: String,
}

impl Folder {
    fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        ["out", "tuned"].into_iter().flat_map(|folder| files_under(&self.sandbox.path(folder))).collect()
    }

    fn edit_a_card(&mut self, random: &mut SmallRng) {
        let cards: Vec<_> = self.files().into_keys().filter(|path| path.ends_with("README.md")).collect();
        let Some(card) = cards.choose(random).and_then(|path| path.to_str()) else { return };
        self.notes.push(format!("Note {}.\n", self.notes.len()));
        self.story += &format!("edit {card}\n");
        append(&self.sandbox, card, self.notes.last().unwrap());
    }

    /// As if the last run had been killed before it saved that.
    fn lose_the_last_checkpoint(&mut self) {
        let Some(step) = checkpoints(&self.sandbox).pop() else { return };
        let card = self.sandbox.read(&format!("out/checkpoint-{step}/README.md"));
        self.notes.iter_mut().filter(|note| card.contains(&**note)).for_each(String::clear);
        self.story += &format!("remove checkpoint-{step}\n");
        fs::remove_dir_all(self.sandbox.path(&format!("out/checkpoint-{step}"))).unwrap();
        let _ = fs::remove_file(self.sandbox.path("out/.complete"));
    }

    /// Says whether the job was accepted.
    fn train(&mut self, job: &Job) -> bool {
        let resume = match job.from {
            None => "true".to_owned(),
            Some(0) => "false".to_owned(),
            Some(step) => format!("out/checkpoint-{step}"),
        };
        let saving = if job.saves { "--save_strategy steps --save_steps 2" } else { "" };
        let limit = if job.saves && job.has_limit { "--save_total_limit 1" } else { "" };
        let keys = format!("--learning_rate {} --max_steps {} --resume_from_checkpoint {resume}", job.rate, job.steps);
        let before = self.files();
        let ran = self.sandbox.run(&format!("{JOB} {keys} {saving} {limit} --save_model_dir {}", self.model));
        self.story += &format!("{job:?}: {:?}\n", ran.status);
        if ran.status == Some(1) {
            let says_how = ran.stderr.contains("resume_from_checkpoint to false");
            assert!(says_how && job.from != Some(0) && self.files() == before, "{}{}", self.story, ran.stderr);
            return false;
        }
        assert_eq!(ran.status, Some(0), "{}{}", self.story, ran.stderr);
        let first = job.steps - ran.stderr.matches("{'loss': ").count();
        self.check_nothing_is_revived(job, first);
        self.check_cards();
        self.check_nothing_is_deleted(&before, !limit.is_empty());
        true
    }

    /// The job took its steps after `first`.
    fn check_nothing_is_revived(&mut self, job: &Job, first: usize) {
        assert!(first <= self.history.len() && job.from.is_none_or(|from| from == first), "{}", self.story);
        self.history.truncate(first);
        self.history.resize(job.steps, job.rate);
        assert_eq!(self.history.last(), Some(&job.rate), "{}", self.story);
        for (folder, step) in self.saved_models() {
            let found = fs::read(self.sandbox.path(&format!("{folder}/model.safetensors"))).unwrap();
            let history = self.history.get(..step).expect(&self.story);
            self.weights.entry(history.to_vec()).or_insert(found.clone());
            let alike = self.weights.iter().filter(|(_, weights)| **weights == found);
            assert!(alike.map(|(history, _)| &history[..]).eq([history]), "{folder}: {}", self.story);
        }
    }

    fn check_cards(&self) {
        for (folder, step) in self.saved_models() {
            let (mut spans, mut last) = (Vec::new(), 0);
            for span in self.history[..step].chunk_by(PartialEq::eq) {
                spans.push(format!("{} in steps {} to {}", span[0], last + 1, last + span.len()));
                last += span.len();
            }
            let rates = if spans.len() == 1 { self.history[0].to_owned() } else { spans.join(", ") };
            let spare = fs::read_to_string(self.sandbox.path(&format!("{folder}/README.flashover.md")));
            let card = spare.unwrap_or_else(|_| self.sandbox.read(&format!("{folder}/README.md")));
            let rows = [format!("| learning_rate | {rates} |"), format!("| Steps | {step} of ")];
            assert!(rows.iter().all(|row| card.contains(row)), "{}{rows:?}\n{card}", self.story);
        }
    }

    /// Only weights that the present model was trained on from may go: as a final model, or under a limit.
    fn check_nothing_is_deleted(&self, before: &BTreeMap<PathBuf, Vec<u8>>, has_limit: bool) {
        let after = self.files();
        let remaining: BTreeSet<_> = after.values().collect();
        for (path, lost) in
            before.iter().filter(|(path, it)| path.ends_with("model.safetensors") && !remaining.contains(it))
        {
            let is_passed = self.weights.iter().any(|(history, it)| it == lost && self.history.starts_with(history));
            let is_final = *path == self.sandbox.path(self.model).join("model.safetensors");
            assert!(is_passed && (is_final || has_limit), "{} is lost: {}", path.display(), self.story);
        }
        let cards: String = after
            .iter()
            .filter(|(it, _)| it.ends_with("README.md"))
            .map(|(_, it)| String::from_utf8_lossy(it))
            .collect();
        assert!(self.notes.iter().all(|note| cards.contains(note)), "{}", self.story);
    }

    /// The folders of the final model and the checkpoints, with their steps.
    fn saved_models(&self) -> Vec<(String, usize)> {
        let checkpoints = checkpoints(&self.sandbox).into_iter().map(|step| (format!("out/checkpoint-{step}"), step));
        checkpoints.chain([(self.model.to_owned(), self.history.len())]).collect()
    }
}

#[test]
fn no_sequence_of_actions_loses_work_revives_a_run_or_misstates_a_card() {
    let count = std::env::var("FLASHOVER_SEQUENCES").map_or(SEQUENCES, |count| count.parse().unwrap());
    let (mut outcomes, mut weights) = (BTreeSet::new(), BTreeMap::new());
    for seed in 0..count {
        let (random, sandbox) = (&mut SmallRng::seed_from_u64(seed), Sandbox::with_fixture("llama"));
        let (model, story) = (if seed % 2 == 0 { "out" } else { "tuned" }, format!("seed {seed}\n"));
        let mut folder = Folder { sandbox, model, history: Vec::new(), weights, notes: Vec::new(), story };
        for action in 0..ACTIONS {
            let from = match if action == 0 { 9 } else { random.random_range(0..10) } {
                0 | 1 => {
                    folder.edit_a_card(random);
                    continue;
                }
                2 => {
                    folder.lose_the_last_checkpoint();
                    continue;
                }
                3 | 4 => Some(0),
                5 => checkpoints(&folder.sandbox).choose(random).copied(),
                _ => None,
            };
            let (rate, steps) = (*["0.003", "0.01"].choose(random).unwrap(), 2 * random.random_range(1..=3));
            let job = Job { rate, steps, from, saves: random.random_ratio(2, 3), has_limit: random.random_ratio(1, 3) };
            outcomes.insert(folder.train(&job));
        }
        weights = folder.weights;
    }
    assert!(outcomes.len() == 2 && weights.len() > 6, "too little was tried");
}
