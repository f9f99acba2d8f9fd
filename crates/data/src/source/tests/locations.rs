//! Folders and globs.

use std::os::unix::fs::symlink;

use super::assert_refused;
use crate::source::locate::{Split, locate};
use crate::tests::*;

pub(super) fn folder_of(names: &[&str]) -> Job {
    let job = Job::new();
    names.iter().for_each(|name| _ = job.write(name, if name.ends_with("txt") { "Prose." } else { "" }));
    job
}

/// The names of the files, below the job's folder.
fn found(job: &Job, path: &str, split: Split) -> Result<String> {
    let files = locate(&job.path(path), split, None, &job.settings)?;
    let names = files.iter().map(|file| file.path.strip_prefix(job.folder.path()).unwrap().to_str().unwrap());
    Ok(names.collect::<Vec<_>>().join(" "))
}

#[track_caller]
fn trained(job: &Job, path: &str) -> String {
    found(job, path, Split::Train).unwrap()
}

#[test]
fn a_folder_gives_its_data_files_in_order_of_name() {
    let names = ["b.jsonl", "a.json", "sub/c.jsonl", "README.md", "notes.txt", "state.json", ".d.json", "e.png"];
    let job = folder_of(&names);
    assert_eq!(trained(&job, ""), "a.json b.jsonl sub/c.jsonl");
    assert_eq!(trained(&job, "**/*.jsonl"), "b.jsonl sub/c.jsonl");
    assert_eq!(trained(&job, ".*.json"), ".d.json");
    assert_eq!(trained(&job, "*/"), "sub/c.jsonl");
    assert_refused(found(&job, "*.csv", Split::Train), "no data file matches");
    assert_refused(found(&job, "missing", Split::Train), "there is no file or folder");
}

#[test]
fn every_file_of_a_folder_is_read_or_refused_by_name() {
    let with = |extra: &str| found(&folder_of(&["emma.txt", "notes.txt", extra]), "", Split::Train);
    assert_eq!(with("restraint.txt").unwrap(), "emma.txt notes.txt restraint.txt");
    for description in ["metadata.json", "metadata.csv", "LICENSE.txt", "~$emma.txt", "emma.xlsx", "emma.txt.zip"] {
        assert_eq!(with(description).unwrap(), "emma.txt notes.txt");
    }
    assert_refused(with("train_timetable.txt"), "(train_timetable.txt), and files of no split (emma.txt, notes.txt)");
    assert_refused(with("sales.csv"), "both text files (emma.txt, notes.txt) and files of rows (sales.csv)");
    assert_refused(with("more.txt.xz"), "holds more.txt.xz, which cannot be read");
    for unread in ["more.xlsx", "more.zip", "emma.part2.txt.xz", "older/emma.xlsx"] {
        assert_refused(with(unread), &format!("holds {unread}, which cannot be read"));
    }
    assert_eq!(trained(&folder_of(&["emma.txt", "train_timetable.txt"]), "**/*"), "emma.txt train_timetable.txt");
}

#[test]
fn splits_are_told_by_name() {
    let job = folder_of(&["d/Test.jsonl", "d/train_gen-0.jsonl", "d/train_sft-0.jsonl", "d/metadata.json"]);
    assert_eq!(trained(&job, "d"), "d/train_gen-0.jsonl d/train_sft-0.jsonl");
    assert_eq!(found(&job, "d", Split::Named("train_sft")).unwrap(), "d/train_sft-0.jsonl");
    for split in [Split::Validation, Split::TestIfAny, Split::Named("test")] {
        assert_eq!(found(&job, "d", split).unwrap(), "d/Test.jsonl");
    }
    assert_refused(found(&job, "d", Split::Named("dev")), "has no split `dev` (it has test, train)");
    job.write("d/dev.jsonl", "");
    assert_eq!(found(&job, "d", Split::Validation).unwrap(), "d/dev.jsonl");
    job.write("d/train_and_test.jsonl", "");
    assert_refused(found(&job, "d", Split::Train), "files of no split (train_and_test.jsonl)");
}

