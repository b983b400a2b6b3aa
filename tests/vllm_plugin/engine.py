"""What a test may ask of an engine. It lives in a child process."""

from benchmarks.serving import engine

PROBE = "tests.vllm_plugin.probe.Probe"


class Engine:
    def __init__(self, model, device, **settings):
        self.llm = engine.start(model, device, worker_extension_cls=PROBE, **settings)
        self.on_workers("watch")

    def generate(self, prompts, tokens):
        """The answers, and each rank's report of the steps."""
        return engine.answers(self.llm, prompts, tokens), self.on_workers("report")

    def on_workers(self, method, *args, **kwargs):
        return self.llm.collective_rpc(method, args=args, kwargs=kwargs)

    def on_llm(self, method, *args, **kwargs):
        return getattr(self.llm, method)(*args, **kwargs)

    def compiled_pieces(self):
        from vllm.compilation.counter import compilation_counter

        return compilation_counter.num_piecewise_capturable_graphs_seen
