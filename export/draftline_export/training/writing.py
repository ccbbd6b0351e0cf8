"""Has the target write training answers, for as long as there is time and room."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator

from draftline.system.machine import format_bytes
from draftline_export.training.corpus import Corpus
from draftline_export.training.teacher import Teacher

_FIRST_BATCH = 16
_MOST_BATCH = 256
_MEMORY_SHARE = 0.25
# Greedy decoding would only repeat itself when the prompts come round again.
_LATER_TEMPERATURE = 0.8
_SPARE_BATCHES = 4

logger = logging.getLogger("draftline")


def write_answers(
    teacher: Teacher,
    corpus: Corpus,
    prompts: list[list[int]],
    *,
    max_tokens: int,
    context: int,
    end_tokens: Collection[int],
    spare_bytes: int,
    seconds_left: Callable[[], float],
) -> Iterator[None]:
    """Yields after each batch is saved. It leaves `spare_bytes` free on the disk."""
    size, memory = _FIRST_BATCH, teacher.compute.free_memory()
    while (before := seconds_left()) > 0:
        laps, first = divmod(len(corpus.answers), len(prompts))
        order = [prompts[(first + i) % len(prompts)] for i in range(size)]
        batch = order if laps else order[: len(prompts) - first]
        each = teacher.bytes_per_token * (max(map(len, batch)) + max_tokens)
        del batch[max(1, int(_MEMORY_SHARE * memory) // each) if memory else size :]
        free = shutil.disk_usage(corpus.folder).free
        if free < spare_bytes + _SPARE_BATCHES * each * len(batch):
            logger.warning(
                "writing no more answers, since only %s is free for %s",
                *(format_bytes(free), corpus.folder),
            )
            return
        room = min(max_tokens, context - max(map(len, batch)))
        temperature = _LATER_TEMPERATURE if laps else 0
        answers = teacher.answer(batch, room, end_tokens, temperature, lambda: seconds_left() <= 0)
        after = seconds_left()
        if answers:
            corpus.add(answers, before - after)
            yield
        fitting = int(len(batch) * after / max(before - after, 1e-9))
        size = min(max(fitting, _FIRST_BATCH), _MOST_BATCH)
