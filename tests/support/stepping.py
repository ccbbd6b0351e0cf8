"""Steps a pipeline's engine by hand, so that a test decides who arrives, and when."""

from draftline import Options


class Stepper:
    def __init__(self, pipeline):
        self._pipeline = pipeline
        self.engine = pipeline._engine
        self.sequences = []

    def add(self, prompt, **options):
        sequence = self._pipeline._sequence(prompt, Options(**{"max_tokens": 128} | options))
        sequence.set_awaited(True)
        self.engine.admission.add(sequence)
        self.sequences.append(sequence)
        return sequence

    def step(self, count=1):
        for _ in range(count):
            self.engine.step()

    def step_until(self, condition):
        """Returns how many steps that took."""
        for steps in range(100_000):
            if condition():
                return steps
            self.step()
        raise AssertionError("it never happened")

    def finish(self):
        """Every result, once every page is back in its pool."""
        self.step_until(lambda: all(sequence.has_ended for sequence in self.sequences))
        assert_pages_returned(self.engine)
        results, self.sequences = [sequence.result() for sequence in self.sequences], []
        return results


def assert_pages_returned(engine):
    for pool in engine.pools():
        tree = pool.tree
        held = [page.index for page in tree._idle]
        assert sorted(held + tree._free) == list(range(pool.device.limits.page_count))
        reachable = [page for root in tree.roots.values() for page in root.children]
        for page in reachable:
            reachable += page.children
        assert sorted(page.index for page in reachable) == sorted(held)
        assert not any(page.users for page in reachable)
