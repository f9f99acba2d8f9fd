//! Where ranks first meet: each opens a TCP connection to rank 0.
//!
//! NCCL could meet by itself, but only within one subnet and one minute. The connections then stay open as lifelines.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flashover_files::refuse;
use serde::{Deserialize, Serialize};

use crate::Place;

const RETRY: Duration = Duration::from_millis(50);
/// For a connection and its greeting. Whatever takes longer is no rank, or is tried again.
const PATIENCE: Duration = Duration::from_secs(3);
/// A rank that has looked for rank 0 this long says what it has found so far.
const SILENT_WAIT: Duration = Duration::from_secs(30);
const LONGEST_GREETING: u64 = 1024;
const REMEDY: &str = "check that every rank has started, and that all can reach MASTER_ADDR and MASTER_PORT";

/// Where rank 0 listens.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Venue {
    pub(crate) host: String,
    /// It takes the first that is free.
    pub(crate) ports: Vec<u16>,
    /// Tells this job from another that was given the same ports.
    pub(crate) job: String,
}

/// A connection between rank 0 and another.
pub(crate) struct Connection {
    /// The rank at its other end.
    pub(crate) rank: usize,
    pub(crate) stream: TcpStream,
}

impl Connection {
    /// For one on which the other end has nothing to say yet.
    fn is_open(&self) -> bool {
        let peeked = self.stream.set_read_timeout(Some(RETRY)).and_then(|()| self.stream.peek(&mut [0]));
        peeked.is_err_and(|error| matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut))
    }
}

impl Venue {
    /// For rank 0. Other machines can connect unless the host is this one's loopback address.
    pub(crate) fn listen(&self) -> Result<TcpListener> {
        let interfaces = match self.host.parse::<IpAddr>() {
            Ok(address) if address.is_loopback() => vec![address],
            _ if self.host == "localhost" => vec![Ipv4Addr::LOCALHOST.into()],
            _ => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
        };
        let on_each = |&port: &u16| interfaces.iter().map(move |&interface| SocketAddr::new(interface, port));
        match TcpListener::bind(&self.ports.iter().flat_map(on_each).collect::<Vec<_>>()[..]) {
            Ok(listener) => Ok(listener),
            Err(error) => {
                refuse!("rank 0 cannot listen on port {}: {error}; choose another MASTER_PORT", self.ports[0])
            }
        }
    }

