"""What was released keeps working: public_names.txt may gain lines, and a line may gain options.

After adding a public name: ``python -m tests.integration.test_public_names``.
"""

import argparse
import importlib
import inspect
from pathlib import Path

import anymamba
from anymamba._activate import DROPIN_FOLDER
from anymamba._cli import _parser

SNAPSHOT = Path(__file__).with_name("public_names.txt")


def _modules():
    yield from ("anymamba", "anymamba.models", "anymamba.modules", "anymamba.serving")
    for path in sorted(DROPIN_FOLDER.rglob("*.py")):
        yield ".".join(path.relative_to(DROPIN_FOLDER).with_suffix("").parts).removesuffix(
            ".__init__"
        )


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("anymamba")


def _signature(function):
    def bare(parameter):
        default = parameter.default
        if callable(default) and default is not parameter.empty:
            default = default.__name__
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(list(map(bare, inspect.signature(function).parameters.values()))))


def _interface(module_name, described):
    """A signature is given where its object first appears, and later names point there."""
    module = importlib.import_module(module_name)
    for name in sorted(getattr(module, "__all__", None) or vars(module)):
        value, path = getattr(module, name), f"{module_name}.{name}"
        if name == "__version__" or inspect.ismodule(value) or not callable(value):
            continue
        if name == "lazy_attributes":
            continue
        if not _is_ours(value) or (name.startswith("_") and not hasattr(module, "__all__")):
            continue
        if value in described:
            yield f"{path} = {described[value]}"
            continue
        described[value] = path
        if not hasattr(value, "backward"):
            yield path + _signature(value)
        for member, method in inspect.getmembers(value) if inspect.isclass(value) else ():
            if inspect.isroutine(method) and _is_ours(method) and not member.startswith("_"):
                yield f"{path}.{member}{_signature(method)}"


def _commands():
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        for action in parser._actions:
            yield " ".join(["anymamba", name, *(action.option_strings or action.choices)])


def public_names():
    described = {}
    return [line for module in _modules() for line in _interface(module, described)] + [
        *_commands()
    ]


def test_the_public_names_and_signatures_are_the_released_ones():
    assert public_names() == SNAPSHOT.read_text().splitlines()


def test_the_public_operators_give_their_shapes():
    for name, value in vars(anymamba).items():
        if inspect.isfunction(value) and name != "activate":
            assert "``(" in value.__doc__, name


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_names()) + "\n")
