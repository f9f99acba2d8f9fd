//! Hub data sets, read from the cache.

use std::process::Command;

use super::locations::folder_of;
use super::{assert_refused, table};
use crate::source::locate::{Split, locate};
use crate::tests::*;

const SNAPSHOT: &str = "datasets--us--sums/snapshots/abc";

/// The Hub is configured by the environment, which tests share, so a test runs itself again in a process of its own.
fn is_offline(test: &str) -> bool {
    if std::env::var_os("HF_HUB_OFFLINE").is_some_and(|value| value == "1") {
        return true;
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    let output = again.args(["--exact", &format!("source::tests::hub::{test}")]).env("HF_HUB_OFFLINE", "1").output();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(report.contains("1 passed"), "{report}");
    false
}

fn cached(names: &[&str]) -> Job {
    let names: Vec<_> = names.iter().map(|name| format!("{SNAPSHOT}/{name}")).collect();
    let mut job = folder_of(&names.iter().map(String::as_str).collect::<Vec<_>>());
    job.write("datasets--us--sums/refs/main", "abc");
    job.settings.cache_dir = Some(job.folder.path().into());
    job
}

fn found(job: &Job, name: &str, split: Split) -> Result<Value> {
    let files = locate(name, split, None, &job.settings)?;
    Ok(files.iter().map(|file| file.path.strip_prefix(job.path(SNAPSHOT)).unwrap().to_str().unwrap()).collect())
}

#[test]
fn each_config_and_split_has_the_files_that_datasets_loads() {
    if !is_offline("each_config_and_split_has_the_files_that_datasets_loads") {
        return;
    }
    for layout in String::from_utf8(table("layouts.jsonl")).unwrap().lines() {
        let layout: Value = serde_json::from_str(layout).unwrap();
        let names: Vec<_> = layout["names"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
        let job = cached(&names);
        job.write(&format!("{SNAPSHOT}/README.md"), layout["readme"].as_str().unwrap());
        if layout["subsets"].get("").is_none() {
            assert_refused(found(&job, "us/sums", Split::Train), "several subsets (all, sums); name one, as us/sums/");
            assert_refused(found(&job, "us/sums/al", Split::Train), "no subset `al`; did you mean `all`?");
        }
        for (subset, splits) in layout["subsets"].as_object().unwrap() {
            let name = format!("us/sums/{subset}");
            for (split, files) in splits.as_object().unwrap() {
                assert_eq!(&found(&job, &name, Split::Named(split)).unwrap(), files, "{split} of {subset}: {layout}");
            }
            match splits.get("train") {
                Some(files) => assert_eq!(&found(&job, &name, Split::Train).unwrap(), files, "{layout}"),
                None => assert_refused(found(&job, &name, Split::Train), "(it has train_gen, train_sft)"),
            }
        }
    }
}

#[test]
fn without_configs_a_subset_is_a_folder() {
    if is_offline("without_configs_a_subset_is_a_folder") {
        let job = cached(&["easy/test.jsonl", "easy/train.jsonl", "hard/train.jsonl"]);
        assert_eq!(found(&job, "us/sums/easy", Split::Train).unwrap(), json!(["easy/train.jsonl"]));
        assert_refused(
            found(&job, "us/sums", Split::Train),
            "several subsets (easy, hard); name one, as us/sums/SUBSET",
        );
    }
}

#[test]
fn a_partial_copy_is_refused() {
    if is_offline("a_partial_copy_is_refused") {
        let job = cached(&["data/train-00000-of-00002.jsonl"]);
        assert_refused(found(&job, "us/sums", Split::Train), "is partial: it has 1 of the 2 files of data/train");
        let job = cached(&["a.jsonl"]);
        job.write("datasets--us--sums/trees/abc.json", json!({"files": {"a.jsonl": {}, "b.jsonl": {}}}).to_string());
        assert_refused(found(&job, "us/sums", Split::Train), "is partial: it lacks b.jsonl");
    }
}
