"""Starts SGLang's engine on four layers of DeepSeek V4 with dummy weights, and has it answer one request."""

from pathlib import Path

import sglang

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=str(Path(__file__).with_name("deepseek_v4")),
        load_format="dummy",
        skip_tokenizer_init=True,
        context_length=4096,
        log_level="info",
    )
    print("reached: the engine has started", flush=True)
    engine.generate(input_ids=[5] * 300, sampling_params={"max_new_tokens": 4})
    print("reached: a request is answered", flush=True)
    engine.shutdown()
