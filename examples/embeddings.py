"""Sentence embeddings under inference_mode: find the passage that answers a question.

python examples/embeddings.py "How do I catch an error?"
"""

import argparse
import functools
import re
from pydoc_data.topics import topics

import torch
from speed import compare
from transformers import AutoModel, AutoTokenizer

import firesteel

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("question", nargs="?", default="How do I write an anonymous function?")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModel.from_pretrained(arguments.model)
# How each topic of Python's language reference begins.
passages = [" ".join(re.findall(r"\w[\w,.]*", text)[:24]) for text in topics.values()]
texts = [arguments.question, *passages]
tokenize = functools.partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
batches = [tokenize(texts[start : start + 16]) for start in range(0, len(texts), 16)]  # of several sizes


def embed(input_ids, attention_mask):
    hidden = model(input_ids, attention_mask).last_hidden_state
    return torch.nn.functional.normalize((hidden * attention_mask[..., None]).sum(1))


@torch.inference_mode()
def embed_all(embed):
    return torch.cat([embed(batch.input_ids, batch.attention_mask) for batch in batches])


compiled = firesteel.compile(embed, dynamic=True, options={"freeze": True})
want, got = compare(lambda: embed_all(embed), lambda: embed_all(compiled), rounds=3)
print(f"{len(texts)} embeddings, at most {(got - want).abs().max():.1e} from eager's")
print(arguments.question, passages[int((got[1:] @ got[0]).argmax())][:200], sep="\n")
