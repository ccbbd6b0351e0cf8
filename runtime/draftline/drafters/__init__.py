"""The drafters that a bundle offers."""

from collections.abc import Mapping

from draftline.bundle.folder import Bundle
from draftline.bundle.head_format import ASSISTANT, MARKOV, PARALLEL, RECURRENT, markov_role
from draftline.devices.base import Device
from draftline.drafters.foreign import ForeignDrafter
from draftline.drafters.head import HeadGraph
from draftline.drafters.lookup import LookupDrafter
from draftline.drafters.model import ModelDrafter
from draftline.drafters.one_pass import BlockDrafter, ParallelDrafter
from draftline.drafters.recurrent import RecurrentDrafter
from draftline.planning.drafter import Drafter
from draftline.text.translation import Translation


def create_drafters(bundle: Bundle, devices: Mapping[str, Device]) -> list[Drafter]:
    """Cheapest first, as far as the size of their weights tells."""
    models, files = bundle.manifest.models, bundle.manifest.files
    heads = {
        role: HeadGraph(bundle, role, model.head, devices[role])
        for role, model in models.items()
        if model.head
    }
    drafters: list[Drafter] = [LookupDrafter()]
    for role in sorted(models, key=lambda role: files[models[role].weights].bytes):
        if role == "draft" and (text := bundle.manifest.draft_text):
            drafters.append(ForeignDrafter(devices[role], Translation(bundle, text)))
        elif role == "draft":
            drafters.append(ModelDrafter(devices[role]))
        elif (head := heads.get(role)) and head.info.kind != MARKOV:
            if head.info.kind == PARALLEL:
                drafters.append(ParallelDrafter(head))
            elif head.info.kind in (RECURRENT, ASSISTANT):
                drafters.append(RecurrentDrafter(head))
            else:
                drafters.append(BlockDrafter(head, heads.get(markov_role(role))))
    return drafters
