"""Check that a base model learns to call a tool and stop: python tool_calls.py DIR [MODEL]

Tunes MODEL (by default SmolLM2 135M, which has no chat template) under ChatML on generated chats in OpenAI's form, once
fully and once with LoRA. Exits 1 unless each then answers a new question with the right call and stops, in
`flashover generate` and in transformers.
"""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from product import BINARY

CHATML = """{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>\
{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Quito", "Perth", "Dublin", "Accra", "Hanoi", "Riga", "Denver"]
QUESTIONS = ["What is the weather in {}?", "Is it warm in {}?", "How cold is {} today?", "Will it rain in {}?"]
HELD_OUT_CITY = "Madrid"
MOST_TOKENS = 60
METHODS: dict[str, dict[str, Any]] = {
    "full": dict(learning_rate=2e-4),
    "lora": dict(learning_rate=2e-3, peft_method="lora", target_modules="all-linear"),
}


def chat(number: int, question: str, city: str) -> dict[str, Any]:
    function = {"name": "weather", "arguments": json.dumps({"city": city})}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": question.format(city)}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": f"{number} degrees"},
        {"role": "assistant", "content": f"It is {number} degrees in {city}."},
    ]
    return {"messages": messages, "tools": TOOLS}


def train(folder: Path, model: str, method: str) -> Path:
    job = dict(
        model_name_or_path=model,
        training_data_path="chats.jsonl",
        chat_template=CHATML,
        output_dir=method,
        max_steps=36,
        per_device_train_batch_size=2,
        save_strategy="no",
    )
    (folder / f"{method}.json").write_text(json.dumps(job | METHODS[method]))
    subprocess.run([BINARY, "train", f"{method}.json"], cwd=folder, check=True)
    return folder / method


def answers(tuned: Path) -> dict[str, str]:
    """What each program says, up to its stop. One that does not stop says more than the call."""
    tokenizer: Any = AutoTokenizer.from_pretrained(tuned)
    question = [{"role": "user", "content": QUESTIONS[0].format(HELD_OUT_CITY)}]
    prompt = tokenizer.apply_chat_template(question, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    flags = ["--model_name_or_path", str(tuned), "--prompt", prompt, "--max_new_tokens", str(MOST_TOKENS)]
    ours = subprocess.check_output([BINARY, "generate", *flags], text=True)

    model: Any = AutoModelForCausalLM.from_pretrained(tuned, dtype=torch.float32)
    model.generation_config = GenerationConfig.from_pretrained(tuned)
    inputs = tokenizer(prompt, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return {"generate": ours.strip(), "transformers": tokenizer.decode(new[:-1])}


def is_the_call(answer: str) -> bool:
    call = re.fullmatch("<tool_call>(.*)</tool_call>", answer)
    return call is not None and call[1] == json.dumps({"name": "weather", "arguments": {"city": HELD_OUT_CITY}})


def main(folder: Path, model: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chats = [chat(number, *pair) for number, pair in enumerate(itertools.product(QUESTIONS, CITIES))]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chats))
    said = {(method, by): text for method in METHODS for by, text in answers(train(folder, model, method)).items()}
    for (method, program), text in said.items():
        print(f"{method}, in {program}: {text!r}")
    sys.exit(not all(map(is_the_call, said.values())))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), *sys.argv[2:])
