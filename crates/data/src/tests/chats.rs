//! Chats under templates that drop, move or rewrite what a row says, and the token at which the tuned model stops.

use super::*;

/// Prints each message's role and content, and nothing else.
const CONTENT_ONLY: &str = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}\
                            {{ '<|turn|>assistant:' if add_generation_prompt }}";
/// Prints calls as Qwen's does, and nothing for content that is not text.
const WITH_CALLS: &str = "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}:\
    {{ m.content if m.content is string }}{% for c in m.tool_calls %}<{{ c.function.name }} \
    {{ c.function.arguments | tojson }}>{% endfor %}<|end|>{% endfor %}{{ '<|turn|>assistant:' if add_generation_prompt }}";
const LOOK: &str = r#"<|turn|>user:Q<|end|><|turn|>assistant:⟦<look {"at": "é", "n": 2}><|end|>⟧<|turn|>tool:blue<|end|><|turn|>assistant:⟦A<|end|>⟧"#;

fn under(template: &str, rows: impl IntoIterator<Item = Value>) -> Job {
    Job::on_rows(rows).with(|settings| settings.chat_template = Some(template.into()))
}

fn chat(template: &str, messages: Value) -> Job {
    under(template, [json!({"messages": messages})])
}

fn with_tokens(mut job: Job, tokens: &[&str]) -> Job {
    let tokens: Vec<_> = tokens.iter().map(ToString::to_string).collect();
    job.tokenizer.as_mut().unwrap().add_special_tokens(&tokens).unwrap();
    job
}

fn stops(job: &Job) -> Vec<String> {
    let tokenizer = job.tokenizer.as_ref().unwrap();
    tokenizer.eos_ids().iter().map(|&id| tokenizer.decode(&[id], false).unwrap()).collect()
}

fn two_questions() -> Value {
    json!([say("user", "Q"), say("assistant", "A"), say("user", "R"), say("assistant", "B")])
}

fn looking(call: Value) -> Value {
    let calling = json!({"role": "assistant", "content": null, "tool_calls": [call]});
    json!([say("user", "Q"), calling, say("tool", "blue"), say("assistant", "A")])
}

