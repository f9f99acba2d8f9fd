//! 4-bit GPTQ: a weight is `scale * (code - zero)`, with a scale and a zero for each output and each group of inputs.
//!
//! A matrix's words: each input's group, `[outputs, groups]` scales with the zero in their four lowest bits, which a
//! 16-bit scale does not use, and then `[outputs, inputs / 8]` words of codes.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_cuda::{Gpu, Launch};
use flashover_files::{from_value, mistake, refuse};
use flashover_model::Checkpoint;
use serde::Deserialize;
use serde_json::Value;

use crate::stack::{Format, Matrix, UNPACK, codes_of};

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Gptq {
    bits: u32,
    /// -1 for one group.
    #[serde(default = "usual_group_size")]
    group_size: i64,
    quant_method: Option<String>,
    checkpoint_format: Option<String>,
    #[serde(default)]
    is_marlin_format: bool,
}

fn usual_group_size() -> i64 {
    128
}

/// One module's tensors, as GPTQ libraries write them.
pub(crate) struct Stored {
    /// `[inputs / 8, outputs]`.
    pub(crate) qweight: Vec<i32>,
    /// `[groups, outputs / 8]`.
    pub(crate) qzeros: Vec<i32>,
    /// `[groups, outputs]`.
    pub(crate) scales: Vec<f32>,
    /// `[inputs]`. With activation order, it is not ascending.
    pub(crate) g_idx: Vec<i32>,
}

impl Gptq {
    pub(crate) fn read(settings: &Value) -> Result<Self> {
        let gptq: Self = from_value(settings, "quantization_config")?;
        let (method, format) = (gptq.quant_method.as_deref().unwrap_or("gptq"), gptq.checkpoint_format.as_deref());
        if method != "gptq" || gptq.bits != 4 {
            refuse!("it loads 4-bit GPTQ, and the model is {}-bit {method}", gptq.bits);
        }
        if gptq.is_marlin_format || !matches!(format, None | Some("gptq" | "gptq_v2")) {
            refuse!("the model is packed for other kernels; use its copy whose checkpoint_format is gptq");
        }
        Ok(gptq)
    }

    pub(crate) fn bits_each(&self, inputs: usize) -> f64 {
        4.0 + 32.0 / self.group_size(inputs) as f64
    }

    fn group_size(&self, inputs: usize) -> usize {
        usize::try_from(self.group_size).ok().filter(|&size| size > 0).unwrap_or(inputs)
    }

    pub(crate) fn load(
        &self,
        checkpoint: &Checkpoint,
        &Matrix { module, shape: [outputs, inputs], .. }: &Matrix,
    ) -> Result<Vec<i32>> {
        let fault = |name: &str| {
            mistake!("{module}.{name} is missing, or does not fit a 4-bit matrix of {outputs} by {inputs}")
        };
        let raw = |name: &str| checkpoint.raw(&format!("{module}.{name}"));
        let integers = |name: &str, shape: &[usize]| raw(name).filter(|it| it.shape == shape)?.integers();
        let scales = raw("scales").filter(|it| matches!(it.shape, &[groups, width] if groups > 0 && width == outputs));
        let scales = scales.and_then(|it| it.floats()).ok_or_else(|| fault("scales"))?;
        let (groups, size) = (scales.len() / outputs, self.group_size(inputs));
        let in_order = || (0..inputs).map(|input| (input / size) as i32).collect();
        let g_idx = if raw("g_idx").is_some() { integers("g_idx", &[inputs]) } else { Some(in_order()) };
        let is_whole = inputs.is_multiple_of(8) && outputs.is_multiple_of(8);
        let stored = Stored {
            qweight: integers("qweight", &[inputs / 8, outputs])
                .filter(|_| is_whole)
                .ok_or_else(|| fault("qweight"))?,
            qzeros: integers("qzeros", &[groups, outputs / 8]).ok_or_else(|| fault("qzeros"))?,
            g_idx: g_idx
                .filter(|all| all.iter().all(|&group| (group as usize) < groups))
                .ok_or_else(|| fault("g_idx"))?,
            scales,
        };
        Ok(self.pack(&stored, outputs))
    }

    pub(crate) fn pack(&self, Stored { qweight, qzeros, scales, g_idx }: &Stored, outputs: usize) -> Vec<i32> {
        // The first format stores each zero less one.
        let offset = i32::from(self.checkpoint_format.as_deref() != Some("gptq_v2"));
        let scale_and_zero =
            |at: usize| scales[at].to_bits() as i32 & !15 | (qzeros[at / 8] >> (at % 8 * 4)).wrapping_add(offset) & 15;
        let by_output = |count: usize| (0..outputs).flat_map(move |output| (output..count).step_by(outputs));
        let codes = by_output(qweight.len()).map(|at| qweight[at]);
        g_idx.iter().copied().chain(by_output(scales.len()).map(scale_and_zero)).chain(codes).collect()
    }
}

impl Format for Gptq {
    fn unpack_on_host(&self, words: &[i32], [outputs, inputs]: [usize; 2], dense: &mut [f32]) {
        let (g_idx, rest) = words.split_at(inputs);
        let (scales, codes) = rest.split_at(rest.len() - outputs * inputs / 8);
        for ((row, scales), codes) in
            dense.chunks_mut(inputs).zip(scales.chunks(scales.len() / outputs)).zip(codes.chunks(inputs / 8))
        {
            for ((value, code), &group) in row.iter_mut().zip(codes.iter().flat_map(|&word| codes_of(word))).zip(g_idx)
            {
                let both = scales[group as usize];
                *value = f32::from_bits((both & !15) as u32) * (code as i32 - (both & 15)) as f32;
            }
        }
    }

    fn unpack_on_gpu(&self, gpu: &Gpu, words: &Tensor, dense: &Tensor) -> Result<()> {
        let ([matrices, outputs, inputs], each) = (dense.dims(), words.shape()[1]);
        let launch = Launch::new([(outputs * inputs / 8).div_ceil(256), matrices], 256)
            .bytes(dense.byte_len() + words.byte_len());
        let [groups, outputs, inputs] =
            &[(each - inputs) / outputs - inputs / 8, outputs, inputs].map(|size| size as i32);
        // SAFETY: `load` checked the shapes, and that every input's group exists.
        unsafe { gpu.launch(&UNPACK, "unpack_gptq", launch, &[dense, words, outputs, inputs, groups, &(each as i64)]) }
    }
}
