//! Finds the slots that a plugin filled, and settles who keeps one that two plugins fill.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use flashover_files::refuse;

use super::selection::Selected;
use crate::Setup;

/// For each filled slot, the plugin that holds it and whether the job names that plugin.
#[derive(Default)]
pub(super) struct Claims(BTreeMap<&'static str, (&'static str, bool)>);

impl Claims {
    /// Records what `plugin` changed from `before`, and undoes a change to a slot that a named plugin holds.
    pub(super) fn settle(&mut self, plugin: &Selected, before: Setup, after: &mut Setup) -> Result<()> {
        self.slot("experts", plugin, before.slots.experts, &mut after.slots.experts)?;
        self.slot("attention", plugin, before.slots.attention, &mut after.slots.attention)?;
        self.slot("norm", plugin, before.slots.norm, &mut after.slots.norm)?;
        self.slot("rotary", plugin, before.slots.rotary, &mut after.slots.rotary)?;
        self.slot("activation", plugin, before.slots.activation, &mut after.slots.activation)?;
        self.slot("linear", plugin, before.slots.linear, &mut after.slots.linear)?;
        self.slot("head", plugin, before.slots.head, &mut after.slots.head)?;
        self.slot("batching", plugin, before.batching, &mut after.batching)?;
        self.slot("dealing", plugin, before.dealing, &mut after.dealing)?;
        self.slot("sampling", plugin, before.sampling, &mut after.sampling)?;
        self.slot("mixing", plugin, before.mixing, &mut after.mixing)
    }

    pub(super) fn held_by(&self, plugin: &str) -> Vec<&'static str> {
        self.0.iter().filter(|(_, (holder, _))| *holder == plugin).map(|(slot, _)| *slot).collect()
    }

    fn slot<T: Filling>(&mut self, slot: &'static str, plugin: &Selected, before: T, after: &mut T) -> Result<()> {
        let name = plugin.registration.name;
        match self.0.get(slot) {
            _ if before.is(after) => {}
            Some((holder, true)) if plugin.named => {
                refuse!("the plugins {holder} and {name} both fill the {slot} slot; name only one of them")
            }
            Some((_, true)) => *after = before,
            _ => drop(self.0.insert(slot, (name, plugin.named))),
        }
        Ok(())
    }
}

/// What a slot holds, which is told apart by its address.
trait Filling {
    fn is(&self, other: &Self) -> bool;
}

impl<T: ?Sized> Filling for Arc<T> {
    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(self, other)
    }
}

impl<T: Filling> Filling for Option<T> {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Some(own), Some(other)) => own.is(other),
            (own, other) => own.is_none() && other.is_none(),
        }
    }
}
