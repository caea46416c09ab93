"""Loads what drafts for a model: a smaller model, or the model's own head."""

import logging
import time
from dataclasses import replace
from functools import partial
from typing import Protocol

from elinvar.backend.base import (
    AsyncProgram,
    AttentionDtype,
    Backend,
    Capacity,
    Program,
    Quantization,
    StateShape,
)
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.cpu.sharing import SharingBackend
from elinvar.backend.devices import needs_gpu
from elinvar.backend.ops.exchanges import Port
from elinvar.checkpoint.folder import ModelFolder
from elinvar.engine.cache.manager import CacheManager
from elinvar.engine.cache.sizing import Memory, plan_cache
from elinvar.engine.scheduling.proposer import MAX_DRAFT, Proposer
from elinvar.engine.speculation.drafter import MAX_READ, Drafter, DrafterLimits
from elinvar.engine.speculation.model_proposer import ModelProposer
from elinvar.engine.speculation.mtp import MtpDrafter
from elinvar.engine.speculation.ngram import NgramProposer
from elinvar.errors import SetupError
from elinvar.model.cache_spec import PagedKv
from elinvar.model.decoder import Decoder
from elinvar.model.loading.loader import (
    LoadedModel,
    check_mtp_head,
    find_model,
    load_model,
    load_mtp_head,
    read_decoder,
)
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.worker.runner import LocalRunner, Runner, cache_bytes, host_for

_log = logging.getLogger(__name__)

# A drafter's caches are planned in this share of the free memory.
MEMORY_SHARE = 0.125


class _NewDrafter(Protocol):
    def __call__(self, program: Program, cache: CacheManager, limits: DrafterLimits, /) -> Drafter: ...


class Drafting:
    """Checks the options at once. `load` follows the served model's weights, and precedes its cache."""

    def __init__(
        self, folder: ModelFolder, decoder: Decoder, tokenizer: Tokenizer, options: EngineOptions
    ) -> None:
        self.cache_bytes = 0
        """What the drafter's caches may grow to, in this process."""
        self._folder = folder
        self._vocab_size = decoder.vocab_size
        self._options = options
        self._draft_folder = None
        if options.speculate == "mtp":
            check_mtp_head(folder, decoder)
        if options.draft_model:
            self._draft_folder = find_model(options.draft_model, None, None, "generate")
            _check_vocabulary(
                tokenizer, Tokenizer(self._draft_folder), decoder.vocab_size, options.draft_model
            )

    def load(self, runner: Runner) -> Proposer | None:
        # Sharing the back end shares its threads, which would otherwise spin on each other's cores.
        backend = runner.backend if isinstance(runner, LocalRunner) else CpuBackend(self._options.threads)
        widen = not isinstance(backend, CpuBackend)
        if folder := self._draft_folder:
            recipe = draft_quantization(folder)
            host = host_for(backend, self._options.threads)
            model = load_model(
                folder, backend, recipe, lambda done: None, host=host, widen=widen, task="generate"
            )
            return self._proposer(model, backend, Drafter)
        if self._options.speculate == "mtp":
            assert isinstance(runner, LocalRunner)
            assert runner.hidden
            port = Port()
            host = host_for(backend, self._options.threads)
            head = load_mtp_head(self._folder, runner.model, backend, port, host, widen)
            return self._proposer(head, backend, partial(MtpDrafter, hidden=runner.hidden, head=port))
        return NgramProposer() if self._options.speculate else None

    def _proposer(self, model: LoadedModel, backend: Backend, new_drafter: _NewDrafter) -> Proposer:
        decoder = model.decoder
        options = EngineOptions(
            max_num_seqs=MAX_DRAFT,
            max_num_batched_tokens=MAX_READ + MAX_DRAFT,
            enable_prefix_caching=self._options.enable_prefix_caching and bool(self._draft_folder),
        )
        # A guess need not be exact, so it takes the fastest attention that there is.
        is_latent = any(isinstance(spec, PagedKv) and spec.latent_dim for spec in decoder.caches)
        attention: AttentionDtype = "int8" if isinstance(backend, CpuBackend) and not is_latent else "f32"
        shapes = decoder.cache_shapes("f16", attention=attention)
        memory = Memory(int(MEMORY_SHARE * cache_bytes(backend)), tuple(map(backend.block_bytes, shapes)))
        plan = plan_cache(decoder.caches, decoder.max_positions, options, [memory])
        spare = {
            group: plan.blocks[group] for group, shape in enumerate(shapes) if isinstance(shape, StateShape)
        }
        blocks = [count + (MAX_DRAFT if group in spare else 0) for group, count in enumerate(plan.blocks)]
        try:
            program = backend.compile(model.forward, shapes, blocks)
        except ValueError as error:
            raise SetupError(f"the drafter cannot be run: {error}") from error
        if needs_gpu(self._options.device) and isinstance(program, AsyncProgram):
            # Its memory is taken by now, and so is not among what the served model finds free.
            program.warm_up(Capacity(options.max_num_batched_tokens, MAX_DRAFT, MAX_DRAFT, plan.context))
        else:
            self.cache_bytes = memory.bytes_for(blocks)
        limits = DrafterLimits(decoder.vocab_size, plan.context, spare)
        turns = backend.turns if isinstance(backend, SharingBackend) else None
        clock = turns.clock if turns else time.perf_counter
        return ModelProposer(new_drafter(program, plan.manager(options), limits), self._vocab_size, clock)


def without_lost_head(folder: ModelFolder, options: EngineOptions) -> EngineOptions:
    """Trainers save no head for --speculate mtp. No answer depends on it, so a new worker goes without."""
    if options.speculate != "mtp":
        return options
    try:
        check_mtp_head(folder, read_decoder(folder, options.max_model_len))
    except SetupError:
        _log.warning("The updated weights have no head for --speculate mtp, so the new worker does not draft")
        return replace(options, speculate=None)
    return options


def draft_quantization(folder: ModelFolder) -> Quantization | None:
    is_quantized = folder.is_gguf or folder.is_converted or "quantization_config" in folder.config
    return None if is_quantized else "int8"


def _check_vocabulary(served: Tokenizer, drafting: Tokenizer, size: int, name: str) -> None:
    """Every id must stand for the same text. Only padding and special tokens may be missing on one side."""
    special = served.special_ids | drafting.special_ids
    for token in range(size):
        ours = served.piece(token)
        theirs = drafting.piece(token)
        is_spare = token in special or f"[PAD{token}]" in (ours, theirs)  # GGUF gives padding that name.
        if ours != theirs and not (is_spare and None in (ours, theirs)):
            raise SetupError(
                f"--draft-model {name} has another vocabulary: its token {token} is {theirs!r}, and the "
                f"served model's is {ours!r}; choose a smaller model of the same family"
            )
