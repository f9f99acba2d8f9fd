//! Backslash escapes in the template keys, where a shell leaves `\n` as two characters.

/// Python's escapes become their characters. Any other backslash stays, and so does text outside ASCII.
pub(crate) fn unescape(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('\\') {
        let code = |digits: usize| {
            let hex = after.get(1..=digits).filter(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
            Some((char::from_u32(u32::from_str_radix(hex, 16).ok()?)?, 1 + digits))
        };
        let escape = match after.chars().next() {
            Some('n') => Some(('\n', 1)),
            Some('r') => Some(('\r', 1)),
            Some('t') => Some(('\t', 1)),
            Some(itself @ ('\\' | '\'' | '"')) => Some((itself, 1)),
            Some('x') => code(2),
            Some('u') => code(4),
            Some('U') => code(8),
            _ => None,
        };
        let (character, length) = escape.unwrap_or(('\\', 0));
        result.push_str(before);
        result.push(character);
        rest = &after[length..];
    }
    result + rest
}

/// For a chat template, whose own strings have escapes that Jinja reads: only `\n` changes, and `\\n` stays.
pub(crate) fn unescape_line_breaks(source: &str) -> String {
    source.split(r"\\").map(|piece| piece.replace(r"\n", "\n")).collect::<Vec<_>>().join(r"\\")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escapes_are_read_and_other_text_is_kept() {
        assert_eq!(unescape(r"\n### Réponse:\t\u00e9\x41\\n\d\u12\"), "\n### Réponse:\téA\\n\\d\\u12\\");
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn it_undoes_escaping(text in r"[\\nux0-9é\n\t]{0,12}") {
            prop_assert_eq!(unescape(&text.replace('\\', r"\\").replace('\n', r"\n")), text);
        }
    }
}
