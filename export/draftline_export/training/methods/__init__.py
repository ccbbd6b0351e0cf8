"""The ways to train a drafter, by their name on the command line."""

from draftline_export.training.methods.base import Method
from draftline_export.training.methods.distill import DistillMethod
from draftline_export.training.methods.dspark import DsparkMethod
from draftline_export.training.methods.medusa import MedusaMethod
from draftline_export.training.methods.mtp import MtpMethod

METHODS: dict[str, type[Method]] = {
    "distill": DistillMethod,
    "medusa": MedusaMethod,
    "mtp": MtpMethod,
    "dspark": DsparkMethod,
}
