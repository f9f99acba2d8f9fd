//! Where the GPU's time goes, measured with an event on each side of every launch.

use std::fmt;

use anyhow::Result;
use cudarc::driver::{CudaEvent, sys};

use crate::Gpu;

const GAPS: &str = "between launches";

pub(crate) struct Span {
    name: String,
    flops: usize,
    bytes: usize,
    start: CudaEvent,
    end: CudaEvent,
}

/// The totals of all launches of one kernel.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct KernelTime {
    /// The kernel's name.
    pub name: String,
    /// How often it ran.
    pub launches: usize,
    /// Its time on the device.
    pub seconds: f64,
    /// Its useful floating-point operations.
    pub flops: usize,
    /// The bytes that it had to move.
    pub bytes: usize,
}

/// What ran between [`Gpu::start_profile`] and [`Gpu::finish_profile`]. It displays as a table.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Profile {
    /// Slowest first.
    pub kernels: Vec<KernelTime>,
    /// From the start of the first launch to the end of the last, gaps included.
    pub seconds: f64,
}

impl Gpu {
    /// Starts timing every launch, which adds a few microseconds to each.
    pub fn start_profile(&self) {
        *self.spans.lock().expect("no launch panics") = Some(Vec::new());
    }

    /// Waits for the queued work and stops timing.
    pub fn finish_profile(&self) -> Result<Profile> {
        let spans = self.spans.lock().expect("no launch panics").take().unwrap_or_default();
        let seconds = |start: &CudaEvent, end: &CudaEvent| start.elapsed_ms(end).map(|ms| f64::from(ms) / 1e3);
        let mut profile = Profile::default();
        if let (Some(first), Some(last)) = (spans.first(), spans.last()) {
            profile.seconds = seconds(&first.start, &last.end)?;
        }
        for span in &spans {
            let index = profile.kernels.iter().position(|kernel| kernel.name == span.name).unwrap_or_else(|| {
                profile.kernels.push(KernelTime { name: span.name.clone(), ..KernelTime::default() });
                profile.kernels.len() - 1
            });
            let kernel = &mut profile.kernels[index];
            kernel.launches += 1;
            kernel.seconds += seconds(&span.start, &span.end)?;
            kernel.flops += span.flops;
            kernel.bytes += span.bytes;
        }
        profile.kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Ok(profile)
    }

    pub(crate) fn timed(
        &self,
        name: &str,
        flops: usize,
        bytes: usize,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut spans = self.spans.lock().expect("no launch panics");
        let Some(spans) = spans.as_mut() else { return queue() };
        let record = || self.safe_stream().record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let start = record()?;
        queue()?;
        spans.push(Span { name: name.to_owned(), flops, bytes, start, end: record()? });
        Ok(())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.kernels.iter().map(|kernel| kernel.name.len()).fold(GAPS.len(), usize::max);
        let mut row = |[name, launches, milliseconds, share, flops, bytes]: [&str; 6]| {
            writeln!(formatter, "{name:<width$} {launches:>8} {milliseconds:>9} {share:>6} {flops:>8} {bytes:>6}")
        };
        row(["kernel", "launches", "ms", "share", "TFLOP/s", "TB/s"])?;
        let busy: f64 = self.kernels.iter().map(|kernel| kernel.seconds).sum();
        let rest = [(GAPS, self.seconds - busy), ("total", self.seconds)].map(|(name, seconds)| KernelTime {
            name: name.to_owned(),
            seconds,
            ..KernelTime::default()
        });
        for kernel in self.kernels.iter().chain(&rest) {
            let rate = |count: usize, decimals: usize| match count {
                0 => String::new(),
                _ => format!("{:.decimals$}", count as f64 / kernel.seconds / 1e12),
            };
            row([
                &kernel.name,
                &if kernel.launches == 0 { String::new() } else { kernel.launches.to_string() },
                &format!("{:.3}", kernel.seconds * 1e3),
                &format!("{:.1}%", 100.0 * kernel.seconds / self.seconds),
                &rate(kernel.flops, 0),
                &rate(kernel.bytes, 2),
            ])?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_under_a_name_of_any_length() {
        let kernel =
            |name: &str| KernelTime { name: name.into(), launches: 1, seconds: 1e-3, flops: 1 << 38, bytes: 0 };
        let profile = Profile { kernels: vec![kernel("a"), kernel(&"long ".repeat(20))], seconds: 4e-3 };
        let table = profile.to_string();
        let ends: Vec<_> = table.lines().skip(1).map(|line| line.find('%')).collect();
        assert_eq!(ends, [table.find("share").map(|start| start + 4); 4], "{table}");
    }
}
