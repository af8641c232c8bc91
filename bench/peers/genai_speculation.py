"""onnxruntime-genai's own speculation, with a draft model or by n-grams."""

import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as og


class SpeculatingBackend:
    def __init__(self, source: str, draft: str | None, session_options: dict, speculation: dict) -> None:
        self.speculation = speculation
        config = _config_of(source)
        if draft:
            config["model"]["draft"] = _config_of(draft)["model"]["decoder"]
        with tempfile.TemporaryDirectory() as folder:  # genai wants both graphs inside one folder
            for role, export in {"decoder": source, "draft": draft}.items():
                if export:
                    graph = config["model"][role]
                    shutil.copytree(export, Path(folder, role))
                    graph["filename"] = f"{role}/{graph['filename']}"
                    graph["session_options"] |= session_options
            Path(folder, "genai_config.json").write_text(json.dumps(config))
            self.model = og.Model(folder)

    def answer(self, tokens: list[int], max_tokens: int) -> dict:
        """Greedy. The seconds leave out the prompt, for both models, and the token that it gives."""
        params = og.GeneratorParams(self.model)
        params.set_search_options(max_length=len(tokens) + max_tokens, do_sample=False)
        if self.speculation:
            params.set_speculative_options(**self.speculation)
        generator = og.Generator(self.model, params)
        generator.append_tokens(np.array(tokens, np.int32))
        count = 0
        started = time.perf_counter()
        while not generator.is_done():
            generator.generate_next_token()
            count += 1
        seconds = time.perf_counter() - started
        passes = generator.get_speculative_stats()["target_forward_passes"] if self.speculation else count - 1
        ids = generator.get_sequence(0)[len(tokens) :].tolist()
        return {"ids": ids, "tokens": count - 1, "passes": passes, "seconds": seconds}


def _config_of(export: str) -> dict:
    return json.loads(Path(export, "genai_config.json").read_bytes())
