//! The same rows give the same examples in every format, however the file was saved.

use std::io::Write;

use proptest::prelude::*;

use super::table;
use crate::source::read::MAX_ROW_BYTES;
use crate::tests::*;

const SHOWN: [&str; 2] = ["Is the sea blue?⟦ Yes,\n\"é\"<|end|>⟧", "Q⟦ no<|end|>⟧"];

fn rows() -> [Value; 2] {
    [json!({"input": "Is the sea blue?", "output": "Yes,\n\"é\""}), json!({"input": "Q", "output": "no"})]
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn texts() -> Vec<(&'static str, String)> {
    let csv = |separator| format!("input{0}output\nIs the sea blue?{0}\"Yes,\n\"\"é\"\"\"\n{0}\nQ{0}no\n", separator);
    vec![
        ("rows.jsonl", lines(rows())),
        ("lines.json", lines(rows())),
        ("list.JSON", format!("{:#}", json!(rows()))),
        ("indented.jsonl", format!("{:#}\n{:#}", rows()[0], rows()[1])),
        ("rows.csv", csv(",")),
        ("semicolons.csv", csv(";")),
        ("rows.tsv", csv("\t")),
    ]
}

#[test]
fn every_format_and_compression_gives_the_same_examples() {
    let tables = ["rows.parquet", "file.arrow", "stream.arrow"].map(|name| (name, table(name)));
    for (name, bytes) in texts().into_iter().map(|(name, text)| (name, text.into_bytes())).chain(tables) {
        let (first, second) = bytes.split_at(bytes.len() / 2);
        let two_members = [gzip(first), gzip(second)].concat();
        for (suffix, bytes) in [(".gz", two_members), (".zst", zstd::encode_all(&*bytes, 1).unwrap()), ("", bytes)] {
            assert_eq!(Job::on_file(&format!("{name}{suffix}"), bytes).shown(), SHOWN, "{name}{suffix}");
        }
    }
}

#[test]
fn marks_line_ends_blank_lines_and_utf16_change_nothing() {
    for (name, text) in texts() {
        let windows = format!("\u{feff}\r\n{}\r\n \r\n", text.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [windows.as_bytes(), &utf16, text.trim_end().as_bytes()] {
            assert_eq!(Job::on_file(name, bytes).shown(), SHOWN, "{name}");
        }
    }
}

#[test]
fn a_line_separator_inside_a_string_does_not_end_the_row() {
    let row = "{\"input\": \"a\u{2028}b\", \"output\": \"c\"}\r\n";
    let file = format!("\u{feff}{row}{row}\r\n{row}");
    assert_eq!(Job::on_file("rows.jsonl", &file).shown(), ["a\u{2028}b⟦ c<|end|>⟧"; 3]);
    Job::on_file("rows.jsonl", file + "{\"input\": oops}").is_refused("rows.jsonl, line 5: the row is not valid JSON");
}

#[test]
fn text_has_a_row_for_each_line() {
    let mut job = Job::on_file("notes.txt", "\u{feff}The sky\r\n\r\nThe sea").with(|settings| {
        (settings.dataset_text_field, settings.padding_free) = (Some("text".into()), true);
    });
    assert_eq!(job.shown(), ["The⟦ sky<|end|>⟧", "The⟦ sea<|end|>⟧"]);
}

#[test]
fn nested_columns_of_parquet_are_read() {
    let chats = fs::read_to_string(fixture("chats.jsonl")).unwrap();
    let case: Value = serde_json::from_str(chats.lines().nth(1).unwrap()).unwrap();
    assert_eq!(
        Job::on_file("chat.parquet", table("chat.parquet")).shown(),
        Job::on_rows([case["row"].clone()]).shown()
    );
}

#[test]
fn damaged_files_are_refused_by_name_and_line() {
    let good = "{\"input\": \"a\", \"output\": \"b\"}\n";
    let text = |name, text: String, message| (name, text.into_bytes(), message);
    let cases = [
        text("a.jsonl", String::new(), "a.jsonl has no rows"),
        text("a.json", "[ ]".into(), "a.json has no rows"),
        text("a.csv", "input,output\n".into(), "a.csv has no rows"),
        text("a.jsonl", format!("{good}{{\"input\": \"a\n{good}"), "a.jsonl, line 2: the row is not valid JSON"),
        text("a.jsonl", format!("{good}{{\"input\": 1\n{good}"), "a.jsonl, line 2: the row is not valid JSON"),
        text("a.jsonl", format!("{good}\n\"text\"\n"), "a.jsonl, line 3: a row should be a JSON object"),
        text("a.json", format!("[{good},"), "a.json, line 2: the file ends before its list does"),
        text(
            "a.csv",
            "input,output\n\"a\nb\",c\nd,e,f\n".into(),
            "a.csv, line 4: the row has 3 cells and the header 2",
        ),
        text("a.csv", "input,output\r\n\r\na,b\r\nd\r\n".into(), "a.csv, line 4: the row has 1 cells"),
        text("a.csv", "input,input\na,b\n".into(), "a.csv, line 1: the header names `input` twice"),
        text("a.parquet", good.into(), "a.parquet"),
        text("a.xlsx", good.into(), "cannot tell the format of"),
        ("a.jsonl", b"{\"input\": \"\xe9\"}".to_vec(), "a.jsonl, line 1: the text is not UTF-8"),
        ("a.jsonl.gz", gzip(good.as_bytes())[..20].to_vec(), "a.jsonl.gz, line 1: cannot read the file"),
    ];
    for (name, bytes, message) in cases {
        Job::on_file(name, bytes).is_refused(message);
    }
}

#[test]
fn rows_past_the_limits_are_refused() {
    let huge = "a".repeat(MAX_ROW_BYTES + (1 << 18));
    for (name, start) in [("a.jsonl", "\n{\"input\": \""), ("a.csv", "input,output\n\""), ("a.txt", "\n")] {
        let mut job = Job::on_file(name, format!("{start}{huge}"));
        job.settings.dataset_text_field = Some("text".into());
        job.is_refused("line 2: the row is larger than the limit of 16 MiB");
    }
    Job::on_file("a.json", format!("{{\"a\": {}", "[".repeat(100_000))).is_refused("past the limit of 64 levels");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn json_rows_are_cut_where_they_end(outputs in prop::collection::vec(r#"a[\[\]{}"\\,\n é]{1,8}"#, 1..5), form in 0..3usize) {
        let rows: Vec<_> = outputs.iter().map(|output| json!({"prompt": "Q", "completion": output, "more": [{}]})).collect();
        let forms = [lines(rows.clone()), json!(rows).to_string(), format!("{:#}", json!(rows))];
        let expected: Vec<_> = outputs.iter().map(|output| format!("Q⟦{output}<|end|>⟧")).collect();
        prop_assert_eq!(Job::on_file("rows.json", &forms[form]).shown(), expected);
    }

    #[test]
    fn a_changed_byte_gives_examples_or_a_refusal(which in 0..10usize, at: prop::sample::Index, byte: u8) {
        let tables = ["rows.parquet", "file.arrow", "stream.arrow"].map(|name| (name, table(name)));
        let mut files = texts().into_iter().map(|(name, text)| (name, text.into_bytes())).chain(tables);
        let (name, mut bytes) = files.nth(which).unwrap();
        *at.get_mut(&mut bytes) = byte;
        if let Err(error) = Job::on_file(name, bytes).prepare() {
            prop_assert!(flashover_files::is_mistake(&error) && format!("{error:#}").contains(name), "{error:#}");
        }
    }
}
