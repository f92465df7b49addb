"""Opens the exports that jobs.pt lists, where kfac_train cannot be imported, and saves outputs."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.modules["kfac_train"] = None


def language(folder, text, prompt, trusted):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    tokens = tokenizer(text, return_tensors="pt").input_ids
    if Path(folder, "model.pt2").exists():
        logits = torch.export.load(f"{folder}/model.pt2").module()(tokens)
        return {"tokens": tokens, "log_probs": logits.log_softmax(-1)}
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trusted)
    start = tokenizer(prompt, return_tensors="pt")
    generated = model.generate(**start, max_new_tokens=4, do_sample=False)[0]
    return {
        "tokens": tokens,
        "log_probs": model(tokens).logits.log_softmax(-1),
        "generated": tokenizer.decode(generated),
        "count": len(generated) - start.input_ids.shape[1],
    }


def images(code):
    exec(code, names := {})
    batch = names["transform"](names["image"]).expand(3, -1, -1, -1)
    batch = batch.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(names["model"](batch)[2].softmax(0), names["probabilities"])
    return dict(zip(names["saved"]["classes"], names["probabilities"].tolist()))


with torch.no_grad():
    jobs = torch.load("jobs.pt")
    results = {name: language(name, *job) for name, job in jobs["language"].items()}
    results |= {name: images(code) for name, code in jobs["images"].items()}
    exec(jobs["example"], {})
torch.save(results, "results.pt")
