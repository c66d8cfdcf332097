"""Generates text with distilgpt2 in ONNX Runtime, through transformers' own `generate` and `pipeline`.

The first run exports the model to the folder distilgpt2. Later runs load it from there.
"""

from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import tensorway as tw

NAME = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
model = AutoModelForCausalLM.from_pretrained(NAME)
fast = tw.bridge(model, tokenizer("Hello", return_tensors="pt"), path="distilgpt2")

prompts = tokenizer(["The best way to learn a language is", "Yesterday"], return_tensors="pt", padding=True)
settings = {"max_new_tokens": 16, "num_beams": 3, "no_repeat_ngram_size": 2}
tokens = fast.generate(**prompts, **settings)
for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
    print(repr(text))
print("The same tokens as PyTorch:", tokens.equal(model.generate(**prompts, **settings)))

writer = pipeline("text-generation", fast, tokenizer=tokenizer)
print(repr(writer("Once upon a time", max_new_tokens=16)[0]["generated_text"]))
