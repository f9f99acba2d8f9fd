//! Reads text as editors save it: UTF-8 with or without a byte-order mark, or UTF-16 with one.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Blame, mistake, printable_path, refuse};

const MAX_TEXT_MIB: usize = 64;

/// Turns a stream into UTF-8 without a byte-order mark. Bytes that are not UTF-8 pass through for the caller to report.
pub fn decode<R: Read>(bytes: R) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Reads a text file of at most 64 MiB, with CRLF turned into LF. Any failure is the user's mistake and names the file.
pub fn read_text(path: &Path) -> Result<String> {
    let limit = MAX_TEXT_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| decode(file).take(limit as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", printable_path(path)))
        .users_mistake()?;
    if bytes.len() > limit {
        refuse!("{} is larger than the limit of {MAX_TEXT_MIB} MiB", printable_path(path));
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n').count();
        mistake!("{}, line {line}: the text is not UTF-8; save the file as UTF-8", printable_path(path))
    })?;
    Ok(text.replace("\r\n", "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        read_text(file.path())
    }

    #[test]
    fn marks_line_ends_and_utf16_give_the_same_text() {
        let windows = "\u{feff}é\r\nb";
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in ["é\nb".as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(read(bytes).unwrap(), "é\nb");
        }
    }

    #[test]
    fn another_encoding_is_refused_by_line() {
        let error = read(b"a\nb\xe9\n").unwrap_err();
        assert!(crate::is_mistake(&error) && error.to_string().contains("line 2"), "{error}");
    }
}
