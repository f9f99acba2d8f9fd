//! Puts one model in place of another, among files that must stay.
//!
//! That takes many renames, so their list is written first, and whoever holds the folder next finishes them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flashover_files::card::{FILE as CARD_FILE, is_users};
use flashover_files::write_atomically;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::{Draft, HeldFolder, create, rename, sync};
use crate::listing::file_names;
use crate::model_files::{
    CONFIG_FILES, SPARE_CARD_FILE, is_model_file, is_record, is_saved_tokenizer_file, is_weights,
};

/// In the draft: the model that arrives, the one that leaves, and the [`Swap`].
const NEW: &str = "new";
const OLD: &str = "old";
const LIST_FILE: &str = "swap.json";

/// Names, in the order of their renames. The old config leaves first and the new one arrives last, so the folder never
/// loads as a mixture of the two.
#[derive(Serialize, Deserialize)]
struct Swap {
    leaving: Vec<String>,
    arriving: Vec<String>,
}

impl HeldFolder {
    /// Replaces its model, if it has one, with what all ranks `write` in an empty folder. No other file is touched, nor
    /// is a `README.md` that is the user's. The old model stays until the new one is on disk.
    pub(crate) fn replace_model(&self, mut write: impl FnMut(&Path) -> Result<()>) -> Result<()> {
        self.write_draft(|draft| {
            let new = draft.path().join(NEW);
            self.world.on_leader(|| create(&new))?;
            write(&new)?;
            self.world.on_leader(|| swap(&self.path(), draft))
        })
    }
}

fn swap(target: &Path, draft: &mut Draft) -> Result<()> {
    let swap = begin(target, draft.path())?;
    // For now the draft holds the only copies of both models.
    draft.keep(true);
    swap.carry_out(target, draft.path())?;
    draft.keep(false);

    let is_stray = |name: &&String| name.ends_with(".safetensors") && !swap.arriving.contains(name);
    for name in file_names(target)?.iter().filter(is_stray) {
        warn!("{} also holds {name}, which a server may take for the model's weights", target.display());
    }
    Ok(())
}

/// From here on, the new model is sure to arrive.
fn begin(target: &Path, draft: &Path) -> Result<Swap> {
    let (new, keeps_card) = (draft.join(NEW), is_users(target));
    if keeps_card && new.join(CARD_FILE).exists() {
        info!("keeping your own {CARD_FILE} in {}; this model's card is {SPARE_CARD_FILE}", target.display());
        rename(&new.join(CARD_FILE), &new.join(SPARE_CARD_FILE))?;
    }
    let (arriving, mut leaving) = (file_names(&new)?, file_names(target)?);
    let has_tokenizer = arriving.iter().any(|name| is_saved_tokenizer_file(name));
    leaving.retain(|name| {
        let is_old_tokenizer = has_tokenizer && is_saved_tokenizer_file(name);
        let is_old_card = name == CARD_FILE && !keeps_card;
        is_model_file(name) || is_record(name) || is_old_tokenizer || is_old_card || arriving.contains(name)
    });
    let swap = Swap::of(leaving, arriving);
    create(&draft.join(OLD))?;
    sync(&new)?;
    write_atomically(&draft.join(LIST_FILE), serde_json::to_vec(&swap)?)?;
    sync(draft).map(|()| swap)
}

/// Finishes the swap that a killed run had begun with this `draft`, if it had.
pub(super) fn finish_interrupted(target: &Path, draft: &Path) -> Result<()> {
    let list = draft.join(LIST_FILE);
    let swap = if list.exists() {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&list)?)?);
        read().with_context(|| format!("cannot read {}", list.display()))?
    } else if file_names(&draft.join(OLD)).is_ok_and(|names| !names.is_empty()) {
        Swap::without_list(target, &draft.join(NEW))?
    } else {
        return Ok(());
    };
    // The draft itself may have been half removed.
    if file_names(&draft.join(NEW)).is_ok_and(|names| !names.is_empty()) {
        info!("finishing the save that was cut short in {}", target.display());
        swap.carry_out(target, draft)?;
    }
    Ok(())
}

