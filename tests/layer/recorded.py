"""An H100 with the shipped tables, which only writes down its launches and allocations."""

from autotune.ops import operation
from autotune.paths import SHIPPED_RESULTS
from autotune.tables.catalog import Listing
from autotune.tables.format import slug
from autotune.tables.store import Results
from tests.covering import space_of
from tests.plans import Recorder, dispatcher_for
from tests.samples import H100
from tests.tensors import unbacked


class Unbacked(Recorder):
    def scratch(self, size):
        self.allocations.append(size)
        return unbacked(size)


def shipped_dispatchers(names, tmp_path_factory):
    tables = {op: Results(SHIPPED_RESULTS).table(operation(op), H100) for op in names}
    listings = {op: Listing(space_of(op), {slug(H100): one} if one.rows else {}, [90]) for op, one in tables.items()}
    return {op: dispatcher_for(listing, tmp_path_factory.mktemp(f"{op}-")) for op, listing in listings.items()}
