//! Attention for generation, whose keys and values come from a cache.

use anyhow::Result;
use flashover_backend::{Device, Tensor};
use flashover_cuda::{Launch, Module, kernel_module};
use flashover_slots::{AttentionOptions, Heads, plain};

use super::WARP_SIZE;

kernel_module!(
    static CACHED_ATTENTION =
        Module::new("cached_attention", include_str!("../../kernels/cached_attention.cu")).also_float32()
);

/// As in `cached_attention.cu`.
const WARPS: usize = 16;

/// As [`plain::attend_cached`].
pub(crate) fn attend_cached(
    qkv: &Tensor,
    cache: &Tensor,
    heads: &Heads,
    options: &AttentionOptions,
    sinks: Option<&Tensor>,
) -> Result<Tensor> {
    let Device::Cuda(gpu) = qkv.device() else { return plain::attend_cached(qkv, cache, heads, options, sinks) };
    let ([tokens, width], [keys, cache_width]) = (qkv.dims(), cache.dims());
    let fits = width == heads.qkv_width() && cache_width == heads.key_width() + heads.value_width() && tokens <= keys;
    let dtype = qkv.device().compute_dtype();
    assert!(fits && [qkv.dtype(), cache.dtype()] == [dtype; 2], "{qkv:?} and {cache:?} do not fit {heads:?}");
    sinks.iter().for_each(|sinks| sinks.assert_is(qkv.device(), &[heads.query], dtype));
    let output = Tensor::empty(qkv.device(), &[tokens, heads.output_width()], dtype)?;
    let launch = Launch::new([tokens, heads.query], WARPS * WARP_SIZE)
        .shared_bytes((heads.size + WARPS * heads.value_size) * size_of::<f32>())
        .bytes(tokens * cache.byte_len());
    let window = options.sliding_window.unwrap_or(keys).min(keys);
    let [past, window, query_heads, key_heads, size, value_size] =
        &[keys - tokens, window, heads.query, heads.key_value, heads.size, heads.value_size].map(|size| size as i32);
    // SAFETY: the shapes were asserted, and a token reads no row of the cache after its own.
    unsafe {
        gpu.launch(
            &CACHED_ATTENTION,
            "cached_attention",
            launch,
            &[&output, qkv, cache, &sinks, past, window, query_heads, key_heads, size, value_size, &options.scale],
        )
    }?;
    Ok(output)
}
