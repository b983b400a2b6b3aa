"""Dispatch over real launch plans, with nothing compiled."""

import collections
import string

from autotune.codegen.plan import Resolved
from autotune.runtime.dispatch import Dispatcher


def dispatcher_for(listing, folder, kind=Dispatcher):
    for name, (candidate, form, arch) in listing.orders.items():
        plan = Resolved(listing.space.variants[candidate.variant], candidate, form, arch).plan()
        (folder / name).mkdir(parents=True)
        (folder / name / "plan.py").write_text(string.Template(plan).substitute(collections.defaultdict(lambda: 32)))
    return kind(listing.space.op.signature, listing.catalog, folder)
