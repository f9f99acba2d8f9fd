//! A model's weights, each with the buffer that its gradient accumulates in.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::gradient::{Gradient, GradientWrite};
use crate::{DType, Device, LowRank, Movable, Product, Tensor, noise_seed, product};

/// Whether a parameter belongs to routed experts. Optimizer groups and sharding follow from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    /// Every token uses it.
    Shared,
    /// Its outermost dimension runs over experts.
    Expert,
}

/// A frozen weight in a form of its own, such as four bits for each value.
pub trait Packed: std::fmt::Debug + Send + Sync {
    /// Fills `dense`, which is in its device's compute format, with the weight's values from number `first` on. Those
    /// are all of them, or one expert's.
    fn unpack(&self, first: usize, dense: &Tensor) -> Result<()>;

    /// Those of its tensors that offloading may keep on the host, and that ZeRO stage 3 divides. They are its own, the
    /// same on every replica, and read anew in each call of [`Packed::unpack`].
    fn movables(&self) -> Vec<Movable> {
        Vec::new()
    }
}

#[derive(Debug, Clone)]
enum Stored {
    Dense(Movable),
    Packed(Arc<dyn Packed>),
}

/// A handle to a weight, frozen unless made [`trainable`](Self::trainable). Clones share the gradient, and the weight
/// wherever it is kept.
#[derive(Debug, Clone)]
pub struct Parameter {
    name: Arc<str>,
    role: Role,
    decays: bool,
    device: Device,
    /// Of the weight and its gradient.
    dtype: DType,
    shape: Vec<usize>,
    stored: Stored,
    low_rank: Option<Arc<LowRank>>,
    master: Option<Movable>,
    gradient: Option<Arc<Gradient>>,
}

impl Parameter {
    /// A frozen parameter. `value` is in its device's compute format.
    pub fn new(name: &str, value: Tensor, role: Role) -> Self {
        assert_eq!(value.dtype(), value.device().compute_dtype(), "{name} is {value:?}");
        Self::kept_as(name, Stored::Dense(Movable::new(value.clone())), value.device(), value.shape(), role)
    }

    /// A frozen, shared parameter that stays float32 on any device, as do its gradient and its optimizer state.
    pub fn in_float32(name: &str, value: Tensor) -> Self {
        assert_eq!(value.dtype(), DType::F32, "{name} is {value:?}");
        let stored = Stored::Dense(Movable::new(value.clone()));
        Self { dtype: DType::F32, ..Self::kept_as(name, stored, value.device(), value.shape(), Role::Shared) }
    }

    /// A frozen parameter whose dense weight exists only while it is in use.
    pub fn packed(name: &str, packed: Arc<dyn Packed>, device: Device, shape: &[usize], role: Role) -> Self {
        Self::kept_as(name, Stored::Packed(packed), device, shape, role)
    }

    fn kept_as(name: &str, stored: Stored, device: Device, shape: &[usize], role: Role) -> Self {
        let (name, shape, dtype) = (name.into(), shape.to_vec(), device.compute_dtype());
        Self { name, role, decays: true, device, dtype, shape, stored, low_rank: None, master: None, gradient: None }
    }

    /// Gives a dense parameter a gradient buffer.
    pub fn trainable(self) -> Result<Self> {
        let buffer = Movable::new(Tensor::empty(self.device, &self.shape, self.dense().dtype())?);
        Ok(Self { gradient: Some(Gradient::new(buffer)), ..self })
    }

    /// A frozen stack of matrices plus `low_rank`.
    ///
    /// If the factors train, a slot has two ways. It may treat the parameter as any trainable one, and
    /// [`Parameter::pass_gradient_to_factors`] does the rest. Or it may add to the factors' gradients itself.
    pub fn adapted(self, low_rank: LowRank) -> Self {
        assert!(!self.is_trainable() && low_rank.fits(self.shape()), "{low_rank:?} does not fit {self:?}");
        let gradient = low_rank
            .a
            .gradient
            .as_ref()
            .map(|factor| factor.sibling(Movable::vacant(self.device, &self.shape, self.dtype)));
        Self { low_rank: Some(Arc::new(low_rank)), gradient, ..self }
    }

    /// What [`Parameter::adapted`] added.
    pub fn low_rank(&self) -> Option<&LowRank> {
        self.low_rank.as_deref()
    }

