"""Answers prompts with a compiled model: `python examples/chat.py --width int8 "Why is ice slippery?"`.

It needs transformers, and torchao for int8 and int4. docs/language-models.md explains the choices.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

CACHE_LENGTH = 1024  # of a prompt and its reply together


def load(name: str, width: str) -> torch.nn.Module:
    dtype = torch.float32 if width == "float32" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if width.startswith("int"):
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig() if width == "int8" else PrototypeInt4WeightOnlyConfig(32))
    model.forward = torch.compile(model.forward, backend="disc", dynamic=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["Why is the sky blue?", "Name three uses of a brick."])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--width", choices=("float32", "bfloat16", "int8", "int4"), default="bfloat16")
    parser.add_argument("--new-tokens", type=int, default=64)
    arguments = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(arguments.model), load(arguments.model, arguments.width)
    print("The first reply waits for the model to be traced and compiled.")
    for prompt in arguments.prompts:
        print(f"\n> {prompt}")
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        start = time.perf_counter()
        tokens = model.generate(
            **inputs,
            max_new_tokens=arguments.new_tokens,
            cache_implementation="static",
            max_cache_len=CACHE_LENGTH,
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
        print(
            f"[{tokens.size(1) - inputs['input_ids'].size(1)} tokens in {time.perf_counter() - start:.1f} s]"
        )


if __name__ == "__main__":
    main()
