//! The caches of all blocks, and the pages that texts hold in them.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::Sequences;

use crate::blocks::{Cache, Continued, Mode, TextId};
use crate::decoder::Decoder;
use crate::model::Model;
use crate::ops::{PAGE_TOKENS, PageTable};

/// The same rows of every layer's KV cache. It is free again once no text holds it.
struct Page {
    number: usize,
    free: Rc<RefCell<Vec<usize>>>,
}

impl Drop for Page {
    fn drop(&mut self) {
        self.free.borrow_mut().push(self.number);
    }
}

/// A text, as the caches know it.
pub(super) struct Text {
    id: TextId,
    /// How many of its tokens they have.
    pub(super) read: usize,
    pages: Vec<Rc<Page>>,
}

pub(super) struct Memory<'a> {
    model: &'a Model,
    /// By layer and block.
    caches: Vec<Vec<Cache>>,
    free: Rc<RefCell<Vec<usize>>>,
    /// The caches double as they grow, but stop at this, which is all that their texts can come to.
    pub(super) page_limit: usize,
    page_count: usize,
    texts_begun: usize,
}

impl<'a> Memory<'a> {
    pub(super) fn new(model: &'a Model) -> Self {
        let layers = model.config().blueprint.layers.iter();
        let caches = layers.map(|layer| layer.0.iter().map(|_| Cache::default()).collect()).collect();
        Self { model, caches, free: Rc::default(), page_limit: usize::MAX, page_count: 0, texts_begun: 0 }
    }

    pub(super) fn begin(&mut self) -> Text {
        self.texts_begun += 1;
        Text { id: self.texts_begun, read: 0, pages: Vec::new() }
    }

    pub(super) fn end(&mut self, text: Text) {
        self.caches.iter_mut().flatten().for_each(|cache| cache.forget(text.id));
    }

    /// So many texts that go on from `text`. They share its full pages.
    pub(super) fn fork(&mut self, text: &Text, count: usize) -> Result<Vec<Text>> {
        let (full, rest) = (text.read / PAGE_TOKENS, text.read % PAGE_TOKENS);
        let mut forks = Vec::new();
        for _ in 0..count {
            let mut fork = Text { read: text.read, pages: text.pages[..full].to_vec(), ..self.begin() };
            self.make_room(&mut fork, 0);
            self.caches.iter_mut().flatten().try_for_each(|cache| cache.fork(text.id, fork.id))?;
            forks.push(fork);
        }
        if rest > 0 && count > 0 {
            let (from, to) = (text.pages[full].number, Vec::from_iter(forks.iter().map(|it| it.pages[full].number)));
            self.caches
                .iter_mut()
                .flatten()
                .try_for_each(|cache| cache.copy_page((from, rest), &to, self.page_count))?;
        }
        Ok(forks)
    }

    /// Runs some more tokens of each text, and returns the head's input for all of those, `[tokens, H]`.
    pub(super) fn read(&mut self, parts: &mut [(&mut Text, &[u32])]) -> Result<Tensor> {
        let (device, are_new) = (self.model.device(), parts.iter().all(|(text, _)| text.read == 0));
        let (mut ids, mut positions) = (Vec::new(), Vec::new());
        for (text, new) in parts.iter_mut() {
            self.make_room(text, new.len());
            positions.push(text.read..text.read + new.len());
            text.read += new.len();
            ids.extend_from_slice(new);
        }
        let sequences = Sequences::at_positions(device, &positions)?;
        let pages = parts.iter().map(|(text, _)| text.pages.iter().map(|page| page.number).collect());
        let continued = Continued {
            texts: parts.iter().map(|(text, _)| text.id).zip(sequences.ranges()).collect(),
            table: PageTable::new(device, positions.into_iter().zip(pages))?,
            page_count: self.page_count,
            are_new,
        };
        let mut decoder = Decoder::new(self.model, &ids, sequences, &[], Mode::Generating);
        decoder.continued = Some(continued);
        let [_, hidden] = decoder.infer(self.caches.len(), &mut self.caches)?;
        Ok(hidden)
    }

    /// A pass of nothing, with which a rank takes part in the collectives of the others.
    pub(super) fn idle(&self) -> Result<()> {
        let sequences = Sequences::new(self.model.device(), &[0, 1])?;
        Decoder::new(self.model, &[0], sequences, &[true], Mode::Generating).infer(self.caches.len(), &mut []).map(drop)
    }

    fn make_room(&mut self, text: &mut Text, new_tokens: usize) {
        while text.pages.len() * PAGE_TOKENS < text.read + new_tokens {
            let mut free = self.free.borrow_mut();
            if free.is_empty() {
                let grown = (2 * self.page_count).min(self.page_limit).max(self.page_count + 1);
                free.extend((self.page_count..grown).rev());
                self.page_count = grown;
            }
            text.pages.extend(free.pop().map(|number| Rc::new(Page { number, free: self.free.clone() })));
        }
    }
}