    /// Turns any gradient that an adapted parameter has received into its factors', and frees it.
    pub fn pass_gradient_to_factors(&self) -> Result<()> {
        let (Some(LowRank { a, b, scale }), Some(gradient)) = (self.low_rank(), &self.gradient) else { return Ok(()) };
        if gradient.buffer.is_vacant() {
            return Ok(());
        }
        let whole = gradient.buffer.take()?;
        self.reset_gradient();
        a.add_gradient_product(product(&b.value()?, &whole).scaled(*scale))?;
        b.add_gradient_product(product(&a.value()?, whole.t()).scaled(*scale))
    }

    #[track_caller]
    fn dense(&self) -> &Movable {
        let Stored::Dense(value) = &self.stored else { panic!("{} is packed, and so cannot change", self.name) };
        value
    }

    /// Splits off the flat `range` of a trainable parameter for an optimizer that updates only those values.
    ///
    /// The shard is a parameter of the same name whose weight is a view of this one's, and it takes over any master
    /// copy. Its gradient is a view too, unless `own_gradient`, which releases the whole one.
    pub fn split_off_shard(&mut self, range: Range<usize>, own_gradient: bool) -> Result<Self> {
        let whole = self.gradient.as_ref().with_context(|| format!("{} is frozen", self.name))?;
        let (shape, stored) = (vec![range.len()], Stored::Dense(self.dense().part(range.clone())));
        let buffer = if own_gradient {
            whole.buffer.discard();
            Movable::new(Tensor::empty(self.device, &shape, self.dtype)?)
        } else {
            whole.buffer.part(range.clone())
        };
        self.reset_gradient();
        let gradient = Some(whole.sibling(buffer));
        let master = self.master.take().map(|master| master.part(range).read()?.scaled(1.0)).transpose()?;
        Ok(Self { shape, stored, master: master.map(Movable::new), gradient, ..self.clone() })
    }

    /// A flat parameter of the same name and kind whose weight is `values`: a rank's own part of this one's. If this one
    /// trains, it is a [shard](Self::split_off_shard) of the same values.
    pub fn stored_in(&self, values: Movable) -> Result<Self> {
        Ok(Self { shape: vec![values.read()?.len()], stored: Stored::Dense(values), ..self.clone() })
    }

    /// Whether its weight is kept in a form of its own.
    pub fn is_packed(&self) -> bool {
        matches!(self.stored, Stored::Packed(_))
    }

    /// Exempts it from weight decay, as norms and biases are.
    pub fn without_decay(self) -> Self {
        Self { decays: false, ..self }
    }

    /// Keeps a float32 copy of a bf16 weight. The optimizer updates that, and rounds it into the weight.
    pub fn with_master(self, master: Tensor) -> Self {
        let kinds = (self.dense().dtype(), master.dtype(), master.shape(), master.device());
        assert_eq!(kinds, (DType::BF16, DType::F32, self.shape(), self.device()), "{}", self.name);
        Self { master: Some(Movable::new(master)), ..self }
    }

    /// Its name in the model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its sizes, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The format of its weight and its gradient.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Whether it is shared or an expert's.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Whether weight decay applies to it.
    pub fn decays(&self) -> bool {
        self.decays
    }

    /// Whether it receives a gradient.
    pub fn is_trainable(&self) -> bool {
        self.gradient.is_some()
    }

    /// The dense weight, in the device's compute format unless it was made in float32. The storage is free to build it on demand, so ask again in
    /// the backward pass in place of keeping it.
    pub fn value(&self) -> Result<Tensor> {
        self.as_stored().map_or_else(|| self.build(0..self.shape()[0]), Movable::read)
    }

    /// One matrix of a stack's [`Parameter::value`]. On the CPU, no other is built.
    pub fn entry(&self, index: usize) -> Result<Tensor> {
        // A GPU's rounding depends on a value's place in what is built, so there a part would differ from the whole.
        if self.as_stored().is_some() || self.device() != Device::Cpu {
            return Ok(self.value()?.entry(index));
        }
        Ok(self.build(index..index + 1)?.entry(0))
    }

    /// The dense weight, unless it has to be built.
    fn as_stored(&self) -> Option<&Movable> {
        match &self.stored {
            Stored::Dense(value) if self.low_rank.is_none() => Some(value),
            _ => None,
        }
    }

