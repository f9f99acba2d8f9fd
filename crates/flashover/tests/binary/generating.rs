//! `generate --input`, the model's `generation_config.json`, and the accuracy of `eval`.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

const MODEL: &str = "--model_name_or_path model --tokenizer_name_or_path tokenizer --max_new_tokens 9";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_fixture("mixtral/model", "model");
    sandbox.copy_fixture("../preferences/tokenizer", "tokenizer");
    sandbox
}

fn alone(sandbox: &Sandbox, flags: &str) -> String {
    sandbox.run(&format!("generate {MODEL} {flags}")).succeeded().strip_suffix('\n').unwrap().into()
}

fn answered(sandbox: &Sandbox, flags: &str) -> Vec<Value> {
    let ran = sandbox.run(&format!("generate {MODEL} {flags}"));
    ran.succeeded().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_row_comes_back_in_order_with_what_its_prompt_gives_alone() {
    let (sandbox, words) = (sandbox(), ["abc", "zebra", "q", "abc", "thelongestofthemallbyfar"]);
    sandbox.write(
        "rows.csv",
        words.iter().fold("prompt,completion,kept\n".to_owned(), |all, it| all + it + ",old,x\n,,\n"),
    );
    for flags in ["", "--chat", "--system_prompt be --top_p 0.9 --seed 3"] {
        let rows = answered(&sandbox, &format!("--input rows.csv --batch_size 3 {flags}"));
        let row = |word| json!({"prompt": word, "completion": alone(&sandbox, &format!("--prompt {word} {flags}")), "kept": "x", "original_completion": "old"});
        let expected = words.map(row);
        assert!(rows.len() == 5 && [0, 1, 2, 4].iter().all(|&at| rows[at] == expected[at]), "{flags}: {rows:?}");
        assert_eq!(rows[3] == rows[0], !flags.contains("top_p"), "a prompt that comes again is drawn anew");
    }
}

#[test]
fn every_form_of_row_asks_what_comes_before_its_answer() {
    let sandbox = sandbox();
    let (text, chat) = (alone(&sandbox, "--prompt abc"), alone(&sandbox, "--prompt abc --chat"));
    let [user, assistant] =
        [("user", "abc"), ("assistant", "de")].map(|(role, it)| json!({"role": role, "content": it}));
    assert_ne!(text, chat);
    for (row, expected) in [
        (json!({"text": "abc"}), &text),
        (json!({"problem": "abc", "solution": "de", "label": false}), &text),
        (json!({"prompt": "abc", "chosen": "d", "rejected": "e"}), &text),
        (json!({"input_ids": [3, 4, 5, 6], "labels": [-100, -100, -100, 6]}), &text),
        (json!({"instruction": "abc", "output": "de"}), &chat),
        (json!({"prompt": [user]}), &chat),
        (json!({"messages": [user, assistant]}), &chat),
        (json!({"chosen": [user, assistant], "rejected": [user, assistant]}), &chat),
        (json!({"conversations": [{"from": "human", "value": "abc"}]}), &chat),
    ] {
        sandbox.write("row.jsonl", row.to_string());
        assert_eq!(answered(&sandbox, "--input row.jsonl")[0]["completion"], **expected, "{row}");
    }
}

#[test]
fn a_row_that_cannot_be_answered_is_refused_before_any_is() {
    let sandbox = sandbox();
    for (row, cause) in [
        (json!({"prompt": " ", "id": 2}), "the prompt is empty"),
        (json!({"prompt": "a".repeat(70)}), "64 positions"),
        (json!({"title": "abc"}), "cannot tell what to ask"),
    ] {
        sandbox.write("rows.jsonl", format!("{}\n{row}", json!({"prompt": "abc"})));
        let ran = sandbox.run(&format!("generate {MODEL} --input rows.jsonl"));
        ran.failed(1, cause);
        assert!(ran.stdout.is_empty() && ran.stderr.contains("line 2"), "{ran:?}");
    }
}

#[test]
fn the_models_generation_config_is_followed_unless_a_flag_says_otherwise() {
    let sandbox = sandbox();
    let keys = "--temperature 3 --top_k 50 --repetition_penalty 1.5";
    let [greedy, sampled, hotter] =
        ["", keys, &keys.replace(" 3 ", " 9 ")].map(|it| alone(&sandbox, &format!("--prompt abc {it}")));
    assert!(greedy != sampled && sampled != hotter);
    sandbox
        .write("model/generation_config.json", r#"{"do_sample": true, "temperature": 3, "repetition_penalty": 1.5}"#);
    for (flags, expected) in
        [("", sampled), ("--temperature 9", hotter), ("--do_sample false --repetition_penalty 1", greedy)]
    {
        assert_eq!(alone(&sandbox, &format!("--prompt abc {flags}")), expected, "{flags}");
    }
}

#[test]
fn accuracy_is_the_share_of_right_answers_on_any_number_of_ranks() {
    let sandbox = sandbox();
    let row = |word: &str, extra| {
        json!({"prompt": word, "completion": alone(&sandbox, &format!("--prompt {word}")) + extra}).to_string()
    };
    sandbox.write("rows.jsonl", [row("abc", ""), row("zebra", "x"), row("q", ""), row("hi", "")].join("\n"));
    let eval = format!("eval {MODEL} --validation_data_path rows.jsonl --accuracy");
    let ranks: &[&str] = if cfg!(feature = "mpi") { &["", "--num_processes 2 --fast_moe 2"] } else { &[""] };
    for flags in ranks {
        let scored = sandbox.run(&format!("{eval} exact_match {flags}")).json();
        assert!(
            scored["eval_accuracy"] == 0.75 && scored["num_answers"] == 4 && scored["eval_loss"].is_number(),
            "{scored}"
        );
    }
    sandbox.run(&format!("{eval} final_number")).failed(1, "has no number");

    let answer = alone(&sandbox, "--prompt abc:");
    let marked = "--dataset_text_field text --response_template :";
    let formatted = "--data_formatter_template {{question}}:{{answer}} --response_template :";
    for (row, flags) in [
        (json!({"problem": "abc:", "solution": answer}), ""),
        (json!({"text": format!("abc:{answer}</s>")}), marked),
        (json!({"question": "abc", "ground_truth": answer}), formatted),
    ] {
        sandbox.write("rows.jsonl", row.to_string());
        assert_eq!(sandbox.run(&format!("{eval} exact_match {flags}")).json()["eval_accuracy"], 1.0, "{row}");
    }
}

#[test]
fn chat_and_system_prompt_shape_what_is_learned_too() {
    let sandbox = sandbox();
    sandbox.write("rows.csv", "question,answer\nabc,de\n");
    let job = format!("train {MODEL} --training_data_path rows.csv --dry_run");
    for (flags, shown) in
        [("", "abc⟦ de</s>⟧"), ("--chat", "u:abc</s>a:⟦de</s>⟧"), ("--system_prompt be", "s:be</s>u:abc")]
    {
        assert!(sandbox.run(&format!("{job} {flags}")).succeeded().contains(shown), "{flags}");
    }
}
