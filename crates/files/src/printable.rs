//! Shows users' text on a terminal without letting it act on the terminal.

use std::borrow::Cow;

/// `text` on one line, with control characters spelt out as `\n` or `\x1b`. For names and values in messages.
pub fn printable(text: &str) -> Cow<'_, str> {
    spell_out(text, &[])
}

/// As [`printable`], but line breaks and tabs stay. For examples and whole messages.
pub fn printable_lines(text: &str) -> Cow<'_, str> {
    spell_out(text, &['\n', '\t'])
}

fn spell_out<'a>(text: &'a str, kept: &[char]) -> Cow<'a, str> {
    // Unicode's overrides and isolates reorder the rest of the line.
    let reorders = |letter| matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let acts = |letter: char| (letter.is_control() || reorders(letter)) && !kept.contains(&letter);
    if !text.contains(acts) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        match u8::try_from(letter) {
            _ if !acts(letter) => shown.push(letter),
            Ok(byte) => shown.extend(byte.escape_ascii().map(char::from)),
            Err(_) => shown.extend(letter.escape_unicode()),
        }
    }
    shown.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelt_out_and_other_text_stays() {
        let text = "é\\ \"a\"\x1b[2J\u{9b}\u{202e}\r\n\tb";
        assert_eq!(printable(text), r#"é\ "a"\x1b[2J\x9b\u{202e}\r\n\tb"#);
        assert_eq!(printable_lines(text), "é\\ \"a\"\\x1b[2J\\x9b\\u{202e}\\r\n\tb");
    }
}
