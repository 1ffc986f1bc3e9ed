"""A `transformers` model on paged attention. It sees a step's rows as one long sequence."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from despina.errors import StartupError
from despina.kernels.interface import AttentionParams, Backend, Batch, Residual, Spans
from despina.models.decoder import Decoder, Hidden, LayerCache, PagedCache
from despina.models.files import read_json
from despina.models.group import Group
from despina.models.overrides import overridden
from despina.models.specs import MAX_HEAD_DIM, ModelSpec
from despina.models.transformers_backend.config import cannot_run, pretrained_config
from despina.models.transformers_backend.encoder import TransformersEncoder
from despina.models.weights.rope import rope_table
from despina.system.trust import trusts_remote_code

_TRIAL_TOKENS = 8
_TRIAL_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
_UNSUPPORTED = {
    "s_aux": "attention sinks",
    "position_bias": "a bias on attention",
    "alibi": "ALiBi",
}


class Unfit(Exception):
    """Its message says why."""


def load_model(
    folder: Path,
    spec: ModelSpec,
    backend: Backend,
    dtype: torch.dtype,
    max_seq_len: int,
    rows: int,
    *,
    dummy: bool,
    overrides: dict[str, Any] | None = None,
) -> Decoder:
    path, pooling = folder / "config.json", spec.pooling
    config = pretrained_config(path, overridden(read_json(path), overrides), pools=bool(pooling))
    build: Any = transformers.AutoModelForCausalLM
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trusts_remote_code()}
    if pooling:
        is_scored = pooling.info.scoring
        build = (
            transformers.AutoModelForSequenceClassification if is_scored else transformers.AutoModel
        )
    else:
        options["attn_implementation"] = "eager"
    transformers.logging.disable_progress_bar()
    try:
        if dummy:
            with backend.device:
                model = build.from_config(config, **options)
        else:
            model, report = build.from_pretrained(
                folder, config=config, use_safetensors=True, output_loading_info=True, **options
            )
            # An embedder has no use for the pooler of its architecture.
            if missing := [x for x in report["missing_keys"] if not x.startswith("pooler.")]:
                raise StartupError(
                    f"The weights in {folder} lack {min(missing)}. Check that they match "
                    "config.json."
                )
        model = model.to(backend.device).eval().requires_grad_(False)
        if pooling:
            return TransformersEncoder(model, backend, spec)
        return TransformersDecoder(model, backend, max_seq_len, rows)
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Unfit as reason:
        raise cannot_run(path, str(reason)) from None
    except Exception as error:  # Whatever its own code raises.
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        raise cannot_run(path, f"its definition in transformers fails with {cause}") from None


class TransformersDecoder(Decoder):
    def __init__(self, model: Any, backend: Backend, max_seq_len: int, max_rows: int) -> None:
        self.backend, self.group, self._model = backend, Group(), model
        self._body, self._text = model.get_decoder(), model.config.get_text_config()
        self._embed = model.get_input_embeddings()
        self._vocab_size, self.embedding_size = self._text.vocab_size, self._embed.weight.shape[1]
        count = min(_TRIAL_TOKENS, self._text.max_position_embeddings, max_rows)
        tokens = torch.arange(count, device=backend.device)[None] * 37 % self._vocab_size
        expected = model(tokens, use_cache=False).logits[0].float()

        if not model.is_backend_compatible() and not model._can_set_attn_implementation():
            raise Unfit("its definition in transformers does not let the attention be replaced")
        transformers.AttentionInterface.register(name := f"despina_{id(self)}", self._call)
        model.set_attn_implementation(name)
        self._on_attention: Callable[..., Tensor] = self._note_shape
        self._shapes: list[AttentionParams] = []
        self._output = self._body(input_ids=tokens, use_cache=False)
        if len(set(self._shapes)) != 1:
            raise Unfit(
                "its layers differ in their heads" if self._shapes else "it has no attention"
            )
        self.attention, self._on_attention = self._shapes[0], self._attend
        if (dim := self.attention.head_dim) % 2 or dim > MAX_HEAD_DIM:
            raise Unfit(f"its heads have {dim} values, not an even number up to {MAX_HEAD_DIM}")
        kv_heads = self.attention.num_kv_heads
        self.keeps = [PagedCache(2, kv_heads, range(kv_heads), dim)] * len(self._shapes)
        self.planners = [(backend.attention_work, self.attention)] * len(self._shapes)
        last = self._output.last_hidden_state
        self._hidden = last.new_zeros(max_rows, last.shape[-1])  # Graphs need fixed addresses.
        self._no_rope = rope_table(None, dim, max(max_seq_len, count), backend.device)
        self._try_out(tokens.int(), expected)

    def forward(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> Residual:
        self._layers, batch = enumerate(zip(batches, caches, strict=True)), batches[0]
        token_ids = batch.tokens[batch.slots, batch.positions]
        is_word = token_ids < self._vocab_size

        def with_prompt_embeddings(_: Any, __: Any, looked_up: Tensor) -> Tensor:
            given = (
                looked_up
                if batch.prompt_embeddings is None
                else batch.prompt_embeddings[: len(token_ids)]
            )
            return looked_up.where(is_word[:, None], given.to(looked_up.dtype))

        with self._embed.register_forward_hook(with_prompt_embeddings):
            output = self._body(
                input_ids=(token_ids * is_word).long()[None],
                position_ids=batch.positions.long()[None],
                use_cache=False,
            )
        hidden = self._hidden[: len(token_ids)].copy_(output.last_hidden_state[0])
        return Residual(hidden, hidden)

    def logits(self, hidden: Hidden, rows: Tensor) -> Tensor:
        """Through the whole model, since some scale or cap their logits after the head."""
        self._output.last_hidden_state = self._hidden[rows][None]
        self._body.forward = lambda *_, **__: self._output
        try:
            logits: Tensor = self._model(input_ids=rows[None], use_cache=False).logits[0]
        finally:
            del self._body.forward
        return self.backend.own_logits(logits)

    def _call(self, module: Any, *tensors: Any, **options: Any) -> tuple[Tensor, None]:
        """Takes q, k and v as [1, head, row, dim], and gives [1, row, head, dim]."""
        return self._on_attention(*tensors[:3], options), None

    def _note_shape(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        for name, feature in _UNSUPPORTED.items():
            if options.get(name) is not None:
                raise Unfit(f"it has {feature}")
        self._shapes.append(AttentionParams(q.shape[1], k.shape[1], q.shape[3]))
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        layer, (batch, (pages,)) = next(self._layers)
        backend, dim = self.backend, self.attention.head_dim
        params = replace(
            self.attention,
            scale=options.get("scaling"),
            window=options.get("sliding_window", self._window(layer)),
            cap=options.get("softcap") or 0.0,
        )
        parts = [each[0].transpose(0, 1) for each in (q, k, F.pad(v, (0, dim - v.shape[3])))]
        projected = torch.cat(parts, 1).flatten(1).to(backend.dtype)
        queries = backend.place(projected, params, self._no_rope, pages, batch)
        attended = backend.attend(queries, params, pages, batch)
        return attended.view(1, -1, params.num_heads, dim)[..., : v.shape[3]].to(v.dtype)

    def _window(self, layer: int) -> int | None:
        kinds = getattr(self._text, "layer_types", None)
        slides = not kinds or kinds[layer] == "sliding_attention"
        return getattr(self._text, "sliding_window", None) or None if slides else None

    def _try_out(self, tokens: Tensor, expected: Tensor) -> None:
        """Token by token, it must give what it gives at once. Any other state would show."""
        backend, found = self.backend, []
        page = 1, 2, self.attention.num_kv_heads, backend.block_size * self.attention.head_dim
        caches = [(tokens.new_zeros(page, dtype=backend.dtype),) for _ in self.keeps]
        zero, self.replayable = tokens.new_zeros(1), backend.device.type == "cuda"
        for position in range(tokens.shape[1]):
            spans = Spans(*np.array([[0], [position], [1]], np.int32))
            work = torch.from_numpy(backend.attention_work(spans, self.attention)).to(
                backend.device
            )
            batch = Batch(zero, zero + position, work, True, tokens, zero[None])
            with self._watching_for_waits(position > 0):
                found.append(self.logits(self.forward([batch] * len(caches), caches), zero).clone())
        errors, allowed = (torch.cat(found) - expected).std(1), _TRIAL_TOLERANCES[self._model.dtype]
        # Not all need agree: in 16 bits, a token may go to another expert where two are near.
        if (errors <= allowed * expected.std(1)).float().mean() < 0.7:
            raise Unfit("on paged attention it gave other logits than by itself, in a trial")

    @contextmanager
    def _watching_for_waits(self, is_warm: bool) -> Iterator[None]:
        """Code that waits for the GPU, as some routing to experts does, cannot be captured."""
        if not (self.replayable and is_warm):
            yield
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.replayable = not any("called a synchronizing" in str(each.message) for each in caught)
