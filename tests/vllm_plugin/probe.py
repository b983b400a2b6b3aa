"""An extension of vLLM's worker, which notes what each step was and who served it. It changes no result."""

import collections

import mla_kernels
import torch
from vllm.model_executor.layers.attention import MLAAttention


def before(owner, name, action):
    original = getattr(owner, name)

    def spied(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, spied)


STEPS = []


def note(key, more):
    if STEPS:
        STEPS[-1][key] += more


before(torch.cuda.CUDAGraph, "replay", lambda _: note("graphs", 1))  # early, as a capture may keep the bound method


class Probe:
    def watch(self):
        self.prompts, self.pages = {}, collections.defaultdict(list)
        before(self, "execute_model", self._note_step)
        before(mla_kernels.MLALayer, "forward", lambda layer, x, *_, **__: note("calls", [[id(layer), len(x)]]))
        if speculator := self.model_runner.speculator:
            propose = speculator.propose
            speculator.propose = lambda batch, *args, **kwargs: self._note_drafts(
                batch, propose(batch, *args, **kwargs)
            )

    def _note_step(self, plan, *_):
        new, old = plan.scheduled_new_reqs, plan.scheduled_cached_reqs
        for request in new:
            self.prompts[request.req_id] = list(request.prompt_token_ids)
            self.pages[request.req_id] = list(request.block_ids[0])
        for name, pages in zip(old.req_ids, old.new_block_ids, strict=True):
            self.pages[name] += pages[0] if pages else []
        if plan.total_num_scheduled_tokens:
            STEPS.append({
                "counts": list(plan.num_scheduled_tokens.values()),
                "reused": [request.num_computed_tokens for request in new],
                "preempted": len(plan.preempted_req_ids or ()),
                "speculated": sum(map(len, plan.scheduled_spec_decode_tokens.values())),
                "graphs": 0, "calls": [], "drafts": [],
            })  # fmt: skip

    def _note_drafts(self, batch, drafts):
        """Each request's prompt, the tokens that it has in the cache, and those that are proposed after the next."""
        cached = self.model_runner.req_states.num_computed_tokens.gpu[batch.idx_mapping].tolist()
        prompts = [self.prompts.get(name) for name in batch.req_ids]
        note("drafts", [one for one in zip(prompts, cached, drafts.tolist(), strict=True) if one[0]])
        return drafts

    def report(self):
        """The steps since the last report, and each attention module's backend."""
        steps, STEPS[:] = STEPS.copy(), []
        return {"steps": steps, "backends": [module.get_attn_backend().get_name() for module in self._attentions()]}

    def _attentions(self):
        modules = self.vllm_config.compilation_config.static_forward_context.values()
        return [module for module in modules if isinstance(module, MLAAttention)]

    @torch.inference_mode()
    def set_cache_scale(self, scale):
        for module in self._attentions():
            module._k_scale.fill_(scale)

    def cached_pages(self, prompt):
        """Each cache's pages of the last request with that prompt."""
        pages = self.pages[[name for name, tokens in self.prompts.items() if tokens == prompt][-1]]
        modules = self.vllm_config.compilation_config.static_forward_context
        caches = {name: module.kv_cache for name, module in modules.items() if hasattr(module, "kv_cache")}
        return {name: cache[pages].cpu() for name, cache in caches.items()}
