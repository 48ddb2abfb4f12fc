"""Runs in LitGPT's own environment, once for all the tests, because importing it is slow.

Arguments: a Hugging Face folder for LitGPT's converter, then our folders, each with a `job.json`.
"""

import json
import sys
from pathlib import Path

import litgpt
import torch
from litgpt import GPT, Config, Tokenizer, prompts
from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint
from litgpt.utils import check_valid_checkpoint_dir

torch.set_num_threads(1)
theirs, *ours = map(Path, sys.argv[1:])
convert_hf_checkpoint(theirs)
for folder in ours:
    check_valid_checkpoint_dir(folder)
    job = json.loads((folder / "job.json").read_text())
    with torch.device("meta"):
        model = GPT(Config.from_checkpoint(folder))
    model.load_state_dict(torch.load(folder / "lit_model.pth", weights_only=True), assign=True)
    model.cos, model.sin = model.rope_cache(torch.device("cpu"))
    with torch.no_grad():
        logits = model.float().eval()(torch.tensor([job["tokens"]]))[0]
    answer = {"logits": logits, "ids": Tokenizer(folder).encode(job["text"])}
    answer["styles"] = {name: getattr(prompts, name)().apply("{prompt}") for name in job.get("styles", ())}
    if question := job.get("question"):
        exec(job["usage"], names := {"litgpt": litgpt})
        llm = names["llm"]
        answer["prompt"] = llm.preprocessor.encode(llm.prompt_style.apply(question))
        answer["reply"] = llm.generate(question, top_k=1, max_new_tokens=20)
    torch.save(answer, folder / "answer.pt")
