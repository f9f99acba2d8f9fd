//! The tensors behind burn's handles.
//!
//! A handle's identity is private to burn, so each carries its key here in its stream field, which only a runtime reads.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, bail};
use cubecl::server::{Binding, Handle, MemoryLayout, MemoryLayoutDescriptor, MemoryLayoutPolicy};
use cubecl::stream_id::StreamId;
use cubecl_runtime::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_runtime::memory_management::ManagedMemoryHandle;
use flashover_backend::{DType, Device, Tensor};

/// What burn may assume of an address. Its widest vector is this long.
pub(super) const ALIGNMENT: usize = 64;
pub(super) const WORD: usize = 4;

/// Shared by burn's thread and its callers.
#[derive(Clone, Debug)]
pub struct Memory {
    device: Device,
    table: Arc<Mutex<Table>>,
}

#[derive(Debug, Default)]
struct Table {
    allocations: HashMap<u64, Allocation>,
}

#[derive(Debug)]
struct Allocation {
    /// Tells when burn has no handle and no queued kernel left.
    watch: ManagedMemoryHandle,
    /// A second handle, which keeps burn from working in place on what is also ours.
    pin: Option<ManagedMemoryHandle>,
    /// Flat. It is allocated at its first use, so that a queue of burn's operations does not hold all of their outputs.
    words: Option<Tensor>,
    /// Why its values cannot be trusted. It passes to all that is computed from them, on whichever thread.
    failure: Option<String>,
}

impl Memory {
    pub(super) fn new(device: Device) -> Self {
        Self { device, table: Arc::default() }
    }

    pub(super) fn share(&self, tensor: Tensor) -> Result<Handle> {
        let mut words = tensor.reshape(&[tensor.len()]);
        if !words.pointer().is_multiple_of(ALIGNMENT as u64) {
            words = words.empty_like()?;
            words.copy_from(&tensor)?;
        }
        let handle = Handle::new(new_key(), words.byte_len() as u64);
        let (watch, pin) = (handle.memory.clone(), Some(handle.memory.clone()));
        self.table()
            .allocations
            .insert(handle.stream.value, Allocation { watch, pin, words: Some(words), failure: None });
        Ok(handle)
    }

    /// The first `count` values.
    pub(super) fn take(&self, handle: Handle, count: usize) -> Result<Tensor> {
        let (key, pin) = (handle.stream.value, handle.memory.clone());
        let taken = self.words_of(&handle.binding())?.rows(0..count);
        self.table().allocations.entry(key).and_modify(|allocation| allocation.pin = Some(pin));
        self.sweep();
        Ok(taken)
    }

    /// From the start of `binding` to the end of its allocation.
    pub(super) fn words_of(&self, binding: &Binding) -> Result<Tensor> {
        let (mut table, key) = (self.table(), binding.stream.value);
        let allocation = table.allocations.get(&key).context("burn used memory of another device")?;
        if let Some(failure) = &allocation.failure {
            bail!("{failure}");
        }
        let words = match allocation.words.clone() {
            Some(words) => words,
            None => {
                table.sweep();
                let words = Tensor::empty(self.device, &[(binding.size as usize).div_ceil(WORD)], DType::F32)?;
                table.allocations.entry(key).and_modify(|allocation| allocation.words = Some(words.clone()));
                words
            }
        };
        Ok(words.rows(binding.offset_start.unwrap_or(0) as usize / WORD..words.len()))
    }

    pub(super) fn sweep(&self) {
        self.table().sweep();
    }

    /// Runs `work` on `buffers`, unless one of them holds a failure. They all keep that, or its own: burn waits for no
    /// outcome, and does not say which are outputs.
    pub(super) fn attempt(&self, buffers: &[Binding], work: impl FnOnce() -> Result<()>) {
        let keys = || buffers.iter().map(|buffer| buffer.stream.value);
        let earlier = keys().find_map(|key| self.table().allocations.get(&key)?.failure.clone());
        let Some(failure) = earlier.or_else(|| work().err().map(|error| format!("{error:#}"))) else { return };
        for key in keys() {
            self.table().allocations.entry(key).and_modify(|allocation| allocation.failure = Some(failure.clone()));
        }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().expect("nothing panics under this lock")
    }
}

/// Keys are unique among all devices, since burn does not check that an operation's tensors are on one.
fn new_key() -> StreamId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    StreamId { value: NEXT.fetch_add(1, Ordering::Relaxed) }
}

impl Table {
    fn sweep(&mut self) {
        self.allocations.retain(|_, allocation| {
            // With two handles or fewer, both are these.
            allocation.pin.take_if(|pin| pin.can_mut());
            !allocation.watch.is_free()
        });
    }
}

impl MemoryLayoutPolicy for Memory {
    fn apply(&self, _: StreamId, descriptors: &[MemoryLayoutDescriptor]) -> (Handle, Vec<MemoryLayout>) {
        let key = new_key();
        let (whole, layouts) = ContiguousMemoryLayoutPolicy::new(ALIGNMENT).apply(key, descriptors);
        self.table()
            .allocations
            .insert(key.value, Allocation { watch: whole.memory.clone(), pin: None, words: None, failure: None });
        // The first handle waits in burn's queue, where a real one would keep burn from working in place.
        (Handle::new(key, whole.size()), layouts)
    }
}
