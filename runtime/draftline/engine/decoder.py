"""What outlives a request: the target's cache, the drafters, and what the planners have learned."""

from collections.abc import Sequence
from time import perf_counter

from draftline.bundle.head_format import HEAD_NAMES
from draftline.cache.cached_model import CachedModel
from draftline.engine.answer import Answer
from draftline.engine.loop import Loop
from draftline.errors import OptionError
from draftline.inputs.options import Options
from draftline.inputs.validation import check_choice
from draftline.planning.drafter import Drafter
from draftline.planning.planner import AdaptivePlanner, Clock, FixedPlanner, Planner
from draftline.planning.verify_cost import VerifyCost
from draftline.sampling.grammar import Grammar
from draftline.sampling.sampler import Sampler


class Decoder:
    def __init__(
        self, target: CachedModel, drafters: Sequence[Drafter], clock: Clock = perf_counter
    ) -> None:
        """`drafters` are asked in order, so the cheapest comes first."""
        self.target = target
        self.drafters = {drafter.name: drafter for drafter in drafters}
        self._clock = clock
        self._verify_cost = VerifyCost(target.backend.max_rows)
        self._planners: dict[tuple[str, bool, bool], AdaptivePlanner] = {}

    def start(
        self,
        answer: Answer,
        options: Options,
        seed: int,
        grammar: Grammar | None = None,
        prediction: Drafter | None = None,
    ) -> Loop:
        """Refuses what this bundle can't honour, and touches no model."""
        backend = self.target.backend
        drafters = self._choose_drafters(options, prediction)
        if options.logit_bias and (token := max(options.logit_bias)) >= backend.vocab_size:
            raise OptionError(
                f"logit_bias names token {token}, and the model has {backend.vocab_size} tokens"
            )
        sampler = Sampler(options, seed, len(answer.tokens), backend.vocab_size, grammar)
        planner: Planner = FixedPlanner(drafters)
        adaptive = options.draft_length is None
        if adaptive and drafters:
            # Confidence means something else under each rule, so each learns apart.
            key = (options.drafter, sampler.temperature > 0, sampler.uses_rejection)
            fresh = AdaptivePlanner(drafters, self._verify_cost, self._clock)
            # One prediction says nothing of the next, so its planner lasts one request.
            planner = fresh if prediction else self._planners.setdefault(key, fresh)
        return Loop(
            target=self.target,
            drafters=drafters,
            planner=planner,
            sampler=sampler,
            answer=answer,
            max_draft=options.draft_length or backend.max_rows - 1,
            branches=adaptive and backend.supports_trees,
            clock=self._clock,
        )

    def _choose_drafters(self, options: Options, prediction: Drafter | None) -> list[Drafter]:
        name, length = options.drafter, options.draft_length
        if name == "model" and name not in self.drafters:
            raise OptionError("drafter 'model' needs a bundle that was exported with --draft")
        if name in HEAD_NAMES and name not in self.drafters:
            raise OptionError(
                f"drafter '{name}' needs a bundle with that head, as --{name} exports"
            )
        if name == "prediction" and not prediction:
            raise OptionError("drafter 'prediction' needs the prediction option")
        own = [prediction] if prediction else []
        check_choice("drafter", name, ["auto", "none", *self.drafters, *(d.name for d in own)])
        if length and length > (most := self.target.backend.max_rows - 1):
            raise OptionError(
                f"draft_length {length} is above this bundle's max-draft of {most}; "
                "lower it, or export again with a larger --max-draft"
            )
        if length and name == "none":
            raise OptionError(f"draft_length {length} needs a drafter, and drafter is 'none'")
        if name == "none" or length == 0:
            if prediction:
                raise OptionError("prediction needs drafting, which this request turns off")
            return []
        return own + [
            drafter for drafter in self.drafters.values() if name in ("auto", drafter.name)
        ]
