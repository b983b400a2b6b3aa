"""Speculative decoding. Verification hides a wrong draft from the logits, so drafts have a reference of their own."""

import pytest
import torch

from benchmarks.serving.checkpoints import CYCLE, in_float32, model_of
from tests.vllm_plugin.judging import ERRORS, kind_of
from tests.vllm_plugin.models import DENSE, SPARSE, VOCABULARY, llama_draft, prompts_of

DRAFTS = 3


class Drafter:
    """A checkpoint's multi-token-prediction layer, as a model of one layer in float32."""

    def __init__(self, reference):
        config, self.target = reference.config, reference.model
        number = config["num_hidden_layers"]
        stored = in_float32(reference.folder / f"layer-{number}.safetensors", reference.device)
        own = {name.removeprefix(f"model.layers.{number}."): tensor for name, tensor in stored.items()}
        self.enorm, self.hnorm, self.merge = (own.pop(f"{name}.weight") for name in ("enorm", "hnorm", "eh_proj"))
        ends = {"model.embed_tokens": "embed_tokens", "model.norm": "shared_head.norm", "lm_head": "shared_head.head"}
        tensors = {f"{name}.weight": own.pop(f"{theirs}.weight") for name, theirs in ends.items()}
        tensors |= {f"model.layers.0.{name}": tensor for name, tensor in own.items()}
        one = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
        self.model = model_of(config | one | {"indexer_types": ["full"]}, tensors, reference.device)

    @torch.no_grad()
    def regrets(self, tokens, drafts):
        """For each draft after `tokens`, how far its logit is below the largest."""
        tokens = torch.tensor([*tokens, *drafts], device=self.merge.device)
        hidden = self.target.model(tokens[None, : -len(drafts) - 1], use_cache=False).last_hidden_state[0]
        for draft in drafts:
            following = self.model.model.embed_tokens(tokens[1 : len(hidden) + 1])
            following[0] = 0
            parts = [torch.rms_norm(x, w.shape, w, 1e-6) for x, w in ((following, self.enorm), (hidden, self.hnorm))]
            merged = torch.cat(parts, 1) @ self.merge.T
            last = self.model.model(inputs_embeds=merged[None], use_cache=False).last_hidden_state[0, -1:]
            logits, hidden = self.model.lm_head(last)[0], torch.cat([hidden, last])
            yield (logits.max() - logits[draft]).item()


def require_speculation(steps, prompts, answers):
    """Some drafts were accepted and some rejected, in a full graph and beside a prefill."""
    verified = sum(count <= DRAFTS + 1 for step in steps for count in step["counts"])
    accepted = sum(len(answer["tokens"]) - 1 for answer in answers) - verified
    assert 0 < accepted < sum(step["speculated"] for step in steps)
    assert any(step["speculated"] and kind_of(step) == "full" for step in steps)
    assert any(step["speculated"] and max(step["counts"]) > DRAFTS + 1 for step in steps)


@pytest.mark.parametrize("name", [DENSE, pytest.param(SPARSE, marks=pytest.mark.slow)])
def test_ngram_drafts_are_verified(launch, model, device, name):
    """The prompts go round cycles of tokens, which the model follows about half of the time."""
    draft = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    served = launch.served(model(name), speculative_config=draft)
    prompts = [
        [token // CYCLE * CYCLE % VOCABULARY + turn % CYCLE for token in prompt[::6] for turn in range(6)]
        for prompt in prompts_of(device, 12, 30, 60, 100)
    ]

    steps = served.check(prompts, 12)

    require_speculation(steps, prompts, served.answers)


@pytest.mark.parametrize(
    "name",
    [DENSE, SPARSE, *(pytest.param(name, marks=pytest.mark.slow) for name in ("glm-4.7-flash", "deepseek-v3.2"))],
)
def test_a_draft_layer_proposes_what_float32_would(launch, model, device, name):
    """The prompts stay under index_topk, where a sparse draft is as exact as a dense one."""
    draft = {"method": "mtp", "num_speculative_tokens": DRAFTS}
    served = launch.served(model(name, num_nextn_predict_layers=1), speculative_config=draft)
    prompts = prompts_of(device, 7, 58, 100)

    steps = served.check(prompts, 12)

    require_speculation(steps, prompts, served.answers)
    drafter, regrets = Drafter(served.judge.reference), []
    for prompt, cached, drafts in (one for step in steps for one in step["drafts"]):
        tokens = prompt + served.answers[prompts.index(prompt)]["tokens"]
        if len(prompt) <= cached < len(tokens) and -1 not in drafts:
            regrets += drafter.regrets(tokens[: cached + 1], drafts)
    assert len(regrets) > 30 and max(regrets) < 4 * ERRORS["bf16"]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("method", ["eagle3", pytest.param("draft_model", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [DENSE, pytest.param(SPARSE, marks=pytest.mark.slow)])
def test_the_drafts_of_a_model_with_no_mla_are_verified(launch, model, device, name, method, tmp_path):
    """Its cache has another layout, and its attention another backend."""
    served = launch.served(model(name, layers=3), speculative_config=llama_draft(tmp_path, method))

    steps = served.check(prompts_of(device, 7, 58, 200), 8)

    assert {kind_of(step) for step in steps if step["speculated"]} == {"full", "piecewise"}
