"""Greedy decoding and sampling, with transformers' own processors, criteria and streamers.

The next step is queued before the host waits to hear whether it is needed, so the GPU never waits
for the host. A step that was not needed has only written to the cache.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from cutegemm.generation.decoder import Decoder, Unserved

MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
SETTINGS = ("output_attentions", "output_hidden_states", "prefill_chunk_size", "is_assistant")
# What `generate` adds to the model's arguments. Its cache is still empty, and stays so.
ADDED = ("use_cache", "logits_to_keep", "cache_position", "past_key_values", "cache")


def read_call(tokens: Tensor, config: Any, keywords: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the prompts' mask and positions, or raise if the call asks for more than tokens."""
    if (mode := config.get_generation_mode()) not in MODES:
        raise Unserved(f"it is {mode.value}")
    known = ("attention_mask", "position_ids", *ADDED)
    asked = [name for name, x in keywords.items() if name not in known and x is not None]
    asked += [name for name in SETTINGS if getattr(config, name, None)]
    if asked:
        raise Unserved(f"it has {asked[0]}")
    if (mask := keywords.get("attention_mask")) is None:
        mask = torch.ones_like(tokens, dtype=torch.bool)
    elif (mask := mask.bool()).shape != tokens.shape or (mask[:, :-1] > mask[:, 1:]).any():
        raise Unserved("its prompts are not padded on the left")
    if (positions := keywords.get("position_ids")) is None:
        positions = (mask.cumsum(1) - 1).clamp(min=0)
    return mask, positions.expand(tokens.shape)


def decode(
    decoder: Decoder,
    logits: Tensor,
    sequences: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> Any:
    """Continue `sequences`, whose last tokens have these `logits`."""
    kept = {"scores": config.output_scores, "logits": config.output_logits}
    records: dict[str, Any] = {x: () for x in kept if kept[x] and config.return_dict_in_generate}
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = config._pad_token_tensor.to(sequences.device) if pads else None
    finished = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    # The last tokens and whether their sequences have finished, on their way to the host.
    news = torch.empty(2, len(sequences), dtype=torch.long, pin_memory=sequences.is_cuda)
    if streamer is not None:
        streamer.put(sequences.cpu())
    while True:
        logits = logits.to(sequences.device, torch.float32, copy=True)
        scores = processors(sequences, logits)
        new = {"scores": scores, "logits": logits}
        records = {name: (*earlier, new[name]) for name, earlier in records.items()}
        if config.do_sample:
            tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0]
        else:
            tokens = scores.argmax(-1)
        if pad is not None:
            tokens = torch.where(finished, pad, tokens)
        sequences = torch.cat((sequences, tokens[:, None]), 1)
        finished = finished | criteria(sequences, records.get("scores"))
        news.copy_(torch.stack((tokens, finished)), non_blocking=True)
        arrival = (
            torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        )
        if has_room := sequences.shape[1] < config.max_length:
            logits = decoder.step(tokens)
        if arrival is not None:
            arrival.synchronize()
        if streamer is not None:
            streamer.put(news[0].clone())
        if not has_room or news[1].all():
            break
    if streamer is not None:
        streamer.end()
    if sequences.is_cuda:  # the next call may use the cache from another stream
        torch.cuda.current_stream(sequences.device).synchronize()
    records["sequences"] = sequences
    return GenerateDecoderOnlyOutput(**records) if config.return_dict_in_generate else sequences
