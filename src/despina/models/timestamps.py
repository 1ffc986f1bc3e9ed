"""What Whisper may say next. It runs on the device, with no waits, so that it fits in a graph."""

import torch
from torch import Tensor

from despina.protocol.media import SpeechInfo


class TimestampRules:
    """Unless the prompt ends in "no timestamps", each text stands between two that do not fall."""

    def __init__(self, info: SpeechInfo, vocab_size: int, device: torch.device) -> None:
        self._tokens, self._first_text = info.tokens, info.num_tokens
        self._ids = torch.arange(vocab_size, device=device)
        self._never, self._not_first = (
            torch.isin(self._ids, torch.tensor(each or [], dtype=torch.int64, device=device))
            for each in (info.tokens.suppress_tokens, info.tokens.begin_suppress_tokens)
        )

    def apply(self, logits: Tensor, tokens: Tensor, prompt_lens: Tensor, lengths: Tensor) -> None:
        """tokens: [row, position]. The last two are [row]."""
        ids, special, stamp = self._ids, self._tokens, self._tokens.first_timestamp
        begin, end = prompt_lens[:, None].long(), lengths[:, None].long()

        def token_at(positions: Tensor) -> Tensor:
            return tokens.gather(1, positions.clamp(min=0))

        is_first, is_timed = end == begin, token_at(begin - 1) != special.no_timestamps_token_id
        follows_stamp = ~is_first & (token_at(end - 1) >= stamp)
        has_opened = follows_stamp & ((end - begin < 2) | (token_at(end - 2) >= stamp))
        has_closed = follows_stamp & ~has_opened
        places = torch.arange(tokens.shape[1], device=tokens.device)
        latest = (tokens * ((begin <= places) & (places < end))).amax(1, keepdim=True)

        banned = (ids >= stamp) & (has_opened | (ids < latest + ~has_closed))
        banned |= has_closed & (ids < special.eos_token_id)
        banned |= (is_first & (ids < stamp)) | (ids == special.no_timestamps_token_id)
        if (most := special.max_initial_timestamp_index) is not None:
            banned |= is_first & (ids > stamp + most)
        banned = (banned & is_timed) | self._never | (is_first & self._not_first)
        text, stamps = logits.masked_fill_(banned, -torch.inf).tensor_split([stamp], 1)
        outweigh = stamps.logsumexp(1, keepdim=True) > text.amax(1, keepdim=True)
        text.masked_fill_(outweigh & is_timed, -torch.inf)
