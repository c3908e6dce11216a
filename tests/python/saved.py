"""Changes that people, or their tools, make to a saved checkpoint."""

import json

from safetensors.torch import load_file, save_file


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def remove(pattern):
    return lambda folder: [file.unlink() for file in folder.glob(pattern)]


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def tensors_in(folder):
    files = folder.glob("model*.safetensors")
    return {name: x.clone() for file in files for name, x in load_file(file).items()}


def rewrite(change):
    """`change` takes the tensors of model.safetensors, and returns the new ones."""
    return lambda folder: save_file(change(tensors_in(folder)), folder / "model.safetensors")


def add(tensors):
    return rewrite(lambda old: old | tensors)


def drop(key):
    return rewrite(lambda old: {name: x for name, x in old.items() if name != key})


def rename(change):
    return rewrite(lambda old: {change(name): x for name, x in old.items()})