    /// Those `entries` of the first axis of a packed or adapted weight.
    fn build(&self, entries: Range<usize>) -> Result<Tensor> {
        let (device, entry_shape) = (self.device(), &self.shape()[1..]);
        let built = Tensor::empty(device, &[&[entries.len()], entry_shape].concat(), self.dtype)?;
        let base = match &self.stored {
            Stored::Dense(value) => value.read()?.rows(entries.clone()),
            Stored::Packed(packed) => {
                packed.unpack(entries.start * entry_shape.iter().product::<usize>(), &built)?;
                built.clone()
            }
        };
        if let Some(low_rank) = self.low_rank() {
            low_rank.add(entries, &base, &built, xxhash_rust::xxh3::xxh3_64(self.name.as_bytes()) as u32)?;
        }
        Ok(built)
    }

    /// The weight at its full precision: the master copy if there is one.
    pub fn exact(&self) -> Result<Tensor> {
        self.master.as_ref().map_or_else(|| self.value(), Movable::read)
    }

    /// The format of that.
    pub fn exact_dtype(&self) -> DType {
        self.master.as_ref().map_or(self.dtype, Movable::dtype)
    }

    /// Has `change` write to the exact weight, wherever it is kept, and rounds a master copy into the weight.
    pub fn edit(&self, change: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
        self.dense().edit(|weight| match &self.master {
            Some(master) => master.edit(|exact| change(exact).and_then(|()| weight.assign(exact))),
            None => change(weight),
        })
    }

    /// What its weight is stored in, without any factors.
    pub fn weight_storage(&self) -> Vec<Movable> {
        match &self.stored {
            Stored::Dense(value) => vec![value.clone()],
            Stored::Packed(packed) => packed.movables(),
        }
    }

    /// What its gradient is stored in, unless it is frozen.
    pub fn gradient_storage(&self) -> Option<Movable> {
        self.gradient.as_ref().map(|gradient| gradient.buffer.clone())
    }

    /// What its master copy is stored in, if it has one.
    pub fn master_storage(&self) -> Option<Movable> {
        self.master.clone()
    }

    /// Claims the gradient for one contribution, which the caller must then write. `None` if frozen.
    pub fn gradient(&self) -> Result<Option<GradientWrite>> {
        self.gradient.as_ref().map(|gradient| gradient.claim()).transpose()
    }

    /// Makes the rounding of its gradient, and that of the parameters made from it, follow from `step_seed`.
    pub(crate) fn seed_rounding(&self, step_seed: u32) {
        let name = xxhash_rust::xxh3::xxh3_64(self.name.as_bytes());
        self.gradient.iter().for_each(|gradient| gradient.reseed(noise_seed(&[step_seed.into(), name])));
    }

    /// Adds a contribution of any floating-point format, unless frozen.
    pub fn add_gradient(&self, contribution: &Tensor) -> Result<()> {
        match self.gradient()? {
            None => Ok(()),
            Some(write) if write.accumulate => write.tensor.accumulate(contribution, Some(write.seed)),
            Some(write) => write.tensor.assign(contribution),
        }
    }

    /// Adds a product. If frozen, it is never computed.
    pub fn add_gradient_product(&self, product: Product) -> Result<()> {
        match self.gradient()? {
            None => Ok(()),
            // cuBLASLt would round the sum to nearest.
            Some(write) if write.accumulate && write.tensor.dtype() == DType::BF16 => {
                write.tensor.accumulate(&product.compute_as(DType::BF16)?, Some(write.seed))
            }
            Some(write) => product.store(&write.tensor, write.accumulate),
        }
    }

    /// The sum of the contributions since the last optimizer step: zeros if there were none, `None` if frozen.
    /// A contribution to only some rows can be added to it in place.
    pub fn summed_gradient(&self) -> Result<Option<Tensor>> {
        self.gradient.as_ref().map(|gradient| gradient.sum()).transpose()
    }

    /// The same, and gives the buffer up with it. The next contribution starts a new one.
    pub fn take_gradient(&self) -> Result<Option<Tensor>> {
        let sum = self.summed_gradient()?;
        self.gradient.iter().for_each(|gradient| gradient.buffer.discard());
        self.reset_gradient();
        Ok(sum)
    }

    /// Forgets the contributions so far.
    pub fn reset_gradient(&self) {
        self.gradient.iter().for_each(|gradient| gradient.reset());
    }
}
