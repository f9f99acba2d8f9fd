"""Write schedules.json: the learning rates that transformers gives, for each schedule and its settings."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import get_scheduler

PEAK = 1e-3
SCHEDULES: list[tuple[str, dict[str, Any]]] = [
    ("linear", {}),
    ("constant", {}),
    ("constant_with_warmup", {}),
    ("cosine", {}),
    ("cosine", {"num_cycles": 1.5}),
    ("cosine_with_restarts", {}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("cosine_with_min_lr", {"min_lr": 1e-4}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2}),
    ("cosine_warmup_with_min_lr", {"min_lr": 1e-5, "warmup_lr_rate": 0.1}),
    ("polynomial", {}),
    ("polynomial", {"lr_end": 1e-4, "power": 2.5}),
    ("inverse_sqrt", {}),
    ("inverse_sqrt", {"timescale": 2}),
    ("warmup_stable_decay", {"num_decay_steps": 4}),
    ("warmup_stable_decay", {"num_decay_steps": 20, "warmup_type": "cosine", "decay_type": "linear"}),
    (
        "warmup_stable_decay",
        {
            "num_decay_steps": 3,
            "num_stable_steps": 2,
            "warmup_type": "1-sqrt",
            "decay_type": "1-sqrt",
            "min_lr_ratio": 0.1,
        },
    ),
]


def case(name: str, settings: dict[str, Any], warmup: int, total: int) -> dict[str, Any]:
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], PEAK)
    # Flashover's `constant` takes a warm-up, which transformers does only under the longer name.
    theirs = "constant_with_warmup" if name == "constant" else name
    schedule = get_scheduler(theirs, optimizer, warmup, total, settings)
    rates = []
    for _ in range(total):
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    job = {"lr_scheduler_type": name, "lr_scheduler_kwargs": settings, "warmup_steps": warmup, "learning_rate": PEAK}
    return {"job": job, "rates": rates}


if __name__ == "__main__":
    cases = [case(name, settings, *lengths) for name, settings in SCHEDULES for lengths in [(0, 6), (1, 3), (4, 11)]]
    Path(__file__).with_name("schedules.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
