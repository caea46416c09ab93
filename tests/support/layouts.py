"""Checks a real model's config against its tensors' names and shapes, without its weights."""

import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

from elinvar.checkpoint.folder import ModelFolder
from elinvar.model.loading.architecture import name_tensors, read_decoder


def expand(pattern):
    """The names that a pattern stands for, as in a shell: `a.{0..2,7}.{k,v}_proj`."""
    if not (found := re.search(r"\{([^{}]*)\}", pattern)):
        return [pattern]
    words = []
    for word in found[1].split(","):
        first, dots, last = word.partition("..")
        words += range(int(first), int(last) + 1) if dots else [word]
    return [name for word in words for name in expand(pattern.replace(found[0], str(word), 1))]


def check_layout(config, tensors):
    """Returns the decoder, if it finds each of its tensors with its shape, and leaves none unused.

    `tensors` has the shapes by patterns of names.
    """
    shapes = {name: tuple(shape) for pattern, shape in tensors.items() for name in expand(pattern)}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(config))
        folder = ModelFolder(Path(scratch))
    decoder = read_decoder(folder)
    name_tensors(folder, decoder, SimpleNamespace(path=folder.path, shapes=shapes))
    return decoder
