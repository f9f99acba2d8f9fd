//! Rows of preferences, in the forms that public data sets have.

use super::*;
use crate::Answers;

fn job(answers: Answers, row: Value) -> Job {
    Job::on_rows([row]).with(|settings| settings.answers = Some(answers))
}

/// What supervised tuning makes of the question with one answer.
fn supervised(answer: &str) -> String {
    Job::on_rows([json!({"messages": [say("user", "Why?"), say("assistant", answer)]})]).shown().remove(0)
}

fn verdicts(job: &mut Job) -> Vec<Vec<bool>> {
    job.examples().iter().map(|example| example.sequences().map(|it| it.is_preferred.unwrap()).collect()).collect()
}

#[test]
fn every_form_of_a_pair_of_chats_gives_the_same_example() {
    let (question, good, bad) = (say("user", "Why?"), say("assistant", "Good"), say("assistant", "Bad"));
    let shared = |value: &str| json!({"from": "gpt", "value": value});
    for row in [
        json!({"prompt": [question], "chosen": [good], "rejected": [bad]}),
        json!({"chosen": [question, good], "rejected": [question, bad]}),
        json!({"prompt": [question], "chosen": [question, good], "rejected": [question, bad], "input_ids": [1, 2]}),
        json!({"prompt": "Why?", "chosen": [question, good], "rejected": [question, bad], "messages": [question, good]}),
        json!({"prompt": "Why?", "chosen": [good], "rejected": [bad]}),
        json!({"conversations": [{"from": "human", "value": "Why?"}], "chosen": shared("Good"), "rejected": shared("Bad")}),
        json!({"messages": [question], "chosen": "{'from': 'gpt', 'value': 'Good'}", "rejected": shared("Bad").to_string()}),
        json!({"messages": [question], "chosen": "Good", "rejected": "Bad"}),
        json!({"Instruction": "Why?", "input": "", "Chosen_Response": "Good", "rejected_response ": "Bad"}),
        json!({"prompt": json!([question]).to_string(), "chosen": json!([good]).to_string(), "rejected": json!([bad]).to_string()}),
    ] {
        let mut job = job(Answers::Paired, row.clone());
        assert_eq!(job.shown(), [supervised("Good"), supervised("Bad")], "{row}");
        assert_eq!(verdicts(&mut job), [[true, false]]);
    }
}

#[test]
fn texts_part_after_their_prompt_or_their_common_words() {
    let mut stated = job(Answers::Paired, json!({"prompt": "The sky is", "chosen": " blue", "rejected": " black"}));
    let mut implicit = job(Answers::Paired, json!({"chosen": "The sky is blue", "rejected": "The sky is black"}));
    assert_eq!(implicit.examples(), stated.examples());
    assert!(stated.shown()[1].contains("The sky is⟦ black"), "{:?}", stated.shown());
}

#[test]
fn earlier_answers_are_not_judged() {
    let chat =
        |last: &str| json!([say("user", "Hi"), say("assistant", "Hello"), say("user", "Why?"), say("assistant", last)]);
    let pairs =
        [chat("Bad"), chat("Good")].map(|other| (Answers::Paired, json!({"chosen": chat("Good"), "rejected": other})));
    for (answers, row) in pairs.into_iter().chain([(Answers::Judged, json!({"messages": chat("Good"), "label": true}))])
    {
        let shown = job(answers, row).shown();
        assert!(shown.iter().all(|text| text.matches('⟦').count() == 1) && shown[0].contains("⟦Good"), "{shown:?}");
    }
}

#[test]
fn a_verdict_is_read_as_tables_write_it_and_a_pair_counts_as_two() {
    for (label, is_good) in [(json!(true), true), (json!("FALSE"), false), (json!(0), false), (json!("1.0"), true)] {
        let row = json!({"prompt": "Q", "completion": "A", "label": label});
        assert_eq!(verdicts(&mut job(Answers::Judged, row)), [[is_good]]);
    }
    assert_eq!(
        verdicts(&mut job(Answers::Judged, json!({"prompt": "Q", "chosen": "A", "rejected": "B"}))),
        [[true], [false]]
    );
}

#[test]
fn rows_that_state_no_preference_are_refused() {
    let answered = [say("user", "Why?"), say("assistant", "So")];
    for (answers, row, cause) in [
        (Answers::Paired, json!({"prompt": "Q", "completion": "A"}), "a `chosen` and a `rejected` answer"),
        (Answers::Paired, json!({"prompt": "Q", "completion": "A", "label": true}), "set `objective: kto`"),
        (Answers::Paired, json!({"text": "Some words"}), "plain text"),
        (Answers::Paired, json!({"chosen": "Yes", "rejected": "No"}), "no common prompt"),
        (
            Answers::Paired,
            json!({"problem": "Where is it?", "chosen": "It is here", "rejected": "It is not"}),
            "`problem`",
        ),
        (
            Answers::Paired,
            json!({"chosen": answered, "rejected": [say("user", "How?"), say("assistant", "So")]}),
            "differ before",
        ),
        (Answers::Paired, json!({"system": "S", "chosen": "Q: yes", "rejected": "Q: no"}), "whole texts"),
        (Answers::Paired, json!({"prompt": "Q", "chosen": "A", "rejected": "B", "reasoning": "A wins"}), "the judge's"),
        (Answers::Paired, json!({"context": "Lost", "chosen": answered, "rejected": answered}), "`context`"),
        (Answers::Paired, json!({"messages": answered, "chosen": "A", "rejected": "B"}), "has its answer already"),
        (Answers::Paired, json!({"prompt": "Q", "chosen": "A", "rejected": " "}), "the answer is empty"),
        (Answers::Judged, json!({"prompt": "Q", "completion": "A", "label": 3}), "true or 1 for a good answer"),
    ] {
        job(answers, row).is_refused(cause);
    }
}

#[test]
fn an_answer_of_several_turns_keeps_its_question() {
    let answer = |last: &str| json!([say("assistant", "What?"), say("user", "That"), say("assistant", last)]);
    let shown =
        job(Answers::Paired, json!({"prompt": "Why?", "chosen": answer("Good"), "rejected": answer("Bad")})).shown();
    assert!(shown.iter().all(|text| text.contains("Why?") && text.matches('⟦').count() == 1), "{shown:?}");
}
