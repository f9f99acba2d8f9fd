"""`train`, `evaluate` and `generate`. Each is one run of the command, with its keyword arguments as flags."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

from ._job import Outputs, StrPath, command_line
from ._process import Run
from ._rewards import Reward, RewardServer
from ._rows import Rows, as_path

Prompt = str | Sequence[Mapping[str, Any]]
"""A text, or the messages of a chat."""

# The names that transformers' trainers have for the job's two keys.
_DATA_KEYS = {"train_dataset": "training_data_path", "eval_dataset": "validation_data_path"}


@dataclass(frozen=True)
class TrainResult:
    """What a finished run has left."""

    model: Path | None
    """The folder of the final model or adapter. It is None for a job that saves none, such as a dry run."""
    output_dir: Path
    """The folder of the checkpoints and logs."""
    metrics: dict[str, float]
    """The last value of each metric, such as `train_loss` and `eval_loss`, with `best_metric` if there is one."""
    history: list[dict[str, Any]] = field(repr=False)
    """Every entry of the log, as in transformers' `log_history`."""


def train(
    job: StrPath | None = None,
    *,
    train_dataset: Rows | None = None,
    eval_dataset: Rows | None = None,
    reward_funcs: Reward | Sequence[Reward] | None = None,
    **keys: Any,
) -> TrainResult:
    """Fine-tunes a model. The same call again continues from its last checkpoint.

    Args:
        job: A YAML or JSON job, which the other arguments override.
        train_dataset: A path, a list of dicts, a pandas DataFrame or a `datasets.Dataset`.
        eval_dataset: The same, to evaluate on.
        reward_funcs: For GRPO: functions with TRL's signature, names of built-in rewards, or command lines.
        **keys: The job's keys, such as `model_name_or_path` and `learning_rate`. None unsets one.

    Raises:
        FlashoverError: The job was refused, or the run failed.
        KeyboardInterrupt: Once the step that was under way has been saved.
    """
    # Read now, since the file may be edited for the next run while this one lasts.
    outputs = Outputs(job, keys)
    with Run() as run, RewardServer(run.folder) as rewards:
        keys = _with_data(keys, run.folder, train_dataset=train_dataset, eval_dataset=eval_dataset)
        if reward_funcs is not None:
            keys["reward_funcs"] = rewards.commands(reward_funcs)
        run.execute(*command_line("train", job, keys), rewards=rewards, shows_output=True)
    state = outputs.state()
    history = state.get("log_history", [])
    entries = [*history, {name: state.get(name) for name in ("best_metric", "best_global_step")}]
    metrics = {name: value for entry in entries for name, value in entry.items() if isinstance(value, int | float)}
    return TrainResult(outputs.model(), outputs.folder(), metrics, history)


def evaluate(
    job: StrPath | None = None,
    *,
    eval_dataset: Rows | None = None,
    train_dataset: Rows | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Scores a model, and returns what `flashover eval` prints: `eval_loss`, `perplexity` and more.

    Args:
        job: A YAML or JSON job. The model that it trained is scored, unless `model_name_or_path` names another.
        eval_dataset: A path, a list of dicts, a pandas DataFrame or a `datasets.Dataset`.
        train_dataset: The same, for a job whose `validation_split` holds out a share of it.
        **keys: The job's keys and the command's flags, such as `accuracy="exact_match"`.

    Raises:
        FlashoverError: The job was refused, or the run failed.
    """
    with Run() as run:
        keys = _with_data(keys, run.folder, train_dataset=train_dataset, eval_dataset=eval_dataset)
        scores: dict[str, Any] = json.loads(run.execute(*command_line("eval", job, keys)))
    return scores


@overload
def generate(job: StrPath | None = None, *, prompt: Prompt, **keys: Any) -> str: ...
@overload
def generate(job: StrPath | None = None, *, prompts: Rows | Iterable[Prompt], **keys: Any) -> list[str]: ...
def generate(
    job: StrPath | None = None,
    *,
    prompt: Prompt | None = None,
    prompts: Rows | Iterable[Prompt] | None = None,
    **keys: Any,
) -> str | list[str]:
    """Returns the new text for one `prompt`, or a list with that for each of `prompts`. Each call loads the model.

    Args:
        job: A YAML or JSON job. The model that it trained answers, unless `model_name_or_path` names another.
        prompt: A text, or a list of messages.
        prompts: A list of those, or rows: a path, a list of dicts, a pandas DataFrame or a `datasets.Dataset`.
        **keys: The job's keys, such as `chat=True`, `max_new_tokens` and `temperature`, and the flag `batch_size`.

    Raises:
        FlashoverError: The job was refused, or the run failed.
    """
    if (prompt is None) == (prompts is None):
        raise TypeError("generate takes either `prompt` or `prompts`")
    with Run() as run:
        path = as_path([prompt] if prompts is None else prompts, run.folder, "prompts", lone_column="prompt")
        output = run.execute(*command_line("generate", job, {**keys, "input": path}))
    completions: list[str] = [json.loads(line)["completion"] for line in output.splitlines()]
    return completions[0] if prompts is None else completions


def _with_data(keys: dict[str, Any], folder: Path, **datasets: Rows | None) -> dict[str, Any]:
    """The keys with a path for each data set. Rows that are given twice get one file, so the command sees that."""
    keys, paths = dict(keys), {}
    for name, rows in datasets.items():
        key = _DATA_KEYS[name]
        if rows is not None and key in keys:
            raise TypeError(f"`{name}` and `{key}` are the same thing; give one of them")
        rows = keys.get(key) if rows is None else rows
        if rows is not None:
            if id(rows) not in paths:
                paths[id(rows)] = (as_path(rows, folder, name), rows)
            keys[key] = paths[id(rows)][0]
    return keys
