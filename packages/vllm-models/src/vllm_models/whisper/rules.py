"""What Whisper may sample: a header, no symbols of captions, and timestamps in rising pairs."""

import numpy as np
import torch
from torch import Tensor

from vllm.api import Admission, LogitsProcessor, Platform, Targets
from vllm_models.whisper.tokens import ANY_LANGUAGE, WhisperTokens

_TEXT, _FIRST, _LANGUAGE, _FORCED = range(4)  # What a step samples. Each rules out some tokens.
_MAX_HEADER = 3


class DecodingRules(LogitsProcessor):
    """Follows each row's timestamps on the device, so that no step waits for the one before.

    A transcriber leaves the header to be sampled, as `model_args["header"]`. So one request detects
    the language, and learns from its first logits whether anybody speaks.
    """

    def __init__(self, tokens: WhisperTokens, platform: Platform, rows: int) -> None:
        self._tokens, self._platform = tokens, platform
        banned = np.zeros((4, tokens.count), bool)
        banned[_TEXT, tokens.suppressed] = True
        banned[_FIRST, [*tokens.suppressed, *tokens.suppressed_first]] = True
        banned[_LANGUAGE] = ~np.isin(np.arange(tokens.count), list(tokens.languages.values()))
        self._banned = platform.upload(banned)
        self._ids = torch.arange(tokens.count, device=platform.device)
        self._headers = np.zeros((rows, _MAX_HEADER), np.int64)  # Each ends at the last column.
        self._text_starts = np.zeros(rows, np.int64)  # Where the header ends.
        self._timed = np.zeros(rows, bool)
        # The token before the last, the last, and the latest timestamp or 0.
        self._recent = torch.zeros(rows, 3, dtype=torch.int64, device=platform.device)

    def admit(self, admission: Admission) -> bool:
        tokens, row = self._tokens, admission.row
        prompt = admission.tokens[: admission.prompt_len]
        written = (
            prompt[len(prompt) - prompt[::-1].index(tokens.start) :]
            if tokens.start in prompt
            else prompt
        )
        if (header := (admission.sampling.model_args or {}).get("header")) is None:
            # One that stops before the task is completed. One that stops after it wants timestamps.
            usual = tokens.header()
            header = usual[len(written) :] if len(written) < max(len(usual) - 1, 1) else []
        self._headers[row, _MAX_HEADER - len(header) :] = header
        self._text_starts[row] = start = len(prompt) + len(header)
        self._timed[row] = tokens.no_timestamps not in (*written, *header)
        if self._timed[row]:
            text = [0, 0, *admission.tokens[start:]]
            latest = max((x for x in text if x >= tokens.first_timestamp), default=0)
            self._platform.upload(np.array([*text[-2:], latest]), out=self._recent[row])
        return True

    def apply(self, logits: Tensor, targets: Targets) -> None:
        """Every request is a target."""
        tokens, rows = self._tokens, targets.rows
        depths = targets.lengths - self._text_starts[rows]
        wanted = self._headers[rows, depths.clip(-_MAX_HEADER, -1)]
        in_header = np.where(wanted == ANY_LANGUAGE, _LANGUAGE, _FORCED)
        kinds = np.where(depths < 0, in_header, np.where(depths == 0, _FIRST, _TEXT))
        timed = self._timed[rows] & (depths >= 0)
        # Each may sample from `low` to `high`, both included.
        opening, forced = timed & (depths == 0), kinds == _FORCED
        low = np.where(forced, wanted, opening * tokens.first_timestamp)
        high = np.where(
            forced, wanted, np.where(opening, tokens.last_initial_timestamp, tokens.count)
        )
        table = self._platform.upload(np.stack([kinds, low, high, rows, depths, timed]))
        banned = self._banned[table[0]]
        if (depths <= 0).any():
            banned |= (self._ids < table[1, :, None]) | (self._ids > table[2, :, None])
        logits.masked_fill_(banned, -torch.inf)
        self._timed_rows = (table[3], table[5].bool()) if timed.any() else None
        if self._timed_rows:
            self._time(
                logits, self._recent[table[3]], table[4, :, None], self._timed_rows[1][:, None]
            )

    def _time(self, logits: Tensor, recent: Tensor, depths: Tensor, timed: Tensor) -> None:
        """A segment is a timestamp, text, and a later timestamp. The next starts no earlier."""
        tokens, first = self._tokens, self._tokens.first_timestamp
        text, stamps = logits[:, :first], logits[:, first:]
        before, last, latest = recent[:, :, None].unbind(1)
        after_stamp = timed & (last >= first)
        opened = after_stamp & ((depths < 2) | (before >= first))
        closed = after_stamp & ~opened
        earliest = (latest + ~closed) * timed
        stamps.masked_fill_(opened | (self._ids[first:] < earliest), -torch.inf)
        text[:, : tokens.end].masked_fill_(closed, -torch.inf)
        text[:, tokens.no_timestamps :].masked_fill_(timed, -torch.inf)
        # Timestamps near each other share one chance, so together they may outweigh any word.
        outweigh = stamps.logsumexp(1, keepdim=True) > text.amax(1, keepdim=True)
        text.masked_fill_(timed & outweigh, -torch.inf)

    def observe(self, tokens: Tensor, targets: Targets) -> None:
        if self._timed_rows:
            rows, timed = self._timed_rows
            sampled, (_, last, latest) = tokens * timed, self._recent[rows].unbind(1)
            latest = torch.where(sampled >= self._tokens.first_timestamp, sampled, latest)
            self._recent[rows] = torch.stack([last, sampled.long(), latest], dim=1)
