"""The plug-in behind `vllm serve --attention-backend TILEFIT_MLA`. It uses only the package's public names.

vLLM calls `register` in every process, so that adds a name and nothing more. Once the name is chosen:

1. `choice` decides between our backend and vLLM's own, by what `refusals` finds in the engine's config.
2. `backend` describes the caches to vLLM, and gives the layers each step's batch with its `bounds`.
3. `adoption` takes over each attention module as vLLM builds it, and `serving` then runs it as an MLALayer.
"""

import importlib
from typing import Any

NAME = "TILEFIT_MLA"
TESTED = "0.36"  # the hooks are vLLM's internals, which change with each minor version

package: Any = importlib.import_module(__name__.rpartition(".runtime.")[0])


class Untested:
    """Stops start-up. To pick vLLM's own backend would take the same internals."""

    @staticmethod
    def validate_configuration(**_: Any) -> list[str]:
        from vllm import __version__

        return [f"{NAME} is for vLLM {TESTED}, not {__version__}. Install that, or leave out --attention-backend."]


def register() -> None:
    from vllm import __version__
    from vllm.logger import init_logger

    path = f"{__name__}.{'choice.Choice' if __version__.startswith(f'{TESTED}.') else 'Untested'}"
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        register_backend(AttentionBackendEnum.__members__.get(NAME, NAME), path)
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (_registered, ())
    except Exception as error:  # a server that does not want this backend must start all the same
        init_logger("vllm.tilefit").info("%s is for vLLM %s, and %s refuses it: %r", NAME, TESTED, __version__, error)


def _registered() -> Any:
    """The name, as a pickle holds it. A process that vLLM spawns reads its config before it loads any plug-in."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[NAME]
