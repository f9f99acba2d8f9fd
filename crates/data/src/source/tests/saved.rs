//! Files as data frames, Git and browsers leave them, and files that change while they are read.

use std::time::{Duration, SystemTime};

use indicatif::ProgressBar;

use super::{assert_refused, pairs, read, table};
use crate::source::locate::{Split, locate};
use crate::source::read::{Format, MAX_ROW_BYTES, records};
use crate::tests::*;

const PAIRS: [&str; 2] = ["Is the sea blue?=>Yes,\n\"é\"", "Q=>no"];

#[test]
fn whatever_a_data_frame_saves_gives_its_rows() {
    let json = ["columns", "index", "records", "split", "table", "lists"].map(|orient| format!("{orient}.json"));
    let others = ["nan.jsonl", "brotli.parquet", "zstd.feather", "binary.parquet"];
    for name in json.iter().map(String::as_str).chain(others) {
        assert_eq!(pairs(name, table(name)), PAIRS, "{name}");
    }
    assert_refused(read("nan.jsonl", table("nan.jsonl")).unwrap()[1].0.text("score"), "holds null");
    assert_refused(read("rows.parquet", table("rows.parquet")).unwrap()[0].0.text("raw"), "bytes that are not UTF-8");
    assert_eq!(pairs("a.jsonl", r#"{"input": "NaN \" NaN", "output": -Infinity}"#), ["NaN \" NaN=>-Infinity"]);
    assert_refused(read("values.json", r#"[["q", "a"]]"#), "orient=\"records\"");
}

#[test]
fn a_chat_written_by_to_csv_is_a_list() {
    let chat =
        json!([{"role": "user", "content": "It's \"blue\"?\n"}, {"role": "assistant", "content": "Yes\\\u{a0}é"}]);
    for name in ["chat_pandas.csv", "chat_datasets.csv"] {
        assert_eq!(json!(read(name, table(name)).unwrap()[0].0.list("messages").unwrap()), chat);
    }
    let (row, _) = read("a.csv", "input_ids,labels\n[5 6],[1 2 ... 9]\n").unwrap().remove(0);
    assert_eq!(row.integers("input_ids").unwrap(), [5, 6]);
    assert_refused(row.integers("labels"), "NumPy shortened with `...`");
}

#[test]
fn one_object_is_a_table_only_if_it_holds_rows() {
    let row = json!({"input": "q", "output": "a"});
    for table in [json!({"version": 2, "data": [row, row]}), json!({"pairs": [row, row]}), json!({"x": row, "y": row})]
    {
        assert_eq!(pairs("a.json", format!("{table:#}\n")), ["q=>a"; 2]);
    }
    let chat = json!([{"role": "user", "content": "q"}]);
    for row in [
        json!({"data": chat}),
        json!({"prompt": chat, "completion": chat}),
        json!({"input_ids": [1, 2], "labels": [1, 2]}),
        json!({"input": "q", "examples": [row]}),
        json!({"translation": {"en": "a", "de": "b"}}),
    ] {
        assert_eq!(json!(read("a.json", row.to_string()).unwrap()[0].0.0), row);
    }
    let splits = json!({"train": [row], "test": [row]});
    assert_refused(read("a.json", splits.to_string()), "holds several splits");
    assert_eq!(read("a.jsonl", lines([splits.clone(), splits])).unwrap().len(), 2);
}

#[test]
fn a_table_may_be_larger_than_a_row() {
    let row = format!(r#"{{"text": "{}"}}"#, "a".repeat(MAX_ROW_BYTES / 2 + (1 << 17)));
    assert_eq!(read("a.json", format!(r#"{{"data": [{row}, {row}]}}"#)).unwrap().len(), 2);
}

#[test]
fn numbers_are_text_as_they_were_written() {
    for number in ["1.50", "123456789012345678901234", "1e3", "-0", "2.0", "7"] {
        let expected = [format!("1.5=>{number}")];
        assert_eq!(pairs("a.jsonl", format!(r#"{{"input": 1.5, "output": {number}}}"#)), expected);
        assert_eq!(pairs("a.json", format!(r#"{{"input": {{"0": 1.5}}, "output": {{"0": {number}}}}}"#)), expected);
    }
    let text =
        r#"{"price": 1.50, "messages": [{"role": "assistant", "content": 2.50, "weight": 1.0, "calls": [2.50]}]}"#;
    let (mut row, _) = read("a.jsonl", text).unwrap().remove(0);
    let message = json!({"role": "assistant", "content": "2.50", "weight": 1.0, "calls": [2.5]});
    assert_eq!(json!(row.0), json!({"price": 1.5, "messages": [message]}));
    let price = row.0.shift_remove("price").unwrap();
    row.0.insert("renamed".into(), price);
    assert_eq!(row.text("renamed").unwrap(), "1.50");
}

#[test]
fn a_file_that_is_not_what_its_name_says_is_named_for_what_it_is() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";
    let zip = [&b"PK\x03\x04\x14\0\0\0\x08\0"[..], &[0; 60]].concat();
    let utf16: Vec<u8> = "input,output\nq,a\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for name in ["a.parquet", "a.arrow", "a.jsonl", "a.csv", "a.txt"] {
        assert_refused(read(name, pointer), &format!("{name} is a Git LFS pointer"));
        assert_refused(read(name, "\n<!DOCTYPE html>\n<html>"), "is a web page");
        assert_refused(read(name, &zip), "is a zip file under another name");
    }
    let late_nuls = format!("{}\0\0\0\0\0\n", "A line of prose.\n".repeat(2000));
    for (name, contents, message) in [
        ("a.txt", &b"input,output\nq1,a1\nq2,\"a, b\"\n"[..], "holds a table; rename it"),
        ("a.txt", b"What is it?\tA cat.\nAnd that?\tA dog.\nWhy?\tBecause.\n", "holds a table"),
        ("a.json", b"input;output\nq1;a1\n", "holds a table"),
        ("a.txt", b"{\"text\": \"a\"}\n{\"text\": \"b\"}\n", "holds JSON; rename it to end in .jsonl"),
        ("a.csv", b"[\n {\"text\": \"a\"}]", "holds JSON"),
        ("a.jsonl", b"```json\n{\"a\":\"b\",\"c\":\"d\"}\n{\"a\":\"b\",\"c\":\"d\"}\n", "starts \"```"),
        ("a.txt", &[0; 100], "is full of NUL bytes"),
        ("a.csv", &utf16, "UTF-16 without a byte-order mark"),
        ("a.txt", late_nuls.as_bytes(), "a.txt, line 2001: it holds NUL bytes"),
        ("a.jsonl", &table("rows.parquet"), "holds parquet data"),
        ("a.parquet", b"", "is empty"),
        ("a\x1b[2J\n.txt", &[0; 100], "a\\x1b[2J\\n.txt is full"),
    ] {
        assert_refused(read(name, contents), message);
    }
}

#[test]
fn prose_is_not_taken_for_anything_else() {
    for prose in [
        "Roses, red\nViolets, blue\nSugar, sweet\n",
        "\tOne.\n\tTwo.\n\tThree.\n",
        "[1] A note.\n[2] Another.\n{3}\n",
        "BM is a name.\nIt has 1,000 uses.\nOne\0 is stray.\n",
        "One.\rTwo.\rThree.\r",
    ] {
        assert_eq!(read("a.txt", prose).unwrap().len(), 3, "{prose}");
    }
    let job = Job::on_file("a.txt", "input,output\nq,a\n");
    assert!(locate(&job.path("a.txt"), Split::Train, Some(Format::Text), &job.settings).is_ok());
}

#[test]
fn a_file_that_changes_is_refused_at_its_opening_as_it_is_read_and_at_its_end() {
    let (long, short) = (numbered(0..5000).into_bytes(), numbered(0..2).into_bytes());
    let cases = [("a.jsonl", &long, 0), ("a.jsonl", &long, 1), ("a.jsonl", &short, 2)];
    let parquet = table("rows.parquet");
    for (name, contents, rows_before) in
        cases.into_iter().chain([("a.parquet", &parquet, 0), ("a.parquet", &parquet, 2)])
    {
        let touch = |file: fs::File| file.set_modified(SystemTime::now() + Duration::from_secs(5));
        type Change = fn(fs::File) -> std::io::Result<()>;
        let changes: [(Change, _); 2] =
            [(|file| file.set_len(10), "bytes to 10 since the job started"), (touch, "it has been rewritten")];
        for (change, message) in changes {
            let job = Job::on_file(name, contents);
            let files = locate(&job.path(name), Split::Train, None, &job.settings).unwrap();
            let mut rows = records(&files, &ProgressBar::hidden());
            assert_eq!(rows.by_ref().take(rows_before).filter(Result::is_ok).count(), rows_before);
            change(fs::File::options().write(true).open(job.path(name)).unwrap()).unwrap();
            assert_refused(rows.try_for_each(|record| record?.parse().map(drop)), message);
        }
    }
}
