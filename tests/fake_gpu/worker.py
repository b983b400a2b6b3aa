"""The real worker on a fake rig, in a form that can be sent to another process."""

from autotune.measure.worker import Worker as REAL_WORKER


def on_rig(name, builder, **options):
    return REAL_WORKER(builder, module=f"tests.fake_gpu.{name}", layer_module="tests.fake_gpu.layer_rig", **options)
