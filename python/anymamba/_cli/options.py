"""The options that the commands which compute have in common."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def add_processor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=("hip", "cuda", "cpu"), help="default: the best that is present"
    )
    parser.add_argument("--gpu", type=int, default=0, metavar="N", help="which GPU (default: 0)")
