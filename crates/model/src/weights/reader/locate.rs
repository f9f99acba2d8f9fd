//! Matches the files' tensors against the parameters that they should hold.

use std::collections::BTreeSet;

use anyhow::Result;
use flashover_files::refuse;

use super::TensorFiles;
use crate::spec::{ParameterSpec, Piece};

/// How many tensors an error names for each kind of fault.
const MAX_NAMED: usize = 5;

impl TensorFiles {
    /// Finds the pieces of each parameter, in whichever spelling the files have. Any tensor that is missing,
    /// misshapen, or left over and not `ignored` is named in the error, after `heading`.
    pub(crate) fn locate<'a>(
        &self,
        specs: impl IntoIterator<Item = &'a ParameterSpec>,
        ignored: impl Fn(&str) -> bool,
        heading: &str,
    ) -> Result<Vec<Vec<Piece>>> {
        let mut unclaimed: BTreeSet<&str> = self.tensors.keys().map(String::as_str).collect();
        let [mut missing, mut misshapen, mut unreadable, mut surplus] =
            ["missing", "of the wrong shape", "not float32, float16 or bfloat16", "not part of the model"]
                .map(Fault::new);
        let mut located = Vec::new();
        for spec in specs {
            let is_present = |piece: Piece| self.tensors.contains_key(&piece.name);
            let spelling = spec.spellings.iter().find(|spelling| spelling.pieces().any(is_present));
            let mut found = Vec::new();
            for piece in spelling.unwrap_or(&spec.spellings[0]).pieces() {
                unclaimed.remove(piece.name.as_str());
                match self.tensors.get(&piece.name) {
                    None => missing.add(piece.name),
                    Some(entry) if entry.shape != piece.shape => {
                        misshapen.add(format!("{} is {:?}, not {:?}", piece.name, entry.shape, piece.shape));
                    }
                    Some(entry) if entry.precision().is_none() => {
                        unreadable.add(format!("{} is {}", piece.name, entry.dtype))
                    }
                    Some(_) => found.push(piece),
                }
            }
            located.push(found);
        }
        unclaimed.into_iter().filter(|name| !ignored(name)).for_each(|name| surplus.add(name.to_owned()));
        let faults: Vec<_> = [missing, misshapen, unreadable, surplus].iter().filter_map(Fault::describe).collect();
        if !faults.is_empty() {
            refuse!("{heading}:\n{}", faults.join("\n"));
        }
        Ok(located)
    }
}

/// The tensors that have one kind of fault.
struct Fault {
    kind: &'static str,
    named: Vec<String>,
    count: usize,
}

impl Fault {
    fn new(kind: &'static str) -> Self {
        Self { kind, named: Vec::new(), count: 0 }
    }

    fn add(&mut self, tensor: String) {
        self.count += 1;
        if self.count <= MAX_NAMED {
            self.named.push(tensor);
        }
    }

    fn describe(&self) -> Option<String> {
        let unnamed = self.count - self.named.len();
        let rest = if unnamed > 0 { format!("; and {unnamed} more") } else { String::new() };
        (self.count > 0).then(|| format!("  {}: {}{rest}", self.kind, self.named.join("; ")))
    }
}
