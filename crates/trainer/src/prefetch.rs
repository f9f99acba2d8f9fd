//! Runs an iterator on another thread, so that batches are ready when the device wants them.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

/// How many finished items may wait.
const DEPTH: usize = 2;

/// The items of an iterator, made ahead of time. Dropping it ends the thread after the item in hand.
pub(crate) struct Prefetch<T> {
    ready: Receiver<T>,
    maker: Option<JoinHandle<()>>,
}

impl<T: Send + 'static> Prefetch<T> {
    /// `items` must not touch the device, whose work stays in order by coming from one thread.
    pub(crate) fn new(mut items: impl Iterator<Item = T> + Send + 'static) -> Result<Self> {
        let (sender, ready) = sync_channel(DEPTH);
        let make = move || drop(items.try_for_each(|item| sender.send(item)));
        let maker = thread::Builder::new().name("batches".into()).spawn(make).context("cannot start a thread")?;
        Ok(Self { ready, maker: Some(maker) })
    }
}

impl<T> Iterator for Prefetch<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let item = self.ready.recv().ok();
        // A panic there must not pass for the end of the data.
        if item.is_none()
            && let Some(Err(panic)) = self.maker.take().map(JoinHandle::join)
        {
            std::panic::resume_unwind(panic);
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "the third item")]
    fn a_panic_while_making_items_is_not_their_end() {
        Prefetch::new((0..5).inspect(|&item| assert!(item != 2, "the third item"))).unwrap().for_each(drop);
    }
}
