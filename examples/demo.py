"""Embeds a few sentences with MiniLM, eagerly and compiled, and compares the two."""

import statistics
import time

import torch
import transformers

import torchwick

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A compiler turns a program into machine code.",
    "Source code is translated into instructions for the processor.",
    "The soup needs a little more salt.",
    "Add some seasoning to the broth before you serve it.",
]


def load():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        return transformers.AutoModel.from_pretrained(NAME), tokenizer(SENTENCES, padding=True, return_tensors="pt")
    except OSError:
        print(f"{NAME} cannot be downloaded, so this is the same architecture with random weights and tokens.")
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    tokens = torch.randint(config.vocab_size, (len(SENTENCES), 16))
    return transformers.BertModel(config), {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def embed(model, batch):
    tokens = model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize(tokens.sum(1))


def seconds_for(model, batch):
    start = time.perf_counter()
    model(**batch)
    return time.perf_counter() - start


@torch.no_grad()
def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, batch = load()
    fast = torchwick.compile(model.eval(), fullgraph=True)

    first_call = seconds_for(fast, batch)
    rounds = [(seconds_for(model, batch), seconds_for(fast, batch)) for _ in range(30)]
    eager, compiled = map(statistics.median, zip(*rounds))
    difference = (fast(**batch).last_hidden_state - model(**batch).last_hidden_state).abs().max()

    embeddings = embed(fast, batch)
    print("Similarity to the first sentence:")
    for sentence, similarity in zip(SENTENCES, embeddings @ embeddings[0]):
        print(f"  {similarity:5.2f}  {sentence}")
    print(f"Compile time        {first_call - compiled:.2f} s ({torchwick.stats(fast).kernels} kernels)")
    print(f"Eager               {eager * 1e3:.1f} ms")
    print(f"Compiled            {compiled * 1e3:.1f} ms ({eager / compiled:.2f}x)")
    print(f"Largest difference  {difference:.1e}")


if __name__ == "__main__":
    main()
