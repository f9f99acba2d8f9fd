//! The same ids, texts and masks as transformers.

use serde_json::from_value;

use super::*;
use crate::IGNORED;
use crate::encode::chat::ChatTemplate;
use crate::forms::Conversation;

fn cases(name: &str) -> Vec<Value> {
    let text = fs::read_to_string(fixture(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn text<'a>(case: &'a Value, key: &str) -> &'a str {
    case[key].as_str().unwrap()
}

fn folder_with(name: &str, config: &Value, model: Value) -> Job {
    let job = Job::new();
    job.write("tokenizer.json", fs::read(fixture(name).join("tokenizer.json")).unwrap());
    job.write("tokenizer_config.json", config.to_string());
    job.write("config.json", model.to_string());
    job
}

fn load(job: &Job) -> Tokenizer {
    Tokenizer::load(job.folder.path()).unwrap().unwrap()
}

#[test]
fn text_gets_the_same_ids_before_and_after_saving() {
    for case in cases("encodings.jsonl") {
        let job = folder_with(text(&case, "tokenizer"), &case["config"], json!({"model_type": case["model_type"]}));
        let original = load(&job);
        original.save(job.folder.path()).unwrap();
        for tokenizer in [original, load(&job)] {
            assert_eq!(tokenizer.vocabulary_size(), case["size"], "{case}");
            for sample in case["texts"].as_array().unwrap() {
                assert_eq!(json!(tokenizer.encode(text(sample, "text"), true).unwrap()), sample["ids"], "{case}");
            }
        }
    }
}

#[test]
fn templates_give_what_python_gives() {
    let (mut tokenizer, date) = (tokenizer("bytes"), Job::new().settings.template_date);
    for case in cases("expressions.jsonl") {
        tokenizer.set_chat_template(text(&case, "template").into());
        let rendered = ChatTemplate::new(&tokenizer, date).unwrap().render(&Conversation::default(), false);
        assert_eq!(rendered.unwrap(), text(&case, "text"));
    }
}

/// transformers needs the `generation` tags to find the assistant's turns; we must find the same ones without. Where
/// one rendering would lose something, each part is what transformers gives for the chat as far as that answer.
#[test]
fn chats_get_the_same_ids_and_masks_with_and_without_generation_tags() {
    for case in cases("chats.jsonl") {
        let tagged = template(text(&case, "template"));
        let untagged = tagged.replace("endgeneration %}", "endif %}").replace("generation %}", "if true %}");
        for source in [tagged, untagged] {
            let mut job = Job::on_rows([case["row"].clone()]);
            job.tokenizer.insert(tokenizer(text(&case, "tokenizer"))).set_chat_template(source);
            let examples = job.examples();
            let sequences: Vec<_> = examples.iter().flat_map(Example::sequences).collect();
            if let Some(parts) = case.get("parts") {
                assert_eq!(json!(sequences.iter().map(|sequence| sequence.ids).collect::<Vec<_>>()), *parts, "{case}");
                continue;
            }
            assert_eq!(examples[0].ids(), from_value::<Vec<u32>>(case["ids"].clone()).unwrap(), "{case}");
            let mask: String =
                examples[0].labels().iter().map(|&label| if label == IGNORED { '0' } else { '1' }).collect();
            assert_eq!(mask, text(&case, "mask"), "{} {:?}", case["template"], job.shown());
        }
    }
}

#[test]
fn a_chat_prompt_ends_where_the_answer_starts() {
    let mut tokenizer = tokenizer("bytes");
    tokenizer.set_chat_template(template("drops_old_reasoning.jinja"));
    let ids = tokenizer.encode_chat_prompt(None, &["Hi"]).unwrap();
    assert_eq!(tokenizer.decode(&ids, false).unwrap(), "<|turn|>user\nHi<|end|>\n<|turn|>assistant\n");
}

#[test]
fn added_tokens_and_the_template_are_saved_in_a_form_that_both_versions_read() {
    let written_by_5 = json!({"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|turn|>"]});
    let job = folder_with("bytes", &written_by_5, json!({}));
    let mut tokenizer = load(&job);
    let size = tokenizer.vocabulary_size();
    assert_eq!(tokenizer.ensure_eos().unwrap(), 1);
    assert_eq!(tokenizer.add_special_tokens(&["<|turn|>".into(), "<new>".into()]).unwrap(), 1);
    tokenizer.set_chat_template("{{ eos_token }}".into());
    tokenizer.save(job.folder.path()).unwrap();

    let config = flashover_files::read_document(job.path("tokenizer_config.json").as_ref()).unwrap();
    assert_eq!(config["tokenizer_class"], "PreTrainedTokenizerFast");
    assert_eq!(config["additional_special_tokens"], json!(["<|turn|>", "<new>"]));
    assert_eq!((&config["extra_special_tokens"], &config["chat_template"]), (&Value::Null, &json!("{{ eos_token }}")));
    let saved = load(&job);
    assert_eq!(saved.encode("<new></s>", false).unwrap(), [size as u32 + 1, size as u32]);
    assert_eq!(saved.encode_chat_prompt(None, &[""]).unwrap(), saved.eos_ids());
}

#[test]
fn generation_stops_at_the_tokenizers_eos_and_at_the_models() {
    let job = folder_with("bytes", &json!({"eos_token": {"content": "<|end|>"}}), json!({"eos_token_id": 0}));
    job.write("generation_config.json", r#"{"eos_token_id": [2, 1]}"#);
    assert_eq!(load(&job).eos_ids(), [1, 2]);
    assert!(Tokenizer::load(Job::new().folder.path()).unwrap().is_none());
}
