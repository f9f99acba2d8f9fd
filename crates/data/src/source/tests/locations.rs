//! Folders, globs and Hub data sets.

use std::process::Command;

use crate::tests::*;

/// Each file holds one row, whose first id is the file's place in `names`.
fn folder_of(names: &[&str]) -> Job {
    let job = Job::new();
    (0..).zip(names).for_each(|(id, name)| _ = job.write(name, numbered(id..id + 1)));
    job
}

fn at(job: &mut Job, path: &str) -> Vec<u32> {
    job.settings.training_data_path = Some(job.path(path));
    first_ids(&job.examples())
}

fn validation_ids(data: &PreparedData) -> Vec<u32> {
    first_ids(&data.validation[0].in_order().map(Result::unwrap).collect::<Vec<_>>())
}

#[test]
fn a_folder_gives_its_data_files_in_order_of_name() {
    let names = ["b.jsonl", "a.json", "sub/c.jsonl", "README.md", "notes.txt", "state.json", ".d.json", "e.png"];
    let mut job = folder_of(&names);
    assert_eq!(at(&mut job, ""), [1, 0, 2]);
    assert_eq!(at(&mut job, "**/*.jsonl"), [0, 2]);
    for (path, message) in [("*.csv", "no data file matches"), ("missing", "there is no file or folder")] {
        job.settings.training_data_path = Some(job.path(path));
        job.is_refused(message);
    }
}

#[test]
fn splits_are_told_by_name() {
    let mut job = folder_of(&["data/test-0.jsonl", "data/train-0.jsonl", "data/train-1.jsonl", "data/latest.jsonl"]);
    assert_eq!(at(&mut job, ""), [1, 2]);
    job.settings.validation_data_path = job.settings.training_data_path.clone();
    assert_eq!(validation_ids(&job.prepare().unwrap()), [0]);

    let files = [
        ("d/train_gen-0.jsonl", numbered(0..1)),
        ("d/train_sft-0.jsonl", numbered(1..2)),
        ("d/test.jsonl", numbered(2..3)),
    ];
    let config = |more: &str| Job::on_config(&format!("datasets: [{{data_paths: ['DIR/d'], {more}}}]"), &files);
    assert_eq!(first_ids(&config("dataset_split_name: train_sft").examples()), [1]);
    assert_eq!(validation_ids(&config("").prepare().unwrap()), [2]);
    config("dataset_split_name: dev").is_refused("has no split `dev`");
}

/// The Hub is configured by the environment, which tests share, so this one runs itself again in a process of its own.
#[test]
fn a_hub_data_set_is_read_from_the_cache() {
    if std::env::var_os("HF_HUB_OFFLINE").is_none_or(|value| value != "1") {
        let name = "tests::locations::a_hub_data_set_is_read_from_the_cache";
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again.args(["--exact", name]).env("HF_HUB_OFFLINE", "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("1 passed"), "{report}");
        return;
    }
    let names = ["easy/test.jsonl", "easy/train.jsonl", "hard/train.jsonl"];
    let names = names.map(|name| format!("datasets--us--sums/snapshots/abc/{name}"));
    let mut job = folder_of(&names.each_ref().map(String::as_str));
    job.write("datasets--us--sums/refs/main", "abc");
    job.settings.cache_dir = Some(job.folder.path().into());
    job.settings.training_data_path = Some("us/sums/easy".into());
    assert_eq!(first_ids(&job.examples()), [1]);
    job.settings.training_data_path = Some("us/sums".into());
    job.is_refused("several subsets (easy, hard); name one, as us/sums/SUBSET");
}
