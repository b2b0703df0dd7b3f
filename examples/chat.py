"""Quantizes a chat model, exports its whole `generate` as one file, loads that, and chats.

The file holds the loop, the cache and the stopping rule. Only the tokenizer still comes from transformers.
"""

import argparse
import pathlib
import sys

import torch
import transformers

import torchwick

LONGEST_CHAT = 2048  # tokens


def build(name, path, precision):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    torchwick.quantize(model, precision)

    def generate(ids, most):
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, do_sample=False)

    example = torch.arange(10, 18)[None], 16
    dynamic = {"ids": {1: (4, LONGEST_CHAT)}, "most": (2, 1024)}
    torchwick.save(torchwick.export(generate, example, dynamic=dynamic), path)


def chat(program, tokenizer, most):
    messages = []
    print("> ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        ids = ids[:, -LONGEST_CHAT:]
        answer = tokenizer.decode(program(ids, most)[0, ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        print(f"{answer}\n> ", end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=pathlib.Path, default="chat.torchwick", help="made if it is absent")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["bfloat16", "int8", "int4"], default="int8")
    parser.add_argument("--tokens", type=int, default=128, help="the most in one answer, from 2 to 1,024")
    options = parser.parse_args()
    if not options.file.exists():
        print(f"Making {options.file} ...", file=sys.stderr)
        build(options.model, options.file, options.precision)
    chat(torchwick.load(options.file), transformers.AutoTokenizer.from_pretrained(options.model), options.tokens)


if __name__ == "__main__":
    main()
