//! Ends a process whose peers have gone. A collective that waits for a dead rank never returns, so another thread must.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use crate::transport::Transport;

const POLL: Duration = Duration::from_millis(250);

/// When and how a rank gives up on the others.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    timeout: Duration,
    give_up: fn(anyhow::Error) -> !,
}

impl Watch {
    /// `give_up` is called on another thread, once a connection is lost or the ranks have not all met for `timeout`
    /// since a collective began. It must end the process without waiting for the device.
    pub fn new(timeout: Duration, give_up: fn(anyhow::Error) -> !) -> Self {
        Self { timeout, give_up }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Watchdog(Arc<Mutex<Watched>>);

#[derive(Default)]
struct Watched {
    /// The start of the first collective that is not known to have ended.
    waiting_since: Option<Instant>,
    transports: Vec<Arc<dyn Transport>>,
}

impl Watchdog {
    /// Its thread ends with the last clone.
    pub(crate) fn start(watch: Watch) -> Result<Self> {
        let watchdog = Self::default();
        let watched = Arc::downgrade(&watchdog.0);
        let patrol = move || {
            while let Some(watchdog) = watched.upgrade().map(Self) {
                if let Err(error) = watchdog.check(watch.timeout) {
                    (watch.give_up)(error);
                }
                drop(watchdog);
                std::thread::sleep(POLL);
            }
        };
        std::thread::Builder::new().name("watchdog".into()).spawn(patrol).context("cannot start a thread")?;
        Ok(watchdog)
    }

    pub(crate) fn watch(&self, transport: Arc<dyn Transport>) {
        self.watched().transports.push(transport);
    }

    pub(crate) fn begin_waiting(&self) {
        self.watched().waiting_since.get_or_insert_with(Instant::now);
    }

    pub(crate) fn end_waiting(&self) {
        self.watched().waiting_since = None;
    }

    fn check(&self, timeout: Duration) -> Result<()> {
        let watched = self.watched();
        // A peer that has ended in good order also closes its connections, but then nothing waits for it.
        let Some(waited) = watched.waiting_since.map(|since| since.elapsed()).filter(|&waited| waited > POLL * 8)
        else {
            return Ok(());
        };
        let remedy = "see its log for the cause, and run the job again to resume from the last checkpoint";
        let health = watched.transports.iter().try_for_each(|transport| transport.check_health());
        health.with_context(|| format!("the connection to another rank is lost; {remedy}"))?;
        match waited > timeout {
            true => Err(anyhow!("another rank has not answered for {} s (ddp_timeout); {remedy}", timeout.as_secs())),
            false => Ok(()),
        }
    }

    fn watched(&self) -> MutexGuard<'_, Watched> {
        self.0.lock().expect("nothing panics under this lock")
    }
}
