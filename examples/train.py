"""Train a small byte-level Mamba-2 on a text file, save it, load it again and generate.

    python examples/train.py book.txt --out my-model

Needs tqdm: pip install tqdm.
"""

import argparse
import codecs
import math
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from anymamba.models import MambaConfig, MambaLMHeadModel

BATCH, SEQLEN, PEAK_RATE = 8, 128, 6e-3
CONFIG = MambaConfig(
    d_model=128,
    n_layer=3,
    vocab_size=256,
    ssm_cfg={"layer": "Mamba2", "headdim": 32, "d_state": 32},
)
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, encoding: str | None) -> Tensor:
    """The file as UTF-8 bytes with plain newlines, however it was saved."""
    raw = path.read_bytes()
    marked = next((name for mark, name in MARKS.items() if raw.startswith(mark)), "utf-8")
    advice = "Name its encoding with --encoding, such as cp1252 or utf-16-le."
    try:
        text = raw.decode(encoding or marked)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not {error.encoding} at line {line}. {advice}") from error
    if "\0" in text:
        raise ValueError(
            f"{path} holds zero bytes, so it is not {encoding or marked} text. {advice}"
        )
    data = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").encode()
    if len(data) < 2 * SEQLEN:
        raise ValueError(f"{path} has {len(data)} bytes of text, and needs {2 * SEQLEN} or more")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def loss_on(model: MambaLMHeadModel, windows: Tensor) -> Tensor:
    """Nats a byte, in predicting each window's bytes from the earlier ones."""
    ids = windows.to(model.lm_head.weight.device, torch.long)
    return F.cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: MambaLMHeadModel, text: Tensor) -> float:
    """The loss on up to 64 windows, spread over ``text``."""
    size = min(len(text), SEQLEN + 1)
    return loss_on(model, text.unfold(0, size, max(size, len(text) // 64))).item()


def train(model: MambaLMHeadModel, text: Tensor, seconds: float, steps: int | None) -> None:
    """Train for ``steps`` if given, and otherwise for ``seconds``."""
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    windows = text.unfold(0, SEQLEN + 1, 1)
    start, step, done = time.monotonic(), 0, 0.0
    layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, desc="training", bar_format=layout) as bar:
        while done < 1:
            for group in optimizer.param_groups:
                group["lr"] = PEAK_RATE * min(1, (step + 1) / 10) * math.cos(done * math.pi / 2)
            loss = loss_on(model, windows[torch.randint(len(windows), (BATCH,))])
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            step += 1
            done = min(1, step / steps if steps else (time.monotonic() - start) / seconds)
            bar.set_postfix_str(f"step {step}, loss {loss.item():.3f}", refresh=False)
            bar.update(done - bar.n)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="the file to learn from")
    parser.add_argument("--out", type=Path, default="byte-mamba", help="the folder to save to")
    parser.add_argument("--seconds", type=float, default=60, help="how long to train (default: 60)")
    parser.add_argument("--steps", type=int, help="train for this many steps instead")
    parser.add_argument("--encoding", help="of the file, if not UTF-8 and not marked")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if not options.seconds > 0 or (options.steps is not None and options.steps < 1):
        parser.error("--seconds and --steps must be above 0")
    try:
        text = read_text(options.text, options.encoding)
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, LookupError, ValueError) as error:
        parser.error(str(error))
    seen, held_out = text.tensor_split([len(text) * 9 // 10])

    torch.manual_seed(0)
    model = MambaLMHeadModel(CONFIG, device=options.device)
    before = evaluate(model, held_out)
    train(model, seen, options.seconds, options.steps)
    model.save_pretrained(options.out)

    model = MambaLMHeadModel.from_pretrained(options.out, device=options.device)
    after = evaluate(model, held_out)
    print(f"Loss on the held-out tenth: {before:.3f} before, {after:.3f} after, in nats a byte")
    print(f"Saved to {options.out}. A sample:\n")
    prompt = held_out[None, :24].to(options.device, torch.long)
    sample = model.generate(prompt, 300, top_k=20, temperature=0.8, cg=True)
    print(bytes(sample[0].tolist()).decode(errors="replace"))


if __name__ == "__main__":
    main()
