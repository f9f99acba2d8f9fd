//! A model's weights, each with the buffer that its gradient accumulates in.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};

use crate::{DType, Product, Tensor};

/// Whether a parameter belongs to routed experts. Optimizer groups and sharding follow from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    /// Every token uses it.
    Shared,
    /// Its outermost dimension runs over experts.
    Expert,
}

/// A weight, frozen unless made [`trainable`](Self::trainable). Clones share the weight and the gradient.
#[derive(Debug, Clone)]
pub struct Parameter {
    name: Arc<str>,
    role: Role,
    decays: bool,
    value: Tensor,
    master: Option<Tensor>,
    gradient: Option<Arc<Gradient>>,
}

#[derive(Debug)]
struct Gradient {
    /// `None` from [`Parameter::take_gradient`] to the next contribution.
    buffer: Mutex<Option<Tensor>>,
    /// A step's first contribution overwrites the buffer, which saves clearing it and reading the zeros back.
    holds_a_sum: AtomicBool,
}

impl Gradient {
    fn in_buffer(buffer: Tensor) -> Arc<Self> {
        Arc::new(Self { buffer: Mutex::new(Some(buffer)), holds_a_sum: AtomicBool::new(false) })
    }

    fn buffer(&self) -> MutexGuard<'_, Option<Tensor>> {
        self.buffer.lock().expect("nothing panics under this lock")
    }
}

/// Where a backward pass must put one contribution to a parameter's gradient.
#[derive(Debug)]
#[non_exhaustive]
pub struct GradientWrite {
    /// The parameter's shape, in the device's compute format.
    pub tensor: Tensor,
    /// If true, add to `tensor`. If false its content is undefined: overwrite all of it.
    pub accumulate: bool,
    /// For rounding a bf16 sum stochastically. To nearest, a sum of 256 contributions is 2% wrong.
    pub seed: u32,
}

impl Parameter {
    /// A frozen parameter. `value` is in its device's compute format.
    pub fn new(name: &str, value: Tensor, role: Role) -> Self {
        assert_eq!(value.dtype(), value.device().compute_dtype(), "{name} is {value:?}");
        Self { name: name.into(), role, decays: true, value, master: None, gradient: None }
    }

    /// Gives it a gradient buffer.
    pub fn trainable(self) -> Result<Self> {
        Ok(Self { gradient: Some(Gradient::in_buffer(self.value.empty_like()?)), ..self })
    }

    /// Splits off the flat `range` of a trainable parameter for an optimizer that updates only those values.
    ///
    /// The shard is a parameter of the same name whose weight is a view of this one's, and it takes over any master
    /// copy. Its gradient is a view too, unless `own_gradient`, which releases the whole one.
    pub fn split_off_shard(&mut self, range: Range<usize>, own_gradient: bool) -> Result<Self> {
        let view = |whole: &Tensor| whole.reshape(&[whole.len()]).rows(range.clone());
        let value = view(&self.value);
        let whole_gradient = if own_gradient { self.take_gradient() } else { self.summed_gradient() }?;
        let whole_gradient = whole_gradient.with_context(|| format!("{} is frozen", self.name))?;
        self.reset_gradient();
        let gradient = Gradient::in_buffer(if own_gradient { value.empty_like()? } else { view(&whole_gradient) });
        let master = self.master.take().map(|master| view(&master).scaled(1.0)).transpose()?;
        Ok(Self { value, master, gradient: Some(gradient), ..self.clone() })
    }

    /// Exempts it from weight decay, as norms and biases are.
    pub fn without_decay(self) -> Self {
        Self { decays: false, ..self }
    }

    /// Keeps a float32 copy of a bf16 weight. The optimizer updates that, and rounds it into the weight.
    pub fn with_master(self, master: Tensor) -> Self {
        let kinds = (self.value.dtype(), master.dtype(), master.shape(), master.device());
        assert_eq!(kinds, (DType::BF16, DType::F32, self.value.shape(), self.value.device()), "{}", self.name);
        Self { master: Some(master), ..self }
    }

    /// Its name in the model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its sizes, outermost first.
    pub fn shape(&self) -> &[usize] {
        self.value.shape()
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

    /// The dense weight, in the device's compute format. The storage is free to build it on demand, so ask again in
    /// the backward pass in place of keeping it.
    pub fn value(&self) -> Result<Tensor> {
        Ok(self.value.clone())
    }

    /// The weight at its full precision: the master copy if there is one. After writing to it, call
    /// [`Parameter::refresh`].
    pub fn exact(&self) -> Result<Tensor> {
        Ok(self.master.as_ref().unwrap_or(&self.value).clone())
    }

    /// Rounds the master copy, if there is one, into the weight.
    pub fn refresh(&self) -> Result<()> {
        self.master.as_ref().map_or(Ok(()), |master| self.value.assign(master))
    }

    /// Claims the gradient for one contribution, which the caller must then write. `None` if frozen.
    pub fn gradient(&self) -> Result<Option<GradientWrite>> {
        static WRITES: AtomicU32 = AtomicU32::new(0);
        let Some(gradient) = &self.gradient else { return Ok(None) };
        let mut buffer = gradient.buffer();
        let tensor = buffer.clone().map_or_else(|| self.value.empty_like(), Ok)?;
        Ok(Some(GradientWrite {
            tensor: buffer.insert(tensor).clone(),
            accumulate: gradient.holds_a_sum.swap(true, Ordering::Relaxed),
            seed: rounding_seed(&[WRITES.fetch_add(1, Ordering::Relaxed).into()]),
        }))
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
                write.tensor.accumulate(&product.compute_as(DType::F32)?, Some(write.seed))
            }
            Some(write) => product.store(&write.tensor, write.accumulate),
        }
    }

    /// The sum of the contributions since the last optimizer step: zeros if there were none, `None` if frozen.
    /// A contribution to only some rows can be added to it in place.
    pub fn summed_gradient(&self) -> Result<Option<Tensor>> {
        let Some(write) = self.gradient()? else { return Ok(None) };
        if !write.accumulate {
            write.tensor.clear()?;
        }
        Ok(Some(write.tensor))
    }

    /// The same, and gives the buffer up with it. The next contribution starts a new one.
    pub fn take_gradient(&self) -> Result<Option<Tensor>> {
        let sum = self.summed_gradient()?;
        self.gradient.iter().for_each(|gradient| *gradient.buffer() = None);
        self.reset_gradient();
        Ok(sum)
    }

    /// Forgets the contributions so far.
    pub fn reset_gradient(&self) {
        if let Some(gradient) = &self.gradient {
            gradient.holds_a_sum.store(false, Ordering::Relaxed);
        }
    }
}

/// Scrambles counters into a seed. The kernels' streams of noise for nearby seeds would be shifted copies of each other.
pub(crate) fn rounding_seed(counters: &[u64]) -> u32 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(counters)) as u32
}
