//! Columns that change what a row should teach. Each is honoured or refused by name.

use anyhow::Result;
use flashover_files::{parse_bool, refuse};
use serde_json::Value;

use crate::source::row::Row;

const WEIGHTS: [&str; 5] = ["weight", "loss_weight", "sample_weight", "train", "trainable"];
/// As lists, these pick turns or tokens to learn.
const MASKS: [&str; 6] = ["loss_mask", "assistant_masks", "completion_mask", "mask", "weights", "loss_weights"];
pub(super) const VERDICTS: [&str; 2] = ["label", "kto_tag"];
pub(super) const REJECTED: [&str; 2] = ["rejected", "rejected_response"];
pub(super) const MEDIA: [&str; 6] = ["image", "images", "video", "videos", "audio", "audios"];

/// Whether a weight or mask is 1 or true. A value between would scale the loss.
pub(super) fn is_switched_on(key: &str, value: &Value) -> Result<bool> {
    match (truth(value), number(value)) {
        (Some(is_on), _) => Ok(is_on),
        (_, Some(number)) if number == 0.0 || number == 1.0 => Ok(number == 1.0),
        _ => refuse!("`{key}: {:.40}` is not supported; it must be 1 to learn, or 0 not to", value.to_string()),
    }
}

/// Whether the row asks not to be learned.
pub(crate) fn has_no_weight(row: &Row) -> Result<bool> {
    // A `weight` that is no number, such as `3 kg`, is the data's own.
    for (key, value) in filled(row, &WEIGHTS).filter(|(_, value)| number(value).is_some() || truth(value).is_some()) {
        if !is_switched_on(key, value)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a row with an answer is to be learned. It is refused if it marks the answer as one to avoid, or if that rests
/// on what the model cannot see. `label_judges` is for forms in which a `label` of 0 is not the number of a class.
pub(crate) fn is_wanted(row: &Row, label_judges: bool) -> Result<bool> {
    if has_no_weight(row)? {
        return Ok(false);
    }
    let zero_is_false = |key: &str| key != "label" || label_judges;
    let is_false = |(key, value): &(&str, &Value)| {
        truth(value) == Some(false) || (zero_is_false(key) && number(value) == Some(0.0))
    };
    if let Some((key, value)) = filled(row, &VERDICTS).find(is_false) {
        refuse!(
            "`{key}: {value}` marks the answer as a bad one, which supervised tuning would learn all the same; set \
             `objective: kto`, take only the good rows with a data_config's `where`, or remove the column \
             if it means something else"
        );
    }
    if let Some((key, _)) = filled(row, &MASKS).chain(filled(row, &WEIGHTS)).find(|(_, value)| value.is_array()) {
        refuse!("column `{key}` picks parts of the row to learn; give each message its own `weight` of 0 or 1 instead");
    }
    if let Some((key, _)) = filled(row, &MEDIA).next() {
        refuse!("column `{key}` holds media, and only text can be learned; remove it if the answers do not need it");
    }
    Ok(true)
}

pub(super) fn refuse_preferences(row: &Row) -> Result<()> {
    if let Some((key, _)) = filled(row, &REJECTED).next() {
        refuse!(
            "the row has `chosen` and `{key}` answers, which are for preference tuning; set `objective: dpo`. To \
             learn the chosen ones alone, name their column in `dataset_conversation_field`, \
             or rename it to `completion` and remove `{key}`"
        );
    }
    Ok(())
}

/// Those of `columns` that hold something.
pub(super) fn filled<'a>(row: &'a Row, columns: &'a [&'a str]) -> impl Iterator<Item = (&'a str, &'a Value)> {
    let is_blank = |value: &Value| match value {
        Value::String(text) => matches!(text.trim(), "" | "[]"),
        other => other.as_array().is_some_and(Vec::is_empty),
    };
    let present = columns.iter().filter(|column| row.has(column));
    present.filter_map(|column| Some((*column, row.get(column).ok()?))).filter(move |(_, value)| !is_blank(value))
}

/// A table has `False` as text. Words such as `no` are as likely a class's name.
fn truth(value: &Value) -> Option<bool> {
    let text = value.as_str().map(str::trim).filter(|text| text.len() > 3);
    value.as_bool().or_else(|| parse_bool(text?))
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}
