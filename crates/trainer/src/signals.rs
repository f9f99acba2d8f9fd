//! Lets a run finish its step and save when the process is asked to end.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Handlers cannot be taken back, so they are installed once and these switch them.
#[derive(Clone, Default)]
struct Flags {
    /// The last signal's number, or zero.
    received: Arc<AtomicUsize>,
    term_kills: Arc<AtomicBool>,
    interrupt_kills: Arc<AtomicBool>,
}

/// The flags, and how many runs are listening.
static INSTALLED: Mutex<(Option<Flags>, usize)> = Mutex::new((None, 0));

/// While one is alive, SIGTERM and a first Ctrl-C are only noted. A second Ctrl-C ends the process at once; a second
/// SIGTERM does not, since a scheduler and a launcher often both send one.
pub struct Signals(Flags);

impl Signals {
    /// Starts noting them.
    pub fn listen() -> Result<Self> {
        let (installed, listeners) = &mut *INSTALLED.lock().expect("nothing panics under this lock");
        let flags = installed.clone().map_or_else(Flags::install, Ok).context("cannot listen for signals")?;
        *installed = Some(flags.clone());
        if *listeners == 0 {
            flags.reset(false);
        }
        *listeners += 1;
        Ok(Self(flags))
    }

    /// The number of the signal that has arrived, if one has.
    pub fn received(&self) -> Option<i32> {
        Some(self.0.received.load(SeqCst) as i32).filter(|&signal| signal != 0)
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        let (_, listeners) = &mut *INSTALLED.lock().expect("nothing panics under this lock");
        *listeners -= 1;
        if *listeners == 0 {
            self.0.reset(true);
        }
    }
}

impl Flags {
    fn install() -> std::io::Result<Self> {
        let flags = Self::default();
        for (signal, kills) in [(SIGTERM, &flags.term_kills), (SIGINT, &flags.interrupt_kills)] {
            flag::register_conditional_default(signal, kills.clone())?;
            flag::register_usize(signal, flags.received.clone(), signal as usize)?;
        }
        // Actions run in the order of their registration, so this one arms the next Ctrl-C.
        flag::register(SIGINT, flags.interrupt_kills.clone())?;
        Ok(flags)
    }

    fn reset(&self, signals_kill: bool) {
        self.received.store(0, SeqCst);
        self.term_kills.store(signals_kill, SeqCst);
        self.interrupt_kills.store(signals_kill, SeqCst);
    }
}
