//! Lets a run finish its step and save when the process is asked to end.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use anyhow::{Result, bail};
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
use signal_hook::low_level;

/// `timeout -s INT` signals a process and then its group. An interrupt this soon after the first is that same request.
const ECHO_MILLISECONDS: u64 = 100;

// Handlers cannot be taken back, so they are installed once and these switch them.
static LISTENERS: AtomicUsize = AtomicUsize::new(0);
/// The first signal's number, or zero.
static RECEIVED: AtomicI32 = AtomicI32::new(0);
/// When the first Ctrl-C came, in milliseconds from 1 at the handlers' installation, or zero.
static INTERRUPTED_AT: AtomicU64 = AtomicU64::new(0);

/// While one is alive, the [`STOPPING`](Self::STOPPING) signals are only noted. A second Ctrl-C ends the process at
/// once; no other repeated signal does, since a scheduler and a launcher often both send one.
pub struct Signals(());

impl Signals {
    /// How people, closing terminals and schedulers ask a process to end, or warn it of a limit.
    pub const STOPPING: [i32; 7] = [SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM];

    /// Starts noting them. SIGHUP stays ignored if it is, as under `nohup`.
    pub fn listen() -> Result<Self> {
        static INSTALLED: OnceLock<std::io::Result<()>> = OnceLock::new();
        if let Err(error) = INSTALLED.get_or_init(install) {
            bail!("cannot listen for signals: {error}");
        }
        LISTENERS.fetch_add(1, SeqCst);
        Ok(Self(()))
    }

    /// The number of the first signal that has arrived, if one has.
    pub fn received(&self) -> Option<i32> {
        Some(RECEIVED.load(SeqCst)).filter(|&signal| signal != 0)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        if LISTENERS.fetch_sub(1, SeqCst) == 1 {
            RECEIVED.store(0, SeqCst);
            INTERRUPTED_AT.store(0, SeqCst);
        }
    }
}

fn install() -> std::io::Result<()> {
    let installed = Instant::now();
    for signal in Signals::STOPPING.into_iter().filter(|&signal| signal != SIGHUP || !is_ignored(signal)) {
        // SAFETY: the action only reads the clock, uses atomics and takes the default action, as a handler may.
        unsafe { low_level::register(signal, move || note(signal, installed.elapsed().as_millis() as u64 + 1)) }?;
    }
    Ok(())
}

fn note(signal: i32, now: u64) {
    let is_later = |first: u64| now.saturating_sub(first) > ECHO_MILLISECONDS;
    let insists = signal == SIGINT && INTERRUPTED_AT.compare_exchange(0, now, SeqCst, SeqCst).is_err_and(is_later);
    if insists || LISTENERS.load(SeqCst) == 0 {
        let _ = low_level::emulate_default_handler(signal);
    }
    let _ = RECEIVED.compare_exchange(0, signal, SeqCst, SeqCst);
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
