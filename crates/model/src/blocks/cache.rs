//! What one block remembers of the texts that are being generated.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use flashover_backend::{Device, Tensor};

use crate::ops::{PAGE_TOKENS, PageTable};

/// Tells a text from the others in the caches.
pub(crate) type TextId = usize;

/// The texts of one pass, whose new tokens lie end to end in its rows.
pub(crate) struct Continued {
    /// Each with its rows.
    pub(crate) texts: Vec<(TextId, Range<usize>)>,
    pub(crate) table: PageTable,
    /// How many pages a KV cache must have by now.
    pub(crate) page_count: usize,
    /// Whether all of them start here, so that they need nothing from a cache.
    pub(crate) are_new: bool,
}

#[derive(Default)]
pub(crate) struct Cache {
    /// Attention's KV cache: `[pages * PAGE_TOKENS, keys and values]`.
    pages: Option<Tensor>,
    /// A convolution's last inputs, up to one fewer than it has taps.
    pub(super) histories: HashMap<TextId, Tensor>,
    /// A scan's state.
    pub(super) states: HashMap<TextId, Tensor>,
}

impl Cache {
    /// The KV cache, grown to at least `count` pages.
    pub(super) fn pages(&mut self, device: Device, count: usize, width: usize) -> Result<&Tensor> {
        let pages = match self.pages.take() {
            Some(pages) if pages.shape()[0] >= count * PAGE_TOKENS => pages,
            outgrown => {
                let pages = Tensor::empty(device, &[count * PAGE_TOKENS, width], device.compute_dtype())?;
                outgrown.iter().try_for_each(|outgrown| pages.rows(0..outgrown.shape()[0]).copy_from(outgrown))?;
                pages
            }
        };
        Ok(self.pages.insert(pages))
    }

    /// Gives the text `to` what it remembers of `from`, apart from pages.
    pub(crate) fn fork(&mut self, from: TextId, to: TextId) -> Result<()> {
        for kept in [&mut self.histories, &mut self.states] {
            let copy = kept.get(&from).cloned().map(Tensor::into_unique).transpose()?;
            kept.extend(copy.map(|copy| (to, copy)));
        }
        Ok(())
    }

    /// Copies the first `tokens` of the page `from` into the pages `to`, of `page_count` in all.
    pub(crate) fn copy_page(&mut self, (from, tokens): (usize, usize), to: &[usize], page_count: usize) -> Result<()> {
        let Some((device, width)) = self.pages.as_ref().map(|it| (it.device(), it.shape()[1])) else { return Ok(()) };
        let pages = self.pages(device, page_count, width)?;
        let filled = |page: usize| pages.rows(page * PAGE_TOKENS..page * PAGE_TOKENS + tokens);
        let copy = filled(from).into_unique()?;
        to.iter().try_for_each(|&page| filled(page).copy_from(&copy))
    }

    pub(crate) fn forget(&mut self, text: TextId) {
        self.histories.remove(&text);
        self.states.remove(&text);
    }
}
