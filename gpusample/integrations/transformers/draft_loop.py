"""Assisted decoding and prompt lookup. An assistant or `Sampler.draft` proposes, and `verify` tests."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from ...errors import ParameterError
from ...inputs import values
from ...limits import MAX_DRAFT
from ...rules.drafting import continuation
from .job import Job
from .rows import Rows
from .transcript import Transcript


def drafting_setting(job: Job, arguments: dict[str, Any]) -> str | None:
    if job.config.prompt_lookup_num_tokens is not None:
        return "prompt_lookup_num_tokens"
    return None if arguments.get("assistant_model") is None else "assistant_model"


def _check(job: Job, setting: str, arguments: dict[str, Any]) -> None:
    needs = {
        "one prompt, and one sequence for it": len(job.input_ids) == 1,
        "input_ids, not inputs_embeds": job.model_kwargs.get("inputs_embeds") is None,
        "no banned_strings": job.banned is None,
    }
    job.check_rewinding(setting, needs)
    helpers = ("assistant_model", "tokenizer", "assistant_tokenizer")
    given = {name: arguments[name] for name in helpers if arguments.get(name) is not None}
    mode = job.config.get_generation_mode(given.get("assistant_model"))
    job.model._validate_generation_mode(mode, job.config, given)


def _looked_up(job: Job, rows: Rows | None, ids: Any) -> Any:
    name = "prompt_lookup_num_tokens"
    count = min(values.integer(name, getattr(job.config, name), 1), MAX_DRAFT)
    if rows is None:  # only the first pass shows how wide a sampler must be
        return torch.tensor(continuation(ids[0].cpu().numpy(), count, 1)[None]).to(ids)
    found = torch.as_tensor(rows.sampler.draft(rows.sequences, count, min_match=1)).to(ids)
    return found[:, found[0] >= 0]


def _assistant(job: Job, setting: str, arguments: dict[str, Any], ids: Any, inputs_tensor: Any) -> Any:
    drafter = job.model._get_candidate_generator(
        generation_config=job.config,
        input_ids=ids,
        inputs_tensor=inputs_tensor,
        assistant_model=arguments.get("assistant_model"),
        logits_processor=job.processors,
        target_tokenizer=arguments.get("tokenizer"),
        assistant_tokenizer=arguments.get("assistant_tokenizer"),
        model_kwargs=job.model_kwargs,
    )
    if getattr(drafter, "requires_model_outputs", False):
        raise ParameterError(
            setting, f"with gpusample, {setting} cannot draft from the model's hidden states"
        )
    return drafter


def run(job: Job, setting: str, arguments: dict[str, Any], inputs_tensor: Any) -> Any:
    _check(job, setting, arguments)
    model, ids, cache = job.model, job.input_ids, job.model_kwargs[job.cache_name or ""]
    assistant = (
        _assistant(job, setting, arguments, ids, inputs_tensor) if setting == "assistant_model" else None
    )
    cache.activate_past_recording()  # or a sliding window could not be cropped
    outputs: Any = {}
    rows = transcript = None
    with ExitStack() as cleanup:
        while True:
            room = min(MAX_DRAFT, job.most_tokens - (ids.shape[1] - job.input_ids.shape[1]) - 1)
            if assistant:
                drafts = assistant.get_candidates(ids)[0].to(ids.device)[:, ids.shape[1] :][:, :room]
            else:
                drafts = _looked_up(job, rows, ids)[:, :room]
            count, drafted = drafts.shape[1], torch.cat([ids, drafts], dim=1)
            given = job.extended(outputs, count)
            if "logits_to_keep" in given:
                given["logits_to_keep"] = count + 1
            unseen = drafted.shape[1] - cache.get_seq_length()
            inputs = model.prepare_inputs_for_generation(
                drafted, next_sequence_length=unseen, is_first_iteration=rows is None, **given
            )
            outputs = model(**inputs, return_dict=True)
            raw = outputs.logits[:, -count - 1 :].to(ids.device, torch.float32)
            logits = raw.clone() if job.processors else raw
            for at in range(count + 1) if job.processors else ():
                logits[:, at] = job.processors(drafted[:, : ids.shape[1] + at], logits[:, at])
            if rows is None or transcript is None:  # only now is the width known
                rows = Rows(job, cleanup.enter_context(job.options.sampler(logits.shape[2])))
                transcript = Transcript(job, rows)
            verified = rows.sampler.verify(logits, rows.sequences, drafts)
            drawn = verified.numpy()
            (kept,) = drawn.tolist()
            for at, token in enumerate(kept):
                rows.record(logits[:, at], verified, at=(slice(None), at))
                transcript.keep_logits(raw[:, at])
                if transcript.add([token], drawn.status.tolist() if at == len(kept) - 1 else ()):
                    cache.crop(at - count)
                    return transcript.output()
            cache.crop(len(kept) - 1 - count)
            ids, job.model_kwargs = transcript.ids(), job.extended(outputs, len(kept))
            if assistant:
                assistant.update_candidate_strategy(ids, logits, len(kept) - 1)
