"""llama.cpp as a peer, where its `llama-bench` is on the path. That should be built for this processor."""

import json
import pathlib
import shutil
import subprocess
import time

from processes import SETTLE_SECONDS

TYPES = {"bfloat16": ("BF16", "BF16"), "int8": ("Q8_0", "Q8_0"), "int4": ("Q4_0", "Q8_0")}  # of layers, and the table


def converted(model, precision, folder):
    """A Llama model as a GGUF file for timing only: it has no vocabulary, and its heads are not permuted."""
    if precision not in TYPES or not shutil.which("llama-bench"):
        return None
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path := pathlib.Path(folder, f"{precision}.gguf"), "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        is_table = len(weight) == config.vocab_size
        kind = gguf.GGMLQuantizationType[TYPES[precision][is_table] if weight.ndim == 2 else "F32"]
        writer.add_tensor(
            names.get_name(name, [".weight"]), gguf.quantize(weight.detach().numpy(), kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rate(file, threads, tokens, is_prompt):
    """Tokens a second."""
    time.sleep(SETTLE_SECONDS)
    options = {
        "-m": file,
        "-t": threads,
        "-p": tokens * is_prompt,
        "-n": tokens * (not is_prompt),
        "-r": 1,
        "-o": "json",
    }
    command = ["llama-bench", *(str(word) for option in options.items() for word in option)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]
