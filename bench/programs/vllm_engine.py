"""Starts vLLM's engine on four layers of DeepSeek V4 with dummy weights, and has it answer one request."""

from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    engine = LLM(
        model=str(Path(__file__).with_name("deepseek_v4")),
        load_format="dummy",
        skip_tokenizer_init=True,
        kv_cache_dtype="fp8",
        max_model_len=4096,
    )
    print("reached: the engine has started", flush=True)
    engine.generate({"prompt_token_ids": [5] * 300}, SamplingParams(max_tokens=4, detokenize=False))
    print("reached: a request is answered", flush=True)
