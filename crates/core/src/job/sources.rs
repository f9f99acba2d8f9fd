//! Gathers a job's keys from its file, the environment and the flags.

use std::env;
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use flashover_files::{Blame, did_you_mean, from_value, parse_document, read_document, refuse};
use serde_json::{Map, Value};

use super::{Job, upstream};

const JSON_VARIABLE: &str = "SFT_TRAINER_CONFIG_JSON_ENV_VAR";
const PATH_VARIABLE: &str = "SFT_TRAINER_CONFIG_JSON_PATH";
const EVERY_GPU_VARIABLE: &str = "SET_NUM_PROCESSES_TO_NUM_GPUS";
const FRAMEWORK_VARIABLE: &str = "ACCELERATION_FRAMEWORK_CONFIG_FILE";

impl Job {
    /// Reads a job as the command line does: `file`, or else what the `SFT_TRAINER_CONFIG_JSON_*` variables name, with
    /// `flags` over it. A null unsets a key.
    pub fn load(file: Option<&Path>, flags: Map<String, Value>) -> Result<Self> {
        let mut keys = Keys::default();
        let named = file.map(Path::to_owned);
        if let Some(encoded) = variable(JSON_VARIABLE).filter(|_| named.is_none()) {
            keys.add_job(&decode_job(&encoded)?, JSON_VARIABLE)?;
        } else if let Some(path) = named.or_else(|| variable(PATH_VARIABLE).map(Into::into)) {
            keys.add_job(&read_document(&path)?, &path.display().to_string())?;
        }
        let from_environment = file.is_none() && !keys.ours.is_empty();
        keys.add(&flags, "command line")?;
        let mut job = keys.into_job()?;
        let every_gpu = variable(EVERY_GPU_VARIABLE).map(|text| from_value(&text.into(), EVERY_GPU_VARIABLE));
        job.wants_every_gpu = from_environment && every_gpu.transpose()?.unwrap_or(true);

        if let Some(path) = variable(FRAMEWORK_VARIABLE).filter(|_| job.acceleration_framework_config_file.is_none()) {
            if [
                &job.fast_moe,
                &job.padding_free,
                &job.multipack,
                &job.fast_kernels,
                &job.bnb_qlora,
                &job.auto_gptq,
                &job.fused_lora,
            ]
            .iter()
            .any(|flag| flag.is_some())
            {
                job.notices.push(format!("{FRAMEWORK_VARIABLE} is ignored, since the job sets an acceleration flag"));
            } else {
                job.acceleration_framework_config_file = Some(path.into());
            }
        }
        Ok(job)
    }

    /// Reads a job from a mapping of keys alone, without the environment. Errors name `origin`.
    pub fn from_document(document: &Value, origin: &str) -> Result<Self> {
        let mut keys = Keys::default();
        keys.add_job(document, origin)?;
        keys.into_job()
    }

    /// Names that a job may use beyond [`Job::KEYS`]: other spellings, and upstream's keys that are ignored or refused.
    pub fn other_names() -> impl Iterator<Item = &'static str> {
        let aliases = upstream::ALIASES.iter().map(|(alias, _)| *alias);
        aliases.chain(upstream::CPU_SWITCHES.iter().copied()).chain(upstream::ignored_names())
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn decode_job(encoded: &str) -> Result<Value> {
    // The `base64` command wraps its lines.
    let bytes = BASE64_STANDARD.decode(encoded.split_whitespace().collect::<String>());
    let bytes = bytes.with_context(|| format!("{JSON_VARIABLE} is not base64")).users_mistake()?;
    let Ok(text) = String::from_utf8(bytes) else {
        refuse!("{JSON_VARIABLE} must hold JSON in base64; a pickled job is not read");
    };
    parse_document(&text, JSON_VARIABLE)
}

/// The keys gathered so far, under our own names; later ones replace earlier ones.
#[derive(Default)]
struct Keys {
    ours: Map<String, Value>,
    ignored: Vec<String>,
}

impl Keys {
    fn add_job(&mut self, document: &Value, origin: &str) -> Result<()> {
        match document {
            Value::Object(map) if map.contains_key("plugins") => {
                refuse!(
                    "{origin}: `plugins` belongs in a framework file; name it with acceleration_framework_config_file"
                )
            }
            Value::Object(map) => self.add(map, origin),
            Value::Null => refuse!("{origin} is empty; a job is a mapping of keys to values"),
            _ => refuse!("{origin} is not a job, which is a mapping of keys to values"),
        }
    }

    fn add(&mut self, written: &Map<String, Value>, origin: &str) -> Result<()> {
        let mut ours = Map::new();
        for (key, value) in written {
            let name = upstream::ALIASES.iter().find(|(alias, _)| alias == key).map_or(key.as_str(), |(_, name)| name);
            upstream::refuse_unsupported(name, value).with_context(|| origin.to_owned())?;
            if Job::KEYS.iter().any(|known| known.name == name) {
                if ours.insert(name.to_owned(), value.clone()).is_some_and(|earlier| earlier != *value) {
                    refuse!("{origin}: `{name}` is given twice, under two names");
                }
            } else if upstream::ignored_names().any(|ignored| ignored == name) {
                self.ignored.push(key.clone());
            } else if !upstream::CPU_SWITCHES.contains(&name) {
                let known = Job::KEYS.iter().map(|known| known.name).chain(Job::other_names());
                refuse!("{origin}: unknown key `{key}`{}", did_you_mean(key, known));
            } else if from_value::<Option<bool>>(value, &format!("{origin}: {key}"))? == Some(true) {
                self.ours.insert("device".to_owned(), "cpu".into());
            }
        }
        if let Some(count) = written.get("accelerate_launch_args").and_then(|launch| launch.get("num_processes")) {
            ours.entry("num_processes").or_insert(count.clone());
        }
        // Typed here, while a bad value's origin is known.
        typed(&ours, origin)?;
        self.ours.extend(ours);
        Ok(())
    }

    fn into_job(self) -> Result<Job> {
        let mut job = typed(&self.ours, "")?;
        job.save_total_limit = job.save_total_limit.filter(|&limit| limit > 0);
        job.validate()?;
        job.notices = job.surprises(|key| self.ours.get(key).is_some_and(is_set));
        if !self.ignored.is_empty() {
            job.notices.push(format!("ignoring keys that change nothing here: {}", self.ignored.join(", ")));
        }
        Ok(job)
    }
}

/// Templated jobs leave an unused key as null or as empty text.
fn is_set(value: &Value) -> bool {
    !value.is_null() && value != ""
}

fn typed(keys: &Map<String, Value>, origin: &str) -> Result<Job> {
    let set = keys.iter().filter(|(_, value)| is_set(value));
    from_value(&set.map(|(key, value)| (key.clone(), value.clone())).collect(), origin)
}
