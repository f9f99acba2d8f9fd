//! Plain text to tokens, a passage at a time, since a tokenizer takes hundreds of bytes of memory for each of text.

use std::ops::Range;

use anyhow::Result;

use super::encoder::Encoder;
use super::tokenizer::Encoded;

/// Tests cut often.
const PASSAGE_BYTES: usize = if cfg!(test) { 300 } else { 64 << 10 };
/// A passage is tokenized with this much of its neighbours, so that a cut changes no token.
const CONTEXT_BYTES: usize = if cfg!(test) { 64 } else { 1 << 10 };

impl Encoder {
    /// All of the tokens of a document, and EOS. A blank one has none.
    pub fn document(&self, text: &str) -> Result<Vec<u32>> {
        let (mut ids, mut start) = (Vec::new(), 0);
        while start < text.len() {
            let is_last = start + PASSAGE_BYTES + CONTEXT_BYTES >= text.len();
            let end = if is_last { text.len() } else { text.floor_char_boundary(start + PASSAGE_BYTES) };
            let from = text.floor_char_boundary(start.saturating_sub(CONTEXT_BYTES));
            ids.extend(
                self.passage(&text[from..text.floor_char_boundary(end + CONTEXT_BYTES)], start - from..end - from)?,
            );
            start = end;
        }
        Ok(ids)
    }

    /// The tokens that end within `own`, with BOS if that starts `text` and EOS if it ends it.
    pub fn passage(&self, text: &str, own: Range<usize>) -> Result<Vec<u32>> {
        let (is_first, is_last) = (own.start == 0, own.end == text.len());
        if is_first && is_last && text.trim().is_empty() {
            return Ok(Vec::new());
        }
        let ended = is_last.then(|| self.ending_in_eos(text.into())).transpose()?;
        let text = ended.as_deref().map_or(text, str::trim_end);
        let Encoded { ids, spans } = self.tokenizer()?.encode_with_offsets(text, is_first, usize::MAX)?;
        let is_own = |end: usize| (is_first || end > own.start) && (is_last || end <= own.end);
        let ids: Vec<_> = ids.into_iter().zip(spans).filter(|(_, span)| is_own(span.end)).map(|(id, _)| id).collect();
        ids.iter().try_for_each(|&id| self.check_id("token id", id.into()))?;
        Ok(ids)
    }
}
