//! Ends a process whose peers have gone. A collective that waits for a dead rank never returns, so another thread must.
//!
//! That thread also sends a heartbeat on each lifeline, so a rank that is only slow is never taken for dead. Rank 0
//! hears all the others; when it gives up on one, they find its own lifeline closed.

use std::io::{ErrorKind, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use socket2::SockRef;

use crate::meeting::Connection;
use crate::transport::Transport;

/// Time is counted in these, so that a job that is suspended as a whole loses none.
const BEAT: Duration = Duration::from_millis(250);
/// A rank that has ended in good order also closes its lifeline, and the last collective ends within this many beats.
const GRACE: u32 = 8;
/// A node that has lost its power or its network acknowledges nothing.
const UNREACHABLE: Duration = Duration::from_secs(120);
const REMEDY: &str = "see its log for the cause, and run the job again to resume from the last checkpoint";

/// When and how a rank gives up on the others.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    pub(crate) timeout: Duration,
    give_up: fn(anyhow::Error) -> !,
}

impl Watch {
    /// `give_up` is called on another thread, once a collective waits for a rank that has died or has given no sign of
    /// life for `timeout`. It must end the process without waiting for the device.
    pub fn new(timeout: Duration, give_up: fn(anyhow::Error) -> !) -> Self {
        Self { timeout, give_up }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Watchdog(Arc<Mutex<Watched>>);

#[derive(Default)]
struct Watched {
    /// Beats since the start of the first collective that is not known to have ended.
    waiting: Option<u32>,
    lifelines: Vec<Lifeline>,
    transports: Vec<Arc<dyn Transport>>,
}

struct Lifeline {
    connection: Connection,
    /// Beats since the other rank's last.
    silence: u32,
    is_cut: bool,
}

impl Lifeline {
    fn beat(&mut self) {
        let stream = &mut self.connection.stream;
        let is_healthy = |kind| matches!(kind, ErrorKind::WouldBlock | ErrorKind::Interrupted);
        self.is_cut |= stream.write(&[0]).is_err_and(|error| !is_healthy(error.kind()));
        self.silence += 1;
        match stream.read(&mut [0; 4096]) {
            Ok(0) => self.is_cut = true,
            Ok(_) => self.silence = 0,
            Err(error) => self.is_cut |= !is_healthy(error.kind()),
        }
    }
}

impl Watchdog {
    /// Its thread ends with the last clone.
    pub(crate) fn start(watch: Watch) -> Result<Self> {
        let watchdog = Self::default();
        let watched = Arc::downgrade(&watchdog.0);
        let patrol = move || {
            while let Some(watchdog) = watched.upgrade().map(Self) {
                if let Err(error) = watchdog.beat(watch.timeout) {
                    (watch.give_up)(error);
                }
                drop(watchdog);
                std::thread::sleep(BEAT);
            }
        };
        std::thread::Builder::new().name("watchdog".into()).spawn(patrol).context("cannot start a thread")?;
        Ok(watchdog)
    }

    pub(crate) fn hold(&self, lifelines: Vec<Connection>) -> Result<()> {
        for connection in lifelines {
            connection.stream.set_nonblocking(true)?;
            #[cfg(target_os = "linux")]
            SockRef::from(&connection.stream).set_tcp_user_timeout(Some(UNREACHABLE))?;
            self.watched().lifelines.push(Lifeline { connection, silence: 0, is_cut: false });
        }
        Ok(())
    }

    pub(crate) fn watch(&self, transport: Arc<dyn Transport>) {
        self.watched().transports.push(transport);
    }

    pub(crate) fn begin_waiting(&self) {
        self.watched().waiting.get_or_insert(0);
    }

    pub(crate) fn end_waiting(&self) {
        self.watched().waiting = None;
    }

    fn beat(&self, timeout: Duration) -> Result<()> {
        let Watched { waiting, lifelines, transports } = &mut *self.watched();
        lifelines.iter_mut().for_each(Lifeline::beat);
        let Some(waited) = waiting else { return Ok(()) };
        *waited += 1;
        let seconds = timeout.as_secs();
        if *waited <= GRACE {
            return Ok(());
        } else if lifelines.is_empty() && BEAT * *waited > timeout {
            bail!("the ranks have not all started after {seconds} s (ddp_timeout); see the others' logs for the cause");
        }
        if waited.is_multiple_of(timeout.div_duration_f64(BEAT).ceil().max(1.0) as u32) {
            tracing::warn!("the other ranks are alive, but have kept this one waiting for {:?}", BEAT * *waited);
        }
        for &Lifeline { connection: Connection { rank, .. }, silence, is_cut } in &*lifelines {
            if is_cut && silence > GRACE {
                bail!("rank {rank} has ended or cannot be reached; {REMEDY}");
            } else if BEAT * silence > timeout {
                bail!("rank {rank} has not answered for {seconds} s (ddp_timeout); {REMEDY}");
            }
        }
        let health = transports.iter().try_for_each(|transport| transport.check_health());
        health.with_context(|| format!("the connection to another rank is lost; {REMEDY}"))
    }

    fn watched(&self) -> MutexGuard<'_, Watched> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Rank 0's, which waits in a collective, and rank 1's. The tests beat them by hand.
    fn pair() -> [Watchdog; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let pair = [(1, listener.accept().unwrap().0), (0, caller)].map(|(rank, stream)| {
            let watchdog = Watchdog::default();
            stream.set_nodelay(true).unwrap();
            watchdog.hold(vec![Connection { rank, stream }]).map(|()| watchdog).unwrap()
        });
        pair[0].begin_waiting();
        pair
    }

    /// After how many beats it gives up, and why.
    fn ending(watchdog: &Watchdog) -> Option<(u32, String)> {
        (1..1000).find_map(|beats| Some((beats, watchdog.beat(TIMEOUT).err()?.to_string())))
    }

    #[test]
    fn a_slow_rank_is_waited_for_and_a_silent_one_until_the_timeout() {
        let [leader, slow] = pair();
        for _ in 0..1000 {
            slow.beat(TIMEOUT).and_then(|()| leader.beat(TIMEOUT)).unwrap();
        }
        let (beats, cause) = ending(&leader).unwrap();
        assert!((39..=43).contains(&beats) && cause.contains("rank 1 has not answered for 10 s"), "{beats}: {cause}");
    }

    #[test]
    fn a_dead_rank_ends_only_one_that_waits_for_it() {
        let [leader, dead] = pair();
        drop(dead);
        leader.end_waiting();
        assert_eq!(ending(&leader), None);
        leader.begin_waiting();
        let (beats, cause) = ending(&leader).unwrap();
        assert!(beats == GRACE + 1 && cause.contains("rank 1 has ended"), "{beats}: {cause}");
    }
}