fn look() -> Value {
    json!({"id": "call_1", "type": "function", "function": {"name": "look", "arguments": r#"{"at":"é","n":2}"#}})
}

#[test]
fn content_parts_are_text_and_other_parts_are_refused() {
    let answered =
        |content: Value| chat(WITH_CALLS, json!([say("user", "Q"), {"role": "assistant", "content": content}]));
    let teal = [json!([{"type": "text", "text": "te"}, {"type": "text", "value": "al"}]), json!(["teal"])];
    for content in teal {
        assert_eq!(answered(content).shown(), ["<|turn|>user:Q<|end|><|turn|>assistant:⟦teal<|end|>⟧"]);
    }
    answered(json!([{"type": "image_url", "image_url": {"url": "a.png"}}])).is_refused("of type `image_url`");
    let wants_parts = CONTENT_ONLY.replace("m.content", "m.content[0].text");
    assert_eq!(chat(&wants_parts, two_questions()).shown(), chat(CONTENT_ONLY, two_questions()).shown());
}

#[test]
fn a_call_is_the_same_however_it_is_written() {
    let arguments = json!({"at": "é", "n": 2});
    let flat = json!({"name": "look", "arguments": arguments});
    for call in [look(), json!({"function": flat}), flat.clone(), flat.to_string().into()] {
        assert_eq!(chat(WITH_CALLS, looking(call)).shown(), [LOOK]);
    }
    let mut older = looking(look());
    (older[1], older[2]["role"]) = (json!({"role": "assistant", "function_call": flat}), "function".into());
    assert_eq!(chat(WITH_CALLS, older).shown(), [LOOK]);
    let wants_text = WITH_CALLS.replace("c.function.arguments | tojson", "'' + c.function.arguments");
    assert_eq!(chat(&wants_text, looking(look())).shown(), [LOOK]);
    chat(WITH_CALLS, looking(json!({"name": "look", "arguments": "{at"})))
        .is_refused("`arguments` of a call of `look`");
}

#[test]
fn sharegpt_calls_tools_and_system_go_through_the_template() {
    let call = r#"{"name": "look", "arguments": {"at": "é", "n": 2}}"#;
    let turns = [("Human", "Q"), ("function_call", call), ("observation", "blue"), ("GPT", "A")];
    let turns = turns.map(|(from, value)| json!({"from": from, "value": value}));
    let row = json!({"conversations": turns, "system": "S", "tools": r#"[{"name": "look"}]"#});
    let head = r#"[{"type": "function", "function": {"name": "look"}}]<|turn|>system:S<|end|>"#;
    assert_eq!(under(WITH_CALLS, [row]).shown(), [format!("{head}{LOOK}")]);
}

#[test]
fn roles_are_read_in_any_letter_case_and_a_system_column_is_used() {
    let row = json!({"system": "S", "messages": [say("Human", "Q"), say("Assistant", "A")]});
    let expected = "<|turn|>system:S<|end|><|turn|>user:Q<|end|><|turn|>assistant:⟦A<|end|>⟧";
    assert_eq!(under(CONTENT_ONLY, [row]).shown(), [expected]);
    let row = json!({"system": "S", "messages": [say("system", "T"), say("user", "Q"), say("assistant", "A")]});
    under(CONTENT_ONLY, [row]).is_refused("different system prompts");
    chat(CONTENT_ONLY, json!([say("user", "Q"), say("helper", "A")])).is_refused("the roles are [`user`, `helper`]");
}

#[test]
fn a_message_without_weight_is_no_target() {
    let tagged =
        CONTENT_ONLY.replace("{{ m.content }}<|end|>", "{% generation %}{{ m.content }}<|end|>{% endgeneration %}");
    let weighted = |template: &str, at: usize, key: &str, value: Value| {
        let mut messages = two_questions();
        messages[at][key] = value;
        chat(template, messages)
    };
    let expected = "<|turn|>user:Q<|end|><|turn|>assistant:A<|end|><|turn|>user:R<|end|><|turn|>assistant:⟦B<|end|>⟧";
    for (key, value) in
        [("weight", json!(0)), ("loss_weight", json!(0.0)), ("train", json!(false)), ("masked", json!(true))]
    {
        for template in [CONTENT_ONLY, &tagged] {
            assert_eq!(weighted(template, 1, key, value.clone()).shown(), [expected], "{key}");
        }
    }
    weighted(CONTENT_ONLY, 1, "weight", json!(0.5))
        .is_refused("message 2 of `messages`: `weight: 0.5` is not supported");
    weighted(CONTENT_ONLY, 0, "loss_weight", json!(1)).is_refused("asks to learn a user message");
}

#[test]
fn what_a_template_leaves_out_is_refused_by_name() {
    chat(CONTENT_ONLY, looking(look()))
        .is_refused("leaves out the `tool_calls` of message 2 (`assistant`); give a `chat_");
    let no_arguments = WITH_CALLS.replace("c.function.arguments | tojson", "''");
    chat(&no_arguments, looking(json!({"name": "look", "arguments": {"times": 2}})))
        .is_refused("leaves out the `tool_calls`");
    let only = |roles: &str| WITH_CALLS.replace("m in messages", &format!("m in messages if m.role in {roles}"));
    chat(&only("['user', 'assistant']"), looking(look())).is_refused("the text of message 3 (`tool`)");
    // The system prompt's words stand in the template too.
    let instructed = json!([say("system", "user"), say("user", "Q"), say("assistant", "A")]);
    chat(&only("['user', 'assistant']"), instructed).is_refused("the text of message 1 (`system`)");
    let row = |key: &str, value: Value| under(CONTENT_ONLY, [json!({"messages": two_questions(), key: value})]);
    row("tools", json!([{"name": "look"}])).is_refused("leaves out `tools`");
    row("documents", json!([{"text": "The sea"}])).is_refused("leaves out `documents`");
    chat(
        &CONTENT_ONLY.replace("m.content", "m.content[:40]"),
        json!([say("user", &"Q".repeat(99)), say("assistant", "A")]),
    )
    .is_refused("the text of message 1 (`user`)");
}

#[test]
fn reasoning_that_a_later_question_would_drop_is_learned_after_its_own_prompt() {
    let mut messages = two_questions();
    (messages[1]["content"], messages[3]["reasoning_content"]) = ("<think>S</think>A".into(), "T".into());
    let (first, second) =
        ("<|turn|>user\nQ<|end|>\n<|turn|>assistant\n", "<|turn|>user\nR<|end|>\n<|turn|>assistant\n");
    let expected = [
        format!("{first}⟦<think>S</think>\nA<|end|>\n⟧"),
        format!("{first}A<|end|>\n{second}⟦<think>\nT\n</think>\nB<|end|>\n⟧"),
    ];
    assert_eq!(chat(&template("drops_old_reasoning.jinja"), messages).shown(), expected);
}

#[test]
fn reasoning_that_the_template_always_cuts_follows_the_prompt_that_opens_it() {
    let cuts = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}\
                {{ '<|turn|>assistant:<think>\n' if add_generation_prompt }}";
    let answered = |template: &str, answer: &str| chat(template, json!([say("user", "Q"), say("assistant", answer)]));
    for answer in ["<think>\nT</think>A", "<think>T</think>A", "T</think>A"] {
        assert_eq!(
            answered(cuts, answer).shown(),
            ["<|turn|>user:Q<|end|><|turn|>assistant:<think>\n⟦T</think>A<|end|>⟧"]
        );
    }
    let closes =
        cuts.replace(":{{ m", ":{{ '</think>' if m.role == 'assistant' }}{{ m").replace("<think>\n", "</think>");
    answered(&closes, "<think>T</think>A").is_refused("leaves out the reasoning of message 2");
}

#[test]
fn reasoning_goes_under_the_key_that_the_template_reads() {
    let thinks = CONTENT_ONLY.replace("{{ m.content }}", "{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}");
    let parts = json!([{"type": "reasoning", "value": "T"}, {"type": "text", "value": "A"}]);
    let answers = [
        json!({"role": "assistant", "content": "A", "reasoning_content": "T"}),
        json!({"role": "assistant", "content": parts}),
        say("assistant", "<think>\nT\n</think>\n\nA"),
    ];
    for answer in answers {
        let shown = |template: &str| chat(template, json!([say("user", "Q"), answer])).shown().remove(0);
        assert!(shown(&thinks).ends_with(":⟦(T)A<|end|>⟧"), "{answer}");
        assert!(shown(CONTENT_ONLY).ends_with(":⟦<think>\nT\n</think>\n\nA<|end|>⟧"), "{answer}");
    }
}

#[test]
fn a_result_that_is_printed_inside_its_call_is_no_target() {
    let gemma = "{% for m in messages if m.role != 'tool' %}<|turn|>{{ m.role }}:{% if m.tool_calls %}\
        {{ m.tool_calls[0].function.name }} {{ m.tool_calls[0].function.arguments | tojson }}\
        {% for r in messages if r.role == 'tool' %}<|end|>({{ r.content }}){% endfor %}{% endif %}\
        {{ m.content }}<|end|>{% endfor %}{{ '<|turn|>assistant:' if add_generation_prompt }}";
    let mut messages = looking(look());
    messages[1]["content"] = "Wait".into();
    let (head, call) = ("<|turn|>user:Q<|end|><|turn|>assistant:", r#"look {"at": "é", "n": 2}"#);
    assert_eq!(
        chat(gemma, messages.clone()).shown(),
        [
            format!("{head}⟦{call}Wait<|end|>⟧"),
            format!("{head}{call}<|end|>(blue)Wait<|end|><|turn|>assistant:⟦A<|end|>⟧")
        ]
    );
    messages[1]["tool_responses"] = json!([{"name": "look", "response": "blue"}]);
    chat(gemma, messages).is_refused("message 2 has `tool_responses`; give each result a message of its own");
}

#[test]
fn an_answer_follows_the_reasoning_that_its_prompt_keeps() {
    let drops_when_answered = WITH_CALLS.replace(
        "{{ m.content if m.content is string }}",
        "{{ '(' + m.thinking + ')' if m.thinking and (loop.last or messages[-1].role == 'tool') }}{{ m.content }}",
    );
    let mut messages = looking(look());
    messages[1]["thinking"] = "T".into();
    let (head, call) = ("<|turn|>user:Q<|end|><|turn|>assistant:", r#"(T)<look {"at": "é", "n": 2}><|end|>"#);
    assert_eq!(
        chat(&drops_when_answered, messages).shown(),
        [format!("{head}⟦{call}⟧"), format!("{head}{call}<|turn|>tool:blue<|end|><|turn|>assistant:⟦A<|end|>⟧")]
    );
}

#[test]
fn an_answer_follows_what_only_a_served_prompt_has() {
    // How a past turn starts, how the prompt ends, and what the model must then write before its answer.
    for (past, served, bridge) in [
        ("", "<idea>\n</idea>", ""),
        ("", "<think></think>", ""),
        ("</think>", "<think>", "</think>"),
        ("", "<think>\n", "</think>\n\n"),
    ] {
        let template = WITH_CALLS
            .replace("{{ m.role }}:", &format!("{{{{ m.role }}}}:{{{{ '{past}' if m.role == 'assistant' }}}}"))
            .replace("assistant:' if", &format!("assistant:{served}' if"));
        let head = "<|turn|>user:Q<|end|><|turn|>assistant:";
        let expected = [
            format!("{head}{served}⟦{bridge}A<|end|>⟧"),
            format!("{head}{past}A<|end|><|turn|>user:R<|end|><|turn|>assistant:{served}⟦{bridge}B<|end|>⟧"),
        ];
        assert_eq!(chat(&template, two_questions()).shown(), expected);
        let call = chat(&template, looking(look())).shown().remove(0);
        assert_eq!(call, format!(r#"{head}{served}⟦{bridge}<look {{"at": "é", "n": 2}}><|end|>⟧"#));
    }
}

#[test]
fn reasoning_turns_on_the_switch_that_asks_for_it() {
    let thinks = CONTENT_ONLY.replace("{{ m.content }}", "{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}");
    let template = format!("{{{{ 'Think!' if enable_thinking }}}}{thinks}");
    let shown = |row: &Value| under(&template, [row.clone()]).shown().remove(0);
    let mut row = json!({"messages": [say("user", "Q"), say("assistant", "A")]});
    assert_eq!(shown(&row), "<|turn|>user:Q<|end|><|turn|>assistant:⟦A<|end|>⟧");
    row["messages"][1]["thinking"] = "T".into();
    assert_eq!(shown(&row), "Think!<|turn|>user:Q<|end|><|turn|>assistant:⟦(T)A<|end|>⟧");
    row["chat_template_kwargs"] = json!({"enable_thinking": false});
    assert!(shown(&row).starts_with("<|turn|>"));
}

#[test]
fn a_row_that_the_template_rejects_is_unusable() {
    let strict = CONTENT_ONLY
        .replace("{{ m.role }}", "{{ m.role if m.role in ['user', 'assistant'] else raise_exception('Who?') }}");
    let rows = [two_questions(), json!([say("cat", "Q"), say("assistant", "A")]), looking(look())];
    let job = || under(&strict, rows.iter().map(|messages| json!({"messages": messages})));
    job().is_refused("line 2: the chat template, line 1: invalid operation: Who?; mend those rows");
    job().is_refused("Who?; the template has no place for a tool's call; give a `chat_template`");
    assert_eq!(job().with(|settings| settings.max_skipped_rows = 0.7).shown().len(), 1);
}

#[test]
fn a_template_that_prints_one_call_of_several_says_so() {
    let mut messages = looking(look());
    messages[1]["tool_calls"] = json!([look(), look()]);
    chat(&WITH_CALLS.replace("c in m.tool_calls", "c in (m.tool_calls or [])[:1]"), messages)
        .is_refused("prints only one call of a message, and message 2 has 2; give each call a message of its own");
}

#[test]
fn a_system_prompt_that_only_a_last_question_gets_is_in_every_prompt() {
    let mistral = "{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]{{ messages[0].content if loop.last }}\
        {{ m.content }}[/Q]{% elif m.tool_calls %}{{ raise_exception('id') if m.tool_calls[0].id | length != 9 }}\
        {{ m.tool_calls[0].function | tojson }}<|end|>{% elif m.role == 'tool' %}[T]{{ m.content }}[/T]\
        {% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}";
    let mistral = mistral.replace("messages[1:]", "messages if m.role != 'system'");
    let mistral = mistral.replace("if loop.last", "if messages[0].role == 'system' and loop.last");
    let messages =
        json!([say("system", "S"), say("user", "Q"), looking(look())[1], say("user", "R"), say("assistant", "B")]);
    let call = r#"{"name": "look", "arguments": {"at": "é", "n": 2}}<|end|>"#;
    assert_eq!(
        chat(&mistral, messages).shown(),
        [format!("[Q]SQ[/Q]⟦{call}⟧"), format!("[Q]Q[/Q]{call}[Q]SR[/Q]⟦B<|end|>⟧")]
    );
}

#[test]
fn a_turn_that_is_written_otherwise_once_it_is_not_the_last_is_learned_whole() {
    let with_id =
        WITH_CALLS.replace("{% endfor %}<|end|>", "{% endfor %}{{ '#1' if m.tool_calls and not loop.last }}<|end|>");
    assert_eq!(chat(&with_id, looking(look())).shown(), [LOOK.replace("2}>", "2}>#1")]);

    let two_ends = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{{ '<|return|>' if loop.last and \
                    m.role == 'assistant' else '<|over|>' }}{% endfor %}{{ '<|turn|>assistant:' if add_generation_prompt }}";
    let mut job = with_tokens(chat(two_ends, two_questions()), &["<|over|>", "<|return|>"]);
    // Both answers are taught to end as a generated one must, while the context stays as it is served.
    let shown =
        "<|turn|>user:Q<|over|><|turn|>assistant:⟦A<|return|>⟧<|turn|>user:R<|over|><|turn|>assistant:⟦B<|return|>⟧";
    assert_eq!(job.shown(), [shown]);
    let ids = job.examples()[0].ids().to_vec();
    assert!(job.tokenizer.as_ref().unwrap().decode(&ids, false).unwrap().contains("A<|over|>"));
    assert_eq!(stops(&job), ["<|end|>", "<|return|>"]);
}

#[test]
fn whatever_ends_a_turn_is_a_target_and_a_stop() {
    let chatml = CONTENT_ONLY.replace("<|end|>", "<|im_end|>\n");
    let tags_without_it = chatml.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}");
    for (template, ending) in [(&chatml, "<|im_end|>\n⟧"), (&tags_without_it, "<|im_end|>⟧\n")] {
        let mut job = with_tokens(chat(template, two_questions()), &["<|im_end|>"]);
        assert_eq!(job.shown()[0].matches(ending).count(), 2, "{:?}", job.shown());
        assert_eq!(stops(&job), ["<|end|>", "<|im_end|>"]);
    }

    let glm = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}";
    let mut job = with_tokens(chat(glm, two_questions()), &["<|user|>", "<|assistant|>"]);
    assert_eq!(job.shown(), ["<|user|>Q<|assistant|>⟦A<|user|>⟧R<|assistant|>⟦B<|user|>⟧"]);
    assert_eq!(stops(&job), ["<|end|>", "<|user|>"]);

    let no_token =
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}";
    let mut job = chat(no_token, json!([say("user", "Q"), say("assistant", "A"), say("user", "R")]));
    assert_eq!(
        (job.shown(), stops(&job)),
        (vec!["user:Q\nassistant:⟦A\n<|end|>⟧".to_owned()], vec!["<|end|>".to_owned()])
    );
}

#[test]
fn an_adapter_also_learns_a_stop_of_its_base() {
    let adapter = |template: &str| {
        with_tokens(chat(template, two_questions()), &["<|im_end|>"])
            .with(|it| it.trains_adapter = true)
            .shown()
            .remove(0)
    };
    assert_eq!(
        adapter(&CONTENT_ONLY.replace("<|end|>", "<|im_end|>\n")),
        "<|turn|>user:Q<|im_end|>\n<|turn|>assistant:⟦A<|im_end|>\n<|end|>⟧user:R<|im_end|>\n\
         <|turn|>assistant:⟦B<|im_end|>\n<|end|>⟧"
    );
    assert!(adapter(CONTENT_ONLY).ends_with(":⟦B<|end|>⟧"));
}

#[test]
fn a_tools_result_between_markers_is_no_target() {
    let markers = |settings: &mut DataSettings| {
        (settings.instruction_template, settings.response_template) =
            (Some("<|turn|>user:".into()), Some("<|turn|>assistant:".into()));
    };
    assert_eq!(chat(WITH_CALLS, looking(look())).with(markers).shown(), [LOOK]);
    let text = Job::on_rows([json!({"t": LOOK.replace(['⟦', '⟧'], "")})]).with(markers);
    assert_eq!(text.with(|settings| settings.dataset_text_field = Some("t".into())).shown(), [LOOK]);
}

#[test]
fn a_template_that_tests_how_a_text_ends_renders_as_it_does_unmarked() {
    let tests = CONTENT_ONLY.replace("{{ m.content }}", "{{ m.content }}{{ '?' if not m.content.endswith('Q') }}");
    let expected =
        "<|turn|>user:Q<|end|><|turn|>assistant:⟦A?<|end|>⟧<|turn|>user:R?<|end|><|turn|>assistant:⟦B?<|end|>⟧";
    assert_eq!(chat(&tests, two_questions()).shown(), [expected]);
}

#[test]
fn the_jobs_template_is_text_as_from_a_file_or_a_path() {
    let source = CONTENT_ONLY.replace("{{ m.role }}", r#"{{ "\"" + m.role + '\\n' }}"#);
    let expected = r#"<|turn|>"user\n:Q<|end|>"#;
    let mut from_file = chat("", two_questions());
    from_file.settings.chat_template = Some(from_file.write("chat.jinja", &source));
    for mut job in [chat(&source, two_questions()), from_file] {
        assert!(job.shown()[0].starts_with(expected), "{:?}", job.shown());
    }
    chat("chatml", two_questions()).is_refused("`chatml` is no file, and as a Jinja template it prints no message");
    chat("{{ bos_token }}", two_questions()).is_refused("prints no message");
    let yaml = "{dataprocessor: {chat_template: '{{ messages }}'}, datasets: [{data_paths: [a.jsonl]}]}";
    Job::on_config(yaml, &[])
        .with(|it| it.chat_template = Some(CONTENT_ONLY.into()))
        .is_refused("different chat templates");
}

#[test]
fn a_long_chat_takes_no_more_renderings_than_a_short_one() {
    let renderings = |turns: usize| {
        let messages: Vec<_> = (0..turns).flat_map(|_| looking(look()).as_array().unwrap().clone()).collect();
        let before = crate::encode::chat::renderings_on_this_thread();
        let mut tokenizer = tokenizer("bytes");
        tokenizer.set_chat_template(WITH_CALLS.into());
        let template = crate::encode::chat::ChatTemplate::new(&tokenizer, Job::new().settings.template_date).unwrap();
        let row = crate::source::row::Row::from(json!({"messages": messages}).as_object().unwrap().clone());
        assert_eq!(
            template.targets(crate::forms::read_chat(&row, "messages").unwrap(), None, false).unwrap()[0].ranges.len(),
            2 * turns
        );
        crate::encode::chat::renderings_on_this_thread() - before
    };
    assert_eq!(renderings(50), renderings(2));
}

#[test]
fn tools_and_documents_must_be_printed_and_not_only_mentioned() {
    let without_tools = WITH_CALLS.replace("{{ tools | tojson if tools }}", "");
    let row = json!({"messages": looking(look()), "tools": [{"name": "look"}]});
    under(&without_tools, [row.clone()]).is_refused("leaves out `tools`");
    let mut described = row;
    described["system"] = "You may call look.".into();
    assert!(under(&without_tools, [described]).shown()[0].ends_with(LOOK));

    let with_documents = format!("{{{{ documents | tojson }}}}{CONTENT_ONLY}");
    for document in [json!({"text": "Q is blue"}), json!({"id": "1", "body": "海是蓝色的"})] {
        let row = json!({"messages": two_questions(), "documents": [document]});
        under(CONTENT_ONLY, [row.clone()]).is_refused("leaves out `documents`");
        assert_eq!(under(&with_documents, [row]).shown().len(), 1);
    }
}

#[test]
fn calls_under_any_key_are_learned_or_refused() {
    for key in ["toolCalls", "function_calls", "function_call"] {
        let mut messages = looking(look());
        messages[1] = json!({"role": "assistant", "content": "", "tool_calls": [], key: [look()]});
        assert_eq!(chat(WITH_CALLS, messages).shown(), [LOOK], "{key}");
    }
    let as_code = json!([say("user", "Q"), {"role": "assistant", "content": "A", "function_calls": "look(at=1)"}]);
    chat(WITH_CALLS, as_code).is_refused("leaves out the `tool_calls` of message 2");
    let long_id = json!({"name": "look", "arguments": r#"{"id": 123456789012345678901234}"#});
    chat(WITH_CALLS, looking(long_id)).is_refused("over 19 digits");
}

#[test]
fn columns_beside_a_chat_are_used_or_refused() {
    let open = json!({"messages": [say("user", "Q"), say("assistant", "A"), say("user", "R")], "response": "B"});
    assert_eq!(under(CONTENT_ONLY, [open]).shown(), chat(CONTENT_ONLY, two_questions()).shown());
    for (column, value, cause) in [
        ("context", json!("The sea"), "column `context`"),
        ("history", json!([["P", "O"]]), "column `history`"),
        ("loss_mask", json!([0, 0, 0, 1]), "column `loss_mask`"),
        ("label", json!(0), "`label: 0`"),
    ] {
        under(CONTENT_ONLY, [json!({"messages": two_questions(), column: value})]).is_refused(cause);
    }
    let in_parts = json!({"prompt": [say("user", "Q")], "completion": "A", "context": "The sea"});
    under(CONTENT_ONLY, [in_parts]).is_refused("column `context`");
    Job::on_rows([json!({"input": "The sea", "question": "Blue?", "output": "Yes"})]).is_refused("in `question`");
}

#[test]
fn validation_pairs_are_chats_if_the_training_pairs_are() {
    let mut job = Job::on_rows([json!({"system": "S", "input": "Q", "output": "A"})]);
    let held_out = job.write("held_out.jsonl", lines([json!({"input": "R", "output": "B"})]));
    job.settings.validation_data_path = Some(held_out);
    let as_chat = Job::on_rows([json!({"messages": [say("user", "R"), say("assistant", "B")]})]).examples();
    for purpose in [Purpose::Training, Purpose::Evaluation] {
        let data = prepare(&job.settings, job.tokenizer.as_mut(), VOCABULARY, purpose).unwrap();
        assert_eq!(data.validation[0].in_order().next().unwrap().unwrap().ids(), as_chat[0].ids());
    }
}

#[test]
fn the_token_that_ends_pretokenized_turns_is_a_stop() {
    let with_marker = |job| with_tokens(job, &["<|over|>"]);
    let mut first = with_marker(chat(&CONTENT_ONLY.replace("<|end|>", "<|over|>\n"), two_questions()));
    let rows = first.examples().into_iter().map(|it| json!({"input_ids": it.ids(), "labels": it.labels()}));
    let mut second = with_marker(Job::on_rows(rows));
    second.training();
    assert!(stops(&second).contains(&"<|over|>".to_owned()), "{:?}", stops(&second));
}

#[test]
fn every_turn_learns_a_stop_where_no_token_ends_one() {
    let mut job = chat(&WITH_CALLS.replace("<|end|>", "<over>"), looking(look()));
    assert_eq!(job.shown()[0].matches("<over><|end|>⟧").count(), 2, "{:?}", job.shown());
    let ids = job.examples()[0].ids().to_vec();
    assert!(job.tokenizer.as_ref().unwrap().decode(&ids, false).unwrap().contains("<over><|turn|>tool:"));
}

#[test]
fn an_answer_in_a_column_apart_follows_its_question() {
    let expected = chat(CONTENT_ONLY, json!([say("user", "Q"), say("assistant", "A")])).shown();
    let (chosen, rejected) = (say("assistant", "A"), say("assistant", "B"));
    for row in [
        json!({"conversations": [{"from": "human", "value": "Q"}], "chosen": chosen, "rejected": rejected}),
        json!({"prompt": [say("user", "Q")], "chosen": [chosen], "rejected": [rejected]}),
        json!({"question": "Q", "chosen": [chosen]}),
        json!({"prompt": "Q", "chosen": [say("user", "Q"), chosen]}),
    ] {
        let mut job = under(CONTENT_ONLY, [row]).with(|it| it.dataset_conversation_field = Some("chosen".into()));
        assert_eq!(job.shown(), expected);
    }
}

#[test]
fn a_column_of_reasoning_goes_to_the_only_answer() {
    let thinking = json!({"role": "assistant", "content": "A", "reasoning_content": "why"});
    let expected = chat(CONTENT_ONLY, json!([say("user", "Q"), thinking])).shown();
    assert!(expected[0].contains("why"));
    for row in [
        json!({"messages": [say("user", "Q"), say("assistant", "A")], "reasoning": "why"}),
        json!({"messages": [say("user", "Q"), thinking], "reasoning": "why"}),
        json!({"Question": "Q", "Complex_CoT": "why", "Response": "A"}),
    ] {
        assert_eq!(under(CONTENT_ONLY, [row]).shown(), expected);
    }
    let refusal = under(CONTENT_ONLY, [json!({"messages": two_questions(), "reasoning": "why"})]).prepare().err();
    assert!(format!("{:#}", refusal.unwrap()).contains("cannot tell which answer"));
}

#[test]
fn a_tables_padding_and_its_messages_in_strings_change_nothing() {
    let row = |properties: Value, arguments: Value| {
        let tool = json!({"type": "function", "function": {"name": "look", "parameters": {"properties": properties}}});
        json!({"tools": [tool], "messages": looking(json!({"function": {"name": "look", "arguments": arguments}}))})
    };
    let clean = row(json!({"at": {"type": "string"}, "n": {}}), json!({"at": "é", "n": null}));
    let expected = under(WITH_CALLS, [clean.clone()]).shown();
    assert!(expected[0].contains(r#""n": null"#));
    let padded = row(
        json!({"at": {"type": "string", "items": null}, "n": {}, "city": null}),
        json!({"at": "é", "n": null, "city": null}),
    );
    let texts = Vec::from_iter(clean["messages"].as_array().unwrap().iter().map(Value::to_string));
    for row in [padded, json!({"available_tools": clean["tools"], "messages": texts})] {
        assert_eq!(under(WITH_CALLS, [row]).shown(), expected);
    }
}
