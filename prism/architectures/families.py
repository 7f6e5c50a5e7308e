"""Each `general.architecture` that prism runs, and the function in this package that builds it."""

FAMILIES = {
    "bert": "bert.bert",
    "gemma2": "gemma.gemma2",
    "gemma3": "gemma.gemma3",
    "gemma4": "gemma4.gemma4",
    "gpt-oss": "gpt_oss.gpt_oss",
    "gpt2": "gpt2.gpt2",
    "granite": "granite.granite",
    "granitemoe": "granite.granite",
    "lfm2": "lfm2.lfm2",
    "lfm2moe": "lfm2.lfm2",
    "llama": "llama.llama",
    "mamba2": "mamba2.mamba2",
    "mistral3": "mistral3.mistral3",
    "phi3": "phi3.phi3",
    "qwen2": "llama.qwen2",
    "qwen3": "qwen3.qwen3",
    "qwen35": "qwen35.qwen35",
    "qwen35moe": "qwen35.qwen35",
    "qwen3moe": "qwen3.qwen3",
    "smollm3": "smollm3.smollm3",
}
