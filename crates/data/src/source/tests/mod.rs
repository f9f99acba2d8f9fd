//! `fixtures/tables/make_saved.py` records what pandas and datasets write and load.

mod formats;
mod hub;
mod locations;
mod saved;
mod tables;

use indicatif::ProgressBar;

use crate::source::locate::{Split, locate};
use crate::source::read::records;
use crate::source::row::Row;
use crate::tests::*;

fn table(name: &str) -> Vec<u8> {
    fs::read(fixture("tables").join(name)).unwrap()
}

/// The rows of one file, each with its line or row.
fn read(name: &str, contents: impl AsRef<[u8]>) -> Result<Vec<(Row, u64)>> {
    let job = Job::new();
    let files = locate(&job.write(name, contents), Split::Train, None, &job.settings)?;
    let rows = records(&files, &ProgressBar::hidden()).map(|record| record?.parse());
    rows.map(|row| row.map(|(row, place)| (row, place.number()))).collect()
}

/// Each row's `input` and `output`, with `=>` between.
#[track_caller]
fn pairs(name: &str, contents: impl AsRef<[u8]>) -> Vec<String> {
    let pair = |row: &Row| Ok(format!("{}=>{}", row.text("input")?, row.text("output")?));
    let pairs = read(name, &contents).and_then(|rows| rows.iter().map(|(row, _)| pair(row)).collect());
    pairs.unwrap_or_else(|error| panic!("{error:#} in {name}: {:.200}", String::from_utf8_lossy(contents.as_ref())))
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, with: &str) {
    let Err(error) = outcome else { panic!("accepted, and should have said {with:?}") };
    assert!(format!("{error:#}").contains(with), "said {error:#}, and not {with:?}");
    assert!(flashover_files::is_mistake(&error), "not the user's mistake: {error:#}");
}
