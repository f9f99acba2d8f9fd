"""Python functions as the rewards of GRPO."""

import asyncio
import functools
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from flashover import FlashoverError, TrainResult, train
from flashover._rewards import RewardServer
from jobs import ROWS, job, saved_steps

PROMPTS = [{"prompt": row["prompt"], "animal": row["prompt"][:-1]} for row in ROWS]
GRPO = job(objective="grpo", num_generations=2, max_completion_length=4, train_dataset=PROMPTS)


@pytest.fixture
def ctrl_c() -> Iterator[None]:
    """A process that was started in the background ignores it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def mean_of(name: str, result: TrainResult) -> float:
    return result.metrics[f"rewards/{name}/mean"]


def test_a_closure_gets_trls_arguments_and_its_rewards_are_logged() -> None:
    batches = []

    def scorer(prompts: list[str], completions: list[str], completion_ids: list[list[int]], **columns: Any) -> Any:
        batches.append((prompts, completions, completion_ids, columns["animal"]))
        return np.full(len(completions), 0.25, dtype=np.float32)

    async def judge(completions: list[str], **_: Any) -> list[float | None]:
        await asyncio.sleep(0)
        return [None, *[3.0] * (len(completions) - 1)]

    result = train(reward_funcs=[scorer, judge], **GRPO)
    assert (mean_of("scorer", result), mean_of("judge", result)) == (0.25, 3.0)
    prompts, completions, ids, animals = batches[0]
    assert prompts == [f"{animal}:" for animal in animals] and len(prompts) == len(completions) == len(ids) > 1
    assert all(isinstance(text, str) for text in completions) and all(len(tokens) <= 4 for tokens in ids)


def test_a_functions_exception_is_the_cause_and_the_mended_run_continues() -> None:
    calls: list[None] = []

    def length(completions: list[str], **_: Any) -> list[int]:
        calls.append(None)
        if len(calls) == 3:
            raise ZeroDivisionError("my own bug")
        return [len(text) for text in completions]

    with pytest.raises(FlashoverError, match="ZeroDivisionError: my own bug") as raised:
        train(reward_funcs=length, **GRPO)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert saved_steps()[-1] == 2
    result = train(reward_funcs=length, **GRPO)
    assert result.metrics["step"] == 4
    assert train(reward_funcs=length, **GRPO) == result
    assert len(calls) == 5


@pytest.mark.parametrize(
    ("rewards", "message"),
    [(1.0, "must return a list"), ([1.0], "returned 1 rewards for"), (["1"] * 4, "must be a finite number")],
)
def test_a_wrong_result_is_explained(rewards: Any, message: str) -> None:
    with pytest.raises(FlashoverError, match=message):
        train(reward_funcs=[lambda **_: rewards], **GRPO)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_lets_a_function_finish_its_step() -> None:
    def interrupted(completions: list[str], **_: Any) -> list[int]:
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        return [len(text) for text in completions]

    with pytest.raises(KeyboardInterrupt):
        train(reward_funcs=interrupted, **GRPO)
    assert saved_steps() == [1]


@pytest.mark.usefixtures("ctrl_c")
def test_a_second_ctrl_c_ends_a_function_that_hangs() -> None:
    def hanging(**_: Any) -> list[int]:
        for _second in range(60):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1)
        return []

    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        train(reward_funcs=hanging, **GRPO)
    assert time.monotonic() - started < 30 and not saved_steps()


def test_each_function_has_a_name_of_its_own() -> None:
    def exact_match(**_: Any) -> list[float]:
        return []

    with RewardServer(Path.cwd()) as server:
        commands = server.commands([lambda: [], lambda: [], functools.partial(exact_match), "exact_match"])
    assert [command.split()[-1] for command in commands] == ["lambda", "lambda_2", "exact_match_2", "exact_match"]
