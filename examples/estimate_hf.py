"""Says whether a Hugging Face language model fits, from its config.json alone. It needs no GPU.

python examples/estimate_hf.py examples/llama-3-8b.json --world-size 8
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import shardkeep.torch as sk

LEVELS = ["os", "os_g", "p_g_os"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json, or the folder that holds it")
    parser.add_argument("--world-size", type=int, default=8, help="the number of ranks")
    parser.add_argument("--level", choices=LEVELS, help="by default all three")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--offload", action="store_true", help="keep AdamW's state on the host")
    parser.add_argument("--replicas", type=int, choices=[0, 1], help="0 leaves the twins out")
    return parser.parse_args()


def build_without_memory(path: Path, dtype: str) -> torch.nn.Module:
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        sys.exit(f"there is no file {file}. Pass a model's config.json, or its folder.")
    try:
        fields = json.loads(file.read_bytes())
        # The attention's kernel changes no parameter, and need not be installed here.
        fields = {key: value for key, value in fields.items() if "attn_implementation" not in key}
        if fields.pop("quantization_config", None):
            print(f"The config's quantization is left out: this is for training in {dtype}.")
        with torch.device("meta"):
            model: torch.nn.Module = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**fields), dtype=getattr(torch, dtype), trust_remote_code=False
            )
    except Exception as error:  # A wrong field may raise anything.
        sys.exit(
            f"Transformers cannot build a causal language model from {file}. Build the model on "
            f"the meta device yourself, and call sk.estimate. The error was: {error!r}"
        )
    return model


def main() -> None:
    arguments = parse_arguments()
    model = build_without_memory(arguments.config, arguments.dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{type(model).__name__} has {count:,} parameters in {arguments.dtype}.")
    for level in [arguments.level] if arguments.level else LEVELS:
        try:
            estimate = sk.estimate(
                model,
                optimizer,
                level,
                world_size=arguments.world_size,
                device=arguments.device,
                offload=arguments.offload,
                replicas=arguments.replicas,
            )
        except sk.UsageError as error:
            sys.exit(str(error))
        print(f'\nAt level "{level}", with a world size of {arguments.world_size}:\n{estimate}')


if __name__ == "__main__":
    main()