    /// For rank 0: waits for all the other `ranks`, and then sends each the same `message`.
    pub(crate) fn host(
        &self,
        listener: TcpListener,
        ranks: usize,
        message: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Connection>> {
        let (began, mut guests) = (Instant::now(), Vec::<Connection>::new());
        listener.set_nonblocking(true)?;
        while guests.len() + 1 < ranks {
            match listener.accept().and_then(|(stream, _)| self.greet(stream, ranks)) {
                Ok(guest) => {
                    // A rank that has been restarted comes again.
                    guests.retain(|other| other.rank != guest.rank || other.is_open());
                    if guests.iter().any(|other| other.rank == guest.rank) {
                        refuse!(
                            "two processes say that they are rank {}; give each job its own MASTER_PORT",
                            guest.rank
                        )
                    }
                    guests.push(guest);
                }
                Err(_) if began.elapsed() < timeout => std::thread::sleep(RETRY),
                Err(_) => {
                    let absent = (1..ranks).find(|&rank| guests.iter().all(|it| it.rank != rank)).unwrap_or_default();
                    let (port, seconds) = (listener.local_addr()?.port(), timeout.as_secs());
                    bail!("rank {absent} has not come to port {port} in {seconds} s (ddp_timeout); {REMEDY}");
                }
            }
        }
        for Connection { rank, stream } in &mut guests {
            stream.write_all(message).with_context(|| format!("rank {rank} left before the job began"))?;
        }
        Ok(guests)
    }

    /// For any other rank: waits for rank 0, which may start later, and fills `message` with what it sends.
    pub(crate) fn visit(&self, place: Place, message: &mut [u8], timeout: Duration) -> Result<Connection> {
        let (began, mut has_spoken) = (Instant::now(), false);
        let mut stream = loop {
            match first_success(self.ports.iter().map(|&port| self.knock(port, place))) {
                Ok(stream) => break stream,
                Err(error) if !has_spoken && (SILENT_WAIT..timeout).contains(&began.elapsed()) => {
                    has_spoken = true;
                    tracing::error!(
                        "rank {} still looks for rank 0 at {}, port {}: {error}",
                        place.rank,
                        self.host,
                        self.ports[0]
                    );
                }
                Err(_) if began.elapsed() < timeout => std::thread::sleep(RETRY),
                Err(error) => bail!(
                    "rank 0 has not answered at {}, port {}, in {} s (ddp_timeout): {error}; {REMEDY}",
                    self.host,
                    self.ports[0],
                    timeout.as_secs()
                ),
            }
        };
        stream.set_read_timeout(Some(timeout + PATIENCE))?;
        stream.read_exact(message).context("rank 0 left before the job began; see its log for the cause")?;
        Ok(Connection { rank: 0, stream })
    }

    /// Rank 0 speaks first, so nothing is ever sent to another program that has the port.
    fn greeting(&self, ranks: usize) -> String {
        format!("flashover {} of {ranks} ranks, job {:?}\n", env!("CARGO_PKG_VERSION"), self.job)
    }

    fn greet(&self, mut stream: TcpStream, ranks: usize) -> io::Result<Connection> {
        let mut rank = [0; size_of::<u64>()];
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(self.greeting(ranks).as_bytes())?;
        stream.read_exact(&mut rank)?;
        let rank = u64::from_le_bytes(rank) as usize;
        if (1..ranks).contains(&rank) {
            Ok(Connection { rank, stream })
        } else {
            Err(io::ErrorKind::InvalidData.into())
        }
    }

    fn knock(&self, port: u16, place: Place) -> io::Result<TcpStream> {
        let addresses = (self.host.as_str(), port).to_socket_addrs()?;
        let mut stream = first_success(addresses.map(|address| TcpStream::connect_timeout(&address, PATIENCE)))?;
        let (expected, mut greeting) = (self.greeting(place.ranks), String::new());
        stream.set_read_timeout(Some(PATIENCE))?;
        if BufReader::new((&stream).take(LONGEST_GREETING)).read_line(&mut greeting).is_err() || greeting != expected {
            return Err(io::Error::other(match greeting.starts_with("flashover ") {
                true => format!("it serves {}, and this is {}", greeting.trim_end(), expected.trim_end()),
                false => "another program has that port".to_owned(),
            }));
        }
        stream.write_all(&(place.rank as u64).to_le_bytes()).map(|()| stream)
    }
}

/// Or else the first failure.
fn first_success<T>(mut attempts: impl Iterator<Item = io::Result<T>>) -> io::Result<T> {
    let first = attempts.next().unwrap_or_else(|| Err(io::ErrorKind::AddrNotAvailable.into()));
    first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    fn venue(job: &str, ports: Vec<u16>) -> Venue {
        Venue { host: "127.0.0.1".into(), ports, job: job.into() }
    }

    fn port_of(listener: &TcpListener) -> u16 {
        listener.local_addr().unwrap().port()
    }

    #[test]
    fn ranks_pass_over_another_jobs_port_and_a_stray_caller() -> Result<()> {
        let (others, ours) = (venue("other", vec![0]).listen()?, venue("ours", vec![0]).listen()?);
        let venue_of = |job| venue(job, vec![port_of(&others), port_of(&ours)]);
        let (other_venue, our_venue) = (venue_of("other"), venue_of("ours"));
        TcpStream::connect(ours.local_addr()?)?.write_all(b"GET / HTTP/1.1\r\n\r\n")?;
        std::thread::scope(|scope| {
            let other_job = scope.spawn(|| other_venue.host(others, 3, b"theirs", Duration::from_secs(1)));
            let visit = |rank| {
                let (venue, mut message) = (&our_venue, [0; 4]);
                scope.spawn(move || venue.visit(Place::on_one_node(rank, 3), &mut message, TIMEOUT).map(|_| message))
            };
            let visitors = [2, 1].map(visit);
            assert_eq!(our_venue.host(ours, 3, b"ours", TIMEOUT)?.len(), 2);
            visitors.into_iter().for_each(|visitor| assert_eq!(&visitor.join().unwrap().unwrap(), b"ours"));
            assert!(other_job.join().unwrap().err().unwrap().to_string().contains("rank 1 has not come"));
            Ok(())
        })
    }

    #[test]
    fn a_rank_that_finds_no_host_says_where_it_looked() -> Result<()> {
        let silent = venue("", vec![0]).listen()?;
        let refusal = venue("", vec![port_of(&silent)]).visit(Place::on_one_node(1, 2), &mut [], Duration::ZERO);
        let message = refusal.err().unwrap().to_string();
        assert!(message.contains(&format!("127.0.0.1, port {}", port_of(&silent))), "{message}");
        assert!(message.contains("another program"), "{message}");
        Ok(())
    }

    #[test]
    fn a_restarted_rank_is_taken_back_and_one_of_another_size_is_told_the_difference() -> Result<()> {
        let listener = venue("", vec![0]).listen()?;
        let port = port_of(&listener);
        let venue = venue("", vec![port]);
        std::thread::scope(|scope| {
            let host = scope.spawn(|| venue.host(listener, 3, &[], TIMEOUT));
            let misfit = venue.knock(port, Place::on_one_node(1, 4)).unwrap_err().to_string();
            assert!(misfit.contains("of 3 ranks") && misfit.contains("of 4 ranks"), "{misfit}");
            drop(venue.knock(port, Place::on_one_node(1, 3))?);
            let _both = (venue.knock(port, Place::on_one_node(1, 3))?, venue.knock(port, Place::on_one_node(2, 3))?);
            assert_eq!(host.join().unwrap()?.len(), 2);
            Ok(())
        })
    }
}
