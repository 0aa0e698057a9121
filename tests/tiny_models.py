"""Small random models for the tests of the transformers integration."""

import torch
import transformers

import gpusample as gs

VOCABULARY, PAD, EOS = 300, 0, 1
PROMPTS = [[5, 6, 7, 8, 9], [10, 11]]
PARAMS = gs.SamplingParams(temperature=0.8, top_k=40, repetition_penalty=1.3, seed=7)
WITH_LOGITS = {
    "max_new_tokens": 12,
    "eos_token_id": None,
    "return_dict_in_generate": True,
    "output_logits": True,
}


def tiny_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.3, "pad_token_id": PAD, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def padded(prompts, device="cpu"):
    width = max(map(len, prompts))
    ids = torch.tensor([[PAD] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def replay(logits, params, prompt):
    with gs.Sampler(logits.shape[1], backend="cpu") as sampler:
        sequence = sampler.add(params, prompt)
        return [sampler.step(row, [sequence]).tolist()[0] for row in logits]


def assert_rows_replay(output, all_params, prompts):
    """The tokens are those that the reference draws from the logits that were returned."""
    logits = torch.stack(output.logits, dim=1).cpu()
    for row, (params, prompt) in enumerate(zip(all_params, prompts, strict=True)):
        assert output.sequences[row, -logits.shape[1] :].tolist() == replay(logits[row], params, prompt)


class Collector:
    """A streamer."""

    def __init__(self):
        self.received = []

    def put(self, tokens):
        self.received.append(tokens.tolist())

    def end(self):
        self.received.append("end")


def tiny_seq2seq(kind, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "d_model": 32, "init_std": 0.3, "max_position_embeddings": 160}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    ids = {
        "pad_token_id": PAD,
        "eos_token_id": EOS,
        "decoder_start_token_id": EOS,
        "forced_eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | ids | changes)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


def assert_scores_give_the_distribution(output, all_params, prompts):
    with gs.Sampler(output.logits[0].shape[1], backend="cpu") as sampler:
        sequences = list(map(sampler.add, all_params, prompts))
        for logits, scores in zip(output.logits, output.scores, strict=True):
            expected = sampler.step(logits.cpu(), sequences, return_probs=True).probs
            torch.testing.assert_close(scores.softmax(-1).cpu(), expected, atol=1e-5, rtol=0)
