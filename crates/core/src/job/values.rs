//! The types of the keys that are not plain numbers, text or booleans.

use std::path::PathBuf;

use flashover_files::{parse_bool, parse_document};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::declare::{choice, key_types};

choice! {
    /// Which plugins run.
    Acceleration {
        /// Those that the job names, and every default-on plugin that fits the model.
        Auto = "auto",
        /// Those that the job names, and those that one of its keys implies.
        Listed = "listed",
        /// The plain loop.
        None = "none",
    }
}

choice! {
    /// Where a job asks to run.
    DeviceChoice {
        /// A GPU if there is a usable one.
        Auto = "auto",
        Cpu = "cpu",
        Cuda = "cuda",
    }
}

choice! {
    /// The dtype in which weights are saved.
    TorchDtype {
        /// That of the source's tensors.
        Auto = "auto",
        Bfloat16 = "bfloat16" | "torch.bfloat16",
        Float16 = "float16" | "torch.float16" | "half",
        Float32 = "float32" | "torch.float32" | "float",
    }
}

choice! {
    /// What trains.
    PeftMethod {
        /// The model itself.
        None = "none",
        Lora = "lora",
    }
}

choice! {
    /// How LoRA's first factor starts.
    LoraStart {
        Uniform = "true",
        Gaussian = "gaussian",
    }
}

choice! {
    /// The order of training examples.
    SamplingStrategy {
        Random = "random",
        Sequential = "sequential",
    }
}

choice! {
    /// A learning-rate schedule, as transformers defines it.
    Scheduler {
        Linear = "linear",
        Cosine = "cosine",
        CosineWithRestarts = "cosine_with_restarts",
        CosineWithMinLr = "cosine_with_min_lr",
        CosineWarmupWithMinLr = "cosine_warmup_with_min_lr",
        Polynomial = "polynomial",
        Constant = "constant",
        ConstantWithWarmup = "constant_with_warmup",
        InverseSqrt = "inverse_sqrt",
        WarmupStableDecay = "warmup_stable_decay",
    }
}

choice! {
    /// When logs, evaluations or checkpoints happen.
    Interval {
        No = "no",
        Steps = "steps",
        Epoch = "epoch",
    }
}

choice! {
    /// The least severe message that is shown.
    LogLevel {
        /// Whatever `LOG_LEVEL` says.
        Passive = "passive",
        Debug = "debug",
        Info = "info",
        Warning = "warning" | "warn",
        Error = "error" | "critical",
    }
}

key_types! {
    Steps => Single "integer, or a fraction of all steps",
    Resume => Switch "boolean or path",
    Values => List "values",
}

/// A number of steps or, below 1, a fraction of the whole run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Steps(pub(super) f64);

impl Steps {
    /// The number of steps in a run of `total`, rounded up as transformers does.
    pub fn of(self, total: usize) -> usize {
        if self.0 < 1.0 { (self.0 * total as f64).ceil() as usize } else { self.0 as usize }
    }
}

impl TryFrom<f64> for Steps {
    type Error = String;

    fn try_from(steps: f64) -> Result<Self, String> {
        if steps < 0.0 || (steps > 1.0 && steps.fract() != 0.0) {
            return Err(format!("expected a whole number of steps, or a fraction between 0 and 1, found {steps}"));
        }
        Ok(Self(steps))
    }
}

/// Where a run starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
#[non_exhaustive]
pub enum Resume {
    /// At the last whole checkpoint in `output_dir`, or afresh if there is none.
    Latest,
    /// Afresh.
    No,
    /// At this checkpoint.
    From(PathBuf),
}

impl TryFrom<Value> for Resume {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match (as_bool(&value), value) {
            (Some(true), _) => Ok(Self::Latest),
            (Some(false), _) => Ok(Self::No),
            (None, Value::String(path)) => Ok(Self::From(path.into())),
            (None, other) => Err(format!("expected true, false or a checkpoint's folder, found {other}")),
        }
    }
}

impl From<Resume> for Value {
    fn from(resume: Resume) -> Self {
        match resume {
            Resume::From(path) => path.to_string_lossy().into(),
            other => (other == Resume::Latest).into(),
        }
    }
}

/// A key's values by position, each a number, a boolean or text, as fms-acceleration's flags take them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Values(pub Vec<Value>);

impl TryFrom<Value> for Values {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let values = match value {
            Value::Array(values) => values,
            lone => vec![lone],
        };
        if values.is_empty() {
            return Err("expected at least one value");
        }
        // A flag's values all arrive as text, and `1` must stay apart from `true`.
        let typed = |value: Value| match value.as_str().and_then(|text| text.trim().parse().ok()) {
            Some(number) => Value::Number(number),
            None => as_bool(&value).map_or(value, Value::Bool),
        };
        Ok(Self(values.into_iter().map(typed).collect()))
    }
}

impl Values {
    /// The section that a key's `value` stands for, if its values are those of `settings` in order, which also holds
    /// their defaults. A lone boolean is a switch.
    pub fn in_order<const N: usize>(value: &Value, settings: [(&str, Value); N]) -> Option<Value> {
        let values = match value.as_array()?.as_slice() {
            [Value::Bool(false)] => return Some(false.into()),
            [Value::Bool(true)] => &[],
            values => values.get(..).filter(|values| values.len() <= N)?,
        };
        let given = values.iter().cloned().map(Some).chain(std::iter::repeat(None));
        Some(settings.into_iter().zip(given).map(|((key, default), value)| (key, value.unwrap_or(default))).collect())
    }
}

fn as_bool(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| parse_bool(value.as_str()?))
}

/// A mapping, or one written as JSON text, which is the only form that a flag can take.
pub(super) fn mapping_or_json<'de, D: Deserializer<'de>>(input: D) -> Result<Map<String, Value>, D::Error> {
    let value = match Value::deserialize(input)? {
        Value::String(text) => parse_document(&text, "the text").map_err(D::Error::custom)?,
        value => value,
    };
    match value {
        Value::Object(map) => Ok(map),
        other => Err(D::Error::custom(format!("expected a mapping such as {{\"key\": 1}}, found {other}"))),
    }
}
