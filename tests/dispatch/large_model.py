"""Runs a 7B Llama forward and backward on fakes. Prints how many weights got gradients, and the peak memory."""

import pathlib
import re

import torch
import transformers

import torchwick

with torchwick.FakeMode():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    ids, mask = torch.randint(32000, (4, 2048)), torch.ones(4, 2048, dtype=torch.long)
    mask[0, :100] = 0
    model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
peak_kilobytes = re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(sum(weight.grad.numel() for weight in model.parameters()), int(peak_kilobytes) * 1024)
