"""A model and the options that size it."""

# A made-up model: 14.5 GB of weights, and 128 KiB of cache for each token.
DENSE = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


def options(choice):
    return {option["shape"]: option for option in (choice, *choice["fallbacks"])}
