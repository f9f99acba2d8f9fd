//! The macros with which a key is declared once, for the struct, the flags, `--help` and the reference page.

use std::path::PathBuf;
use std::sync::LazyLock;

use serde_json::{Map, Value, json};

use super::Job;

/// One key of a job, as the command line and the reference page see it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Key {
    /// Its name in a file, and after `--` as a flag.
    pub name: &'static str,
    /// The heading that it stands under.
    pub group: &'static str,
    /// How many values its flag takes.
    pub shape: Shape,
    pub(super) help: &'static str,
    pub(super) describe: fn() -> String,
}

impl Key {
    /// What it means, on one line.
    pub fn help(&self) -> &'static str {
        self.help.trim()
    }

    /// The values that it takes, such as `number` or `no, steps, epoch`.
    pub fn values(&self) -> String {
        (self.describe)()
    }

    /// Its default as a flag would give it, or `None` if it is unset or empty.
    pub fn default_text(&self) -> Option<String> {
        static DEFAULTS: LazyLock<Value> = LazyLock::new(|| json!(Job::default()));
        Some(flag_text(&DEFAULTS[self.name])).filter(|text| !text.is_empty())
    }
}

fn flag_text(value: &Value) -> String {
    match value {
        Value::Null | Value::Object(_) => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(flag_text).collect::<Vec<_>>().join(" "),
        scalar => scalar.to_string().trim_end_matches(".0").to_owned(),
    }
}

/// How many values a flag takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shape {
    /// One, or none for `true`.
    Switch,
    /// Exactly one.
    Single,
    /// One or more.
    List,
}

/// A type that a key can have.
pub trait KeyType {
    /// How many values its flag takes.
    const SHAPE: Shape = Shape::Single;

    /// What `--help` calls its values.
    fn describe() -> String;
}

macro_rules! key_types {
    ($($type:ty => $shape:ident $description:literal,)+) => {$(
        impl $crate::job::declare::KeyType for $type {
            const SHAPE: $crate::job::Shape = $crate::job::Shape::$shape;

            fn describe() -> String {
                $description.to_owned()
            }
        }
    )+};
}

key_types! {
    bool => Switch "boolean",
    u8 => Single "integer",
    usize => Single "integer",
    u64 => Single "integer",
    i64 => Single "integer",
    f64 => Single "number",
    String => Single "text",
    PathBuf => Single "path",
}

impl<T: KeyType> KeyType for Option<T> {
    const SHAPE: Shape = T::SHAPE;

    fn describe() -> String {
        T::describe()
    }
}

impl<T: KeyType> KeyType for Vec<T> {
    const SHAPE: Shape = Shape::List;

    fn describe() -> String {
        format!("list of {}", T::describe())
    }
}

impl KeyType for Map<String, Value> {
    fn describe() -> String {
        "mapping".to_owned()
    }
}

/// Declares an enum whose variants a job names. Names after a `|` are aliases.
macro_rules! choice {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $text:literal $(| $alias:literal)*,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_meta])* #[doc = concat!("(`", $text, "`)")] #[serde(rename = $text $(, alias = $alias)*)]
            $variant,)+
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str(match self {
                    $(Self::$variant => $text,)+
                })
            }
        }

        impl $crate::job::declare::KeyType for $name {
            fn describe() -> String {
                [$($text),+].join(", ")
            }
        }
    };
}

/// Declares `Job` and `Job::OWN_KEYS`. A key without `= default` has its type's default.
macro_rules! job {
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    ($($group:literal {
        $($(#[doc = $help:literal])+ $(#[serde($($serde:tt)+)])? $name:ident: $type:ty $(= $default:expr)?,)+
    })+) => {
        /// Everything that a run is told. Each field is a key of a job file and a flag of the same name.
        ///
        /// Make one with [`Job::load`] or [`Job::from_document`], which validate it. [`Job::to_document`] writes it.
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Job {
            $($($(#[doc = $help])+ $(#[serde($($serde)+)])? pub $name: $type,)+)+
            #[serde(flatten, skip_deserializing)]
            pub(super) plugin_keys: serde_json::Map<String, serde_json::Value>,
            #[serde(skip)]
            pub(super) origin: $crate::job::origin::Origin,
        }

        impl Default for Job {
            fn default() -> Self {
                Self {
                    $($($name: job!(@default $($default)?),)+)+
                    plugin_keys: $crate::job::plugin_keys::defaults(),
                    origin: Default::default(),
                }
            }
        }

        impl Job {
            /// The keys that no plugin brings.
            pub(crate) const OWN_KEYS: &[$crate::job::Key] = &[$($($crate::job::Key {
                name: stringify!($name),
                group: $group,
                shape: <$type as $crate::job::declare::KeyType>::SHAPE,
                help: concat!($($help),+),
                describe: <$type as $crate::job::declare::KeyType>::describe,
            },)+)+];

            /// Gives `key` its default, as if it had not been written.
            pub fn unset(&mut self, key: &str) {
                self.origin.given.remove(key);
                match key {
                    $($(stringify!($name) => self.$name = job!(@default $($default)?),)+)+
                    _ => self.plugin_keys.extend($crate::job::plugin_keys::default_of(key).map(|it| (key.into(), it))),
                }
            }

            /// Whether `key` differs from its default.
            pub fn is_changed(&self, key: &str) -> bool {
                match key {
                    $($(stringify!($name) => {
                        let default: $type = job!(@default $($default)?);
                        self.$name != default
                    })+)+
                    _ => self.plugin_keys.get(key) != $crate::job::plugin_keys::default_of(key).as_ref(),
                }
            }
        }
    };
}

pub(super) use {choice, job, key_types};
