"""Continues a text with distilgpt2. After `make exports`: python -m examples.generate "The tide came in" """

import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import relaxvm

MODEL = Path("build", "models", "distilgpt2-dynamo.onnx")
END_OF_TEXT, NEW_TOKENS = 50256, 40

tokenizer = Tokenizer.from_file(hf_hub_download("distilbert/distilgpt2", "tokenizer.json")).compile()
prompt = " ".join(sys.argv[1:]) or "The tide came in"
executable = relaxvm.compile(MODEL)
step = relaxvm.VirtualMachine(executable)["main"]

# Each call takes the new tokens and the keys and values so far, and returns scores and the longer keys and values.
cache = [np.zeros((1, spec.shape[1], 0, spec.shape[3]), np.float32) for spec in executable.inputs[2:]]
tokens = tokenizer.encode(prompt).ids
for _ in range(NEW_TOKENS):
    seen = cache[0].shape[2]
    logits, *cache = step([tokens[seen:]], np.ones((1, len(tokens)), np.int64), *cache)
    if (best := int(logits[0, -1].argmax())) == END_OF_TEXT:
        break
    tokens.append(best)
print(tokenizer.decode(tokens))
