//! Seeded damage to each kind of input file. Every run must train a step or blame its input, in bounded time and memory.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use flashover_core::Job;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::cli::sandbox;
use crate::sandbox::{Sandbox, fixture};

/// `FLASHOVER_MUTATIONS` sets another number for each kind of file.
const MUTATIONS: u64 = 600;
const DEADLINE: Duration = Duration::from_secs(60);
const MEMORY_CAP_KIB: usize = 2 << 20;
/// Flags override the job, so no mutation can lengthen the run, start ranks or move the output.
const TRAIN: &str = "train job.yaml --max_steps 1 --num_processes 1 --output_dir out --memory_limit_gib 1 \
                     --resume_from_checkpoint false --save_strategy no";

fn awkward_value(random: &mut SmallRng) -> Value {
    let values = json!([
        null, true, false, 0, 1, 2, 3, 7, -1, -100, 65, 4096, 1_000_000, 1u64 << 40, i64::MAX, u64::MAX, 0.5, -0.5,
        1e-40, 1e30, 1e308, "", " ", "x", "nan", "inf", "1e-5", "0-99999999999", "é\u{0}", "{{", "{{ output }}", "*",
        [], [0], [-1, 2], ["x"], [[]], [null], {}, {"x": 1}, {"type": "yarn"},
    ]);
    values.as_array().unwrap().choose(random).unwrap().clone()
}

/// Replaces, removes or repeats something anywhere in `value`.
fn mutate_value(value: &mut Value, random: &mut SmallRng) {
    let (choice, at) = (random.random_range(0..12), random.random::<u32>() as usize);
    match value {
        Value::Object(entries) if !entries.is_empty() && choice > 0 => {
            let key = entries.keys().nth(at % entries.len()).unwrap().clone();
            if choice == 1 { drop(entries.remove(&key)) } else { mutate_value(&mut entries[&key], random) }
        }
        Value::Array(items) if !items.is_empty() && choice > 0 => {
            let at = at % items.len();
            match choice {
                1 => drop(items.remove(at)),
                2 => items.push(items[at].clone()),
                _ => mutate_value(&mut items[at], random),
            }
        }
        _ => *value = awkward_value(random),
    }
}

fn mutate_bytes(mut bytes: Vec<u8>, random: &mut SmallRng) -> Vec<u8> {
    let start = random.random_range(0..bytes.len());
    let end = bytes.len().min(start + random.random_range(1..40));
    match random.random_range(0..5) {
        0 => bytes.truncate(start),
        1 => drop(bytes.drain(start..end)),
        2 => drop(bytes.splice(start..start, bytes[start..end].repeat(random.random_range(1..200)))),
        3 => bytes[start] = random.random(),
        _ => bytes.insert(start, *b"\"'[]{}:,-&*!#\\\n\r\t 09e.".choose(random).unwrap()),
    }
    bytes
}

/// A JSON or YAML file, with one of its values or some of its bytes changed.
fn mutate_document(text: &str, random: &mut SmallRng) -> Vec<u8> {
    if random.random_ratio(1, 4) {
        return mutate_bytes(text.into(), random);
    }
    let mut document = flashover_files::parse_document(text, "the original").unwrap();
    mutate_value(&mut document, random);
    document.to_string().into()
}

/// The exit status and the log, or `None` for a status if the run died or had to be killed.
fn train_within_limits(sandbox: &Sandbox, flags: &str) -> (Option<i32>, String) {
    let unlimited = sandbox.command(&format!("{TRAIN} {flags}"));
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit -d {MEMORY_CAP_KIB}; exec \"$0\" \"$@\" 2> log")]);
    command.arg(unlimited.get_program()).args(unlimited.get_args()).current_dir(sandbox.path(""));
    for (name, value) in unlimited.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.env("RAYON_NUM_THREADS", "1").stdout(Stdio::null());
    let (mut child, began) = (command.spawn().unwrap(), Instant::now());
    while child.try_wait().unwrap().is_none() && began.elapsed() < DEADLINE {
        std::thread::sleep(Duration::from_millis(2));
    }
    child.kill().unwrap();
    let status = child.wait().unwrap().code();
    (status, String::from_utf8_lossy(&std::fs::read(sandbox.path("log")).unwrap()).into_owned())
}

