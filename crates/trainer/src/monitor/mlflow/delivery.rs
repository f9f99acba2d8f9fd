//! Gets a run's parameters, tags and metrics to the server, under names that it takes, from a thread of its own.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::sync::mpsc::Receiver;

use regex::Regex;
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::server::{Rejection, Server};

/// The server's limits on the parameters or tags of one `log-batch` request, which is its lowest, and on a name.
const MOST_ITEMS: usize = 100;
const LONGEST_NAME: usize = 240;

/// The field of a `log-batch` request that an item belongs in, and the item.
pub(super) type Item = (&'static str, Value);

/// Runs until the queue is closed. What fails to arrive is tried again with the next items.
pub(super) fn deliver(server: &Server, run_id: &str, queued: &Receiver<Item>) {
    let (mut courier, mut unsent, mut is_open) = (Courier { server, run_id, lost: 0, fault: None }, Vec::new(), true);
    while is_open {
        match queued.recv() {
            Ok(first) => unsent.extend(std::iter::once(first).chain(queued.try_iter())),
            Err(_) => is_open = false,
        }
        while !unsent.is_empty() {
            let count = unsent.len().min(MOST_ITEMS);
            let done = courier.send(&unsent[..count]);
            unsent.drain(..done);
            if done < count {
                break;
            }
        }
    }
    if let (count @ 1.., Some(fault)) = (courier.lost + unsent.len(), courier.fault) {
        tracing::warn!("{count} values never reached MLflow, and trainer_state.json has every metric: {fault:#}");
    }
}

struct Courier<'a> {
    server: &'a Server,
    run_id: &'a str,
    /// Items that the server will never take.
    lost: usize,
    fault: Option<anyhow::Error>,
}

impl Courier<'_> {
    /// Returns how many of the first `items` are done with. The server refuses a whole request for one bad item, so a
    /// refused request is halved until that item is alone.
    fn send(&mut self, items: &[Item]) -> usize {
        let mut request = json!({"run_id": self.run_id});
        for group in ["metrics", "params", "tags"] {
            request[group] = items.iter().filter(|item| item.0 == group).map(|item| item.1.clone()).collect();
        }
        let Err(error) = self.server.post("runs/log-batch", &request) else { return items.len() };
        let is_refused = error.downcast_ref::<Rejection>().is_some_and(|it| it.status == StatusCode::BAD_REQUEST);
        if !is_refused && self.fault.is_none() {
            tracing::warn!("MLflow does not take metrics; training goes on, and they are sent again later: {error:#}");
        }
        self.fault = Some(error);
        match items.split_at(items.len() / 2) {
            _ if !is_refused => 0,
            ([], _) => {
                self.lost += 1;
                1
            }
            (first, second) => match self.send(first) {
                done if done < first.len() => done,
                done => done + self.send(second),
            },
        }
    }
}

/// Names that MLflow takes, one for each of ours.
#[derive(Default)]
pub(super) struct Names {
    given: HashMap<String, String>,
    taken: HashSet<String>,
}

impl Names {
    pub(super) fn of(&mut self, name: &str) -> String {
        // Python's `\w`, unlike Rust's, leaves out combining marks, such as Devanagari's vowels.
        static FORBIDDEN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"^\.|^$|[^\p{L}\p{N}_.\- ]").expect("the pattern is valid"));
        let give = || {
            let plain: String = FORBIDDEN.replace_all(name, "_").chars().take(LONGEST_NAME).collect();
            let mut candidates = std::iter::once(plain.clone()).chain((2..).map(|number| format!("{plain}_{number}")));
            candidates.find(|it| self.taken.insert(it.clone())).expect("the numbers do not run out")
        };
        self.given.entry(name.to_owned()).or_insert_with(give).clone()
    }
}
