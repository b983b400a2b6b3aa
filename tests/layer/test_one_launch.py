"""Which calls a row with the one-launch step serves. No kernel runs."""

from types import SimpleNamespace

import pytest
import torch

from autotune.ops.layer_step.steps import step_shapes
from autotune.runtime.layer import FUSED, OPERATIONS
from autotune.runtime.layer.kernels import Kernels
from autotune.runtime.layer.module import Layer
from autotune.runtime.layer.rows import DecodeRow, LayerRows
from autotune.runtime.plans import Unfit
from autotune.tables.catalog import Listing
from tests.covering import space_of
from tests.layer.models import checkpoint, config_of
from tests.layer.recorded import shipped_dispatchers
from tests.plans import Recorder, dispatcher_for
from tests.samples import H100

pytestmark = pytest.mark.filterwarnings("ignore:.* is not tuned")

CONFIG = config_of("deepseek-v3", hidden_size=256)
KEY = dict(n=704, k=256, heads=4, nope=128, value=128, weights="bf16", dtype="bf16", kv_dtype="bf16")
SIZES = dict(q_len=2, batch=4, kv_len=1024)


class Partitioned(Recorder):
    """Any stream but the first has only some of the SMs."""

    def launch(self, cubin, grid, **geometry):
        def require_room(stream):
            if stream:
                raise Unfit("no room", "a stream with room for its whole grid")

        def write(trace, stream, *arguments):
            trace.do(require_room, stream)
            launch.write(trace, stream, *arguments)

        launch = super().launch(cubin, grid, **geometry)
        return SimpleNamespace(may_not_fit=True, write=write) if geometry.get("cooperative") else launch


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """launches(tokens, batch) makes a call, and names its kernels."""
    space, shape, card = space_of("layer_whole"), step_shapes(KEY | SIZES)["whole"], Partitioned()
    listing = Listing(space, {}, [90])
    row = DecodeRow(**SIZES, kernels={"whole": listing.order(space.offered(shape, H100)[0], space.op.form(shape), 90)})
    dispatchers = shipped_dispatchers((*OPERATIONS, *FUSED), tmp_path_factory)
    dispatchers["layer_whole"] = dispatcher_for(listing, tmp_path_factory.mktemp("whole"))
    layer = Layer.from_state_dict(CONFIG, checkpoint(CONFIG, torch.bfloat16))
    layer.kernels = Kernels(dispatchers, {H100: [LayerRows(KEY, [row])]}, lambda device: card)

    def call(tokens, batch, stream=0, **options):
        card.stream = stream
        card.launches.clear()
        hidden, cache = (torch.empty(sizes, dtype=torch.bfloat16) for sizes in ((tokens, 256), (8, 64, 576)))
        indices = (torch.empty(sizes, dtype=torch.int32) for sizes in ((batch, 16), batch + 1, batch))
        layer(hidden, cache, *indices, max_seqlen_q=2, form="absorbed", **options)
        return [getattr(launch[1], "stem", launch[1]) for launch in card.launches]

    return call


@pytest.mark.parametrize(("tokens", "batch"), [(2, 1), (8, 1), (3, 4), (8, 4), (2, 3)])
def test_any_call_within_the_row_is_one_launch(launches, tokens, batch):
    assert launches(tokens, batch) == ["whole"]


@pytest.mark.parametrize(("tokens", "batch"), [(9, 2), (4, 5)])
def test_a_larger_call_runs_the_usual_fused_steps(launches, tokens, batch):
    assert {"gen_pre", "gen_post", "whole"} & set(launches(tokens, batch)) == {"gen_pre", "gen_post"}


def test_so_does_a_stream_with_too_few_sms_and_no_other(launches):
    first, crowded, last = (launches(4, 2, stream) for stream in (0, 7, 0))
    assert first == last == ["whole"] and {"gen_pre", "gen_post", "whole"} & set(crowded) == {"gen_pre", "gen_post"}


def test_an_output_that_is_not_aligned_fuses_nothing(launches):
    out = torch.empty(4, 257, dtype=torch.bfloat16)[:, 1:]
    assert not {"gen_pre", "gen_post", "whole"} & set(launches(4, 2, out=out))
