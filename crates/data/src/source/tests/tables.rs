//! CSV and TSV: quotation marks, and what people leave above the header.

use proptest::prelude::*;

use super::{assert_refused, pairs, read, table};
use crate::tests::seeded;

#[test]
fn a_quote_left_open_is_refused_where_it_opens() {
    for (rows, message) in [
        ("q1,\"Open\nq2,a2\nq3,a3\n", "line 2: a quotation mark opens a cell and never closes"),
        ("q1,a1\n\n\"q\n2\",\"Open\nq3,a3", "line 5: a quotation mark opens a cell and never closes"),
        ("q1,\"Open\nq2,a2\nq3,\"a3\"\n", "line 2: a quotation mark opens a cell, and the next one is not at the"),
        ("q1,a1\nq2,\"Hi\" she said\n", "line 3: a quotation mark opens a cell, and the next one is not at the"),
        ("q1,a1\n\"", "line 3: a quotation mark opens a cell and never closes"),
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            assert_refused(read("a.csv", format!("input,output\n{rows}").replace('\n', line_end)), message);
        }
    }
    assert_eq!(pairs("a.csv", "input,output\n5\" nails,say \"hi\"\n"), ["5\" nails=>say \"hi\""]);
}

#[test]
fn marks_between_tabs_are_text_unless_the_file_quotes_its_cells() {
    let tsv = |rows: &str| pairs("a.tsv", format!("input\toutput\n{rows}"));
    assert_eq!(tsv("q1\t\"Open\nq2\ta2\n"), ["q1=>\"Open", "q2=>a2"]);
    assert_eq!(tsv("q1\t\"Hello\"\r\nq2\t\"Hi,\" she said\r\n"), ["q1=>\"Hello\"", "q2=>\"Hi,\" she said"]);
    assert_eq!(tsv("\"Open\ta1\nq2\tClose\"\n"), ["\"Open=>a1", "q2=>Close\""]);
    assert_eq!(tsv("q1\t\"Hello\"\nq2\tsay \"hi\"\n"), ["q1=>\"Hello\"", "q2=>say \"hi\""]);
    assert_eq!(tsv("q1\t\"a, b\"\nq2\t\"say \"\"hi\"\"\"\n"), ["q1=>a, b", "q2=>say \"hi\""]);
    assert_eq!(pairs("a.tsv", "\"input\"\t\"output\"\n\"q\"\t\"a\"\n"), ["q=>a"]);
    assert_eq!(pairs("a.tsv", table("pandas.tsv")), ["Is the sea blue?=>Yes,\n\"é\"", "Q=>no"]);
    assert_eq!(read("a.tsv", "text\nOne, two\nThree, four\n").unwrap()[1].0.text("text").unwrap(), "Three, four");
}

#[test]
fn marks_between_tabs_that_read_both_ways_are_refused() {
    for rows in ["q2\t\"Hello\"\n", "q2\t\"Open\nq3\tClose\"\n"] {
        let text = format!("input\toutput\nq1\ta1\n{rows}");
        assert_refused(
            read("a.tsv", &text),
            "a.tsv, line 3: the quotation marks around a cell may be part of its text",
        );
        assert_eq!(pairs("a.csv", &text).len(), 2);
    }
}

#[test]
fn what_lies_above_the_header_is_passed_over() {
    let aboves = [
        "My data\n",
        "Sheet1|\n|\n",
        "|\n|\n\n",
        "sep=|\n",
        "\"sep=|\"\nReport\n",
        "#TYPE System.Management.Automation.PSCustomObject\n",
        "# Exported: May 3, 2024\n# Source: us\n",
        "Exported|2024-05-03\nRows|2\n\n",
        "Questions, with answers for 2024.\n\n",
    ];
    for above in aboves {
        for (name, separator) in [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.csv", "|")] {
            let text = format!("{above}Input| OUTPUT \nred|green\nsky|blue\n").replace('|', separator);
            assert_eq!(pairs(name, &text), ["red=>green", "sky=>blue"], "{text}");
            assert_eq!(read(name, &text).unwrap()[0].1, above.lines().count() as u64 + 2);
        }
    }
    for above in ["", "My data\n\n", "#TYPE Notes\n"] {
        let rows = read("a.csv", format!("{above}text\nred; green\nsky; blue\n")).unwrap();
        assert_eq!(rows[0].0.text("text").unwrap(), "red; green");
    }
}

#[test]
fn a_header_is_not_taken_for_a_title() {
    for text in ["input,output\n\nq,a\n", "#,input,output\none,q,a\n", ",input,output,\n0,q,a\n", "input, output\nq, a"]
    {
        assert_eq!(pairs("a.csv", text), ["q=>a"]);
    }
    assert_eq!(pairs("a.csv", "input,output\nq,a\n\u{feff}input,output\nr,b\n"), ["q=>a", "r=>b"]);
    assert_refused(read("a.csv", "input,output\nq,a,b\nr,c,d\n"), "line 2: the row has 3 cells and the header 2");
    assert_refused(read("a.csv", "input, output\nq, \"a\"\n"), "line 2: a space comes between the separator and");
}

#[test]
fn a_lone_column_keeps_the_commas_of_its_prose() {
    assert_eq!(read("a.csv", "text\nRed, green, blue\n").unwrap()[0].0.text("text").unwrap(), "Red, green, blue");
    assert_refused(read("a.csv", "text\nRed,1\n"), "line 2: the row has 2 cells and the header 1");
}

#[test]
fn a_column_is_found_in_any_case_unless_two_match() {
    let (row, _) =
        read("a.jsonl", r#"{" Réponse ": 1, "Input": 2, "input": 3, "Text": 4, "TEXT": 5}"#).unwrap().remove(0);
    let names = ["RÉPONSE", "input", "Input", "text"].map(|column| row.name_of(column));
    assert_eq!(names, [Some(" Réponse "), Some("input"), Some("Input"), None]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn what_a_csv_writer_writes_is_read_back(
        rows in prop::collection::vec(["[a-c][a-c,;|\t\n\" #]{0,8}", "[a-c,;|\t\n\" #]{0,8}"], 1..5),
        separator in prop::sample::select(b",;\t".to_vec()),
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
        writer.write_record(["input", "output"]).unwrap();
        rows.iter().for_each(|row| writer.write_record(row).unwrap());
        let expected: Vec<_> = rows.iter().map(|row| row.join("=>")).collect();
        prop_assert_eq!(pairs("a.csv", writer.into_inner().unwrap()), expected);
    }
}
