//! The optimizer's step over a model whose tensors may lie on the host or be divided among ranks.
//!
//! Where layers stream, updating them is all transfers and next to no arithmetic. So each layer's update waits for the
//! next step's forward pass, and hides behind the layer below. Whatever else reads the weights finishes it first.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::{Access, AdamW, AdamWSettings, Moments, Movable, Tensor, Update};

use super::offload::{Departures, fetch};
use super::{Held, Model, TokenMatrix};

impl Model {
    /// An optimizer for the [`Model::updated_parameters`], with its moments where the placement has them.
    pub fn optimizer(&self, settings: AdamWSettings) -> Result<AdamW> {
        AdamW::placing(self.updated_parameters(), settings, |moments| {
            if !self.placement.of_parameter(&self.held_named(moments.parameter.name())?.spec).state {
                return Ok(());
            }
            moments.storage().iter().try_for_each(|moment| {
                moment.give_home(&self.host_memory);
                moment.send_home()
            })
        })
    }

    /// Takes a step of the model's [`Model::optimizer`] and shares it among the ranks, without waiting for the device.
    /// `squares` is the step's [`gradient_squares`](crate::StepOutput::gradient_squares). Before reading a parameter or a
    /// moment directly, call [`Model::finish_update`].
    ///
    /// Returns the gradients' norm before clipping, as one float32. If that is not finite, nothing changes.
    pub fn update(&self, optimizer: &mut AdamW, learning_rate: f64, squares: &Tensor) -> Result<Tensor> {
        let update = optimizer.begin(learning_rate, squares)?;
        let (changes, norm) = (Changes::new(self, Some(&update)), update.norm());
        // Divided weights are gathered before their layer's turn, and so must be up to date by then.
        let (count, waits) = (changes.groups.len(), self.placement.streams_layers() && !self.divides_weights());
        changes.make(if waits { count - 1 } else { 0 }..count)?;
        *self.owed_update() = waits.then_some(update);
        Ok(norm)
    }

    /// Applies what the last update has left to the next step. All ranks call it.
    pub fn finish_update(&self) -> Result<()> {
        self.take_owed_update().map_or(Ok(()), |changes| changes.make(0..self.config().layer_count()))
    }

    /// After the [`Model::updated_parameters`] have been edited, gives each rank the shards that the others hold, and
    /// brings the frozen parameters that have a trained part up to date.
    pub fn share_updates(&self) -> Result<()> {
        let changes = Changes::new(self, None);
        changes.make(0..changes.groups.len())
    }

    /// The caller makes the change to each layer.
    pub(crate) fn take_owed_update(&self) -> Option<Changes<'_>> {
        self.owed_update().take().map(|update| Changes::new(self, Some(&update)))
    }

    fn owed_update(&self) -> std::sync::MutexGuard<'_, Option<Update>> {
        self.owed_update.lock().expect("nothing panics under this lock")
    }
}

/// New values for a model's weights, in groups. A resident model is one group. Otherwise each layer is, and then all
/// other parameters.
pub(crate) struct Changes<'a> {
    model: &'a Model,
    /// Without it, the ranks only share what they have.
    update: Option<Update>,
    groups: Vec<Group<'a>>,
}

#[derive(Default)]
struct Group<'a> {
    held: Vec<&'a Held>,
    /// The places of the trainable ones among the optimizer's moments.
    numbers: Vec<usize>,
    changed: Vec<Movable>,
    /// Gradients that are freed afterwards.
    spent: Vec<Movable>,
}

impl<'a> Changes<'a> {
    fn new(model: &'a Model, update: Option<&Update>) -> Self {
        let layers = if model.placement.is_resident() { 0 } else { model.config().layer_count() };
        let (mut groups, streams_layers) =
            (Vec::from_iter((0..=layers).map(|_| Group::default())), model.placement.streams_layers());
        let mut moments = update.into_iter().flat_map(Update::moments).enumerate();
        for held in &model.held {
            let group = &mut groups[held.spec.running_layer().map_or(layers, |layer| layer.min(layers))];
            group.held.push(held);
            if held.updated.is_trainable() || model.partly_trained.contains_key(&held.spec.name) {
                group.changed.extend(held.kept_weight());
            }
            if let Some((number, own @ Moments { parameter, .. })) =
                held.updated.is_trainable().then(|| moments.next()).flatten()
            {
                assert_eq!(parameter.name(), held.spec.name, "the optimizer is another model's");
                group.numbers.push(number);
                group.changed.extend(own.storage().into_iter().chain(parameter.master_storage()));
                group.spent.extend(held.passing_gradient(streams_layers));
            }
        }
        Self { model, update: update.cloned(), groups }
    }

    fn make(&self, groups: Range<usize>) -> Result<()> {
        let mut _leaving = Departures::default();
        for at in groups.clone() {
            _leaving = self.make_one(at, groups.end)?;
        }
        Ok(())
    }

    /// Changes one group, while the next one before `end` arrives. Its weights can be read until the result is dropped.
    pub(crate) fn make_one(&self, at: usize, end: usize) -> Result<Departures> {
        for Group { changed, spent, .. } in self.groups[at..end].iter().take(2) {
            fetch(changed, Access::Write)?;
            fetch(spent, Access::Read)?;
        }
        let (model, Group { held, numbers, changed, spent }) = (self.model, &self.groups[at]);
        self.update.iter().try_for_each(|update| update.apply(numbers))?;
        spent.iter().for_each(Movable::discard);
        model.share_shards(held)?;
        held.iter().filter_map(|held| model.partly_trained.get(&held.spec.name)).try_for_each(|it| it.refresh())?;
        if at + 1 == self.groups.len() {
            model.token_matrices.values().try_for_each(TokenMatrix::refresh)?;
        }
        Departures::of(changed.clone())
    }
}
