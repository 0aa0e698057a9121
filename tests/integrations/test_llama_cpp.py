"""`gpusample.integrations.llama_cpp.Llama`, on SmolLM2's real weights."""

import itertools
import json
import pickle

import numpy as np
import pytest
from models import SMOLLM2, require_model

import gpusample as gs

llama_cpp = pytest.importorskip("llama_cpp")
gguf = pytest.importorskip("gguf")

from llama_cpp.llama_speculative import LlamaPromptLookupDecoding  # noqa: E402

from gpusample.integrations.llama_cpp import Llama  # noqa: E402

pytestmark = pytest.mark.model

OPTIONS = {"n_ctx": 128, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
PROMPT = "Once upon a time there was"
COUNTING = "one two three one two three one two three one"


def write_vocabulary(writer, tokenizer):
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = dict.fromkeys(tokenizer.added_tokens_decoder, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def write_weights(writer, model):
    config = model.config
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if (
            "q_proj" in name or "k_proj" in name
        ):  # llama.cpp rotates neighbours; transformers, a head's halves
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(
            names.get_name(name, [".weight"]), weight.astype("f2") if weight.ndim > 1 else weight
        )


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    require_model(SMOLLM2)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    path = tmp_path_factory.mktemp("gguf") / "smollm2.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    write_vocabulary(writer, AutoTokenizer.from_pretrained(SMOLLM2))
    write_weights(writer, AutoModelForCausalLM.from_pretrained(SMOLLM2))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    yield str(path)
    path.unlink()


@pytest.fixture(scope="module")
def shared_llama(model_path):
    return Llama(model_path, backend="cpu", **OPTIONS)


@pytest.fixture
def llama(shared_llama):
    shared_llama.extra = gs.SamplingParams()
    return shared_llama


def complete(llama, prompt=PROMPT, **arguments):
    llama.reset()  # a reused prefix changes llama.cpp's logits in their last bits
    return llama(prompt, **{"max_tokens": 10, "seed": 7, **arguments})["choices"][0]["text"]


class Recorder(list):
    """A logits processor that keeps what it is shown."""

    def __call__(self, input_ids, logits):
        self.append(logits.copy())
        return logits


def test_chat_answers_and_streams_the_same(llama):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = llama.create_chat_completion(messages, seed=7, max_tokens=40)["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
    llama.reset()
    chunks = llama.create_chat_completion(messages, seed=7, max_tokens=40, stream=True)
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert text == choice["message"]["content"]


@pytest.mark.parametrize("window", [64, 2, 0, -1])
def test_greedy_with_penalties_equals_the_stock_class(llama, model_path, monkeypatch, window):
    stock = llama_cpp.Llama(model_path, last_n_tokens_size=window, **OPTIONS)
    monkeypatch.setattr(llama, "last_n_tokens_size", window)
    arguments = {"temperature": 0, "typical_p": 0.1, "repeat_penalty": 1.8, "frequency_penalty": 0.5}
    assert complete(llama, COUNTING, **arguments) == complete(stock, COUNTING, **arguments)


def test_tokens_are_the_samplers(model_path, backend):
    extra = gs.SamplingParams(dry_multiplier=0.8, xtc_probability=0.5)
    llama, logits = Llama(model_path, extra=extra, backend=backend, seed=7, **OPTIONS), Recorder()
    prompt = llama.tokenize(COUNTING.encode())
    stream = llama.generate(prompt, temp=1.5, top_k=30, presence_penalty=2, logits_processor=[logits])
    tokens = list(itertools.islice(stream, 8))

    settings = {"temperature": 1.5, "top_k": 30, "presence_penalty": 2, "seed": 7}
    params = gs.SamplingParams.from_llama_cpp({"top_p": 0.95, "min_p": 0.05, **settings}, defaults=extra)
    with gs.Sampler(llama.n_vocab(), backend="cpu") as sampler:
        sequence = sampler.add(params.replace(penalize_prompt="none"), prompt)
        assert tokens == [sampler.step(row, [sequence]).tolist()[0] for row in logits]


def test_a_seed_repeats(llama):
    assert complete(llama) == complete(llama) != complete(llama, seed=8)


def test_a_draft_model_changes_nothing(llama, model_path):
    drafted = Llama(
        model_path, backend="cpu", draft_model=LlamaPromptLookupDecoding(num_pred_tokens=3), **OPTIONS
    )
    arguments = {"frequency_penalty": 2, "max_tokens": 14}
    assert complete(drafted, COUNTING, **arguments) == complete(llama, COUNTING, **arguments)


def test_a_callers_own_loop_gets_fresh_noise(llama):
    llama.reset()
    with pytest.raises(gs.ParameterError, match="call eval first"):
        llama.sample()
    llama.set_seed(7)
    llama.eval(llama.tokenize(PROMPT.encode()))
    with pytest.raises(gs.ParameterError, match="logits_all"):
        llama.sample(idx=0)
    flat = np.zeros(llama.n_vocab(), np.float32)
    for _ in range(3):
        token = llama.sample(temp=-1, logits_processor=[lambda ids, logits: logits * 0])
        assert [token] == gs.sample(
            flat, gs.SamplingParams(seed=7), position=llama.n_tokens, backend="cpu"
        ).tolist()
        llama.eval([token])


def test_bias_and_min_tokens(llama):
    ending = {"logit_bias": {str(llama.token_eos()): 100}}
    assert llama(PROMPT, **ending)["usage"]["completion_tokens"] == 0
    llama.extra = gs.SamplingParams(min_tokens=3)
    assert llama(PROMPT, **ending)["usage"]["completion_tokens"] == 3


def test_errors_reach_the_caller_and_leave_it_usable(llama):
    expected = complete(llama)
    with pytest.raises(ZeroDivisionError):
        complete(llama, logits_processor=[lambda ids, logits: 1 / 0])
    with pytest.raises(gs.NoTokenError):
        complete(llama, logits_processor=[lambda ids, logits: logits * np.nan])
    assert complete(llama) == expected


def test_closing_an_abandoned_stream_harms_no_later_one(llama):
    expected = complete(llama, repeat_penalty=2)
    abandoned = llama("Hello", stream=True)
    next(abandoned)

    def close_it(input_ids, logits):
        abandoned.close()
        return logits

    assert complete(llama, repeat_penalty=2, logits_processor=[close_it]) == expected


def test_a_pickled_copy_keeps_its_settings(llama):
    llama.extra = gs.SamplingParams(allowed_token_ids=llama.tokenize(b" cat"))
    assert complete(pickle.loads(pickle.dumps(llama)), max_tokens=2) == " cat cat"


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"grammar": llama_cpp.LlamaGrammar.from_string('root ::= "a"', verbose=False)}, "grammar"),
        ({"mirostat_mode": 2, "stream": True}, "mirostat_mode"),
        ({"tfs_z": 0.9}, "tfs_z"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"logit_bias": {10**6: 1}}, "logit_bias"),
        ({"logit_bias": {5: 1}, "logits_processor": llama_cpp.LogitsProcessorList()}, "logit_bias"),
    ],
)
def test_refused_arguments(llama, arguments, name):
    with pytest.raises(gs.ParameterError, match=name) as caught:
        llama(PROMPT, **arguments)
    assert caught.value.name == name


def test_a_response_format_is_refused(llama):
    with pytest.raises(gs.ParameterError, match="response_format"):
        llama.create_chat_completion(
            [{"role": "user", "content": "Hi"}], response_format={"type": "json_object"}
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "field", [{"top_k": 5}, {"seed": 1}, {"stop_token_ids": [2]}, {"logprobs": 0}], ids=str
)
def test_refused_extras(field):
    with pytest.raises(gs.ParameterError, match=next(iter(field))):
        Llama("never-opened.gguf", extra=gs.SamplingParams(**field))
