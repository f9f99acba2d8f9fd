//! Plain text: text files as documents, and long documents as full rows.

use proptest::prelude::*;

use super::*;

fn joined(examples: &[Example]) -> Vec<u32> {
    examples.iter().flat_map(Example::ids).copied().collect()
}

fn play() -> String {
    (0..120).map(|line| format!("SPEAKER {line}:\nThe sky, the sea — {}.\n\n", "é".repeat(line % 7))).collect()
}

fn whole(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode(&format!("{text}{}", tokenizer.eos_token().unwrap()), true).unwrap()
}

#[test]
fn a_text_file_is_one_document_in_full_rows() {
    let mut job = Job::on_file("play.txt", format!("\u{feff}{}", play().replace('\n', "\r\n")));
    job.settings.max_seq_length = Some(64);
    let (rows, expected) = (job.examples(), whole(job.tokenizer.as_ref().unwrap(), &play()));
    assert_eq!(rows.iter().map(Example::ids).collect::<Vec<_>>(), Vec::from_iter(expected.chunks(64)));
    assert!(rows.iter().all(|row| row.target_count() == row.token_count() - 1));
    assert_eq!(job.training().counts().unwrap().truncated, 0);
}

#[test]
fn a_text_file_holds_out_its_end_whatever_the_rows_width() {
    let yaml = "datasets: [{data_paths: ['DIR/play.txt'], split: {train: 0.75, validation: 0.25}, max_tokens: 700}]";
    for width in [32, 100_000] {
        let mut job =
            Job::on_config(yaml, &[("play.txt", play())]).with(|settings| settings.max_seq_length = Some(width));
        let tokens = whole(job.tokenizer.as_ref().unwrap(), &play());
        let held_out: Vec<_> = job.prepare().unwrap().validation[0].in_order().map(Result::unwrap).collect();
        assert_eq!(joined(&held_out), tokens[tokens.len() * 3 / 4..]);
        assert_eq!(joined(&job.examples()), tokens[..700]);
    }
}

#[test]
fn documents_in_rows_are_found_by_their_column_and_kept_apart() {
    let rows = |column: &str| lines(["~~~~~", " ", "^^<|end|>\n"].map(|text| json!({column: text, "id": 1})));
    let handler = "{name: apply_custom_jinja_template, arguments: {fn_kwargs: {formatted_text_column_name: text, template: '{{body}}'}}}";
    for (column, keys) in [("text", ""), ("body", "plain_text: body"), ("body", &format!("data_handlers: [{handler}]"))]
    {
        let yaml = format!("datasets: [{{data_paths: ['DIR/a.jsonl'], {keys}}}]");
        let mut job =
            Job::on_config(&yaml, &[("a.jsonl", rows(column))]).with(|settings| settings.max_seq_length = Some(4));
        assert_eq!(job.shown(), ["~⟦~~~⟧", "~⟦<|end|>⟧", "^⟦^⟧"], "{keys}");
        assert_eq!(job.training().counts().map(|counts| (counts.examples, counts.dropped)), Some((2, 1)));
    }
    let yaml = "datasets: [{data_paths: ['DIR/a.jsonl'], plain_text: false}]";
    Job::on_config(yaml, &[("a.jsonl", rows("text"))]).is_refused("cannot tell what to learn");
}

#[test]
fn bad_text_files_are_refused_with_the_line() {
    Job::on_file("a.txt", [play().as_bytes(), b"\xff"].concat()).is_refused("a.txt, line 361: the text is not UTF-8");
    Job::on_file("a.txt", "").is_refused("has no rows");
    Job::on_file("a.txt", " \n").is_refused("1 without text");
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 32, ..seeded() })]

    #[test]
    fn passages_tokenize_as_the_whole_file_does(
        words in prop::collection::vec("(the|sky|answer|[a-zé漢🙂.,]{1,5})( |  |\n|\n\n|)", 1..400),
        name in prop::sample::select(vec!["bytes", "pieces"]),
    ) {
        let (text, tokenizer) = (words.concat(), tokenizer(name));
        let mut job = Job::on_file("a.txt", &text).with(|settings| settings.max_seq_length = Some(1 << 20));
        job.tokenizer = Some(tokenizer.clone());
        let (rows, expected) = (job.examples(), whole(&tokenizer, &text));
        // A last row of one token is left out.
        let kept = expected.len() - usize::from(expected.len() % rows[0].token_count() == 1);
        prop_assert_eq!(joined(&rows), &expected[..kept]);
    }
}

#[test]
fn rows_that_start_as_plain_text_lose_no_answer_and_keep_their_weights() {
    let text = json!({"text": "The sea is blue."});
    let alone = Job::on_rows([text.clone()]).shown();
    assert_eq!(Job::on_rows([text.clone(), json!({"text": "Not this.", "weight": 0})]).shown(), alone);
    for (column, cause) in [("output", "`text` and `output`"), ("label", "`label`"), ("summary", "`summary`")] {
        Job::on_rows([text.clone(), json!({"text": "A film", column: "Good"})]).is_refused(cause);
    }
}
