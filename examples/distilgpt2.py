"""Generate text with a pretrained model through `torch.compile`, and compare it with eager mode's.

Needs `transformers`, and downloads the model (350 MB). With no GPU the kernels are interpreted, slowly.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

MODEL = "distilbert/distilgpt2"

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager").to(device).eval()
prompt = tokenizer("A compiler is a program that", return_tensors="pt").to(device)
options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}

expected = model.generate(**prompt, **options)
model.forward = torch.compile(model.forward, backend="tilewright")
with tw.record_graphs() as graphs:
    tokens = model.generate(**prompt, **options)

print(*graphs, sep="\n")
print(tokenizer.decode(tokens[0]))
assert torch.equal(tokens, expected)
print("These are eager mode's tokens.")
