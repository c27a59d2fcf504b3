"""Prints, as JSON, the commands and Python names of whichever Draftwire is on PYTHONPATH."""

import importlib
import inspect
import json

import click

import draftwire
from draftwire_cli.main import main

STUBS = (
    "generation_pb2",
    "generation_pb2_grpc",
    "options_pb2",
    "verifier_pb2",
    "verifier_pb2_grpc",
)


def describe_parameter(parameter):
    info = parameter.to_info_dict()
    described = {
        key: info.get(key) for key in ("default", "envvar", "required", "multiple", "is_flag")
    }
    described["spellings"] = [*parameter.opts, *parameter.secondary_opts]
    described["range"] = [info["type"].get(bound) for bound in ("min", "max")]
    if isinstance(parameter.type, click.Choice):
        described["choices"] = list(parameter.type.choices)
    return described


def python_names():
    """Yields each export, its public attributes, and the arguments of those that are functions."""
    for name in draftwire.__all__:
        export = getattr(draftwire, name)
        members = {name: export}
        if inspect.isclass(export):
            attributes = [word for word in dir(export) if word == "__init__" or word[0] != "_"]
            members |= {f"{name}.{word}": getattr(export, word) for word in attributes}
        for path, member in members.items():
            yield path
            if inspect.isfunction(member):
                yield from (
                    f"{path}({argument})" for argument in inspect.signature(member).parameters
                )
    for stub in STUBS:
        module = importlib.import_module(f"draftwire.v1.{stub}")
        yield from (f"{stub}.{name}" for name in dir(module) if name[0].isupper() or "_to_" in name)


if __name__ == "__main__":
    commands = {
        name: {parameter.opts[0]: describe_parameter(parameter) for parameter in command.params}
        for name, command in main.commands.items()
    }
    description = {"file": draftwire.__file__, "commands": commands, "names": list(python_names())}
    print(json.dumps(description, default=str))
