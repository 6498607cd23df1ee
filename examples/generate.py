"""Continue a prompt with a Mamba checkpoint, from a folder or the Hugging Face Hub.

    python examples/generate.py my-model --prompt "Once upon"
    python examples/generate.py state-spaces/mamba2-130m --prompt "Once upon"

A hub id or a tokenizer needs: pip install transformers.
"""

import argparse
import sys
import time
from typing import Any

import torch

from anymamba.models import MambaLMHeadModel

# The published Mamba checkpoints ship no tokenizer, and were trained with this one.
DEFAULT_TOKENIZER = "EleutherAI/gpt-neox-20b"


class Bytes:
    """The tokenizer of a byte-level model, such as train.py saves."""

    eos_token_id = None

    def __len__(self) -> int:
        return 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")


def load_tokenizer(name: str | None, vocab_size: int) -> Any:
    """The tokenizer ``name``, or the one that a vocabulary of this size suggests."""
    if name is None and vocab_size == 256:
        return Bytes()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name or DEFAULT_TOKENIZER)
    if len(tokenizer) > vocab_size:
        raise ValueError(
            f"the tokenizer has {len(tokenizer)} tokens and the model {vocab_size}: "
            "name the model's own with --tokenizer"
        )
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--prompt", default="The ")
    parser.add_argument("--tokens", type=int, default=200, help="how many to add (default: 200)")
    parser.add_argument("--top-k", type=int, default=20, help="1 is greedy (default: 20)")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--tokenizer", help=f"default: bytes, or {DEFAULT_TOKENIZER}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    options = parser.parse_args()
    try:
        dtype = getattr(torch, options.dtype)
        model = MambaLMHeadModel.from_pretrained(options.model, options.device, dtype)
        tokenizer = load_tokenizer(options.tokenizer, model.lm_head.out_features)
        prompt = torch.tensor([tokenizer.encode(options.prompt)], device=options.device)
        start = time.perf_counter()
        sequences = model.generate(
            prompt,
            prompt.shape[1] + options.tokens,
            top_k=options.top_k,
            temperature=options.temperature,
            eos_token_id=tokenizer.eos_token_id,
            vocab_size=len(tokenizer),
            cg=True,
        )
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    ids = sequences[0].tolist()
    seconds = time.perf_counter() - start
    print(tokenizer.decode(ids))
    print(f"{len(ids) - prompt.shape[1]} tokens in {seconds:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
