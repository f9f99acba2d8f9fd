//! Every chat template of a folder, such as those that TRL ships, on plain, many-turn, tool and reasoning chats.

use super::*;
use crate::IGNORED;

const FOLDER_VARIABLE: &str = "CHAT_TEMPLATES";

/// Each word that starts with `in` is only read, and each that starts with `out` is learned.
fn chats() -> Vec<(&'static str, Value)> {
    let call = |id: &str, city: &str| {
        let arguments = format!(r#"{{"city": "{city}", "days": 3}}"#);
        json!({"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}})
    };
    let calling = |calls: Value| json!({"role": "assistant", "content": null, "tool_calls": calls});
    let result = |id: &str, text: &str| json!({"role": "tool", "tool_call_id": id, "name": "weather", "content": text});
    let properties = json!({"city": {"type": "string", "description": "A city"}, "days": {"type": "integer", "description": "Days"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["city"]});
    let tools = json!([{"type": "function", "function": {"name": "weather", "description": "inPurpose", "parameters": parameters}}]);
    let [first, second] = [1, 2].map(|number| say("user", &format!("inQuestion{number}")));
    let [one, two] = [1, 2].map(|number| say("assistant", &format!("outAnswer{number}")));
    let thinking = |number| say("assistant", &format!("<think>\noutThought{number}\n</think>\n\noutAnswer{number}"));
    let apart = json!({"role": "assistant", "reasoning_content": "outThought1", "content": "outAnswer1"});
    let (look, seen) = (calling(json!([call("call_a", "outCity1")])), result("call_a", "inResult1"));
    let both = calling(json!([call("call_a", "outCity1"), call("call_b", "outCity2")]));
    let (mut remark, mut planned) = (look.clone(), look.clone());
    (remark["content"], planned["reasoning_content"]) = ("outRemark".into(), "outPlan".into());
    vec![
        ("plain", json!({"messages": [first, one]})),
        ("turns", json!({"messages": [first, one, second, two]})),
        ("system", json!({"messages": [say("system", "inRules"), first, one, second, two]})),
        ("tool", json!({"messages": [first, look, seen, one, second, two], "tools": tools})),
        ("call", json!({"messages": [first, look], "tools": tools})),
        ("calls", json!({"messages": [first, both, seen, result("call_b", "inResult2"), one], "tools": tools})),
        ("remark", json!({"messages": [first, remark, seen, one], "tools": tools})),
        ("plan", json!({"messages": [first, planned, seen, apart, second, two], "tools": tools})),
        ("thinks", json!({"messages": [first, thinking(1), second, thinking(2)]})),
        ("apart", json!({"messages": [first, apart]})),
    ]
}

fn words(text: &str, start: &str) -> Vec<String> {
    let is_ours = |word: &&str| word.strip_prefix(start).is_some_and(|rest| rest.starts_with(char::is_uppercase));
    text.replace("\\n", " ").split(|letter: char| !letter.is_alphanumeric()).filter(is_ours).map(Into::into).collect()
}

/// What the template's own tokenizer would have as single tokens.
fn markers_in(source: &str) -> Vec<String> {
    let closed = |(open, close): (char, char)| {
        source.match_indices(open).filter_map(move |(start, _)| {
            let end = start + 1 + source[start + 1..].find([open, close, ' ', '\n', '\'', '"', '{'])?;
            let marker = source[end..].starts_with(close).then(|| &source[start..=end])?;
            (marker.len() > 3
                && (open == '<' || !marker.contains(char::is_lowercase) && marker.contains(char::is_uppercase)))
            .then(|| marker.to_owned())
        })
    };
    [('<', '>'), ('[', ']')].into_iter().flat_map(closed).collect()
}

/// The sequences as text, or the refusal.
fn check(source: &str, row: &Value) -> Result<Vec<String>> {
    let mut job = Job::on_rows([row.clone()]);
    job.settings.chat_template = Some(source.into());
    job.write("tokenizer.json", fs::read(fixture("bytes/tokenizer.json"))?);
    job.write("tokenizer_config.json", r#"{"bos_token": "<|bos|>", "eos_token": "<|eos|>"}"#);
    job.tokenizer = Tokenizer::load(job.folder.path())?;
    job.tokenizer.as_mut().unwrap().add_special_tokens(&markers_in(source)).unwrap();
    let examples = job.prepare()?.training.unwrap().in_order().collect::<Result<Vec<_>>>()?;
    let tokenizer = job.tokenizer.as_ref().unwrap();
    let shown: Vec<_> = examples
        .iter()
        .flat_map(Example::sequences)
        .map(|it| marked(it, Some(tokenizer), usize::MAX).unwrap())
        .collect();
    let mut learned = String::new();
    for sequence in examples.iter().flat_map(Example::sequences) {
        for run in sequence.labels.split(|&label| label == IGNORED).filter(|run| !run.is_empty()) {
            let ids: Vec<_> = run.iter().map(|&label| label as u32).collect();
            let stop = ids.iter().position(|id| tokenizer.eos_ids().contains(id));
            let after = stop.map(|at| tokenizer.decode(&ids[at..], false).unwrap());
            assert!(
                after.is_some_and(|after| words(&after, "out").is_empty()),
                "a turn does not end in a stop: {shown:?}"
            );
            learned += &(tokenizer.decode(&ids, false).unwrap() + " ");
        }
    }
    let (mut found, mut expected) = (words(&learned, "out"), words(&row.to_string(), "out"));
    found.sort();
    expected.sort();
    assert_eq!((found, words(&learned, "in")), (expected, Vec::new()), "{shown:?}");
    assert!(words(&row.to_string(), "in").iter().all(|word| shown.concat().contains(word)), "{shown:?}");
    Ok(shown)
}

#[test]
#[ignore = "needs a folder of templates, named by CHAT_TEMPLATES"]
fn every_template_learns_a_chat_whole_or_refuses_it() {
    let folder = PathBuf::from(std::env::var_os(FOLDER_VARIABLE).expect(FOLDER_VARIABLE));
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    paths.sort();
    let mut faults = Vec::new();
    for path in &paths {
        let (name, source) = (path.file_stem().unwrap().display(), fs::read_to_string(path).unwrap());
        for (kind, row) in chats() {
            match std::panic::catch_unwind(|| check(&source, &row)).map_err(|_| ()) {
                Ok(Ok(shown)) => println!("{name} {kind} learned {shown:?}"),
                Ok(Err(refusal)) if flashover_files::is_mistake(&refusal) && !["plain", "turns"].contains(&kind) => {
                    println!("{name} {kind} refused {:?}", format!("{refusal:#}"));
                }
                outcome => faults.push(format!("{name} {kind}: {outcome:?}")),
            }
        }
    }
    assert!(!paths.is_empty() && faults.is_empty(), "{faults:#?}");
}
