"""fastembed embeds 256 passages with MiniLM, 32 at a time."""

import json
import sys

from fastembed import TextEmbedding
from texts import passages

model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=sys.argv[1])
print(json.dumps([row.tolist() for row in model.embed(passages(256), batch_size=32)]))
