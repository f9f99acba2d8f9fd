"""Record each shape's config and speed for the test of `flashover plan`: python record_speeds.py DIR/results.json

The results must be of one H100. A shape that they lack keeps its earlier figures.
"""

import json
import sys
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shapes import SHAPES
from workload import configure

RECORD = Path(__file__).parent.parent / "tests" / "benchmark_speeds.json"


def main(results: Path) -> None:
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for row in json.loads(results.read_text()):
        if row["case"] == "default":
            shape = SHAPES[row["shape"]]
            config = configure(shape | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[shape["model_type"]]]})
            entry = record.setdefault(row["shape"], {"tokens_per_second": {}})
            entry["tokens_per_second"][row["data"]] = row["tokens_per_s"]
            entry["config"] = json.loads(config.to_json_string())
    lines = (f"{json.dumps(shape)}: {json.dumps(entry)}" for shape, entry in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
