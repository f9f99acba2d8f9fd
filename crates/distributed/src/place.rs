//! Where a launcher has put this process.

use anyhow::Result;
use flashover_files::refuse;

/// For `torchrun` and our own launcher, Open MPI, and `srun`: the variables with the number of ranks, this rank, this
/// rank on its node, and the ranks on its node. An earlier launcher may run inside a later one.
const LAUNCHERS: [[&str; 4]; 3] = [
    ["WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
];
/// `torchrun`'s default. It listens there itself, so NCCL takes the next port.
const MASTER_PORT: usize = 29500;

/// One process among those of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// Its number, from zero.
    pub rank: usize,
    /// How many there are.
    pub ranks: usize,
    /// Its number among those on its node, which picks its GPU.
    pub local_rank: usize,
    is_on_one_node: bool,
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Place {
    /// `None` if no launcher started this process.
    pub fn from_env() -> Result<Option<Self>> {
        Self::read(&environment)
    }

    /// The `host:port` for `NCCL_COMM_ID`, where rank 0 listens: that variable's own, or else one port above
    /// `MASTER_ADDR` and `MASTER_PORT`.
    pub fn nccl_address(self) -> Result<String> {
        self.address(&environment)
    }

    fn read(lookup: Lookup) -> Result<Option<Self>> {
        let Some([size, rank, local_rank, local_size]) = LAUNCHERS.into_iter().find(|names| lookup(names[0]).is_some())
        else {
            return Ok(None);
        };
        let ranks = number(lookup, size)?.unwrap_or(1);
        let Some(own) = number(lookup, rank)?.or((ranks == 1).then_some(0)).filter(|&own| own < ranks) else {
            refuse!("{size} is {ranks}, so {rank} must be set to a number below that; start the ranks with a launcher");
        };
        let is_on_one_node = lookup(local_size).is_some_and(|count| count == ranks.to_string());
        Ok(Some(Self { rank: own, ranks, local_rank: number(lookup, local_rank)?.unwrap_or(0), is_on_one_node }))
    }

    fn address(self, lookup: Lookup) -> Result<String> {
        if let Some(address) = lookup("NCCL_COMM_ID") {
            return Ok(address);
        }
        let Some(host) = lookup("MASTER_ADDR").or(self.is_on_one_node.then(|| "127.0.0.1".to_owned())) else {
            refuse!("ranks on several nodes need MASTER_ADDR, the name of rank 0's node, or NCCL_COMM_ID");
        };
        let port = number(lookup, "MASTER_PORT")?.unwrap_or(MASTER_PORT).saturating_add(1);
        Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }
}

fn number(lookup: Lookup, name: &str) -> Result<Option<usize>> {
    match lookup(name).map(|text| text.trim().parse().map_err(|_| text)) {
        Some(Err(text)) => refuse!("{name} must be a whole number, but is `{text}`"),
        parsed => Ok(parsed.and_then(Result::ok)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(variables: &str) -> Result<Option<(usize, usize, usize, String)>> {
        let lookup = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        };
        let describe = |place: Place| Ok((place.rank, place.ranks, place.local_rank, place.address(&lookup)?));
        Place::read(&lookup)?.map(describe).transpose()
    }

    #[test]
    fn each_launcher_gives_a_place_and_an_address() {
        let slurm = "SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=8(x2)";
        let mpirun =
            "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2";
        for (variables, expected) in [
            (format!("{slurm} MASTER_ADDR=node1"), (9, 16, 1, "node1:29501")),
            (format!("{slurm} NCCL_COMM_ID=node1:7"), (9, 16, 1, "node1:7")),
            (format!("{slurm} WORLD_SIZE=4 RANK=3 LOCAL_RANK=2 MASTER_ADDR=::1 MASTER_PORT=40"), (3, 4, 2, "[::1]:41")),
            (mpirun.to_owned(), (1, 2, 1, "127.0.0.1:29501")),
        ] {
            assert_eq!(outcome(&variables).unwrap(), Some((expected.0, expected.1, expected.2, expected.3.to_owned())));
        }
        // A batch script that has not called `srun` is one process.
        assert_eq!(outcome("SLURM_NTASKS=8 SLURM_PROCID=0").unwrap(), None);
        for (variables, cause) in [(slurm, "MASTER_ADDR"), ("WORLD_SIZE=2 RANK=2", "below"), ("WORLD_SIZE=x", "`x`")] {
            assert!(outcome(variables).unwrap_err().to_string().contains(cause), "{variables}");
        }
    }
}
