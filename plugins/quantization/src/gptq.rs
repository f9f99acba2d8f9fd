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
use serde_json::{Map, Value};

use crate::stack::{Format, Matrix, UNPACK, codes_of};

/// Of `quantization_config`, all that says what the tensors mean. Its other keys say how they were found.
#[derive(Deserialize)]
struct Settings {
    bits: u32,
    /// -1 for one group.
    group_size: Option<i64>,
    desc_act: Option<bool>,
    quant_method: Option<String>,
    method: Option<String>,
    /// Goes before `format`, as in transformers.
    checkpoint_format: Option<String>,
    format: Option<String>,
    is_marlin_format: Option<bool>,
    pack_dtype: Option<String>,
    /// Other settings for the modules that match a pattern.
    dynamic: Option<Map<String, Value>>,
}

/// Keys that change the computation unless they are unset, each with what it asks for.
const LACKING: [(&str, &str); 4] = [
    ("rotation", "activations that are rotated by a Hadamard matrix"),
    ("lm_head", "a quantized head"),
    ("activation", "quantized activations"),
    ("adapter", "a built-in low-rank correction"),
];
const REMEDY: &str = "use the model in full precision, with bnb_qlora";

#[derive(Clone, Debug)]
pub(crate) struct Gptq {
    /// `None` for one group.
    group_size: Option<usize>,
    has_activation_order: bool,
    /// The first format stores each word of zeros less this, so a zero of 0 has borrowed from its neighbour.
    zeros_offset: i32,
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
        let read: Settings = from_value(settings, "quantization_config")?;
        let method = read.quant_method.or(read.method).map_or("gptq".to_owned(), |method| method.to_lowercase());
        if method != "gptq" || read.bits != 4 {
            refuse!("it loads 4-bit GPTQ, and the model is {}-bit {method}", read.bits);
        }
        let format = read.checkpoint_format.or(read.format).map_or("gptq".to_owned(), |format| format.to_lowercase());
        if read.is_marlin_format == Some(true) || !["gptq", "gptq_v2"].contains(&format.as_str()) {
            refuse!("the model is packed for other kernels; use its copy whose format or checkpoint_format is gptq");
        }
        if let Some(dtype) = read.pack_dtype.filter(|dtype| dtype.trim_start_matches("torch.") != "int32") {
            refuse!("quantization_config: pack_dtype is {dtype}, and Flashover reads only int32; {REMEDY}");
        }
        refuse_lacking(settings, "")?;
        for (pattern, own) in read.dynamic.iter().flatten().filter(|(pattern, _)| !pattern.starts_with("-:")) {
            // Each module's own tensors give its groups.
            let differs = |key: &&str| !own[key].is_null() && own[key] != settings[key];
            if let Some(key) = ["bits", "pack_dtype", "format"].into_iter().find(differs) {
                refuse!("quantization_config: dynamic sets {key} to {} for `{pattern}`; {REMEDY}", own[key]);
            }
            refuse_lacking(own, "dynamic: ")?;
        }
        Ok(Self {
            group_size: usize::try_from(read.group_size.unwrap_or(128)).ok().filter(|&size| size > 0),
            has_activation_order: read.desc_act == Some(true),
            zeros_offset: if format == "gptq" { 0x1111_1111 } else { 0 },
        })
    }

    pub(crate) fn bits_each(&self, inputs: usize) -> f64 {
        4.0 + 32.0 / self.group_size(inputs) as f64
    }

    fn group_size(&self, inputs: usize) -> usize {
        self.group_size.unwrap_or(inputs)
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
        let is_in_order = !self.has_activation_order && groups == inputs.div_ceil(size);
        let in_order = || is_in_order.then(|| (0..inputs).map(|input| (input / size) as i32).collect());
        let g_idx = if raw("g_idx").is_some() { integers("g_idx", &[inputs]) } else { in_order() };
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
        let zero = |at: usize| qzeros[at / 8].wrapping_add(self.zeros_offset) >> (at % 8 * 4) & 15;
        let scale_and_zero = |at: usize| scales[at].to_bits() as i32 & !15 | zero(at);
        let by_output = |count: usize| (0..outputs).flat_map(move |output| (output..count).step_by(outputs));
        let codes = by_output(qweight.len()).map(|at| qweight[at]);
        g_idx.iter().copied().chain(by_output(scales.len()).map(scale_and_zero)).chain(codes).collect()
    }
}

fn refuse_lacking(settings: &Value, within: &str) -> Result<()> {
    let is_set = |value: &Value| !value.is_null() && *value != false && !value.as_object().is_some_and(Map::is_empty);
    match LACKING.into_iter().find(|(key, _)| is_set(&settings[key])) {
        Some((key, what)) => {
            refuse!("quantization_config: {within}{key} asks for {what}, which Flashover lacks; {REMEDY}")
        }
        None => Ok(()),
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
