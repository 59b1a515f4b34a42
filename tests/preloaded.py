"""Imported once by the fork server, so that each isolated test starts without seconds of imports.

Nothing here starts XLA's runtime: each forked process does that for itself, in its own mode.
"""

import os

os.environ["PJRT_DEVICE"] = "CPU"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import torch_xla.distributed.spmd  # noqa: F401
import transformers.models.bert.modeling_bert  # noqa: F401

import xla_mlm.cli.jobs
import xla_mlm.training.run  # noqa: F401
