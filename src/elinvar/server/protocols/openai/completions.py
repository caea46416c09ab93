"""POST /v1/completions"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from elinvar.frontend.answers import Answer, Part
from elinvar.request.events import Logprob
from elinvar.request.request import Request
from elinvar.server.http import prepare
from elinvar.server.protocols.openai.reading import Echo, PreparedCompletion, read_completion
from elinvar.server.protocols.openai.replies import Reply, token_spelling
from elinvar.server.serializing import Json, lazy, scalars
from elinvar.server.service import Service
from elinvar.text.detokenizer import Detokenizer
from elinvar.text.tokenizer import Tokenizer


async def complete(service: Service, http: HttpRequest) -> Response:
    return await completion_reply(service, await prepare(service, http, read_completion)).send(http)


def completion_reply(service: Service, prepared: PreparedCompletion) -> Reply:
    tokenizer = service.model.tokenizer
    spell = token_spelling(tokenizer, prepared.options)

    def new_writer(position: int) -> _TextWriter:
        return _TextWriter(tokenizer, spell, prepared.requests[position], prepared.echoes[position])

    return Reply(service, prepared.options, prepared.requests, "cmpl", "text_completion", new_writer)


class _TextWriter:
    """The `ChoiceWriter` of completions. Its first part begins with the `echo`."""

    def __init__(
        self, tokenizer: Tokenizer, spell: Callable[[int], str], request: Request, echo: Echo | None
    ) -> None:
        self._spell = spell
        self._request = request
        self._echo = echo
        self._offset = len(echo.text) if echo else 0
        self._detokenizer = Detokenizer(tokenizer, request.params.skip_special_tokens, request.prompt)

    def write(self, part: Part, answer: Answer) -> Json:
        echo, self._echo = self._echo, None
        text = echo.text + part.text if echo else part.text
        if self._request.params.logprobs is None:
            return {"text": text, "logprobs": None}
        echoed_ids = self._request.prompt if echo else ()
        prompt_logprobs = answer.prompt_logprobs
        count = len(echoed_ids) + len(part.token_ids)

        def scores() -> Iterable[Logprob | None]:
            own = part.logprobs or ()
            return chain([None], prompt_logprobs, own) if echo else own

        texts = map(self._spell, chain(echoed_ids, part.token_ids))
        logprobs = {
            "tokens": scalars(texts, count),
            "token_logprobs": lazy((score and score.logprob for score in scores()), count),
            "top_logprobs": lazy((score and self._by_text(score) for score in scores()), count),
            "text_offset": scalars(chain(echo.offsets if echo else (), self._offsets(part)), count),
        }
        return {"text": text, "logprobs": logprobs}

    def _offsets(self, part: Part) -> Iterator[int]:
        for token in part.token_ids:
            yield self._offset
            self._offset += len(self._detokenizer.push(token))

    def _by_text(self, score: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token_id, score.logprob)):
            top.setdefault(self._spell(token), logprob)
        return top
