"""Makes a real pipeline's target write a given text."""

from draftline.devices.host_logits import HostLogits
from support.passes import intercept


def recite(pipeline, text):
    """Its next answer is `text` and the end token, where nothing masks them."""
    target, tokenizer = pipeline._engine.target, pipeline._tokenizer
    script = [*tokenizer.encode(text, add_special_tokens=False), min(tokenizer.end_tokens)]
    origins = []

    def scripted(segment, logits):
        if segment.wanted and not origins:
            origins.append(segment.start)
        depths = []
        for parent in segment.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        for row, each in zip(segment.wanted, logits, strict=True):
            values = each.full().copy()
            values[script[min(segment.start - origins[0] + depths[row], len(script) - 1)]] += 100
            yield HostLogits(values, "target")

    intercept(
        target,
        lambda segments, forward: [
            output._replace(logits=list(scripted(segment, output.logits)))
            for segment, output in zip(segments, forward(segments), strict=True)
        ],
    )
