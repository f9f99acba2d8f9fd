//! The tokenizer of Moonlight and Kimi K2, which is published as tiktoken's ranks beside Python code, as a
//! `tokenizer.json`. The result is saved like any other, and so needs no such code.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use flashover_files::{read_text, refuse};
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

use super::config::TokenizerConfig;

pub(super) const FILE: &str = "tiktoken.model";
/// The ids after the ranks that are kept for special tokens.
const RESERVED: usize = 258;
/// Finding a token's merges takes time quadratic in its length.
const LONGEST_TOKEN: usize = 1024;

/// Only the code has the rule by which text is split: runs of Han apart, and otherwise as in `o200k_base`.
fn splitting_rule() -> String {
    let [upper, lower] =
        [r"\p{Lu}\p{Lt}", r"\p{Ll}"].map(|case| format!(r"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]"));
    let word = |letters: String| format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
    let words = [word(format!("{upper}*{lower}+")), word(format!("{upper}+{lower}*"))].join("|");
    format!(r"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
}

/// Returns the text of a `tokenizer.json`, and makes `config` that of an ordinary tokenizer.
pub(super) fn convert(path: &Path, config: &mut TokenizerConfig) -> Result<String> {
    let code = config.keys.shift_remove("auto_map").unwrap_or_default().to_string();
    if !["tokenization_moonshot.", "tokenization_kimi."].iter().any(|module| code.contains(module)) {
        refuse!(
            "{} does not say how text is split, and only the rule of Moonlight and Kimi is known; convert it to a \
             tokenizer.json, and name that with tokenizer_name_or_path",
            path.display()
        );
    }
    config.keys.shift_remove("tokenizer_class");
    let tokens = read_tokens(path)?;
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split =
        json!({"type": "Split", "pattern": {"Regex": splitting_rule()}, "behavior": "Isolated", "invert": false});
    let vocabulary = Map::from_iter(tokens.iter().zip(0..).map(|(token, rank)| (spelled(token), rank.into())));
    let description = json!({
        "added_tokens": special_tokens(config, tokens.len())?,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "ignore_merges": true, "vocab": vocabulary, "merges": merges(&tokens)},
    });
    Ok(description.to_string())
}

/// By rank. A line is a token's bytes in base 64, and then its rank.
fn read_tokens(path: &Path) -> Result<Vec<Vec<u8>>> {
    let mut tokens = Vec::new();
    for (line, number) in read_text(path)?.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let next = line.split_once(' ').filter(|(_, rank)| rank.trim().parse() == Ok(tokens.len()));
        match next.and_then(|(token, _)| BASE64_STANDARD.decode(token).ok()) {
            Some(token) if (1..=LONGEST_TOKEN).contains(&token.len()) => tokens.push(token),
            _ => refuse!(
                "{}, line {number}, is not a token of up to {LONGEST_TOKEN} bytes in base 64 and then the rank {}; \
                 download the file again",
                path.display(),
                tokens.len()
            ),
        }
    }
    Ok(tokens)
}

/// tiktoken joins the two neighbours that make the token of the lowest rank, however they divide it.
fn merges(tokens: &[Vec<u8>]) -> Vec<[String; 2]> {
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    let of_token = |token: &Vec<u8>| {
        let halves = (1..token.len()).filter_map(|at| Some([*ranks.get(&token[..at])?, *ranks.get(&token[at..])?]));
        let mut halves = Vec::from_iter(halves);
        halves.sort_unstable();
        halves
    };
    tokens.iter().flat_map(of_token).map(|halves| halves.map(|rank| spelled(&tokens[rank]))).collect()
}

/// Those that the config lists, with the reserved ones between them that keep their ids in place.
fn special_tokens(config: &TokenizerConfig, first: usize) -> Result<Vec<Value>> {
    let listed = |id: usize| config.keys.get("added_tokens_decoder")?.get(id.to_string())?.get("content")?.as_str();
    let end = (first..first + RESERVED).rfind(|&id| listed(id).is_some()).map_or(first, |last| last + 1);
    let describe = |id: usize| {
        let content = listed(id).map_or(format!("<|reserved_token_{id}|>"), str::to_owned);
        // Decoding may leave out a special token, and must keep a marker of tool calls.
        let is_special =
            config.keys.get("added_tokens_decoder").is_none_or(|all| all[id.to_string()]["special"] != false);
        let mut token = serde_json::to_value(AddedToken::from(content, is_special).normalized(false))?;
        token["id"] = id.into();
        Ok(token)
    };
    (first..end).map(describe).collect()
}

/// In GPT-2's alphabet, where a byte that does not print stands for a character from U+0100 on.
fn spelled(bytes: &[u8]) -> String {
    let letter = |&byte: &u8| match u32::from(byte) {
        code @ ..=32 => 256 + code,
        code @ 127..=160 => 256 + 33 + code - 127,
        173 => 256 + 67,
        code => code,
    };
    bytes.iter().map(letter).filter_map(char::from_u32).collect()
}
