"""`generate`, and the accuracy of generated answers."""

from typing import Any

import pandas as pd
import pytest

from flashover import evaluate, generate, train
from jobs import MODEL, ROWS, job, write_rows


def test_a_tuned_model_gives_each_prompt_its_own_answer() -> None:
    rows = [{"prompt": "cat:", "completion": "meow"}, {"prompt": "dog:", "completion": "woof"}]
    result = train(train_dataset=rows * 2, **job(max_steps=100, save_strategy="no"))
    keys: dict[str, Any] = {
        "model_name_or_path": result.model,
        "device": "cpu",
        "max_new_tokens": 8,
        "temperature": None,
    }
    assert generate(prompt="dog:", **keys) == "woof"
    assert generate(prompts=["dog:", "cat:", "dog:"], **keys) == ["woof", "meow", "woof"]
    assert generate(prompts=pd.DataFrame(rows), **keys) == ["meow", "woof"]
    assert generate(prompts=write_rows("rows.jsonl", rows), **keys) == ["meow", "woof"]
    half_wrong = [rows[0], rows[1] | {"completion": "moo"}]
    assert evaluate(eval_dataset=half_wrong, accuracy="exact_match", **keys)["eval_accuracy"] == 0.5


def test_chat_makes_a_text_the_users_message() -> None:
    chat = {"messages": [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "meow"}]}
    result = train(train_dataset=[chat] * 4, **job(max_steps=60, save_strategy="no"))
    keys: dict[str, Any] = {"model_name_or_path": result.model, "device": "cpu", "max_new_tokens": 8}
    assert generate(prompt="cat", chat=True, **keys) == generate(prompt=chat["messages"][:1], **keys) == "meow"
    assert generate(prompt="cat", chat=False, **keys) != "meow"


def test_prompts_are_given_in_one_way() -> None:
    with pytest.raises(TypeError, match="either `prompt` or `prompts`"):
        generate(prompt="a", prompts=ROWS, **MODEL)
