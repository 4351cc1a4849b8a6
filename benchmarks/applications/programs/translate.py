"""optimum's pipeline translates eight sentences with T5-small, by a search of four beams."""

import json
import sys

from optimum.onnxruntime import ORTModelForSeq2SeqLM
from texts import SENTENCES
from transformers import pipeline

model = ORTModelForSeq2SeqLM.from_pretrained(sys.argv[1])
translate = pipeline("translation_en_to_de", model, tokenizer=sys.argv[1], device="cpu")
print(json.dumps([translate(sentence, num_beams=4)[0]["translation_text"] for sentence in SENTENCES]))
