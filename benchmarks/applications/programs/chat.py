"""optimum's pipeline answers two questions with SmolLM2-135M, in up to 64 tokens each."""

import json
import sys

from optimum.onnxruntime import ORTModelForCausalLM
from transformers import pipeline

chat = pipeline(
    "text-generation", ORTModelForCausalLM.from_pretrained(sys.argv[1]), tokenizer=sys.argv[1], device="cpu"
)
questions = ["Why is the sky blue?", "Give me three things to do on a rainy day, with a reason for each."]
answers = [chat([{"role": "user", "content": text}], max_new_tokens=64, do_sample=False) for text in questions]
print(json.dumps([answer[0]["generated_text"][-1]["content"] for answer in answers]))
