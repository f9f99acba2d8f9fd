//! Where a launcher has put this process.

use std::io::IsTerminal;

use anyhow::Result;
use flashover_files::refuse;

use crate::meeting::Venue;

/// For `torchrun` and our own launcher, Open MPI, and `srun`: the variables with the number of ranks, this rank, this
/// rank on its node, the ranks on its node, and the job's name. An earlier launcher may run inside a later one.
const LAUNCHERS: [[&str; 5]; 3] = [
    ["WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", TORCHRUN_JOB],
    [
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "PMIX_NAMESPACE",
    ],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_JOB_ID"],
];
/// `torchrun`'s default.
const MASTER_PORT: u16 = 29500;
/// Set by `torchrun`, which listens on `MASTER_PORT` itself.
const TORCHRUN_JOB: &str = "TORCHELASTIC_RUN_ID";
const LOOPBACK: &str = "127.0.0.1";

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
    /// The variable in which its launcher names the job.
    job_variable: &'static str,
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Place {
    /// The variables by which a launcher says how many ranks it has started.
    pub const SIZE_VARIABLES: [&str; 3] = [LAUNCHERS[0][0], LAUNCHERS[1][0], LAUNCHERS[2][0]];

    /// The variable with the `host:port` of rank 0, which overrides what a launcher says.
    pub const ADDRESS_VARIABLE: &str = "NCCL_COMM_ID";

    /// Puts that address in place of the launcher's. NCCL must not see it, or it would try to meet there itself.
    ///
    /// # Safety
    /// The process has no other thread.
    pub unsafe fn adopt_address() -> Result<()> {
        let name = Self::ADDRESS_VARIABLE;
        let Some(address) = environment(name) else { return Ok(()) };
        let Some((host, port)) = address.rsplit_once(':') else { refuse!("{name} is `{address}`, not host:port") };
        // SAFETY: no other thread reads the environment.
        unsafe {
            std::env::set_var("MASTER_ADDR", host);
            std::env::set_var("MASTER_PORT", port);
            [name, TORCHRUN_JOB].into_iter().for_each(|name| std::env::remove_var(name));
        }
        Ok(())
    }

    /// `None` if no launcher started this process beside others. It is then free to start ranks of its own.
    pub fn from_env() -> Result<Option<Self>> {
        Self::read(&environment, std::io::stdin().is_terminal())
    }

    #[cfg(test)]
    pub(crate) fn on_one_node(rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, local_rank: rank, is_on_one_node: true, job_variable: TORCHRUN_JOB }
    }

    /// Where the launcher's variables say that rank 0 is.
    pub(crate) fn venue(self) -> Result<Venue> {
        self.venue_in(&environment)
    }

    /// For rank 0, where it has another way to tell the others.
    #[cfg(feature = "mpi")]
    pub(crate) fn venue_on_any_port(self) -> Result<Venue> {
        let named = || environment("MASTER_ADDR").or_else(sysinfo::System::host_name);
        let Some(host) = self.is_on_one_node.then(|| LOOPBACK.to_owned()).or_else(named) else {
            refuse!("this node has no name; set MASTER_ADDR to its address");
        };
        Ok(Venue { host, ports: vec![0], job: std::process::id().to_string() })
    }

    fn read(lookup: Lookup, has_terminal: bool) -> Result<Option<Self>> {
        // `srun --pty` gives the variables of a whole step to the one shell that it connects to the terminal.
        let is_in_a_shell = has_terminal && lookup("SLURM_PTY_PORT").is_some();
        let has_launched =
            |names: &[&str; 5]| lookup(names[0]).is_some() && !(is_in_a_shell && names[0].starts_with("SLURM"));
        let Some([size, rank, local_rank, local_size, job_variable]) = LAUNCHERS.into_iter().find(has_launched) else {
            return Ok(None);
        };
        let Some(ranks) = number(lookup, size)?.filter(|&ranks| ranks != 1) else { return Ok(None) };
        let Some(own) = number(lookup, rank)?.filter(|&own| own < ranks) else {
            refuse!("{size} is {ranks}, so {rank} must be set to a number below that; start the ranks with a launcher");
        };
        let is_on_one_node = lookup(local_size).is_some_and(|count| count == ranks.to_string());
        Ok(Some(Self {
            rank: own,
            ranks,
            local_rank: number(lookup, local_rank)?.unwrap_or(0),
            is_on_one_node,
            job_variable,
        }))
    }

    fn venue_in(self, lookup: Lookup) -> Result<Venue> {
        let Some(host) = lookup("MASTER_ADDR").or(self.is_on_one_node.then(|| LOOPBACK.to_owned())) else {
            refuse!("ranks on several nodes need MASTER_ADDR, the name of rank 0's node");
        };
        let port = number(lookup, "MASTER_PORT")?.unwrap_or(MASTER_PORT.into());
        let Some(port) = u16::try_from(port).ok().filter(|port| (1..u16::MAX).contains(port)) else {
            refuse!("MASTER_PORT is {port}, and must be from 1 to {}", u16::MAX - 1);
        };
        let ports = if lookup(TORCHRUN_JOB).is_some() { vec![port + 1] } else { vec![port, port + 1] };
        let job = lookup(self.job_variable).unwrap_or_default();
        Ok(Venue { host: host.trim_matches(['[', ']']).to_owned(), ports, job })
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

    fn outcome(variables: &str, has_terminal: bool) -> Result<Option<String>> {
        let lookup = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        };
        let describe = |place @ Place { rank, ranks, local_rank, .. }| {
            let Venue { host, ports, .. } = place.venue_in(&lookup)?;
            Ok(format!("{rank} of {ranks} on GPU {local_rank}, {host} {ports:?}"))
        };
        Place::read(&lookup, has_terminal)?.map(describe).transpose()
    }

    const SLURM: &str = "SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=8(x2)";

    #[test]
    fn each_launcher_gives_a_place_and_an_address() {
        let torchrun = "WORLD_SIZE=4 RANK=3 LOCAL_RANK=2 MASTER_ADDR=::1 MASTER_PORT=40 TORCHELASTIC_RUN_ID=none";
        let mpirun =
            "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2";
        for (variables, expected) in [
            (format!("{SLURM} MASTER_ADDR=node1 SLURM_PTY_PORT=1"), "9 of 16 on GPU 1, node1 [29500, 29501]"),
            (format!("{SLURM} {torchrun}"), "3 of 4 on GPU 2, ::1 [41]"),
            (mpirun.to_owned(), "1 of 2 on GPU 1, 127.0.0.1 [29500, 29501]"),
        ] {
            assert_eq!(outcome(&variables, false).unwrap().unwrap(), expected);
        }
        for (variables, cause) in [
            (SLURM, "MASTER_ADDR"),
            ("WORLD_SIZE=2 RANK=2", "below"),
            ("WORLD_SIZE=x", "`x`"),
            ("WORLD_SIZE=2 RANK=0 MASTER_ADDR=a MASTER_PORT=70000", "from 1 to"),
        ] {
            assert!(outcome(variables, false).unwrap_err().to_string().contains(cause), "{variables}");
        }
    }

    #[test]
    fn a_batch_script_a_lone_pod_and_an_interactive_shell_are_no_ranks() {
        for variables in ["SLURM_NTASKS=8 SLURM_PROCID=0", "WORLD_SIZE=1 RANK=0", &format!("{SLURM} SLURM_PTY_PORT=1")]
        {
            assert_eq!(outcome(variables, true).unwrap(), None, "{variables}");
        }
    }
}