/// `mutate` writes a damaged file, and returns its name and any flags that the run needs.
fn survives(mutate: impl Fn(&Sandbox, &mut SmallRng) -> (String, String)) {
    let count = std::env::var("FLASHOVER_MUTATIONS").map_or(MUTATIONS, |count| count.parse().unwrap());
    let (mut trained, mut failures) = (0, Vec::new());
    for seed in 0..count {
        let sandbox = sandbox();
        let (file, flags) = mutate(&sandbox, &mut SmallRng::seed_from_u64(seed));
        let (status, log) = train_within_limits(&sandbox, &flags);
        let is_clear = match status {
            Some(0) => true,
            Some(1) => log.contains("error: "),
            // A legal value, such as a huge multiplier, may still overflow.
            Some(203) => log.contains("must be finite"),
            _ => false,
        };
        trained += u64::from(status == Some(0));
        if !is_clear || log.contains("panicked") {
            let text = String::from_utf8_lossy(&std::fs::read(sandbox.path(&file)).unwrap()).into_owned();
            failures.push(format!("seed {seed}, status {status:?}, {file}:\n{text:.2000}\n{log}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!((count / 20..count).contains(&trained), "{trained} of {count} trained, so one outcome goes untested");
}

#[test]
fn jobs() {
    survives(|sandbox, random| {
        let mut job = sandbox.read("job.yaml");
        if random.random() {
            job += "peft_method: lora\n";
        }
        let job = if random.random_ratio(1, 6) {
            mutate_document(&job, random)
        } else {
            let mut job = flashover_files::parse_document(&job, "the original").unwrap();
            job[Job::keys().choose(random).unwrap().name] = awkward_value(random);
            job.to_string().into()
        };
        sandbox.write("job.yaml", job);
        ("job.yaml".into(), String::new())
    });
}

#[test]
fn framework_files() {
    survives(|sandbox, random| {
        let original = flashover_samples::FRAMEWORKS.choose(random).unwrap().text;
        sandbox.write("framework.yaml", mutate_document(original, random));
        ("framework.yaml".into(), "--acceleration_framework_config_file framework.yaml --peft_method lora".into())
    });
}

#[test]
fn model_configs() {
    let mut models: Vec<_> = fixture("").read_dir().unwrap().map(|entry| entry.unwrap().path().join("model")).collect();
    models.retain(|model| model.is_dir());
    models.extend(["../openmoe/top_2/model", "../quantized/gptq"].map(fixture));
    models.sort();
    survives(|sandbox, random| {
        sandbox.copy_fixture(models.choose(random).unwrap().to_str().unwrap(), "model");
        let original = sandbox.read("model/config.json");
        sandbox.write("model/config.json", mutate_document(&original, random));
        let method = if original.contains("gptq") { "lora" } else { "none" };
        (
            "model/config.json".into(),
            format!("--model_name_or_path model --tokenizer_name_or_path moe --peft_method {method}"),
        )
    });
}

#[test]
fn data_files() {
    let chat = json!({"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]});
    let rows = [
        json!({"input_ids": [3, 4, 5, 6], "labels": [-100, -100, 5, 6], "attention_mask": [1, 1, 1, 1]}),
        json!({"input": "one plus one", "output": "two"}),
        json!({"prompt": [chat["messages"][0]], "completion": [chat["messages"][1]]}),
        json!({"conversations": [{"from": "human", "value": "one"}, {"from": "gpt", "value": "two"}]}),
        chat,
    ];
    let without_forms = "--dataset_text_field null --response_template null --training_data_path";
    survives(|sandbox, random| {
        let row = rows.choose(random).unwrap().to_string();
        let (file, bytes) = match random.random_range(0..8) {
            0 => ("rows.csv", mutate_bytes("input,output\r\n\"one, two\",three\r\ntwo,one\r\n".into(), random)),
            1 => ("rows.json", mutate_document(&format!("[{row}, {row}]"), random)),
            2 => {
                let table = *["chat.parquet", "rows.parquet", "file.arrow", "stream.arrow"].choose(random).unwrap();
                let original = std::fs::read(fixture("../../crates/data/fixtures/tables").join(table)).unwrap();
                (table, mutate_bytes(original, random))
            }
            _ => ("rows.jsonl", [format!("{row}\n").into(), mutate_document(&row, random)].concat()),
        };
        sandbox.write(file, bytes);
        (file.into(), format!("{without_forms} {file}"))
    });
}

#[test]
fn data_configs() {
    let template = json!({"formatted_text_column_name": "output", "template": "{{ output }} one"});
    let original = json!({
        "dataprocessor": {"seed": 1, "mix_by": "tokens", "mix_size": 200, "streaming": false},
        "datasets": [
            {"name": "a", "data_paths": ["rows.jsonl"], "sampling": 0.5, "split": {"train": 0.75, "validation": 0.25},
             "max_examples": 3, "data_handlers": [{"name": "apply_custom_jinja_template", "arguments": {"fn_kwargs": template}}]},
            {"name": "b", "data_paths": ["other*.jsonl"], "sampling": 0.5, "plain_text": "output", "max_tokens": 30,
             "passes": 1, "where_not": {"output": "### Question: what is one?\n### Response: one"}},
        ],
    });
    survives(|sandbox, random| {
        sandbox.write("other.jsonl", sandbox.read("rows.jsonl"));
        sandbox.write("data.yaml", mutate_document(&original.to_string(), random));
        ("data.yaml".into(), "--training_data_path null --data_config_path data.yaml".into())
    });
}