impl Swap {
    fn of(mut leaving: Vec<String>, mut arriving: Vec<String>) -> Self {
        leaving.sort_by_key(|name| !CONFIG_FILES.contains(&name.as_str()));
        arriving.sort_by_key(|name| CONFIG_FILES.contains(&name.as_str()));
        Self { leaving, arriving }
    }

    /// The first release wrote no list. Weights in `target` are old if others have yet to arrive, and the index of
    /// those does not name them.
    fn without_list(target: &Path, new: &Path) -> Result<Self> {
        let (mut arriving, mut leaving) = (file_names(new).unwrap_or_default(), file_names(target)?);
        arriving.retain(|name| name != CARD_FILE || !is_users(target));
        let index = fs::read_to_string(new.join("model.safetensors.index.json")).unwrap_or_default();
        let brings_weights = !index.is_empty() || arriving.iter().any(|name| name.ends_with("model.safetensors"));
        leaving.retain(|name| {
            let is_old_weights = brings_weights && is_weights(name) && !index.contains(&format!("\"{name}\""));
            is_old_weights || arriving.contains(name) || CONFIG_FILES.contains(&name.as_str())
        });
        Ok(Self::of(leaving, arriving))
    }

    /// Makes the renames that have not been made.
    fn carry_out(&self, target: &Path, draft: &Path) -> Result<()> {
        self.remaining(target, draft).try_for_each(|[from, to]| rename(&from, &to))?;
        sync(target)
    }

    fn remaining(&self, target: &Path, draft: &Path) -> impl Iterator<Item = [PathBuf; 2]> {
        let exists = |path: &Path| path.symlink_metadata().is_ok();
        let out = self.leaving.iter().map(move |name| [target.join(name), draft.join(OLD).join(name)]);
        let into = self.arriving.iter().map(move |name| [draft.join(NEW).join(name), target.join(name)]);
        out.filter(move |[from, to]| exists(from) && !exists(to)).chain(into.filter(move |[from, _]| exists(from)))
    }
}

#[cfg(test)]
mod tests {
    use flashover_distributed::Group;
    use flashover_files::PARTIAL_PREFIX;

    use super::*;

    const SINGLE: &[&str] = &["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"];
    const SHARDED: &[&str] = &[
        "config.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
        "tokenizer.json",
    ];

    fn write_model(folder: &Path, names: &[&str], age: &str) {
        fs::create_dir_all(folder).unwrap();
        names.iter().for_each(|name| fs::write(folder.join(name), format!("{age} {names:?}")).unwrap());
    }

    #[test]
    fn a_swap_cut_short_after_any_rename_is_finished() {
        let models = [(SINGLE, SHARDED), (SHARDED, SINGLE), (SHARDED, SHARDED), (SINGLE, SINGLE)];
        for ((old, new), has_list) in models.into_iter().flat_map(|pair| [(pair, true), (pair, false)]) {
            for renames in usize::from(!has_list)..=old.len() + new.len() {
                let folder = tempfile::tempdir().unwrap();
                let (target, draft) = (folder.path(), folder.path().join(format!("{PARTIAL_PREFIX}1")));
                write_model(target, &[old, &["notes.txt"]].concat(), "old");
                write_model(&draft.join(NEW), new, "new");
                let swap = begin(target, &draft).unwrap();
                swap.remaining(target, &draft).take(renames).for_each(|[from, to]| rename(&from, &to).unwrap());
                if !has_list {
                    fs::remove_file(draft.join(LIST_FILE)).unwrap();
                }

                drop(HeldFolder::take("output_dir", target, &Group::default()).unwrap());
                let (mut arrived, mut others): (Vec<_>, Vec<_>) = (file_names(target).unwrap().into_iter())
                    .partition(|name| fs::read_to_string(target.join(name)).unwrap().starts_with("new"));
                others.retain(|name| has_list || name != "generation_config.json");
                arrived.sort();
                assert!(arrived == new && others == ["notes.txt"], "{renames}, {has_list}: {arrived:?} {others:?}");
            }
        }
    }
}
