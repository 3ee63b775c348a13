"""Chats with a fused model:

moe-fuse export ibm-granite/granite-3.1-1b-a400m-instruct -o granite
python examples/generate.py granite "Why is the sky blue?"
"""

import sys
from typing import Any

from transformers import AutoTokenizer, TextStreamer

from moe_fuse.models import generation

if len(sys.argv) != 3:
    sys.exit("usage: generate.py FOLDER QUESTION")
folder, question = sys.argv[1:]

model = generation.load(folder)  # transformers' ExportedModel, opened with moe_fuse.session_options()
tokenizer = AutoTokenizer.from_pretrained(folder)
prompt: Any = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
model.generate(**prompt, max_new_tokens=64, do_sample=False, streamer=streamer)