#[test]
fn training_files_are_never_validation_files() {
    for name in ["train.jsonl", "training/a.jsonl", "data/train-00000-of-00001.jsonl"] {
        assert_refused(found(&folder_of(&[name]), "", Split::Validation), "training rows are not scored");
        assert_eq!(found(&folder_of(&[name]), "", Split::TestIfAny).unwrap(), "");
    }
    assert_eq!(found(&folder_of(&["a.jsonl"]), "", Split::Validation).unwrap(), "a.jsonl");
}

#[test]
fn links_are_followed_and_every_file_is_read_once() {
    let job = folder_of(&["d/a.jsonl", "d/sub/deep/b.jsonl", "elsewhere/c.jsonl", "beside.jsonl"]);
    let links = [("../elsewhere", "d/linked"), ("sub", "d/twin"), ("a.jsonl", "d/z.jsonl"), ("..", "d/sub/loop")];
    for (target, link) in links.into_iter().chain([("..", "d/up"), ("gone", "d/cover.png")]) {
        symlink(target, job.path(link)).unwrap();
    }
    for path in ["d", "d/*", "d/**", "d/**/*", "d/**/*.jsonl"] {
        assert_eq!(trained(&job, path), "d/a.jsonl d/linked/c.jsonl d/sub/deep/b.jsonl", "{path}");
    }
    symlink("unmounted", job.path("d/more")).unwrap();
    assert_refused(found(&job, "d", Split::Train), "d/more: No such file");
    assert_eq!(trained(&job, "d/*.jsonl"), "d/a.jsonl");
}

#[test]
fn a_subfolder_that_cannot_be_read_is_refused() {
    use std::os::unix::fs::PermissionsExt;

    let job = folder_of(&["d/a.jsonl", "d/closed/b.jsonl"]);
    let allow = |mode| fs::set_permissions(job.path("d/closed"), fs::Permissions::from_mode(mode)).unwrap();
    allow(0o000);
    let (is_root, outcome) = (fs::read_dir(job.path("d/closed")).is_ok(), found(&job, "d", Split::Train));
    allow(0o700);
    match is_root {
        true => assert_eq!(outcome.unwrap(), "d/a.jsonl d/closed/b.jsonl"),
        false => assert_refused(outcome, "d/closed: Permission denied"),
    }
}

#[test]
fn what_runs_write_is_not_data() {
    let written =
        ["training_logs.jsonl", "skipped_rows.jsonl", "checkpoint-2/x.json", "merges.txt", "train_dataset/a.jsonl"];
    for output in ["d/out", "d"] {
        let mut job = folder_of(&["d/a.jsonl", "d/older/trainer_state.json", "d/older/scores.json"]);
        written.iter().for_each(|name| _ = job.write(&format!("{output}/{name}"), ""));
        job.settings.outputs = vec![job.path(&format!("d/../{output}")).into(), job.path("absent").into()];
        for path in ["d", "d/**/*", "d/*"] {
            assert_eq!(trained(&job, path), "d/a.jsonl", "{path} with {output}");
        }
        assert_eq!(trained(&job, &format!("{output}/train_dataset")), format!("{output}/train_dataset/a.jsonl"));
    }
    let mut job = folder_of(&["d/runs/a.jsonl", "training_logs.jsonl"]);
    job.settings.outputs = vec![job.path("").into()];
    assert_eq!(trained(&job, "d"), "d/runs/a.jsonl");
}

#[test]
fn a_clone_is_read_by_the_configs_of_its_readme() {
    let job = folder_of(&["d/x/a.jsonl", "d/y/b.jsonl"]);
    let configs = |more: &str| format!("---\nconfigs:\n- {{config_name: one, data_files: x/*}}\n{more}\n---\n");
    job.write("d/README.md", configs(""));
    assert_eq!(trained(&job, "d"), "d/x/a.jsonl");
    job.write("d/README.md", configs("- {config_name: 2, data_dir: y}\n- {config_name: lost, data_files: z/*}"));
    assert_refused(found(&job, "d", Split::Train), "has several subsets (one, 2, lost)");
    assert_eq!(trained(&job, "d/2"), "d/y/b.jsonl");
    assert_refused(found(&job, "d/lost", Split::Train), "names z/*, but there is no such file");
}
