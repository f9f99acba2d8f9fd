"""Prints as JSON what a tracker's client has stored. Usage: read_tracked.py PACKAGE PLACE ID"""

import json
import struct
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BLOCK = 32768


def wandb_records(log: bytes) -> Iterator[bytes]:
    """The client has no public reader of its log, which has LevelDB's format after a header of 7 bytes."""
    at, record = 7, b""
    while at < len(log):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", log, at)
        record += log[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield record
            record = b""


def read_wandb(folder: str, run_id: str) -> dict[str, Any]:
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items: Any) -> dict[str, Any]:
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    (log,) = Path(folder).glob(f"offline-run-*/run-{run_id}.wandb")
    curves = defaultdict(list)
    run: dict[str, Any] = {"totals": {}, "files": [path.name for path in (log.parent / "files").iterdir()]}
    for record in map(Record.FromString, wandb_records(log.read_bytes())):
        if record.HasField("run"):
            run.update(project=record.run.project, name=record.run.display_name)
            run["parameters"] = values(record.run.config.update)
        elif record.HasField("exit"):
            run["exit_code"] = record.exit.exit_code
        run["totals"].update(values(record.summary.update))
        row = values(record.history.item)
        for name, value in row.items():
            curves[name].append([row["train/global_step"], value])
    return {**run, "curves": curves, "everything": log.read_bytes().decode("latin-1")}


def read_aim(folder: str, run_hash: str) -> dict[str, Any]:
    from aim import Repo, Run
    from aim.sdk.index_manager import RepoIndexManager

    repo = Repo(folder)
    RepoIndexManager.get_index_manager(repo).index(run_hash)
    run = Run(run_hash, repo=repo, read_only=True)
    curves = {}
    for metric in run.metrics():
        name = "/".join([*metric.context.to_dict().values(), metric.name])
        steps, (values,) = metric.data.view("val").items_list()
        curves[name] = sorted(zip(steps, values, strict=True))
    described = {"project": run.experiment, "name": run.name, "tags": list(run.tags), "parameters": run["hparams"]}
    return {**described, "curves": curves, "everything": repr(run[...])}


def read_clearml(folder: str, task_id: str) -> dict[str, Any]:
    with zipfile.ZipFile(Path(folder, "offline", f"{task_id}.zip")) as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    task, curves = json.loads(files["task.json"]), defaultdict(list)
    for line in files.get("metrics.jsonl", "").splitlines():
        for event in json.loads(line):
            curves[f"{event['metric']}/{event['variant']}"].append([event["iter"], event["value"]])
    parameters = {name: it["value"] for section in task["hyperparams"].values() for name, it in section.items()}
    described = {"project": task["project_name"], "name": task["name"], "parameters": parameters}
    return {**described, "curves": curves, "everything": repr(files)}


if __name__ == "__main__":
    package, place, identifier = sys.argv[1:]
    print(json.dumps({"wandb": read_wandb, "aim": read_aim, "clearml": read_clearml}[package](place, identifier)))
