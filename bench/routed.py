"""Two NCCL ranks on different subnets, with a router between them: python routed.py MODEL DATA.jsonl

It needs root, iproute2 and one GPU, and makes three network namespaces that reach nothing else. DATA is pretokenized.
Exits 1 unless the ranks get one process's losses, wait for a rank that starts late, and end soon after one is killed.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import product
from shapes import LEARNING_RATE

ROUTER, NODES = "flashover-router", ["flashover-0", "flashover-1"]
STEPS, EXAMPLES = 4, 2
LATE_SECONDS, ENDING_SECONDS = 5, 15


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def routed_network() -> Iterator[None]:
    """Node `n` is 10.71.n.2."""
    try:
        for namespace in [ROUTER, *NODES]:
            ip(f"netns add {namespace}")
            ip(f"-n {namespace} link set lo up")
        forward = "echo 1 > /proc/sys/net/ipv4/ip_forward"
        subprocess.run(["ip", "netns", "exec", ROUTER, "sh", "-c", forward], check=True)
        for number, node in enumerate(NODES):
            ip(f"-n {ROUTER} link add port{number} type veth peer name eth0 netns {node}")
            for namespace, device, host in [(ROUTER, f"port{number}", 1), (node, "eth0", 2)]:
                ip(f"-n {namespace} address add 10.71.{number}.{host}/24 dev {device}")
                ip(f"-n {namespace} link set {device} up")
            ip(f"-n {node} route add default via 10.71.{number}.1")
        yield
    finally:
        for namespace in [ROUTER, *NODES]:
            subprocess.run(["ip", "netns", "delete", namespace], check=False)


@contextmanager
def rank(number: int, flags: list[str]) -> Iterator[subprocess.Popen[str]]:
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    place = dict(WORLD_SIZE="2", RANK=str(number), MASTER_ADDR="10.71.0.2", NCCL_HOSTID=NODES[number])
    command = ["ip", "netns", "exec", NODES[number], product.BINARY, "train", *flags]
    with subprocess.Popen(
        command, env=os.environ | place, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def job_flags(model: Path, data: Path, output: Path, steps: int) -> list[str]:
    settings = (
        f"--per_device_train_batch_size {EXAMPLES // 2} --max_steps {steps} --learning_rate {LEARNING_RATE} "
        "--lr_scheduler_type constant --train_sampling_strategy sequential --logging_steps 1 --save_strategy no "
        "--memory_limit_gib 8 --ddp_timeout 40"
    )
    paths = dict(model_name_or_path=model, training_data_path=data, output_dir=output)
    return [f"--{key}={path}" for key, path in paths.items()] + settings.split()


def agrees_with_one_process(model: Path, data: Path, output: Path) -> bool:
    flags = job_flags(model, data, output, STEPS)
    with rank(1, flags) as second:
        time.sleep(LATE_SECONDS)
        with rank(0, flags) as first:
            logs = [process.communicate()[0] for process in (first, second)]
    if first.returncode or second.returncode:
        sys.exit("\n".join(logs))
    ours = [step["loss"] for step in product.logged_steps(output)]
    alone = product.train(model, data, EXAMPLES, max_steps=STEPS).losses()
    distance = max(abs(own / expected - 1) for own, expected in zip(ours, alone, strict=True))
    print(f"the losses are within {distance:.1e} of one process's", flush=True)
    return distance <= 2**-8


def ends_when_a_rank_dies(model: Path, data: Path, output: Path) -> bool:
    flags = job_flags(model, data, output, 10**6)
    with rank(0, flags) as first, rank(1, flags) as second:
        next(line for line in first.stdout or [] if "grad_norm" in line)
        second.kill()
        killed = time.perf_counter()
        cause = first.communicate(timeout=ENDING_SECONDS)[0].splitlines()[-1]
    print(f"rank 0 ended {time.perf_counter() - killed:.1f} s after rank 1 was killed: {cause}", flush=True)
    return first.returncode == 203


if __name__ == "__main__":
    paths = [Path(argument).resolve() for argument in sys.argv[1:3]]
    with routed_network(), tempfile.TemporaryDirectory() as folder:
        checks = (agrees_with_one_process, ends_when_a_rank_dies)
        outcomes = [check(paths[0], paths[1], Path(folder, check.__name__)) for check in checks]
    sys.exit(not all(outcomes))
