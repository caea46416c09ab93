"""Looks a few tokens up, without building the tokenizer each time."""

from tokenizers import Tokenizer

from elinvar.checkpoint.disk_cache import cached_by_key
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.tokenizer_files import tokenizer_json
from elinvar.errors import SetupError


def token_ids(folder: ModelFolder, texts: list[str]) -> list[int | None]:
    """The id of the token that is spelt as each text, if there is one."""
    source = tokenizer_json(folder)

    def look_up() -> list[int | None]:
        try:
            tokenizer = Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing more specific.
            raise SetupError(f"{folder.file('tokenizer.json')} is not a valid tokenizer ({error})") from error
        return [tokenizer.token_to_id(text) for text in texts]

    return list(cached_by_key(["token ids", texts, source], look_up))
